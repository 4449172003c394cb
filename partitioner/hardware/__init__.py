"""This machine: its clocks, its devices, its allocator and its description."""

from .clocks import Clock as Clock
from .clocks import clock_for as clock_for
from .machine import choose_device as choose_device
from .machine import describe_machine as describe_machine
from .machine import kernel_switches as kernel_switches
from .machine import set_threads as set_threads
from .machine import settle_allocator as settle_allocator
from .out_of_memory import is_out_of_memory as is_out_of_memory
