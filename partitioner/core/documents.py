"""Opening anything that Partitioner saved."""

from typing import Any

from partitioner.core.files import PathLike, read_document
from partitioner.core.library import locate
from partitioner.core.link import Link
from partitioner.core.plan import Plan
from partitioner.core.profile import Profile
from partitioner.core.verification import Verification

DOCUMENTS = (Profile, Plan, Link, Verification)


def load(name: PathLike) -> Any:
    """The profile, plan, link or verification in a file, or the shipped profile of that name."""
    return read_document(locate(name), *DOCUMENTS)
