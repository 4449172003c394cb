"""This machine: its clocks, its devices, its allocator and its description."""
