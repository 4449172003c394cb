"""Models by name, with their inputs, losses and data."""

from .api import workload
from .batches import find_batch, take_samples
from .code import import_codec, import_object
from .data import Call, calls_in, read_data
from .definition import Workload, as_workload
from .microbatches.splitter import MicroBatch, Splitter
from .placement import place
from .steps import enter_mode, move_modules, trace_step, traced_on_cpu
