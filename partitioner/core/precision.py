"""The formats in which floating-point tensors can cross, what they take, and which stay exact.

Narrowing rounds each value by a share of the largest in its group. A learned layer bears that, but
`log` does not, and nor does an age that shares a scale with an income. So tensors cross exactly
from an input of features up to the first learned layer, and from the last learned layer up to an
operation that magnifies errors. Here the starred ones do:

    x* ── dropout* ── fc ── relu ── fc* ── abs* ── log ── fc ── relu ── fc*
"""

import math
import re
from collections.abc import Sequence
from typing import Literal, get_args

from partitioner.core.errors import PartitionerError
from partitioner.core.graph import Graph, Node, Tensor
from partitioner.core.privacy import given_inputs, kind_mixes, plain_kind

Precision = Literal["fp32", "fp16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

_FLOAT_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
_WIRE_BYTES = {"fp16": 2, "int8": 1}
# A group of values has a float32 scale and, in int8, a byte that stands for 0.
_GROUP_BYTES = {"fp16": 4, "int8": 5}
# Shorter rows are joined into one group, so that scales stay a small part of a message.
_SHORTEST_GROUP = 32
# About what narrowing a tensor adds to the header of a message.
_HEADER_BYTES = 256
# A longer row that goes straight into a linear layer is taken for a signal, in one unit.
_MOST_FEATURES = 2048
# A statistic of at least this many values hardly feels their rounding.
_FEWEST_AVERAGED = 16

# Kinds of layers and operations, in lower case and without underscores.
# A small change in what these read can be a large one in what they make.
_MAGNIFYING = re.compile(
    r"""log(2|10|1p|it)? | xlogy | logmel.* | .*todb | mfcc | binarycrossentropy | bceloss
    | round | floor | ceil | trunc | frac | floordiv(ide)? | f?mod | remainder | eq | ne | isin
    | sin | cos | tan | inv | inverse | linalg(inv|solve|cholesky)""",
    re.VERBOSE,
)
# So it can for these, but they mostly read a statistic, as a normalization's `rsqrt` does.
_STEEP_NEAR_ZERO = re.compile(r"reciprocal|r?sqrt")
_DIVIDING = re.compile(r"(true)?div(ide)?")
_REDUCING = re.compile(r"sum|(var|std)?mean|var|std|.*norm|a?max|a?min|matmul|bmm|einsum")
# `norm` and `linalg.norm` are statistics, not normalizations.
_NORMALIZING = re.compile(r"(?!linalg).+norm([123]d)?|normalize|(log)?softmax|sigmoid")
_JOINING = re.compile(r"cat|concat(enate)?|(h|column)?stack|setitem")
# These leave each value in its own unit, even if they use a parameter.
_ELEMENTWISE = re.compile(r"add|sub|mul|(true)?div|to|typeas|cat|prelu")
# These read a tensor only for its shape, dtype or device.
_CREATING = re.compile(r"new(zeros|ones|full|empty|tensor)|.*like|expandas")
# As it is written, because the `Conv1D` of Hugging Face is a linear layer.
_CONVOLUTION = re.compile(r"[Cc]onv(Transpose|_transpose)?[123]d")


def parse_precision(name: str) -> Precision:
    """`name`, if it is one of `PRECISIONS`."""
    for precision in PRECISIONS:
        if name == precision:
            return precision
    raise PartitionerError(f"The precision {name!r} is unknown. Use fp32, fp16 or int8.")


def group_length(shape: Sequence[int]) -> int:
    """How many neighbouring values share one scale.

    That is a channel of one image, which has four axes or more. Otherwise it is the last axis,
    which is one token of a sequence, or one sample.
    """
    first_axis = 2 if len(shape) >= 4 else max(len(shape) - 1, 0)
    while first_axis > 0 and math.prod(shape[first_axis:]) < _SHORTEST_GROUP:
        first_axis -= 1
    return math.prod(shape[first_axis:])


def is_narrowed(shape: Sequence[int], dtype: str, precision: Precision) -> bool:
    """Whether such a tensor gets smaller at `precision`. `fp32` sends every tensor as it is."""
    count = math.prod(shape)
    return _narrowed_bytes(count, shape, dtype, precision) is not None


def wire_bytes(tensor: Tensor, precision: Precision) -> int:
    """What `tensor`, or its gradient, takes on the link, unless it is among `exact_tensors`.

    An imported tensor has no dtype or shape, and counts as float32 with no scales.
    """
    dtype = tensor.dtype or "float32"
    if dtype not in _FLOAT_BYTES:
        return tensor.size_bytes
    count = tensor.size_bytes // _FLOAT_BYTES[dtype]
    return _narrowed_bytes(count, tensor.shape, dtype, precision) or tensor.size_bytes


def exact_tensors(graph: Graph) -> set[int]:
    """The tensors that are never narrowed, nor their gradients. Takes time linear in the graph."""
    labels = (index for index, tensor in enumerate(graph.tensors) if tensor.is_label)
    return {*graph.outputs, *graph.written_back, *labels, *_features(graph), *_magnified(graph)}


def _narrowed_bytes(
    count: int, shape: Sequence[int] | None, dtype: str, precision: Precision
) -> int | None:
    """For `count` values, grouped as in `shape`. None if nothing would be gained."""
    if precision == "fp32" or dtype not in _FLOAT_BYTES:
        return None
    size_bytes = count * _WIRE_BYTES[precision]
    if shape is not None and (length := group_length(shape)):
        size_bytes += math.ceil(count / length) * _GROUP_BYTES[precision]
    return size_bytes if size_bytes + _HEADER_BYTES < count * _FLOAT_BYTES[dtype] else None


def _features(graph: Graph) -> set[int]:
    """The tensors that hold an input's features in their own units.

    A sum or a product with an activation is an activation, or else a residual connection would
    keep a whole model exact. A concatenation with one still holds the features.
    """
    features = {tensor for tensor in given_inputs(graph) if _may_be_features(graph, tensor)}
    activations: set[int] = set()
    for node, made in zip(graph.nodes, graph.products, strict=True):
        reads_features = not features.isdisjoint(node.inputs)
        reads_activations = not activations.isdisjoint(node.inputs)
        if _rescales(node):
            activations.update(made)
        elif reads_features and (not reads_activations or _is(node, _JOINING)):
            features.update(_floating(graph, made))
        elif reads_activations:
            activations.update(_floating(graph, made))
    return features


def _may_be_features(graph: Graph, index: int) -> bool:
    """Whether the values of an input that would share a scale may be in different units."""
    tensor = graph.tensors[index]
    shape = tensor.shape
    if not shape or len(shape) >= 4 or tensor.dtype not in _FLOAT_BYTES:
        return False
    readers = [graph.nodes[node] for node in graph.consumers[index]]
    if all(_CONVOLUTION.fullmatch(node.kind) for node in readers):
        # The last axis is time or space, so only channels that are joined can differ.
        return group_length(shape) > shape[-1]
    return shape[-1] <= _MOST_FEATURES or not all(kind_mixes(node.kind) for node in readers)


def _magnified(graph: Graph) -> set[int]:
    """The tensors whose rounding reaches an operation that magnifies it.

    A fixed matrix, such as a bank of mel filters, does not end the search: its quiet outputs are
    made of quiet inputs. For a divisor, a statistic of many values does.
    """
    magnified: set[int] = set()
    divisors: set[int] = set()
    for node, made in zip(reversed(graph.nodes), reversed(graph.products), strict=True):
        if not node.inputs or _is(node, _CREATING):
            continue
        read = _floating(graph, node.inputs)
        if _is(node, _MAGNIFYING) or _makes_integers(graph, made):
            magnified.update(read)
        elif _is(node, _STEEP_NEAR_ZERO):
            divisors.update(read)
        elif _is(node, _DIVIDING):
            divisors.update(_floating(graph, node.inputs[1:]))
        if not magnified.isdisjoint(made) and not _rescales(node):
            magnified.update(read)
        if not divisors.isdisjoint(made) and not _rescales(node):
            divisors.update(t for t in read if not _is_averaged(graph, node, t, made[0]))
    return magnified | divisors


def _rescales(node: Node) -> bool:
    """Whether the node is a learned layer or a normalization, whose results are of like sizes."""
    return _is(node, _NORMALIZING) or (node.has_parameters and not _is(node, _ELEMENTWISE))


def _is_averaged(graph: Graph, node: Node, read: int, made: int) -> bool:
    fewest_bytes = _FEWEST_AVERAGED * graph.tensors[made].size_bytes
    return _is(node, _REDUCING) and graph.tensors[read].size_bytes >= fewest_bytes


def _makes_integers(graph: Graph, made: Sequence[int]) -> bool:
    dtypes = [graph.tensors[tensor].dtype or "" for tensor in made]
    return bool(dtypes) and all(dtype.startswith(("int", "uint")) for dtype in dtypes)


def _floating(graph: Graph, tensors: Sequence[int]) -> list[int]:
    """Without integers and masks, which hand on no rounding."""
    kinds = ("float", "bfloat", "complex")
    return [t for t in tensors if (graph.tensors[t].dtype or "").startswith(kinds)]


def _is(node: Node, kinds: re.Pattern[str]) -> bool:
    return bool(kinds.fullmatch(plain_kind(node.kind)))
