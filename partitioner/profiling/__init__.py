"""Measuring a model on this machine."""

from .collection import profile_all
from .profiler import profile
from .progress import ProgressLine
