"""This machine: its clocks, its devices, its allocator and its description."""

from .clocks import Clock, clock_for
from .machine import choose_device, describe_machine, kernel_switches, set_threads, settle_allocator
from .out_of_memory import is_out_of_memory
