"""Made-up calibrations, and every way to run a model with one, from the definition alone."""

import random
import statistics
from dataclasses import dataclass

from msgspec.structs import replace

import partitioner as pt
from partitioner.core.calibration import Basis, Calibration, Change, Choice, CodedTensor, Sending
from partitioner.core.profile import CodecTime, Machine
from tests.planning.random_problems import (
    every_cut,
    labels_are_private,
    log_uniform,
    nodes_that_see_label_gradients,
    random_link,
    random_profiles,
    random_wire,
)

TIMED_FAMILIES = ("step", "jpeg", "unbiased")


def calibration_of(graph, mode, choices, **fields):
    defaults = {
        "model": "m",
        "date": "2027-01-01",
        "basis": Basis("answers", 5000, 5000, 5000, ()),
        "batch_size": 1,
        "machine": Machine("cpu", "some", None, 1, 1, "Linux", {}, {}),
        "step_s": 1.0,
        "codec_times": {},
        "digest": "",
    }
    return Calibration(graph=graph, mode=mode, choices=tuple(choices), **defaults | fields)


def sending(codec, size_bytes, encode_s=0.0, decode_s=0.0):
    return Sending(codec, size_bytes, size_bytes, size_bytes, encode_s, decode_s)


def change(bound):
    return Change(bound / 2, 0.0, 2 * bound, bound)


def head_of(graph, cut):
    head = set(range(0 if cut == "input" else graph.index[cut] + 1))
    for _ in graph.nodes:
        head = head.union(*(graph.predecessors[node] for node in head))
        head = head.union(*(tie.nodes for tie in graph.ties if head & set(tie.nodes)))
    return head


def random_codec_times(rng):
    return {
        family: CodecTime(log_uniform(rng, 1e-4, 1e-3), log_uniform(rng, 1e-4, 1e-3))
        for family in TIMED_FAMILIES
    }


def random_choices(rng, graph):
    def random_sending(codec, tensor):
        size_bytes = 1 + tensor.size_bytes * log_uniform(rng, 0.003, 1.2)
        return sending(codec, size_bytes, *(log_uniform(rng, 1e-4, 0.05) for _ in "ed"))

    level = 0
    for cut in ["input", *(node.name for node in graph.nodes if rng.random() < 0.6)]:
        head = head_of(graph, cut)
        crossing = [
            tensor
            for tensor, readers in zip(graph.tensors, graph.consumers, strict=True)
            if tensor.producer in {None, *head} and set(readers) - head and not tensor.is_label
        ]
        for _ in range(rng.randint(1, 3) if crossing else 0):
            level += 1
            codec = f"{rng.choice(['step', 'jpeg', 'mine'])}:{level}"
            tensors = []
            for tensor in rng.sample(crossing, rng.choice([len(crossing), 1])):
                gradient = None
                if tensor.needs_gradient and rng.random() < 0.8:
                    gradient = random_sending("unbiased:1", tensor)
                tensors.append(CodedTensor(tensor.name, random_sending(codec, tensor), gradient))
            bound = rng.choice([0.0, 0.01, rng.uniform(0, 0.01), rng.uniform(0, 0.04)])
            yield Choice(cut, tuple(tensors), change(bound))


