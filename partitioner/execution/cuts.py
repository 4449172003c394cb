"""Which stage each node of a freshly traced graph belongs to."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from partitioner.core.cuts import Cuts, heads_at
from partitioner.core.errors import PartitionerError, suggest
from partitioner.core.graph import LOSS, Graph, names_labels
from partitioner.core.plan import Plan
from partitioner.core.privacy import private_nodes, tensors_holding
from partitioner.tracing import Program

CutChoice = str | Sequence[str] | Plan
# By the id of a parameter or a buffer, the stages in which it lives.
Homes = dict[int, set[int]]


def stages_at(graph: Graph, at: CutChoice) -> list[list[int]]:
    """The nodes of each stage, for a plan, a node's name, or one name for each boundary."""
    if isinstance(at, Plan):
        return _stages_of_plan(graph, at)
    names = [at] if isinstance(at, str) else at
    if not isinstance(names, Sequence) or not names or not all(isinstance(n, str) for n in names):
        raise PartitionerError(f"Cannot cut at {at!r}. Give a plan, or the name of a node.")
    heads, sentences = heads_at(graph, names)
    for sentence in sentences:
        warnings.warn(sentence, stacklevel=3)
    return _differences(graph, heads)


def same_cut(
    other: Program,
    program: Program,
    stages: list[list[int]],
    at: CutChoice,
    homes: Homes | None = None,
    *,
    trains: bool = False,
) -> list[list[int]] | None:
    """The cut `stages` of `program` in `other`, a trace of another mode or path, or None.

    No weights that train and no buffers that change may go to another stage than their `homes`,
    since each machine has its own. No private input may leave the device. With `trains`,
    weights are trained although neither program does so.
    """
    homes = homes_of_state(program, stages) if homes is None else homes
    trains = trains or program.recording.training or other.recording.training
    changing = {id(other.values[slot].tensor) for slot in other.recording.changed_buffers}
    bound = {tensor: own for tensor, own in homes.items() if trains or tensor in changing}
    for found in _likely_cuts(other, program, stages, bound):
        now = homes_of_state(other, found).items()
        stays_home = all(own <= bound.get(tensor, own) for tensor, own in now)
        if stays_home and not (isinstance(at, Plan) and _leaks(other.graph, found, at)):
            return found
    return None


def no_such_cut(
    graph: Graph, remedy: str, first: Graph | None = None, stages: Sequence[list[int]] = ()
) -> PartitionerError:
    """The error for a call whose graph has nothing like the cut `stages` of the `first` graph."""
    stage_of = (
        {first.nodes[n].name: k for k, own in enumerate(stages) for n in own} if first else {}
    )
    for tie in graph.ties:
        names = (graph.nodes[node].name for node in tie.nodes)
        if not tie.same_stage and len({stage_of[name] for name in names if name in stage_of}) > 1:
            return PartitionerError(
                f"For this call the model has no such cut: {graph.explain(tie)}, and the cut parts "
                f"them. {remedy} in this mode, at a cut that keeps them on one machine."
            )
    return PartitionerError(
        "For this call the model has no such cut: weights or a private input would change sides. "
        f"{remedy} for it. {' '.join(graph.notes[:1])}".strip()
    )


def _likely_cuts(
    other: Program, program: Program, stages: list[list[int]], homes: Homes
) -> Iterator[list[list[int]]]:
    """Valid cuts of `other`, from the most like `stages` to the least.

    A node goes where its namesake was, and a new one follows the node before it. Operations are
    numbered in the order they run, as `add#2`, so on another path only layers may be namesakes.
    """
    graph = other.graph
    last = len(stages) - 1
    by_name = {program.graph.nodes[n].name: k for k, nodes in enumerate(stages) for n in nodes}
    for layers_only, push_later in itertools.product((False, True), repeat=2):
        stage_of: list[int] = []
        stage = 0
        for index, node in enumerate(graph.nodes):
            if not layers_only or node.name.partition("#")[0] in (node.module, LOSS):
                stage = by_name.get(node.name, stage)
            for own in (homes.get(id(tensor)) for tensor in other.state(index)):
                if own and stage not in own:
                    stage = min(own)
            earlier = (stage_of[n] for n in graph.predecessors[index] if push_later)
            stage_of.append(max((stage, *earlier)))
        wanted = ([n for n, own in enumerate(stage_of) if own <= k] for k in range(last))
        yield _differences(graph, [graph.closure(nodes) for nodes in wanted])


