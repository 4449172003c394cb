"""Running some of a graph's nodes. Halves, the profiler and the runtime all do it this way."""

from .cuts import CutChoice, Homes, check_stages, no_such_cut, same_cut, stages_at
from .forms import SMALLEST_ENCODED_BYTES, as_numpy
from .halves.api import split
from .messages import decode, encode, in_parts
from .optimizers.choice import (
    apply_settings,
    describe_optimizer,
    group_settings,
    groups_within,
    is_torchs,
    make_optimizer,
    own_options,
    refuse_hooks,
    retarget,
    set_rate,
    settings_by_parameter,
)
from .optimizers.copies import states_of, with_wrapped
from .optimizers.probe import probe
from .premises import present_autocast
from .route import Call, Route
from .router import MOST_LATER_ROUTES, Router
from .stages import Runner, Shapes, Tensors
from .undo import Undo
