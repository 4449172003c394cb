"""Profiles and options, ready to be asked about any link."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from msgspec.structs import replace

from partitioner.core.calibration import Calibration
from partitioner.core.cuts import heads_at
from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link
from partitioner.core.options import AUTO, MachineName, Options
from partitioner.core.plan import Baselines, Plan, Plans
from partitioner.planning.baselines import Rivals, Unsplit
from partitioner.planning.batches import Batches
from partitioner.planning.blame import why_infeasible
from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import CostModel, Floats, Placement
from partitioner.planning.descriptions import Description, describe, describe_compressed
from partitioner.planning.epochs import steps_per_epoch
from partitioner.planning.overlap import OverlapModel
from partitioner.planning.solvers.question import Candidate, Solution
from partitioner.planning.solvers.search import Search

# Each plan lists every node, so a list of them grows with the square of the graph.
MAX_CUT_POINTS = 5000


class Problem:
    """Turns candidates into plans, and keeps whatever does not depend on the link.

    It has one batch size and one count of micro-batches. `device`, `server` and `edge` are the
    profiles at that size.
    """

    def __init__(
        self, batches: Batches, options: Options, calibration: Calibration | None = None
    ) -> None:
        if ("edge" in batches.given) != (options.edge_link is not None):
            raise PartitionerError(
                "Three tiers need both an edge profile and its link to the server."
            )
        assert options.batch_size != AUTO and options.micro_batches != AUTO
        self._batches = batches
        self.batch_size = options.batch_size or batches.own_size()
        profiles = batches.at(self.batch_size)
        self.device = device = profiles["device"]
        self.server = profiles["server"]
        self.edge = profiles.get("edge")
        self.options = options
        if options.micro_batches == 1:
            self.cost = CostModel(profiles, options)
        else:
            parts = batches.parts(self.batch_size, options.micro_batches)
            self.cost = OverlapModel(profiles, options, parts)
        self.rules = Constraints(self.cost)
        self.calibration = calibration
        self.search = Search(self.rules, calibration)
        self.calibrated = self.search.calibrated
        self._overlap_baselines = lru_cache(maxsize=256)(self._overlap_baselines_uncached)
        # With a calibration, both the optimum and each plan's baselines need these.
        self.solve_uncompressed = lru_cache(maxsize=256)(self._solve_uncompressed_uncached)
        self._calibrated_baselines = lru_cache(maxsize=256)(self._calibrated_baselines_uncached)
        self._sources = {machine: p.describe() for machine, p in self.cost.profiles.items()}
        self._device_type = device.real_machine.device if device.real_machine else None
        self._variants = {options: self}
        self._describe = lru_cache(maxsize=256)(self._describe_uncached)
        self.steps_per_epoch = steps_per_epoch(self.cost.profiles.values(), options)

    def varied(self, **changes: Any) -> "Problem":
        """The same profiles, with some fields of `Options` changed."""
        options = replace(self.options, **changes)
        if options not in self._variants:
            variant = Problem(self._batches, options, self.calibration)
            variant._variants = self._variants
            self._variants[options] = variant
        return self._variants[options]

    def solve(self, link: Link) -> Solution:
        """The best placement. If there is none, the error says what is to blame."""
        if solution := self.solve_if_any(link):
            return solution
        raise PartitionerError(why_infeasible(self.search, link))

    def solve_if_any(self, link: Link, at: str | Sequence[str] | None = None) -> Solution | None:
        """The best placement or, with `at`, the best way to send that cut. None if not allowed."""
        if at is not None:
            candidate = self._best_at(self._placement_at(at)[0], link)
            words = self._describe(candidate.key)
            is_over_limits, value = self.rules.rank(words.quantities, link)
            if is_over_limits or words.violations:
                return None
            return Solution(candidate.placement, value, choice=candidate.choice)
        question = self.search.question(link)
        if self.calibrated:
            return self.search.best_beside(self.solve_uncompressed(link), question)
        return self.search.best_uncompressed(question)

    def _solve_uncompressed_uncached(self, link: Link) -> Solution | None:
        return self.search.best_uncompressed(self.search.question(link))

    def best(self, link: Link) -> Plan:
        """The best plan."""
        solution = self.solve(link)
        return self.price(solution.candidate, link, solution)

    def best_if_any(self, link: Link) -> Plan | None:
        """The best plan, or None if no cut is allowed."""
        solution = self.solve_if_any(link)
        return solution and self.price(solution.candidate, link, solution)

    def at(self, names: str | Sequence[str], link: Link) -> Plan:
        """The plan that cuts after each of `names`: one, or one for each boundary of stages.

        With a calibration, it has the best of that cut's codecs, as each of `cut_points` does.
        """
        names = [names] if isinstance(names, str) else list(names)
        placement, notes = self._placement_at(names)
        plan = self.price(self._best_at(placement, link), link)
        if plan.violations:
            raise PartitionerError(
                f"The cut at {' and '.join(names)} {' and '.join(plan.violations)}."
            )
        if self.cost.topology.is_u_shaped:
            return plan
        kinds = ("caveat",) * len(notes) + plan.note_kinds
        return replace(plan, notes=(*notes, *plan.notes), note_kinds=kinds)

    def _placement_at(self, names: str | Sequence[str]) -> tuple[Placement, list[str]]:
        """The placement that the names mean, and a note for each that ties made larger."""
        cost = self.cost
        names = [names] if isinstance(names, str) else list(names)
        most = len(cost.topology.stages) - 1
        if not 1 <= len(names) <= most:
            raise PartitionerError(f"Name at most {most} cut(s), in order.")
        heads, notes = heads_at(cost.graph, names)
        placement = cost.uniform(0 if len(names) > cost.hops else cost.hops)
        for position, head in reversed(list(enumerate(heads))):
            placement[list(head)] = position
        if cost.topology.is_u_shaped and len(names) <= cost.hops:
            placement = self.rules.close_u(cost.uniform(cost.hops), names)
        if not self.rules.is_cut(placement):
            raise PartitionerError(f"The cuts {' and '.join(names)} part nodes that are tied.")
        return placement, notes

    def cut_points(self, link: Link, every: int = 1) -> Plans:
        """All on the server, then each cut point, or one in `every`.

        Those that need a node where it was not measured are left out. An edge gets no nodes.
        """
        cost = self.cost
        plans = {}
        nodes = np.arange(cost.node_count)
        placement = cost.uniform(cost.hops)
        is_u_shaped = cost.topology.is_u_shaped
        points = [(n,) for n in nodes] if is_u_shaped else [p.added for p in cost.graph.cut_points]
        if len(points) > MAX_CUT_POINTS * every:
            raise PartitionerError(
                f"There are {len(points)} cut points, over the limit of {MAX_CUT_POINTS} for "
                "pricing all of them. Use --at or --runners-up."
            )
        for number, added in enumerate([(), *points]):
            placement[list(added)] = 0
            if number % every == 0 or number == len(points):
                whole = self.rules.close_u(placement) if is_u_shaped else placement
                if cost.measured[whole, nodes].all() and whole.tobytes() not in plans:
                    plans[whole.tobytes()] = self.price(self._best_at(whole, link), link)
        return Plans(plans.values())

    def candidates_at(self, placement: Placement) -> list[Candidate]:
        """The placement uncompressed, and with each of its choices that keeps within the budget."""
        coded = self.calibrated.candidates_at(placement) if self.calibrated else []
        return [Candidate(placement), *coded]

    def _best_at(self, placement: Placement, link: Link) -> Candidate:
        if len(candidates := self.candidates_at(placement)) == 1:
            return candidates[0]
        return min(candidates, key=lambda own: self.rules.rank(self.quantities(own), link))

    def candidate_of(self, plan: Plan) -> Candidate:
        """The candidate that `plan` describes."""
        placement = self.cost.uniform(0)
        for stage in plan.stages:
            nodes = [self.cost.graph.index[name] for name in stage.nodes]
            placement[nodes] = self.cost.machines.index(stage.machine)
        for number, own in enumerate(self.calibrated.priced if self.calibrated else ()):
            if own.choice == plan.compression and np.array_equal(own.placement, placement):
                return Candidate(placement, number)
        return Candidate(placement)

    def quantities(self, candidate: Candidate) -> Floats:
        """What `candidate` adds up to, whatever the link."""
        return self._describe(candidate.key).quantities

    def price(
        self,
        candidate: Candidate,
        link: Link,
        solution: Solution | None = None,
        *,
        baselines: Baselines | None = None,
    ) -> Plan:
        """The plan for a valid candidate, which `solution` says how it was found.

        `baselines` take the place of those at `link`.
        """
        cost = self.cost
        options = self.options
        words = self._describe(candidate.key)
        quantities = words.quantities
        seconds = cost.seconds(link)
        times_s = quantities * seconds
        parts_s = (self._parts @ times_s).tolist()
        device_s, edge_s, server_s, up_s, down_s, round_trip_s, packing_s = parts_s
        up_bytes, down_bytes = quantities[cost.sent[0]].tolist()
        total_s = cost.total_s(quantities, link)
        step_s = max((cost.pace(link) @ quantities).tolist())
        overlap_s = max(0.0, math.fsum(parts_s) - total_s) if cost.micro_batches > 1 else 0.0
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
            baselines=baselines or self.baselines(link),
            crossing=words.crossing,
            device_nodes=words.device_nodes,
            stages=words.stages,
            sources=dict(self._sources),
            device_type=self._device_type,
            link=link,
            options=options,
            violations=(*words.violations, *self.rules.exceeded(quantities, link)),
            notes=words.notes,
            note_kinds=words.note_kinds,
            change=words.change,
            compression=words.compression,
            calibrated_on=self.calibration.basis if self.calibration else None,
            fits=words.fits,
            batch_size=self.batch_size,
            micro_batches=cost.micro_batches,
            overlap_s=overlap_s,
        )

    def unsplit_plans(self, link: Link) -> dict[MachineName, Plan]:
        """All on the device and all on the server, where measured, with what each violates.

        Like all baselines, they have no micro-batches.
        """
        if self.sequential is not self:
            return self.sequential.unsplit_plans(link)
        unsplit = self.rivals.unsplit
        return {machine: self._unsplit_plan(own, link) for machine, own in unsplit.items()}

    def uncompressed_plan(self, link: Link) -> Plan | None:
        """The best plan that uses no calibrated codec, or None if none is allowed."""
        solution = self.solve_uncompressed(link)
        return solution and self.price(solution.candidate, link, solution)

    def compressed_input_plan(self, link: Link) -> Plan | None:
        """All on the server, with the input's best codec within the budget, if it has any."""
        if self.sequential is not self:
            return self.sequential.compressed_input_plan(link)
        coded = self.rivals.compressed_input(lambda _: link)
        return coded and self._unsplit_plan(coded, link)

    def _unsplit_plan(self, unsplit: Unsplit, link: Link) -> Plan:
        baselines = self.baselines(link)
        plan = self._without_u.price(unsplit.candidate, link, baselines=baselines)
        return replace(plan, violations=self.rivals.violations(unsplit, link))

    def baselines(self, link: Link) -> Baselines:
        """What every plan at `link` is compared with."""
        if self.cost.micro_batches > 1:
            return self._overlap_baselines(link)
        if self.calibrated:
            return self._calibrated_baselines(link)
        return self.rivals.at(link, self.cost.seconds(link))

    def _overlap_baselines_uncached(self, link: Link) -> Baselines:
        sequential = self.sequential
        if best := sequential.best_if_any(link):
            return replace(best.baselines, sequential_s=best.total_s)
        return sequential.baselines(link)

    @property
    def sequential(self) -> "Problem":
        """The same batch, with no micro-batches."""
        return self.varied(micro_batches=1)

    def _calibrated_baselines_uncached(self, link: Link) -> Baselines:
        solution = self.solve_uncompressed(link)
        uncompressed = self.search.quantities(solution) if solution else None
        return self.rivals.every(link, lambda _: link, uncompressed)

    @cached_property
    def rivals(self) -> Rivals:
        """What the plans are compared with."""
        return Rivals(self.rules, self._without_u.search)

    @property
    def _without_u(self) -> "Problem":
        """What prices an unsplit model, which makes one call to the server where a U makes two."""
        return self.varied(private=()) if self.cost.topology.is_u_shaped else self

    @cached_property
    def _parts(self) -> Floats:
        """Rows that add the quantities' times up into a plan's seven parts."""
        cost = self.cost
        device, edge, server = np.split(cost.compute, [1, -1])
        up, down = cost.sent.T
        parts = (device, edge, server, up, down, cost.trips, cost.packing)
        return np.array([np.bincount(part, minlength=cost.quantity_count) for part in parts], float)

    def _describe_uncached(self, key: bytes | int) -> Description:
        if isinstance(key, bytes):
            return describe(self.rules, np.frombuffer(key, dtype=np.int8), self.calibrated)
        assert self.calibrated
        return describe_compressed(self.rules, self.calibrated, key)
