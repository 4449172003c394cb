"""A calibration's choices, priced for the machines of one problem.

Each choice was measured whole, at one cut, so it is one more candidate beside the uncompressed
placements. There are only tens of them, and any question about them is one product of matrices.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from partitioner.core.calibration import DEFAULT_MAX_CHANGE, Calibration, Choice, Sending
from partitioner.core.cuts import heads_at
from partitioner.core.errors import some_of
from partitioner.core.units import format_share
from partitioner.planning.calibration_fit import CalibrationFit
from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import DOWN, UP, Floats, Placement
from partitioner.planning.solvers.question import Candidate, Question, Solution


class Priced(NamedTuple):
    """A choice at one placement. `sizes` are the bytes of each coded tensor and of its gradient."""

    choice: Choice
    placement: Placement
    quantities: Floats
    sizes: dict[str, tuple[int, int]]
    # Whether the placement keeps the rules about nodes and memory.
    keeps_rules: bool
    # How it goes over the budget, if it does.
    violations: tuple[str, ...]


class Calibrated:
    """`priced` is indexed by a candidate's `choice`. `notes` say what is estimated or left out.

    It is in rising order of the bounds, so the first of two equally good choices changes less.
    """

    def __init__(self, rules: Constraints, calibration: Calibration) -> None:
        self.calibration = calibration
        self._rules = rules
        self._cost = rules.cost
        self._fit = CalibrationFit(calibration, rules.cost)
        options = rules.options
        self.max_change = DEFAULT_MAX_CHANGE if options.max_change is None else options.max_change
        calibration.basis.check_enough_for(self.max_change)
        self.notes = list(self._fit.notes)
        self._index = {tensor.name: k for k, tensor in enumerate(rules.graph.tensors)}
        self.priced = sorted(self._price_all(), key=lambda own: own.choice.change.bound)
        self._quantities = np.array([own.quantities for own in self.priced])
        self._quantities = self._quantities.reshape(-1, self._cost.quantity_count)
        self._within_budget: dict[bytes, list[Candidate]] = {}
        for number, own in enumerate(self.priced):
            if not own.violations:
                candidates = self._within_budget.setdefault(own.placement.tobytes(), [])
                candidates.append(Candidate(own.placement, number))

    def candidates_at(self, placement: Placement) -> list[Candidate]:
        """The placement's choices within the budget, whether or not it is allowed."""
        return self._within_budget.get(placement.tobytes(), [])

    def ranked(self, question: Question) -> Iterator[Solution]:
        """The choices that keep to the budget, the rules and the limits, best first."""
        values = (self._quantities @ question.objective.T).max(axis=1)
        for number in np.argsort(values, kind="stable").tolist():
            own = self.priced[number]
            is_wanted = not own.violations and number not in question.excluded
            if is_wanted and own.keeps_rules and question.allows(own.quantities):
                yield Solution(own.placement, float(values[number]), choice=number)

    def at_any_change(self, question: Question) -> Iterator[Candidate]:
        """The choices that keep to the rules and the limits, the least change first."""
        for number, own in enumerate(self.priced):
            if own.keeps_rules and question.allows(own.quantities):
                yield Candidate(own.placement, number)

    def _price_all(self) -> Iterator[Priced]:
        by_cut: dict[str, list[Choice]] = {}
        for choice in self.calibration.choices:
            by_cut.setdefault(choice.cut, []).append(choice)
        unlike = []
        for cut, choices in by_cut.items():
            two_stages = self._as_measured(cut)
            is_valid = self._cost.cuts.fault(two_stages, two_stages) is None
            if not is_valid or len(self._sent_by(two_stages, choices)) < len(choices):
                unlike.append(cut)
                continue
            for placement in self._placements(two_stages):
                keeps_rules = not self._rules.broken(placement)
                # The last stage of a U may take in all that reads a tensor, which then stays.
                for choice in self._sent_by(placement, choices):
                    yield self._price(choice, placement, keeps_rules=keeps_rules)
        if unlike:
            self.notes.append(
                f"The codecs measured after {some_of(unlike, 3)} are left out: in the profiles' "
                "graph that cut is not valid, or other tensors cross it."
            )

    def _as_measured(self, cut: str) -> Placement:
        """The calibration's own graph says which nodes ran before the codecs."""
        graph = self.calibration.graph
        (head,), _ = heads_at(graph, [cut])
        placement = self._cost.uniform(1)
        placement[[self._cost.graph.index[graph.nodes[node].name] for node in head]] = 0
        return placement

    def _sent_by(self, placement: Placement, choices: list[Choice]) -> list[Choice]:
        """Those whose tensors all leave the device."""
        leaves = self._cost.crossings(placement)[0, UP]
        sent = {name for name, tensor in self._index.items() if leaves[tensor]}
        return [own for own in choices if all(coded.tensor in sent for coded in own.tensors)]

    def _placements(self, two_stages: Placement) -> Iterator[Placement]:
        """The head on the device, and the rest on any one other machine that measured it."""
        cost = self._cost
        for position in range(1, cost.hops + 1):
            placement = two_stages * np.int8(position)
            if cost.topology.is_u_shaped:
                placement = self._rules.close_u(placement)
            if cost.measured[placement, np.arange(cost.node_count)].all():
                yield placement

    def _price(self, choice: Choice, placement: Placement, *, keeps_rules: bool) -> Priced:
        """The profiles' graph says which gradients come back, as it does for uncompressed cuts."""
        cost = self._cost
        far = int(placement.max())
        quantities = cost.quantities(placement)
        sizes = {}
        for coded in choice.tensors:
            tensor = self._index[coded.tensor]
            quantities -= cost.crossing_cost[:far, UP, tensor].sum(axis=0)
            quantities[cost.tensor_count[:far, UP]] += 1
            growth = self._fit.growth[coded.tensor]
            value, gradient = np.zeros((2, cost.quantity_count))
            up_bytes = self._add_coded(value, coded.value, growth, far, UP)
            down_bytes = int(cost.gradient_bytes[UP, tensor])
            if down_bytes and coded.gradient:
                down_bytes = self._add_coded(gradient, coded.gradient, growth, far, DOWN)
            elif down_bytes:
                self._add_bytes(gradient, down_bytes, far, DOWN)
            quantities += cost.in_each_micro_batch(value, UP, is_gradient=False)
            quantities += cost.in_each_micro_batch(gradient, UP, is_gradient=True)
            sizes[coded.tensor] = (cost.micro_batches * up_bytes, cost.micro_batches * down_bytes)
        violations = []
        if choice.change.bound > self.max_change:
            violations.append(f"may change more than {format_share(self.max_change)}")
        return Priced(choice, placement, quantities, sizes, keeps_rules, tuple(violations))

    def _add_coded(
        self, quantities: Floats, sending: Sending, growth: float, far: int, way: int
    ) -> int:
        """Add a tensor that is `growth` times as large as the measured one. Returns its bytes."""
        packing = self._cost.packing
        sender, receiver = (0, far) if way == UP else (far, 0)
        quantities[packing[sender]] += growth * self._fit.codec_time(sending, sender).encode_s
        quantities[packing[receiver]] += growth * self._fit.codec_time(sending, receiver).decode_s
        size_bytes = round(growth * sending.size_bytes)
        self._add_bytes(quantities, size_bytes, far, way)
        return size_bytes

    def _add_bytes(self, quantities: Floats, size_bytes: int, far: int, way: int) -> None:
        """Add a message between the device and the position `far`. An edge only passes it on."""
        cost = self._cost
        quantities[cost.sent[:far, way]] += size_bytes
        for hop in range(far):
            sender, receiver = (hop, hop + 1) if way == UP else (hop + 1, hop)
            quantities[cost.packing[sender]] += cost.plain_packing_s(sender, size_bytes)[0]
            quantities[cost.packing[receiver]] += cost.plain_packing_s(receiver, size_bytes)[1]