def _leaks(graph: Graph, stages: list[list[int]], plan: Plan) -> bool:
    pairs = zip(plan.stages, stages, strict=True)
    away = {node for own, nodes in pairs if own.machine != "device" for node in nodes}
    for name in plan.options.private:
        # A plan made from a table may call the input something else. Halves have no labels.
        with suppress(PartitionerError):
            has_it = LOSS in graph.index or not names_labels(name)
            if has_it and not away.isdisjoint(private_nodes(graph, name)):
                return True
    return False


def private_results(program: Program, stages: list[list[int]], at: CutChoice) -> list[int]:
    """The slots of results that the first stage has, and that still hold a private input."""
    graph = program.graph
    held: set[int] = set()
    for name in at.options.private if isinstance(at, Plan) else ():
        with suppress(PartitionerError):
            held.update(tensors_holding(graph, name) if not names_labels(name) else ())
    in_the_head = {None, *stages[0]}
    ends = {*program.output_slots, *program.stored_slots}
    results = (
        t for t in sorted(program.results & held) if graph.tensors[t].producer in in_the_head
    )
    return [program.slots[tensor] for tensor in results if program.slots[tensor] in ends]


def homes_of_state(program: Program, stages: list[list[int]]) -> Homes:
    """The stages that use each parameter and buffer."""
    found: Homes = {}
    for stage, nodes in enumerate(stages):
        for node in nodes:
            for tensor in program.state(node):
                found.setdefault(id(tensor), set()).add(stage)
    return found


def _differences(graph: Graph, heads: list[set[int]]) -> list[list[int]]:
    bounds = [set(), *heads, set(range(len(graph.nodes)))]
    return [sorted(bounds[k + 1] - bounds[k]) for k in range(len(heads) + 1)]


def _stages_of_plan(graph: Graph, plan: Plan) -> list[list[int]]:
    stage_by_name = {name: k for k, stage in enumerate(plan.stages) for name in stage.nodes}
    for name in stage_by_name:
        if name not in graph.index and name != LOSS:
            raise PartitionerError(
                f"The plan has a node {name!r} that this model lacks.{suggest(name, graph.index)}"
            )
    if LOSS in graph.index:
        stage_by_name.setdefault(LOSS, max(stage_by_name.values()))
    for node in graph.nodes:
        if node.name not in stage_by_name:
            raise PartitionerError(f"The plan does not place {node.name!r}. Is it for this model?")
    stages = [
        [n for n, node in enumerate(graph.nodes) if stage_by_name[node.name] == k]
        for k in range(len(plan.stages))
    ]
    hint = " For inference, call model.eval() first." if plan.mode == "inference" else ""
    check_stages(graph, stages, [stage.machine for stage in plan.stages], hint)
    # A plan from a table, or from an earlier release, knew less about the model than its trace.
    if not plan.violations and _leaks(graph, stages, plan):
        raise PartitionerError(
            f"In this model the plan's cut lets the private {' or '.join(plan.options.private)} "
            "leave the device. Profile the model, and plan again."
        )
    return stages


def check_stages(
    graph: Graph, stages: list[list[int]], machines: Sequence[str], hint: str = ""
) -> None:
    """Raise unless `stages`, each on its machine, are a valid cut."""
    placed = sorted(node for nodes in stages for node in nodes)
    if placed != list(range(len(graph.nodes))) or not 2 <= len(stages) <= len(machines):
        raise PartitionerError("The stages do not hold each node of the model once.")
    stage_of = np.zeros(len(placed), dtype=int)
    for stage, nodes in enumerate(stages):
        stage_of[nodes] = stage
    if fault := Cuts(graph).fault(stage_of, np.array(machines)[stage_of]):
        raise PartitionerError(f"The plan {fault}.{hint}")
