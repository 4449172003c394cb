"""The built-in networks, and finding a model by name."""

from .api import workload as workload
from .batches import find_batch as find_batch
from .definition import Workload as Workload
from .definition import as_workload as as_workload
from .placement import place as place
from .steps import enter_mode as enter_mode
from .steps import move_modules as move_modules
from .steps import trace_step as trace_step
from .steps import traced_on_cpu as traced_on_cpu
