"""PipeDream's graph files, whose figures are milliseconds and bytes for one batch."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from partitioner.core.errors import PartitionerError, some_of
from partitioner.core.profile import Mode, Profile, Timing
from partitioner.importers.layers import MAX_LAYERS, Layer, build_profile

SIGNATURE = " -- forward_compute_time="
_FIGURES = re.compile(
    r"([^,]+), backward_compute_time=([^,]+), activation_size=([^,]+), parameter_size=(\S+)"
    r"(?: -- stage_id=\d+)?"
)
_EDGE = re.compile(r"(\S+) -- (\S+)")
_ITEM = re.compile(r"__getitem__\((\d+)\)")


def read_pipedream(text: str, model: str, mode: Mode, input_bytes: Mapping[str, int]) -> Profile:
    """`input_bytes` gives inputs' sizes, by node name or description; `input` stands for all."""
    if text.count(SIGNATURE) > MAX_LAYERS:
        raise PartitionerError(f"It is over the limit of {MAX_LAYERS:,} nodes.")
    layers = []
    sizes = {}
    parents: dict[str, list[str]] = defaultdict(list)
    edge_lines: dict[str, int] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        start, _, rest = line.partition(SIGNATURE)
        if figures := _FIGURES.fullmatch(rest):
            name, _, description = start.partition(" -- ")
            forward, backward, outputs, weights = (_numbers(f, number) for f in figures.groups())
            sizes[name] = outputs
            timing = Timing(sum(forward) / 1e3, sum(backward) / 1e3)
            layers.append(
                Layer(name, f"Line {number}", [], sum(outputs), timing, sum(weights), description)
            )
        elif edge := _EDGE.fullmatch(line):
            parents[edge[2]].append(edge[1])
            edge_lines[edge[2]] = number
        elif line:
            raise PartitionerError(f"Line {number} is neither a node nor an edge: {line[:60]!r}.")
    for name in edge_lines.keys() - sizes.keys():
        raise PartitionerError(f"Line {edge_lines[name]} has an edge to the unknown node {name!r}.")

    linked = {*parents, *(name for names in parents.values() for name in names)}
    sources = [layer for layer in layers if layer.name not in parents]
    inputs = {layer.name: layer.kind for layer in sources if layer.kind.startswith("Input")}
    for layer in sources:
        # GNMT's first hidden state reads nothing, and takes no time.
        if layer.name not in inputs and (layer.timing.total_s or layer.name not in linked):
            raise PartitionerError(
                f"{layer.where} has the node {layer.name}, to which no edge leads. "
                "Is the file cut short?"
            )
    listed = ", ".join(f"{name} ({description})" for name, description in sorted(inputs.items()))
    for name in input_bytes.keys() - {"input", *inputs, *inputs.values()}:
        raise PartitionerError(f"No input is named {name!r}. The inputs are {listed}.")
    if not inputs:
        raise PartitionerError("No node's description starts with Input.")
    result = []
    guessed = []
    for layer in sorted(layers, key=lambda layer: (len(layer.name), layer.name)):
        name = layer.name
        own = parents[name]
        if name in inputs:
            given = [input_bytes[k] for k in (name, layer.kind, "input") if k in input_bytes]
            if not given and not layer.output_bytes:
                raise PartitionerError(
                    f"The input {name} claims a size of 0, so sending it would look free. "
                    f"Add --input-size {name}=SIZE. The inputs are {listed}."
                )
            sizes[name] = [*given[:1]] or sizes[name]
        elif own and not layer.output_bytes:
            entries = sizes.get(own[0], [])
            item = _ITEM.fullmatch(layer.kind)
            if item and int(item[1]) < len(entries):
                sizes[name] = [entries[int(item[1])]]
            else:
                sizes[name] = [max(sum(sizes.get(parent, [])) for parent in own)]
                if sizes[name][0]:
                    guessed.append(name)
        kind = layer.kind.partition("(")[0]
        read = None if name in inputs else own
        result.append(layer._replace(inputs=read, output_bytes=sum(sizes[name]), kind=kind))
    notes = ["PipeDream's files hold no update times."] if mode == "training" else []
    if guessed:
        notes.append(f"No size is given for {some_of(guessed, 3)}; each has its largest input's.")
    return build_profile(result, model, mode, notes)


def _numbers(field: str, line: int) -> list[float]:
    """One number, or a list such as `[1.0; 2.0]`."""
    try:
        numbers = [float(part) for part in field.strip("[]").split(";")]
    except ValueError:
        numbers = [math.nan]
    if not all(0 <= number < math.inf for number in numbers):
        raise PartitionerError(f"Line {line} has {field!r} where a number, not negative, belongs.")
    return numbers
