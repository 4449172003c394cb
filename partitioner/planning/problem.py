"""Profiles and options, ready to be asked about any link."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from msgspec.structs import replace

from partitioner.core.cuts import heads_at
from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link
from partitioner.core.options import MachineName, Options
from partitioner.core.plan import Baselines, Plan, Plans
from partitioner.core.profile import Profile
from partitioner.planning.blame import why_infeasible
from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import DOWN, UP, CostModel, Floats, Placement
from partitioner.planning.descriptions import Description, describe
from partitioner.planning.epochs import steps_per_epoch
from partitioner.planning.solvers.question import Solution
from partitioner.planning.solvers.search import Search

# Each plan lists every node, so a list of them grows with the square of the graph.
MAX_CUT_POINTS = 5000
_ENDS: tuple[MachineName, ...] = ("device", "server")


class Problem:
    """Turns placements into plans. `Problem.of` remembers the last few problems."""

    def __init__(
        self, device: Profile, server: Profile, edge: Profile | None, options: Options
    ) -> None:
        if (edge is None) != (options.edge_link is None):
            raise PartitionerError(
                "Three tiers need both an edge profile and its link to the server."
            )
        tiers: dict[MachineName, Profile | None] = {
            "device": device,
            "edge": edge,
            "server": server,
        }
        self.device = device
        self.server = server
        self.edge = edge
        self.options = options
        self.cost = CostModel({m: p for m, p in tiers.items() if m != "edge" or p}, options)  # type: ignore[misc]
        self.rules = Constraints(self.cost)
        self.search = Search(self.rules)
        self._sources = {machine: p.describe() for machine, p in self.cost.profiles.items()}
        self._describe = lru_cache(maxsize=256)(self._describe_uncached)
        self.steps_per_epoch = steps_per_epoch(self.cost.profiles.values(), options)

    @staticmethod
    def of(device: Profile, server: Profile, edge: Profile | None, options: Options) -> "Problem":
        """The problem for these very profile objects."""
        return _remembered(_Same(device), _Same(server), _Same(edge), options)

    def varied(self, **changes: Any) -> "Problem":
        """The same profiles, with some fields of `Options` changed."""
        return Problem.of(self.device, self.server, self.edge, replace(self.options, **changes))

    def solve(self, link: Link) -> Solution:
        """The best placement. If there is none, the error says what is to blame."""
        if solution := self.search.best(self.search.question(link)):
            return solution
        raise PartitionerError(why_infeasible(self.rules, link))

    def best(self, link: Link) -> Plan:
        """The best plan."""
        solution = self.solve(link)
        return self.price(solution.placement, link, solution)

    def best_if_any(self, link: Link) -> Plan | None:
        """The best plan, or None if no cut is allowed."""
        solution = self.search.best(self.search.question(link))
        return solution and self.price(solution.placement, link, solution)

    def at(self, names: str | Sequence[str], link: Link) -> Plan:
        """The plan that cuts after each of `names`: one, or one for each boundary of stages."""
        cost = self.cost
        names = [names] if isinstance(names, str) else list(names)
        if not 1 <= len(names) <= cost.hops + cost.returns:
            raise PartitionerError(f"Name at most {cost.hops + cost.returns} cut(s), in order.")
        heads, notes = heads_at(cost.graph, names)
        placement = cost.uniform(cost.hops)
        if len(names) > cost.hops:
            placement[:] = 0
        for position, head in reversed(list(enumerate(heads))):
            placement[list(head)] = position
        if cost.returns and len(names) <= cost.hops:
            placement = self._close_u(cost.uniform(cost.hops), names)
        if not self.rules.is_cut(placement):
            raise PartitionerError(f"The cuts {' and '.join(names)} part nodes that are tied.")
        plan = self.price(placement, link)
        if plan.violations:
            raise PartitionerError(
                f"The cut at {' and '.join(names)} {' and '.join(plan.violations)}."
            )
        return plan if cost.returns else replace(plan, notes=(*notes, *plan.notes))

    def cut_points(self, link: Link, every: int = 1) -> Plans:
        """All on the server, then each cut point, or one in `every`.

        Those that need a node where it was not measured are left out. An edge gets no nodes.
        """
        cost = self.cost
        plans = {}
        nodes = np.arange(cost.node_count)
        placement = cost.uniform(cost.hops)
        steps = [(n,) for n in nodes] if cost.returns else [p.added for p in cost.graph.cut_points]
        if len(steps) > MAX_CUT_POINTS * every:
            raise PartitionerError(
                f"There are {len(steps)} cut points, over the limit of {MAX_CUT_POINTS} for "
                "pricing all of them. Use --at or --runners-up."
            )
        for number, added in enumerate([(), *steps]):
            placement[list(added)] = 0
            if number % every == 0 or number == len(steps):
                whole = self._close_u(placement) if cost.returns else placement
                if cost.measured[whole, nodes].all() and whole.tobytes() not in plans:
                    plans[whole.tobytes()] = self.price(whole, link)
        return Plans(plans.values())

    def _close_u(self, placement: Placement, names: Sequence[str] = ()) -> Placement:
        """Add the smallest last stage that private labels need, and whatever ties then bring."""
        rules = self.rules
        placement = placement.copy()
        for position, name in reversed(list(enumerate(names))):
            placement[: self.cost.graph.count_up_to(name)] = position
        placement[rules.last_stage] = 0
        (earlier, later) = rules.precedence
        tied = rules.tied
        while not rules.is_cut(placement):
            np.minimum.at(placement, tied[0], placement[tied[1]])
            np.minimum.at(placement, tied[1], placement[tied[0]])
            stage = rules.stages(placement)
            early = stage[earlier] > stage[later]
            placement[later[early]] = 0
        return placement

    def placement_of(self, plan: Plan) -> Placement:
        """The placement that `plan` describes."""
        placement = self.cost.uniform(0)
        for stage in plan.stages:
            nodes = [self.cost.graph.index[name] for name in stage.nodes]
            placement[nodes] = self.cost.machines.index(stage.machine)
        return placement

    def quantities(self, placement: Placement) -> Floats:
        """What `placement` adds up to, whatever the link."""
        return self._describe(placement.tobytes()).quantities

    def price(self, placement: Placement, link: Link, solution: Solution | None = None) -> Plan:
        """The plan for a valid placement, which `solution` says how it was found."""
        cost = self.cost
        options = self.options
        words = self._describe(placement.tobytes())
        quantities = words.quantities
        seconds = cost.seconds(link)
        times_s = quantities * seconds
        device_s, edge_s, server_s, up_s, down_s, round_trip_s, packing_s = parts = (
            self._parts @ times_s
        ).tolist()
        up_bytes, down_bytes = quantities[cost.sent[0]].tolist()
        step_s = max((cost.pipeline @ times_s).tolist())
        total_s = math.fsum(parts)
        # A client waits for each step before the next, and for a server that others keep busy.
        in_a_row_s = max(total_s, step_s)
        return Plan(
            model=self.device.model,
            mode=self.device.mode,
            cut=words.cut,
            status="priced" if solution is None else solution.status,
            gap=None if solution is None else solution.gap,
            total_s=total_s,
            device_s=device_s,
            up_s=up_s,
            edge_s=edge_s,
            server_s=server_s,
            down_s=down_s,
            round_trip_s=round_trip_s,
            packing_s=packing_s,
            step_s=step_s,
            epoch_s=self.steps_per_epoch and self.steps_per_epoch * in_a_row_s,
            energy_j=None if options.compute_w is None else float(cost.joules(link) @ quantities),
            up_bytes=int(up_bytes),
            down_bytes=int(down_bytes),
            device_memory_bytes=words.device_memory_bytes,
            baselines=self._baselines(link, seconds),
            crossing=words.crossing,
            device_nodes=words.device_nodes,
            stages=words.stages,
            sources=dict(self._sources),
            link=link,
            options=options,
            violations=(*words.violations, *self.rules.exceeded(quantities, link)),
            notes=words.notes,
        )

    def unsplit(self, link: Link) -> list[Plan | None]:
        """All on the device and all on the server, where measured, with what each violates."""
        plain, placements = self._unsplit
        return [
            None if own is None else replace(plain.price(own, link), violations=violations)
            for own, violations in zip(placements, self._unsplit_violations(link), strict=True)
        ]

    def _baselines(self, link: Link, seconds: Floats) -> Baselines:
        device_s, server_s = (
            None if own is None else float(seconds @ own) for own in self.unsplit_quantities
        )
        pairs = zip(_ENDS, self._unsplit_violations(link), strict=True)
        return Baselines(device_s, server_s, tuple(machine for machine, broken in pairs if broken))

    def _unsplit_violations(self, link: Link) -> list[tuple[str, ...]]:
        return [
            () if own is None else (*broken, *self.rules.exceeded(own, link))
            for own, broken in zip(self.unsplit_quantities, self._unsplit_broken, strict=True)
        ]

    @cached_property
    def _unsplit_broken(self) -> list[list[str]]:
        return [[] if own is None else self.rules.broken(own) for own in self._unsplit[1]]

    @cached_property
    def _unsplit(self) -> tuple["Problem", list[Placement | None]]:
        """Their placements, and the problem that prices them: one call is enough, even for a U."""
        plain = self.varied(private=()) if self.cost.returns else self
        cost = plain.cost
        ends = (0, self.cost.hops)
        return plain, [cost.uniform(end) if cost.measured[end].all() else None for end in ends]

    @cached_property
    def unsplit_quantities(self) -> list[Floats | None]:
        """What all on the device and all on the server add up to, where measured."""
        plain, placements = self._unsplit
        return [None if own is None else plain.cost.quantities(own) for own in placements]

    @cached_property
    def _parts(self) -> Floats:
        """Rows that add the quantities' times up into a plan's parts."""
        cost = self.cost
        device, edge, server = np.split(cost.compute, [1, -1])
        groups = (
            device,
            edge,
            server,
            cost.sent[:, UP],
            cost.sent[:, DOWN],
            cost.trips,
            cost.packing,
        )
        return np.array(
            [np.bincount(g, minlength=cost.quantity_count) for g in groups], dtype=float
        )

    def _describe_uncached(self, key: bytes) -> Description:
        return describe(self.rules, np.frombuffer(key, dtype=np.int8))


class _Same:
    """A key that equals only itself: comparing whole profiles would take longer than a plan."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


@lru_cache(maxsize=8)
def _remembered(device: _Same, server: _Same, edge: _Same, options: Options) -> Problem:
    return Problem(device.value, server.value, edge.value, options)
