"""Measuring a model on this machine."""

from .collection import profile_all as profile_all
from .profiler import profile as profile
from .progress import ProgressLine as ProgressLine
