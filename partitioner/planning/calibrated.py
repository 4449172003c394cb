"""A calibration's choices, priced for the machines of one problem.

Each choice was measured whole, at one cut, so it is one more candidate beside the uncompressed
placements. There are only tens of them, and any question about them is one product of matrices.
"""

import statistics
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple, NoReturn

import numpy as np

from partitioner.core.calibration import DEFAULT_MAX_CHANGE, Calibration, Choice, Sending
from partitioner.core.cuts import heads_at
from partitioner.core.errors import PartitionerError
from partitioner.core.graph import Graph
from partitioner.core.options import MachineName
from partitioner.core.units import format_share
from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import DOWN, UP, Floats, Placement
from partitioner.planning.solvers.question import Candidate, Question, Solution
from partitioner.wire import PLAIN, family_of


class Priced(NamedTuple):
    """A choice at one placement. `sizes` are the bytes of each coded tensor and of its gradient."""

    choice: Choice
    placement: Placement
    quantities: Floats
    sizes: dict[str, tuple[int, int]]
    # How it goes over the budget, if it does.
    violations: tuple[str, ...]


class Calibrated:
    """`priced` is indexed by a candidate's `choice`. `notes` say which times are estimates."""

    def __init__(self, rules: Constraints, calibration: Calibration) -> None:
        self.calibration = calibration
        self._rules = rules
        self._cost = rules.cost
        options = rules.options
        self.max_change = DEFAULT_MAX_CHANGE if options.max_change is None else options.max_change
        self._check_fit()
        self._index = {tensor.name: k for k, tensor in enumerate(rules.graph.tensors)}
        self._sizes_bytes = {t.name: t.size_bytes for t in calibration.graph.tensors}
        measured = (p.method.batch_size for p in self._cost.profiles.values() if p.method)
        batch_size = next(measured, options.batch_size) or calibration.batch_size or 1
        self._batches = batch_size / (calibration.batch_size or batch_size)
        _check_graph(calibration, rules.graph, self._batches)
        self._slowness: dict[MachineName, dict[str, tuple[float, float]]] = {}
        self.notes: list[str] = []
        for machine in self._cost.machines:
            self._compare_with(machine)
        cuts = dict.fromkeys(choice.cut for choice in calibration.choices)
        placements = {cut: self._placements(cut) for cut in cuts}
        self.priced = [
            self._price(choice, placement)
            for choice in calibration.choices
            for placement in placements[choice.cut]
        ]
        self._quantities = np.array([own.quantities for own in self.priced])
        self._quantities = self._quantities.reshape(-1, self._cost.quantity_count)
        is_kept = {p.tobytes(): not rules.broken(p) for own in placements.values() for p in own}
        self.keeps_rules = [is_kept[own.placement.tobytes()] for own in self.priced]

    def candidates(self) -> list[Candidate]:
        """Every choice within the budget, whether or not its placement is allowed."""
        numbered = enumerate(self.priced)
        return [Candidate(own.placement, k) for k, own in numbered if not own.violations]

    def ranked(self, question: Question) -> Iterator[Solution]:
        """The choices that keep to the budget, the rules and the limits, best first."""
        values = (self._quantities @ question.objective.T).max(axis=1)
        bounds = [own.choice.change.bound for own in self.priced]
        for k in np.lexsort((bounds, values)).tolist():
            own = self.priced[k]
            solution = Solution(own.placement, float(values[k]), choice=k)
            is_allowed = self.keeps_rules[k] and not own.violations
            is_wanted = solution.candidate.key not in question.excluded
            if is_allowed and is_wanted and question.allows(own.quantities):
                yield solution

    def _check_fit(self) -> None:
        calibration = self.calibration
        options = self._rules.options
        if not isinstance(calibration, Calibration):
            raise PartitionerError(
                f"The calibration is a {type(calibration).__name__}. Use pt.load(path)."
            )
        if calibration.pending:
            raise PartitionerError(
                f"The calibration was interrupted, with {len(calibration.pending)} cuts to go. Run "
                "the same calibrate command again to finish it."
            )
        if options.precision != PLAIN.name or options.input_bytes:
            raise PartitionerError(
                "With a calibration, only measured codecs are used. Leave out --precision and "
                "--input-size; `calibrate --codec int8` measures a precision."
            )
        if calibration.mode != (mode := self._cost.profiles["device"].mode):
            raise PartitionerError(
                f"The calibration is for {calibration.mode}, and the profiles are for {mode}. "
                f"Calibrate with --mode {mode}."
            )
        calibration.basis.check_enough_for(self.max_change)

    def _compare_with(self, machine: MachineName) -> None:
        """Find how many times longer than the calibrating machine this one takes for each codec.

        The key "" is for codecs that were not timed on both, such as the user's own.
        """
        calibration = self.calibration
        profile = self._cost.profiles[machine]
        timed = profile.wire.codec_times if profile.wire else {}
        ratios = {
            family: (timed[family].encode_s / own.encode_s, timed[family].decode_s / own.decode_s)
            for family, own in calibration.codec_times.items()
            if family in timed and own.encode_s and own.decode_s
        }
        if ratios:
            typical = statistics.median(ratio for pair in ratios.values() for ratio in pair)
        else:
            # Codecs run on the CPU, so an accelerator that is quick at the model is no quicker.
            measured = self._cost.measured[self._cost.machines.index(machine)]
            whole_s = profile.total_s * len(measured) / measured.sum()
            typical = max(profile.scale, whole_s / (self._batches * calibration.step_s or 1))
            self.notes.append(
                f"The {machine}'s profile has no times for codecs, so they are estimated as "
                f"{typical:.2g} times those of the calibrating machine."
            )
        self._slowness[machine] = ratios | {"": (typical, typical)}

    def _placements(self, cut: str) -> list[Placement]:
        """The cut's head on the device, and the rest on any one other machine."""
        cost = self._cost
        (head,), _ = heads_at(cost.graph, [cut])
        found = []
        for position in range(1, cost.hops + 1):
            placement = cost.uniform(position)
            placement[list(head)] = 0
            if cost.topology.is_u_shaped:
                placement = self._rules.close_u(placement)
            # Ties, or a loss that needs one of them, may leave other tensors to cross than these.
            sent = cost.crossings(placement)[0, UP]
            choices = (choice for choice in self.calibration.choices if choice.cut == cut)
            is_sent = all(sent[self._index[t.tensor]] for own in choices for t in own.tensors)
            is_measured = cost.measured[placement, np.arange(cost.node_count)].all()
            if is_sent and is_measured and self._rules.is_cut(placement):
                found.append(placement)
        return found

    def _price(self, choice: Choice, placement: Placement) -> Priced:
        """An edge passes coded tensors on as they are."""
        cost = self._cost
        far = int(placement.max())
        quantities = cost.quantities(placement)
        sizes = {}
        for coded in choice.tensors:
            tensor = self._index[coded.tensor]
            quantities -= cost.crossing_cost[:far, UP, tensor].sum(axis=0)
            quantities[cost.tensor_count[:far, UP]] += 1
            growth = cost.graph.tensors[tensor].size_bytes / self._sizes_bytes[coded.tensor]
            up_bytes = self._add(quantities, coded.value, growth, far, UP)
            down_bytes = 0
            if coded.gradient:
                down_bytes = self._add(quantities, coded.gradient, growth, far, DOWN)
            sizes[coded.tensor] = (up_bytes, down_bytes)
        violations = []
        if choice.change.bound > self.max_change:
            violations.append(f"may change more than {format_share(self.max_change)}")
        return Priced(choice, placement, quantities, sizes, tuple(violations))

    def _add(self, quantities: Floats, sending: Sending, growth: float, far: int, way: int) -> int:
        """Add what a tensor takes between the device and the position `far`. Returns its bytes.

        It is `growth` times as large as the one that was measured.
        """
        cost = self._cost
        size_bytes = round(growth * sending.size_bytes)
        quantities[cost.sent[:far, way]] += size_bytes
        for hop in range(far):
            sender, receiver = (hop, hop + 1) if way == UP else (hop + 1, hop)
            quantities[cost.packing[sender]] += cost.plain_packing_s(sender, size_bytes)[0]
            quantities[cost.packing[receiver]] += cost.plain_packing_s(receiver, size_bytes)[1]
        ends = (0, far) if way == UP else (far, 0)
        times_s = (sending.encode_s, sending.decode_s)
        for side, (position, time_s) in enumerate(zip(ends, times_s, strict=True)):
            slowness = self._slowness[cost.machines[position]]
            factor = slowness.get(family_of(sending.codec), slowness[""])[side]
            quantities[cost.packing[position]] += growth * factor * time_s
        return size_bytes


def _check_graph(calibration: Calibration, graph: Graph, batches: float) -> None:
    """Raise unless the graphs differ only in their batch, which is `batches` times as large."""

    def refuse(how: str) -> NoReturn:
        raise PartitionerError(
            f"The calibration of {calibration.model} does not fit the profiles: {how}. Calibrate "
            "the same model, with the same options apart from --batch."
        )

    for name in sorted(calibration.graph.index.keys() ^ graph.index.keys()):
        refuse(f"only one of them has the node {name!r}")
    profiled = {tensor.name: tensor for tensor in graph.tensors}
    coded = {t.tensor for choice in calibration.choices for t in choice.tensors}
    for own in (tensor for tensor in calibration.graph.tensors if tensor.name in coded):
        if (other := profiled.get(own.name)) is None:
            refuse(f"they have no tensor {own.name!r}")
        # A tensor such as a table of positions has no batch.
        fits = other.size_bytes in (own.size_bytes, round(batches * own.size_bytes))
        if own.shape and other.shape:
            differing = sum(a != b for a, b in zip_longest(own.shape, other.shape))
            fits = fits and differing <= 1 and own.dtype == other.dtype
        if not fits:
            refuse(f"it has {own.name} as {own.describe()}, and they as {other.describe()}")
