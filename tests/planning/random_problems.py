"""Random graphs, and their best cuts by brute force, written from the definition alone."""

import itertools
import math
from functools import partial

from partitioner.core.graph import Graph, Node, State, Tensor, Tie
from partitioner.core.link import Link, Radio
from partitioner.core.memory import Block, Memory
from partitioner.core.profile import Packing, Profile, Timing, WireCost
from tests.planning.memory_simulation import peak_bytes


def log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def random_graph(rng, training, most_nodes, wide):
    def size():
        return int(log_uniform(rng, 1, 1e10) if wide else log_uniform(rng, 1e4, 1e6))

    tensors = [Tensor(f"in{i}", size()) for i in range(rng.randint(1, 3))]
    nodes, count = [], rng.randint(2, most_nodes)
    for index in range(count):
        is_loss = training and index == count - 1
        recent = range(max(0, len(tensors) - 5), len(tensors))
        inputs = rng.sample(recent, min(len(recent), rng.choice([0, 1, 1, 1, 2, 3]) or is_loss))
        if is_loss:
            inputs.append(len(tensors))
            labels_bytes = tensors[0].size_bytes if rng.random() < 0.2 else size()
            tensors.append(Tensor("labels", labels_bytes))
        after = (rng.randrange(index),) if index and rng.random() < 0.1 else ()
        weights = size() if rng.random() < 0.6 and not is_loss else 0
        name = "loss" if is_loss else f"n{index}"
        kind = rng.choice(["", "Linear", "LayerNorm"])
        mixes = rng.choice([None, None, False, bool(weights)])
        nodes.append(Node(name, kind, name, tuple(inputs), after, weights, bool(weights), mixes))
        for k in range(rng.choice([1, 1, 1, 2])):
            tensors.append(Tensor(f"{name}[{k}]", size(), index, training and rng.random() < 0.8))
    outputs = () if training else {len(tensors) - 1, rng.randrange(len(tensors))}
    ties = [
        Tie(tuple(sorted(rng.sample(range(count), 2))), "are tied", rng.random() < 0.5)
        for _ in range(rng.random() < 0.3)
    ]
    states = []
    if rng.random() < 0.4:
        reads = (1,) if tensors[1].name == "in1" else ()
        writes = tuple(rng.sample(range(len(tensors)), 2))
        states.append(State("kept", "attribute", reads=reads, writes=writes))
    return Graph(tuple(nodes), tuple(tensors), tuple(outputs), tuple(ties), states=tuple(states))


def random_wire(rng):
    sizes_bytes = (30_000, 100_000, 400_000)
    send_s, receive_s = (tuple(log_uniform(rng, 1e-3, 0.2) for _ in sizes_bytes) for _ in range(2))
    return WireCost(log_uniform(rng, 1e-3, 0.1), {"fp32": Packing(sizes_bytes, send_s, receive_s)})


def random_memory(rng, graph, training):
    moments = range(len(graph.nodes) * (3 if training else 1))
    blocks = []
    for _ in range(2 * len(graph.nodes)):
        first, last = sorted(rng.choices(moments, k=2))
        holders = tuple(rng.sample(range(len(graph.nodes)), rng.choice([1, 2])))
        blocks.append(Block("live", rng.randrange(10**6), first, last, holders))
    working_bytes = tuple(rng.randrange(10**6) for _ in moments)
    return Memory(tuple(blocks), working_bytes, tuple(rng.choices(moments, k=len(graph.tensors))))


