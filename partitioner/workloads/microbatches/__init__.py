"""Dividing a batch into micro-batches, and finding out whether that changes the result."""