@dataclass
class Case:
    """`shared` are the options that the oracle takes too. The profiles have a batch of 1."""

    rng: random.Random
    profiles: list
    links: list
    calibration: Calibration
    shared: dict
    max_change: float

    def planner(self, **options):
        if len(self.profiles) == 3:
            options |= {"edge": self.profiles[1], "edge_link": self.links[1]}
        options = {"max_change": self.max_change, "batch_size": 1, **self.shared} | options
        options |= {"compute_power": 4, "idle_power": 1, "calibration": self.calibration}
        return pt.Planner(self.profiles[0], self.profiles[-1], **options)

    def where(self, plan):
        machines = ["device", "server"] if len(self.profiles) == 2 else ["device", "edge", "server"]
        found = {n: machines.index(stage.machine) for stage in plan.stages for n in stage.nodes}
        return tuple(found[node.name] for node in self.profiles[0].graph.nodes)

    def way_of(self, plan, ways):
        (way,) = (
            w for w in ways if (w["where"], w["choice"]) == (self.where(plan), plan.compression)
        )
        return way

    def ways(self, link=None, *, at_any_change=False, **shared):
        """The figures of `every_cut` for each allowed cut and choice, with `choice` and `bound`."""
        links = [link or self.links[0], *self.links[1:]]
        shared = self.shared | shared | {"powers": (4, 1)}
        plain = every_cut(self.profiles, links, **shared)
        ways = [cut | {"choice": None, "bound": 0.0} for cut in plain]
        for choice in self.calibration.choices:
            if choice.change.bound > self.max_change and not at_any_change:
                continue
            coded = self.coded(choice)
            for where in self._placements(choice.cut, shared["private"]):
                for cut in every_cut(self.profiles, links, only=where, coded=coded, **shared):
                    if cut["went_up"] >= {tensor.tensor for tensor in choice.tensors}:
                        ways.append(cut | {"choice": choice, "bound": choice.change.bound})
        return ways

    def coded(self, choice):
        coded = {}
        for tensor in choice.tensors:
            for part in ("value", "gradient"):
                if own := getattr(tensor, part):
                    size_bytes = round(own.size_bytes / self.calibration.batch_size)
                    times_s = (
                        [self._time_s(profile, own, side) for profile in self.profiles]
                        for side in ("encode_s", "decode_s")
                    )
                    coded[tensor.tensor, part] = (size_bytes, *times_s)
        return coded

    def _time_s(self, profile, sent, side):
        ratios = {
            (family, own): getattr(profile.wire.codec_times[family], own) / getattr(times, own)
            for family, times in self.calibration.codec_times.items()
            for own in ("encode_s", "decode_s")
        }
        ratio = ratios.get((sent.codec.split(":")[0], side), statistics.median(ratios.values()))
        return ratio * getattr(sent, side) / self.calibration.batch_size

    def _placements(self, cut, private):
        graph = self.profiles[0].graph
        last_stage = set()
        if labels_are_private(graph, private):
            last_stage = nodes_that_see_label_gradients(graph, len(graph.nodes) - 1)
            for node, earlier in enumerate(graph.predecessors):
                if earlier & last_stage:
                    last_stage.add(node)
        at_home = head_of(graph, cut) | last_stage
        for far in range(1, len(self.profiles)):
            yield tuple(0 if node in at_home else far for node in range(len(graph.nodes)))


def random_case(seed, machines=2, *, u_shape=False, has_rules=False, most_nodes=6):
    rng = random.Random(seed)
    profiles = random_profiles(rng, machines, training=u_shape or None, most_nodes=most_nodes)
    graph = profiles[0].graph
    shared = {"private": ["labels"] if u_shape else []}
    if has_rules and rng.random() < 0.3:
        shared["private"].append("in0")
    if has_rules and rng.random() < 0.3:
        sides = ["device", "server", "edge"][:machines]
        shared["pin"] = {rng.choice(graph.nodes).name: rng.choice(sides)}
    if labels_are_private(graph, shared["private"]):
        # With ties, a U has no one smallest last stage.
        graph = replace(graph, ties=())
    profiles = [
        replace(
            profile,
            graph=graph,
            wire=replace(random_wire(rng).scaled(0.1), codec_times=random_codec_times(rng)),
        ).scaled(rng.choice([1, 1, 5]))
        for profile in profiles
    ]
    batch_size = rng.choice([1, 1, 4])
    tensors = tuple(replace(t, size_bytes=batch_size * t.size_bytes) for t in graph.tensors)
    measured = replace(graph, tensors=tensors)
    calibration = calibration_of(
        measured,
        profiles[0].mode,
        random_choices(rng, measured),
        batch_size=batch_size,
        codec_times=random_codec_times(rng),
    )
    links = [random_link(rng) for _ in profiles[1:]]
    links[0] = links[0].at(log_uniform(rng, 1e5, 1e8))
    return Case(rng, profiles, links, calibration, shared, rng.choice([0, 0.005, 0.01, 0.01, 0.03]))
