"""One profile as tables: each node, its memory, and each cut point."""

from collections.abc import Iterable

import numpy as np

from partitioner.core.cuts import Cuts
from partitioner.core.profile import Profile
from partitioner.core.tabular import Row
from partitioner.planning import MemoryModel
from partitioner.reporting.table import Column, Table


def node_table(profile: Profile) -> Table:
    """Times and sizes for each node."""
    rows = profile.rows()
    samples = _samples_s(profile)
    for row, spread_s in zip(rows, _spread_s(samples), strict=True):
        measured = row["forward_s"] is not None
        row["ratio"] = row["backward_s"] / row["forward_s"] if row["forward_s"] else None
        row["spread_s"] = spread_s if measured else None
    columns = [
        Column("node", "Node"),
        Column("kind", "Kind"),
        Column("forward_s", "Forward", "seconds"),
    ]
    if profile.mode == "training":
        columns += [
            Column("backward_s", "Backward", "seconds"),
            Column("update_s", "Update", "seconds"),
            Column("ratio", "Bwd/fwd", "factor"),
        ]
    columns += [
        Column("spread_s", "Spread", "seconds"),
        Column("first_s", "First run", "seconds"),
        Column("output_bytes", "Output", "bytes"),
        Column("parameter_bytes", "Weights", "bytes"),
    ]
    return Table("Each node, in one step", _filled(columns, rows), rows)


def batch_table(profile: Profile) -> Table:
    """One step at each batch size that was measured."""
    rows: list[Row] = []
    for size in profile.batch_sizes:
        own = profile.at_batch(size)
        row = {"batch_size": size, "step_s": own.total_s, "sample_s": own.total_s / size}
        rows.append(row | {"spread": own.quality and own.quality.spread})
    columns = [
        Column("batch_size", "Batch"),
        Column("step_s", "Step", "seconds"),
        Column("sample_s", "For each sample", "seconds"),
        Column("spread", "Spread", "share"),
    ]
    return Table("Each batch size", _filled(columns, rows), rows)


def memory_table(profile: Profile) -> Table:
    """The memory that each node owns. Each storage counts once, at the node that first has it."""
    titles = {
        "parameter": "Weights, buffers",
        "gradient": "Gradients",
        "optimizer": "Optimizer",
        "saved": "Saved",
        "live": "Other live",
    }
    rows: list[Row] = [
        {"node": node.name} | {f"{kind}_bytes": 0 for kind in titles}
        for node in profile.graph.nodes
    ]
    for block in profile.memory.blocks if profile.memory else ():
        rows[block.nodes[0]][f"{block.kind}_bytes"] += block.size_bytes
    sizes = (Column(f"{kind}_bytes", title, "bytes") for kind, title in titles.items())
    return Table("Tensor memory of each node", [Column("node", "Node"), *sizes], rows)


def cut_table(profile: Profile, *, tails: bool = False) -> Table:
    """What the head costs, sends and needs at each cut point; with `tails`, their memory too."""
    graph = profile.graph
    samples = _samples_s(profile)
    rows: list[Row] = []
    cuts = []
    added_samples_s = []
    head_s = 0.0
    leaving = Cuts(graph).leaving_each_cut_point()
    for (name, added), crossed in zip(graph.cut_points, leaving, strict=True):
        timings = [timing for node in added if (timing := profile.timings[node])]
        if len(timings) < len(added):
            break
        head_s += sum(timing.in_head_s for timing in timings)
        added_samples_s.append(samples[list(added)].sum(axis=0))
        cuts.append((added, crossed))
        rows.append({"cut": name, "head_s": head_s})
        if graph.complete:
            rows[-1]["crossing_bytes"] = sum(graph.tensors[t].size_bytes for t in crossed)
            rows[-1]["crossing"] = ", ".join(graph.tensors[t].name for t in crossed)
    figures: dict[str, Iterable[float | None]] = {}
    if rows:
        figures["spread_s"] = _spread_s(np.cumsum(added_samples_s, axis=0))
    if profile.memory:
        memory = MemoryModel(graph, profile.memory, training=profile.mode == "training")
        figures["head_memory_bytes"] = memory.peaks_bytes(cuts)
        if tails and graph.complete:
            figures["tail_memory_bytes"] = memory.peaks_bytes(cuts, of_tail=True)
    for key, values in figures.items():
        for row, value in zip(rows, values, strict=True):
            row[key] = value
    columns = [
        Column("cut", "Cut after"),
        Column("head_s", "Cumulative", "seconds"),
        Column("spread_s", "Spread", "seconds"),
        Column("head_memory_bytes", "Peak memory", "bytes"),
        Column("tail_memory_bytes", "Tail's peak", "bytes"),
        Column("crossing_bytes", "Crosses", "bytes"),
        Column("crossing", "Tensors"),
    ]
    return Table("The head at each cut point", columns[:2] + _filled(columns[2:], rows), rows)


def _samples_s(profile: Profile) -> np.ndarray:
    """Each node's total in each sampled step; zeros for a node that was not measured."""
    count = max(len(timing.forward_samples_s) for timing in profile.timings if timing)
    return np.array([timing.samples_s if timing else [0.0] * count for timing in profile.timings])


def _spread_s(samples: np.ndarray) -> list[float | None]:
    """Each row's interquartile range."""
    if samples.shape[1] < 2:
        return [None] * len(samples)
    return list(np.subtract(*np.percentile(samples, [75, 25], axis=1)).tolist())


def _filled(columns: list[Column], rows: list[Row]) -> list[Column]:
    return [c for c in columns if any(row.get(c.key) not in (None, "") for row in rows)]
