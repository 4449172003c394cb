"""From one real run of a model to a graph."""

from .actions import Action
from .api import Detour, trace, trace_program, trace_subject
from .declarations import node_settings
from .formulas import Check, Extent, Formula, numbers_in
from .inputs import (
    Signature,
    aliases_among,
    as_arguments,
    batch_size_of,
    device_for,
    leaves_by_name,
)
from .program import Program, Unit
from .recorder.attempt import Subject
from .recorder.attributes import LATE_SWITCH
from .recorder.capture import autocast_depth, autocast_settings
from .recorder.losses import as_loss
from .recorder.operations import COMPARED_AT
from .recorder.outputs import OutputNames, select_outputs
from .recording import Recording, by_name, read_places
from .state import Resident
