"""What a plan is compared with: not splitting, compressing only the input, and not compressing."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from partitioner.core.link import Link
from partitioner.core.options import MachineName
from partitioner.core.plan import Baselines
from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import Floats
from partitioner.planning.solvers.question import Candidate
from partitioner.planning.solvers.search import Search

# The steady link at which to price some quantities. Along a rate trace, each has its own.
LinkFor = Callable[[Floats], Link]


class Unsplit(NamedTuple):
    """The whole model on one machine, and the rules that this breaks whatever the link."""

    candidate: Candidate
    quantities: Floats
    broken: list[str]
    codec: str | None = None


class Rivals:
    """`unsplit` has the device and the server, if they measured the whole model.

    They are judged by `rules`, and priced by `without_u`, whose candidates they are.
    """

    def __init__(self, rules: Constraints, without_u: Search) -> None:
        self._rules = rules
        cost = without_u.cost
        placements = (cost.uniform(end) for end in (0, cost.hops) if cost.measured[end].all())
        self.unsplit: dict[MachineName, Unsplit] = {
            cost.machines[own[0]]: Unsplit(Candidate(own), cost.quantities(own), rules.broken(own))
            for own in placements
        }
        self._compressed_inputs = []
        if (calibrated := without_u.calibrated) and (server := self.unsplit.get("server")):
            for candidate in calibrated.candidates_at(server.candidate.placement):
                assert candidate.choice is not None
                own = calibrated.priced[candidate.choice]
                coded = Unsplit(candidate, own.quantities, server.broken, own.choice.codec)
                self._compressed_inputs.append(coded)

    def violations(self, unsplit: Unsplit, link: Link) -> tuple[str, ...]:
        """The rules and limits that it breaks, each as a phrase."""
        return (*unsplit.broken, *self._rules.exceeded(unsplit.quantities, link))

    def compressed_input(self, link_for: LinkFor) -> Unsplit | None:
        """All on the server, with the input's best codec within the budget, if it has any."""
        return min(
            self._compressed_inputs,
            key=lambda own: self._rules.rank(own.quantities, link_for(own.quantities)),
            default=None,
        )

    def at(self, link: Link, seconds: Floats) -> Baselines:
        """The two baselines that need no calibration. `seconds` are the link's weights."""
        totals_s = {}
        forbidden = []
        for machine, own in self.unsplit.items():
            totals_s[machine] = float(seconds @ own.quantities)
            if own.broken or self._rules.exceeded(own.quantities, link):
                forbidden.append(machine)
        return Baselines(totals_s.get("device"), totals_s.get("server"), tuple(forbidden))

    def every(self, link: Link, link_for: LinkFor, uncompressed: Floats | None) -> Baselines:
        """All of them, given the quantities of the best `uncompressed` cut, if it is wanted."""
        cost = self._rules.cost

        def total_s(quantities: Floats) -> float:
            return float(cost.seconds(link_for(quantities)) @ quantities)

        found = self.at(link, cost.seconds(link))
        if server := self.unsplit.get("server"):
            found = replace(found, all_server_s=total_s(server.quantities))
        if uncompressed is not None:
            found = replace(found, uncompressed_s=total_s(uncompressed))
        if coded := self.compressed_input(link_for):
            found = replace(
                found,
                compressed_input_s=total_s(coded.quantities),
                compressed_input_codec=coded.codec,
                compressed_input_forbidden=bool(self.violations(coded, link)),
            )
        return found