def random_profiles(rng, machines, *, training=None, most_nodes=8):
    training = rng.random() < 0.5 if training is None else training
    wide = rng.random() < 0.5
    graph = random_graph(rng, training, most_nodes, wide)

    is_corrected = rng.random() < 0.5
    has_wire = rng.random() < 0.5
    memory = random_memory(rng, graph, training) if rng.random() < 0.5 else None

    def timing(position):
        if position == 0 and rng.random() < 0.03:
            return None
        low, high = (1e-6, 3600) if wide else (0.01 / 4**position, 0.5 / 3**position)
        phases_s = [log_uniform(rng, low, high) for _ in range(3 if training else 1)]
        if not is_corrected:
            return Timing(*phases_s)
        head_s, tail_s = (sum(phases_s) * rng.uniform(0.5, 2) for _ in range(2))
        return Timing(*phases_s, head_s=head_s, tail_s=tail_s)

    mode = "training" if training else "inference"
    return [
        Profile(
            model="random",
            mode=mode,
            source="imported",
            graph=graph,
            timings=(Timing(0.01 / 2**position), *(timing(position) for _ in graph.nodes[1:])),
            wire=random_wire(rng) if has_wire and rng.random() < 0.8 else None,
            memory=memory,
        )
        for position in range(machines)
    ]


def random_link(rng):
    radio = Radio(rng.uniform(0, 500), rng.uniform(0, 100), rng.uniform(0, 1500))
    rates = log_uniform(rng, 1e5, 1e9), log_uniform(rng, 1e5, 1e9)
    return Link(*rates, rng.choice([0, 0.03]), radio=radio)


def mixes(node):
    if node.mixes is None:
        return node.has_parameters and node.kind != "LayerNorm"
    return node.mixes


def labels_are_private(graph, names):
    sizes = {tensor.name: tensor.size_bytes for tensor in graph.inputs}
    return "labels" in sizes and any(sizes[name] == sizes["labels"] for name in names)


def private_tensors(graph, names):
    private = {i for i, t in enumerate(graph.tensors) if t.name in names}
    for _call in range(2):
        for index, tensor in enumerate(graph.tensors):
            node = None if tensor.producer is None else graph.nodes[tensor.producer]
            if node and not mixes(node) and private & set(node.inputs):
                private.add(index)
        for state in graph.states:
            if private & set(state.writes):
                private.update(state.reads)
    return private


def nodes_that_see_label_gradients(graph, node):
    found = {node}
    if not mixes(graph.nodes[node]):
        for tensor in (graph.tensors[t] for t in graph.nodes[node].inputs):
            if tensor.needs_gradient:
                found |= nodes_that_see_label_gradients(graph, tensor.producer)
    return found


def node_s(timing, is_on_device):
    corrected_s = timing.head_s if is_on_device else timing.tail_s
    return corrected_s or timing.forward_s + timing.backward_s + timing.update_s


def packing_s(profile, side, size_bytes):
    """Straight lines between the sizes that were timed, level below them, in proportion above."""
    if profile.wire is None:
        return 0.0
    packing = profile.wire.packing["fp32"]
    points = list(zip(packing.sizes_bytes, getattr(packing, side), strict=True))
    for (small, small_s), (large, large_s) in itertools.pairwise(points):
        if size_bytes <= large:
            return small_s + (large_s - small_s) * max(0, size_bytes - small) / (large - small)
    return large_s * size_bytes / large


