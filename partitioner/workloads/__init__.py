"""The built-in networks, and finding a model by name."""

from .api import workload
from .batches import find_batch
from .definition import Workload, as_workload
from .placement import place
from .steps import enter_mode, move_modules, trace_step, traced_on_cpu
