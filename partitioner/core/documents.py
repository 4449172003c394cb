"""Opening anything that Partitioner saved."""

from typing import Any

from partitioner.core.calibration import Calibration
from partitioner.core.files import PathLike
from partitioner.core.library import open_named
from partitioner.core.link import Link
from partitioner.core.plan import Plan
from partitioner.core.profile import Profile
from partitioner.core.replay import Replay
from partitioner.core.verification import Verification

DOCUMENTS = (Profile, Calibration, Plan, Link, Verification, Replay)


def load(name: PathLike) -> Any:
    """Whatever was saved in a file, or the shipped profile or calibration of that name."""
    return open_named(name, *DOCUMENTS)