def every_cut(
    profiles, links, *, private=(), pin=None, clients=1, powers=(0, 0), only=None, coded=None
):
    """One dict of figures for each valid assignment of nodes to stages, or `only` to machines.

    `coded` has, by a tensor's name and "value" or "gradient", the bytes that it is sent in, and
    each machine's time to encode and to decode it.
    """
    graph = profiles[0].graph
    u_shape = labels_are_private(graph, private)
    if u_shape:
        private = [*private, "labels"]
    results = {*graph.outputs, *(tensor for state in graph.states for tensor in state.writes)}
    machine_of = [*range(len(profiles)), *[0] * u_shape]
    names = ["device", "server"] if len(profiles) == 2 else ["device", "edge", "server"]
    secret = private_tensors(graph, private)
    at_home = nodes_that_see_label_gradients(graph, len(graph.nodes) - 1) if u_shape else ()
    seen = set()
    open_to = [
        [stage for stage, machine in enumerate(machine_of) if not only or only[n] == machine]
        for n in range(len(graph.nodes))
    ]
    for stages in itertools.product(*open_to):
        if any(stages[p] > stages[n] for n, ps in enumerate(graph.predecessors) for p in ps):
            continue
        where = tuple(machine_of[stage] for stage in stages)
        if (
            where in seen
            or any(
                len({(stages if t.same_stage else where)[n] for n in t.nodes}) > 1
                for t in graph.ties
            )
            or any(profiles[m].timings[n] is None for n, m in enumerate(where))
            or any(names[where[graph.index[n]]] != m for n, m in (pin or {}).items())
            or any(where[n] for n in at_home)
            or any(where[n] for t in secret for n in graph.consumers[t])
        ):
            continue
        seen.add(where)
        work = [
            sum(node_s(p.timings[n], m == 0) for n, own in enumerate(where) if own == m)
            for m, p in enumerate(profiles)
        ]
        counts = [0] * (2 * len(links))
        # Each message's sender, receiver and size, and the tensors that pass the device's link.
        messages = []
        went_up, came_down = set(), set()
        for index, tensor in enumerate(graph.tensors):
            source = 0 if tensor.producer is None else where[tensor.producer]
            targets = [source] + [where[n] for n in graph.consumers[index]]
            if index in results:
                targets.append(0)
            sizes = {"value": tensor.size_bytes, "gradient": tensor.size_bytes}
            ends = {"value": (source, max(targets)), "gradient": (max(targets), source)}
            for part in ["value", "gradient"] if tensor.needs_gradient else ["value"]:
                if coded and (tensor.name, part) in coded:
                    sizes[part], encode_s, decode_s = coded[tensor.name, part]
                    sender, receiver = ends[part]
                    work[sender] += encode_s[sender]
                    work[receiver] += decode_s[receiver]
            for hop in range(source, max(targets)):
                messages.append((hop, hop + 1, sizes["value"]))
                if tensor.needs_gradient:
                    messages.append((hop + 1, hop, sizes["gradient"]))
                counts[hop] += tensor.name != "labels"
            for hop in range(min(targets), source):
                messages.append((hop + 1, hop, tensor.size_bytes))
                if u_shape and tensor.needs_gradient:
                    messages.append((hop, hop + 1, tensor.size_bytes))
                if u_shape:
                    counts[-1 - hop] += 1
            if source == 0 < max(targets):
                went_up.add(index)
            if source > 0 == min(targets):
                came_down.add(index)
        up, down = [0.0] * len(links), [0.0] * len(links)
        for sender, receiver, size_bytes in messages:
            work[sender] += packing_s(profiles[sender], "send_s", size_bytes)
            work[receiver] += packing_s(profiles[receiver], "receive_s", size_bytes)
            if sender < receiver:
                up[sender] += 8 * size_bytes / links[sender].uplink_bps
            else:
                down[receiver] += 8 * size_bytes / links[receiver].downlink_bps
        trips = 0.0
        for hop, _call in itertools.product(range(max(where)), range(2 if u_shape else 1)):
            trips += links[hop].rtt_s
            for end in (hop, hop + 1):
                work[end] += profiles[end].wire.call_s if profiles[end].wire else 0.0
        waiting = sum(work[1:] + up[1:] + down[1:]) + trips
        # Every client's step passes through the one edge, its one link onward, and the one server.
        shared = [clients * s for s in work[1:] + up[1:] + down[1:]]
        radio, link = links[0].radio, links[0]
        latency = work[0] + up[0] + down[0] + waiting
        if graph.states and profiles[0].mode == "inference":
            shared.append(latency)
        yield {
            "where": where,
            "stages": stages,
            "latency": latency,
            "throughput": max(work[0], up[0], down[0], *shared),
            "energy": powers[0] * work[0]
            + up[0] * (radio.alpha_up * link.uplink_bps / 1e6 + radio.beta) / 1e3
            + down[0] * (radio.alpha_down * link.downlink_bps / 1e6 + radio.beta) / 1e3
            + powers[1] * waiting,
            "tensors": max(counts),
            "went_up": {graph.tensors[tensor].name for tensor in went_up},
            "peak_bytes": partial(
                peak_bytes, profiles[0], where, went_up, came_down, results, u_shape
            ),
            "device_s": work[0],
            "up_bits": up[0] * link.uplink_bps,
            "wait_s": waiting,
            "down_bits": down[0] * link.downlink_bps,
        }
