"""The cost model and the solvers. Imports no torch."""

from .alternatives import front_of as front_of
from .api import holding_range as holding_range
from .api import pareto_front as pareto_front
from .api import plan as plan
from .api import plan_all as plan_all
from .api import plan_trace as plan_trace
from .api import runners_up as runners_up
from .api import sweep as sweep
from .epochs import may_have_batch as may_have_batch
from .memory import MemoryModel as MemoryModel
from .planner import Planner as Planner
from .problem import Problem as Problem
from .rate_traces import RateTraceProblem as RateTraceProblem
from .switch_points import sweep_of as sweep_of
