"""How many steps an epoch has."""

import math
from collections.abc import Iterable

from partitioner.core.errors import PartitionerError
from partitioner.core.options import Options
from partitioner.core.profile import Profile


def steps_per_epoch(profiles: Iterable[Profile], options: Options) -> int | None:
    """A step has the batch that was profiled. Only a profile that does not know it can be told."""
    measured = [profile for profile in profiles if profile.method]
    batch_size = options.batch_size
    assert not isinstance(batch_size, str)
    for profile in measured:
        if batch_size and not may_have_batch(profile, batch_size):
            raise PartitionerError(
                f"--batch-size is {batch_size}, and {profile.model} was measured with a batch of "
                f"{_batch_size(profile)}. Leave it out, or profile with --batch {batch_size}."
            )
    if options.epoch_samples is None:
        return None
    known = (p.method.batch_size for p in measured if p.method and p.method.batch_size)
    if (batch_size := batch_size or next(known, None)) is None:
        raise PartitionerError("The profile does not know its batch. Add --batch-size.")
    return math.ceil(options.epoch_samples / batch_size)


def may_have_batch(profile: Profile, batch_size: int) -> bool:
    """Whether the profile's times can be those of such a batch."""
    if profile.method is None or batch_size == _batch_size(profile):
        return True
    # Inputs that do not start with the batch may have it on another axis.
    lengths = {length for tensor in profile.graph.inputs for length in tensor.shape or ()}
    return profile.method.batch_size is None and batch_size in lengths


def _batch_size(profile: Profile) -> int:
    assert profile.method
    return profile.method.batch_size or 1
