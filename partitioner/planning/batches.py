"""The machines' profiles at one batch size, and what they say about dividing a batch."""

from collections.abc import Mapping

from partitioner.core.errors import PartitionerError
from partitioner.core.options import MachineName
from partitioner.core.profile import Profile

Profiles = dict[MachineName, Profile]


class Batches:
    """`given` are the profiles as the user has them, each with its own batch sizes."""

    def __init__(self, device: Profile, server: Profile, edge: Profile | None) -> None:
        between: Profiles = {} if edge is None else {"edge": edge}
        self.given: Profiles = {"device": device, **between, "server": server}
        for machine, profile in self.given.items():
            if not isinstance(profile, Profile):
                raise PartitionerError(
                    f"The {machine} is a {type(profile).__name__}, not a profile. "
                    "Use pt.load(path)."
                )
        self._by_size: dict[tuple[int, int], Profile] = {}

    def own_size(self) -> int | None:
        """The batch of a plan that names none: that of a profile which has no other, if any."""
        known = {machine: p for machine, p in self.given.items() if p.batch_size}
        if fixed := [profile for profile in known.values() if not profile.other_sizes]:
            return fixed[0].batch_size
        if len({profile.batch_size for profile in known.values()}) > 1:
            sizes = " and ".join(f"the {m}'s is for {p.batch_size}" for m, p in known.items())
            raise PartitionerError(
                f"The profiles differ in batch size: {sizes}. Choose one with --batch-size."
            )
        return next((profile.batch_size for profile in known.values()), None)

    def at(self, size: int | None) -> Profiles:
        """Those of several sizes at that one, and the others as they are."""
        return {
            machine: self._at(machine, size) if size and profile.other_sizes else profile
            for machine, profile in self.given.items()
        }

    def parts(self, size: int | None, count: int) -> Profiles:
        """The profiles of one micro-batch, where a batch of `size` has `count` of them."""
        if reason := self.why_one_size():
            raise PartitionerError(f"Micro-batches cannot be priced. {reason}")
        assert size
        if size % count:
            raise PartitionerError(
                f"A batch of {size} does not divide into {count} equal micro-batches. Give a "
                "divisor of it, or another --batch-size."
            )
        return self.at(size // count)

    def _at(self, machine: MachineName, size: int) -> Profile:
        profile = self.given[machine]
        if (key := (id(profile), size)) not in self._by_size:
            try:
                self._by_size[key] = profile.at_batch(size)
            except PartitionerError as error:
                raise PartitionerError(
                    f"The {machine}'s profile cannot price a batch of {size}. {error}"
                ) from None
        return self._by_size[key]

    def covers(self, size: int) -> bool:
        """Whether every profile has measured that size, or can interpolate it."""
        if size not in self.measured_range():
            return False
        try:
            self.at(size)
        except PartitionerError:
            return False
        return True

    def measured_range(self) -> range:
        """The sizes that lie within every profile's measured ones."""
        lists = [profile.batch_sizes for profile in self.given.values()]
        if not all(lists):
            return range(0)
        return range(max(sizes[0] for sizes in lists), min(sizes[-1] for sizes in lists) + 1)

    def why_one_size(self) -> str | None:
        """A sentence, unless every profile holds several batch sizes."""
        for machine, profile in self.given.items():
            if not profile.other_sizes:
                return (
                    f"The {machine}'s profile holds one batch size. Profile it with several, "
                    "as in --batch 1,8,32."
                )
        return None


def why_not_divisible(profiles: Mapping[MachineName, Profile]) -> str | None:
    """A sentence, unless all profiles know that micro-batches give the whole batch's result."""
    for profile in profiles.values():
        if profile.is_divisible is False:
            return profile.coupling or "The model couples the samples of a batch."
    for machine, profile in profiles.items():
        # A machine that ran only a head could not check, and the one with the whole model tells.
        if profile.is_divisible is None and profile.graph.complete:
            return (
                f"The {machine}'s profile does not say whether the model couples the samples of "
                "a batch. Profile it again with several sizes."
            )
    return None
