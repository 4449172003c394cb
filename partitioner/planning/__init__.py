"""The cost model and the solvers. Imports no torch."""

from .alternatives import change_front_at, front_of
from .api import (
    change_front,
    holding_range,
    pareto_front,
    plan,
    plan_all,
    plan_trace,
    runners_up,
    sweep,
)
from .batches import Batches
from .changing_link import ChangingLink
from .epochs import may_have_batch
from .memory import MemoryModel
from .planner import Planner
from .problem import Problem
from .rate_traces import RateTraceProblem
from .switch_points import sweep_of
