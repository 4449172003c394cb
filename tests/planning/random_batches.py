"""Random profiles of several batch sizes, and their steps in micro-batches, by the definition."""

from functools import partial

from msgspec.structs import replace

from partitioner.core.memory import Memory
from partitioner.core.profile import Method, Timing, combine
from partitioner.core.schedule import finish_s
from tests.planning.memory_simulation import peak_bytes
from tests.planning.random_problems import (
    every_cut,
    labels_are_private,
    log_uniform,
    node_s,
    packing_s,
    random_memory,
    random_profiles,
)


def profiles_of_sizes(rng, sizes, *, own_size=None, **options):
    """A device's and a server's. Each time and size has a fixed part, and one for each sample."""
    pair = random_profiles(rng, 2, **options)
    graph = pair[0].graph
    training = pair[0].mode == "training"
    has_batch = [tensor.producer is None or rng.random() < 0.85 for tensor in graph.tensors]
    memory = random_memory(rng, graph, training)
    kinds = [rng.choice(["live", "gradient" if training else "parameter"]) for _ in memory.blocks]

    def graph_at(size):
        shapes = [
            (size if own else 1, t.size_bytes)
            for t, own in zip(graph.tensors, has_batch, strict=True)
        ]
        tensors = [
            replace(tensor, shape=shape, size_bytes=shape[0] * shape[1], dtype="uint8")
            for tensor, shape in zip(graph.tensors, shapes, strict=True)
        ]
        return replace(graph, tensors=tuple(tensors))

    def memory_at(size):
        blocks = [
            replace(block, kind=kind, size_bytes=block.size_bytes * (size if kind == "live" else 1))
            for block, kind in zip(memory.blocks, kinds, strict=True)
        ]
        working_bytes = tuple(size * own for own in memory.working_bytes)
        return Memory(tuple(blocks), working_bytes, memory.released)

    def timing_at(timing, size, fixed, accumulate_s):
        if timing is None:
            return None
        growth = fixed + size
        own = Timing(timing.forward_s * growth, timing.backward_s * growth, timing.update_s)
        if timing.head_s:
            own = replace(own, head_s=own.total_s * 1.1, tail_s=own.total_s * 0.8)
        return replace(own, accumulate_s=accumulate_s)

    combined = []
    for profile in pair:
        is_timed = training and rng.random() < 0.8
        extras = [
            (log_uniform(rng, 0.02, 2), t.update_s * rng.random() if t and is_timed else None)
            for t in profile.timings
        ]
        each = [
            replace(
                profile,
                source="measured",
                method=Method("2027-01-01", "fake", "uint8", size, None, None, 0, 0, 0),
                graph=graph_at(size),
                timings=tuple(
                    timing_at(t, size, *extra)
                    for t, extra in zip(profile.timings, extras, strict=True)
                ),
                memory=memory_at(size),
                is_divisible=True,
            )
            for size in sizes
        ]
        combined.append(combine(each, own_size or sizes[-1]))
    return combined


def every_overlapped_cut(pair, link, size, count, *, clients=1, coded=None, **rules):
    """The cuts of `every_cut` for the whole batch, with the figures of `count` micro-batches.

    `coded` is as there, for one micro-batch.
    """
    whole = [profile.at_batch(size) for profile in pair]
    parts = [profile.at_batch(size // count) for profile in pair]
    is_u_shaped = labels_are_private(whole[0].graph, rules.get("private", ()))
    for cut in every_cut(whole, [link], **rules):
        durations_s = leg_durations_s(parts, link, cut["stages"], count, is_u_shaped, coded or {})
        latency = finish_s(durations_s, link.rtt_s if any(cut["where"]) else 0.0)
        device, up, server, down = (sum(sum(own[k::4]) for own in durations_s) for k in range(4))
        waits = whole[0].graph.states and whole[0].mode == "inference"
        throughput = max(device, up, clients * server, down, latency if waits else 0)
        peak = cut["peak_bytes"]
        if count > 1:
            peak = partial(peak_bytes, with_gradients_kept(whole[0]), *peak.args[1:])
        yield cut | {"latency": latency, "throughput": throughput, "peak_bytes": peak}


def with_gradients_kept(profile):
    memory = profile.memory
    blocks = [replace(own, first=0) if own.kind == "gradient" else own for own in memory.blocks]
    return replace(profile, memory=replace(memory, blocks=tuple(blocks)))


def leg_durations_s(parts, link, stages, count, is_u_shaped, coded):
    """`[micro_batch][leg]`. Machines have the even legs, starting with the device."""
    graph = parts[0].graph
    leg_count = 9 if is_u_shaped else 5
    durations_s = [[0.0] * leg_count for _ in range(count)]

    def spend(leg, time_s, micro_batches=slice(None)):
        for own in durations_s[micro_batches]:
            own[leg] += time_s

    def send(leg, tensor, part):
        sender, receiver = (0, 1) if leg in (1, 5) else (1, 0)
        size_bytes = tensor.size_bytes
        if leg in (1, leg_count - 2) and (tensor.name, part) in coded and is_up:
            size_bytes, encode_s, decode_s = coded[tensor.name, part]
            spend(leg - 1, encode_s[sender])
            spend(leg + 1, decode_s[receiver])
        spend(leg - 1, packing_s(parts[sender], "send_s", size_bytes))
        spend(leg, 8 * size_bytes / (link.downlink_bps if sender else link.uplink_bps))
        spend(leg + 1, packing_s(parts[receiver], "receive_s", size_bytes))

    legs_of_stage = [(0, 8), (2, 6), (4, 4)] if is_u_shaped else [(0, 4), (2, 2)]
    for node, stage in enumerate(stages):
        timing = parts[stage % 2].timings[node]
        factor = node_s(timing, stage != 1) / timing.total_s
        forward, backward = legs_of_stage[stage]
        spend(forward, factor * timing.forward_s)
        spend(backward, factor * timing.backward_s)
        adding_s = timing.update_s / 3 if timing.accumulate_s is None else timing.accumulate_s
        spend(backward, adding_s, slice(1, None))
        spend(legs_of_stage[stage % 2][1], factor * timing.update_s, slice(-1, None))

    results = {*graph.outputs, *(tensor for state in graph.states for tensor in state.writes)}
    for index, tensor in enumerate(graph.tensors):
        is_up = tensor.producer is None or stages[tensor.producer] != 1
        readers = {stages[node] % 2 for node in graph.consumers[index]}
        if is_up and 1 in readers:
            send(1, tensor, "value")
            if tensor.needs_gradient:
                send(leg_count - 2, tensor, "gradient")
        if not is_up and (0 in readers or index in results):
            send(3, tensor, "value")
            if tensor.needs_gradient and is_u_shaped:
                send(5, tensor, "gradient")
    for leg in range(1, leg_count, 2) if 1 in stages else ():
        for end in (leg - 1, leg + 1):
            wire = parts[end // 2 % 2].wire
            spend(end, wire.call_s / 2 if wire else 0.0)
    return durations_s
