"""Which tensors cross exactly, whatever the codec.

A codec rounds each value by a share of the largest in its row. A learned layer bears that, but
`log` does not, and nor does an age that shares a scale with an income. So tensors cross exactly
from an input up to the first learned layer, unless it is known to be an image or a signal, and from
the last learned layer up to a result or an operation that magnifies errors. The starred ones do:

    x* ── dropout* ── fc ── relu ── fc* ── abs* ── log ── fc ── relu ── fc* ── view*
"""

import math
import re
from collections.abc import Sequence

from partitioner.core.graph import LOSS, Graph, Node, Tensor
from partitioner.core.inputs import given_inputs
from partitioner.core.kinds import is_kind, kind_activates, kind_magnifies, kind_mixes
from partitioner.wire.codecs.rows import row_length

# A longer row that goes straight into a linear layer is taken for a signal, in one unit.
_MOST_FEATURES = 2048
# A statistic of at least this many values hardly feels their rounding.
_FEWEST_AVERAGED = 16

# Kinds of layers and operations, in lower case and without underscores.
# These magnify errors too, but they mostly read a statistic, as a normalization's `rsqrt` does.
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
# These leave the last axis where it is, although they change its length.
_RESIZING = re.compile(r".*(pad|pool|upsampl|resize|crop).*|interpolate")
_REORDERING = re.compile(r"permute|transpose|m?t|move(dim|axis)|swap(axes|dims)|rearrange")
# Modules without weights that are known to move, drop or average values and no more.
_HARMLESS = re.compile(r".*(drop|stochasticdepth|flatten|identity|shuffle|permute|rearrange).*")
# Also a variant, as `Conv2dSame`. Case counts: the `Conv1D` of Hugging Face is a linear layer.
_CONVOLUTION = re.compile(r"[Cc]onv(Transpose|_transpose)?[123]d")


def exact_tensors(graph: Graph) -> set[int]:
    """The tensors that are never encoded, nor their gradients. Takes time linear in the graph."""
    labels = (index for index, tensor in enumerate(graph.tensors) if tensor.is_label)
    return {*graph.written_back, *labels, *_features(graph), *_results(graph), *_magnified(graph)}


def _features(graph: Graph) -> set[int]:
    """The floating-point tensors that hold an input's features in their own units.

    A sum or a product with an activation is an activation, or else a residual connection would
    keep a whole model exact. A concatenation with one still holds the features.
    """
    features = set(_numbers(graph, given_inputs(graph))) - _signals(graph)
    activations: set[int] = set()
    for node, made in zip(graph.nodes, graph.products, strict=True):
        reads_features = not features.isdisjoint(node.inputs)
        reads_activations = not activations.isdisjoint(node.inputs)
        if _rescales(node):
            activations.update(made)
        elif reads_features and (not reads_activations or is_kind(node, _JOINING)):
            features.update(_numbers(graph, made))
        elif reads_activations:
            activations.update(_floating(graph, made))
    return set(_floating(graph, list(features)))


def _signals(graph: Graph) -> set[int]:
    """The tensors whose rows are known to be in one unit, from the layers that they go to.

    A convolution slides along time or space. Any other layer may be reading features.
    """
    signals: set[int] = set()
    others: set[int] = set()
    for node, made in zip(reversed(graph.nodes), reversed(graph.products), strict=True):
        for tensor in node.inputs:
            shape = graph.tensors[tensor].shape or (1,)
            is_image = len(shape) >= 4
            is_long = shape[-1] > _MOST_FEATURES
            if _CONVOLUTION.search(node.kind):
                is_signal = True
            elif kind_mixes(node.kind):
                is_signal = is_long
            elif made and (is_image or is_long):
                goes_on = made[0] in signals and made[0] not in others
                is_signal = goes_on and _keeps_last_axis(node, shape, graph.tensors[made[0]])
                if not is_signal and len(node.inputs) > 1:
                    continue  # A skip leaves the matter to the tensor's other readers.
            else:
                is_signal = False
            joins_channels = row_length(shape) > max(math.prod(shape[2:]), shape[-1])
            if is_signal and not joins_channels:
                signals.add(tensor)
            else:
                others.add(tensor)
    return signals - others


def _keeps_last_axis(node: Node, shape: tuple[int, ...], made: Tensor) -> bool:
    has_same_length = shape[-1:] == (made.shape or ())[-1:]
    return is_kind(node, _RESIZING) or (has_same_length and not is_kind(node, _REORDERING))


def _learned(graph: Graph) -> set[int]:
    """The tensors that follow weights and then an activation function or a normalization.

    Weights before that point may be a fixed front end, such as a Fourier transform.
    """
    weighted: set[int] = set()
    learned: set[int] = set()
    for node, made in zip(graph.nodes, graph.products, strict=True):
        follows_weights = not weighted.isdisjoint(node.inputs)
        activates = kind_activates(node.kind) or is_kind(node, _NORMALIZING)
        if follows_weights or node.has_parameters:
            weighted.update(made)
        if (follows_weights and activates) or not learned.isdisjoint(node.inputs):
            learned.update(made)
    return learned


def _results(graph: Graph) -> set[int]:
    """What the model returns or an opaque node reads, and the tensors that this is a form of.

    The search ends at a learned layer, and at a sum, which may be a residual connection.
    """
    results = set(graph.outputs)
    for node, made in zip(reversed(graph.nodes), reversed(graph.products), strict=True):
        read = _floating(graph, node.inputs)
        hands_on = (len(read) == 1 or is_kind(node, _JOINING)) and not _rescales(node)
        if _is_opaque(node) or (hands_on and not results.isdisjoint(made)):
            results.update(read)
    return results


def _is_opaque(node: Node) -> bool:
    """Whether the node is a loss or an unknown module, which may take a `log` out of sight."""
    if node.name == LOSS:
        return True
    is_known = kind_activates(node.kind) or is_kind(node, _RESIZING) or is_kind(node, _HARMLESS)
    return node.kind[:1].isupper() and not is_known and not _rescales(node)


def _magnified(graph: Graph) -> set[int]:
    """The tensors whose rounding reaches an operation that magnifies it.

    A front end, such as a bank of mel filters, does not end the search: its quiet outputs are
    made of quiet inputs. For a divisor, a statistic of many values does.
    """
    learned = _learned(graph)
    magnified: set[int] = set()
    divisors: set[int] = set()
    for node, made in zip(reversed(graph.nodes), reversed(graph.products), strict=True):
        if not node.inputs or is_kind(node, _CREATING):
            continue
        read = _floating(graph, node.inputs)
        in_front_end = learned.isdisjoint(node.inputs)
        may_magnify = in_front_end and _is_opaque(node) and node.name != LOSS
        if kind_magnifies(node.kind) or _makes_integers(graph, made) or may_magnify:
            magnified.update(read)
        elif is_kind(node, _STEEP_NEAR_ZERO) or node.magnifies:
            divisors.update(read)
        elif is_kind(node, _DIVIDING):
            divisors.update(_floating(graph, node.inputs[1:]))
        if is_kind(node, _NORMALIZING) or (_rescales(node) and not in_front_end):
            continue
        if not magnified.isdisjoint(made):
            magnified.update(read)
        if not divisors.isdisjoint(made):
            divisors.update(t for t in read if not _is_averaged(graph, node, t, made[0]))
    return magnified | divisors


def _rescales(node: Node) -> bool:
    """Whether the node is a learned layer or a normalization, whose results are of like sizes."""
    return is_kind(node, _NORMALIZING) or (node.has_parameters and not is_kind(node, _ELEMENTWISE))


def _is_averaged(graph: Graph, node: Node, read: int, made: int) -> bool:
    fewest_bytes = _FEWEST_AVERAGED * graph.tensors[made].size_bytes
    return is_kind(node, _REDUCING) and graph.tensors[read].size_bytes >= fewest_bytes


def _makes_integers(graph: Graph, made: Sequence[int]) -> bool:
    dtypes = [graph.tensors[tensor].dtype or "" for tensor in made]
    return bool(dtypes) and all(dtype.startswith(("int", "uint")) for dtype in dtypes)


def _floating(graph: Graph, tensors: Sequence[int]) -> list[int]:
    """Without integers and masks, which hand on no rounding."""
    kinds = ("float", "bfloat", "complex")
    return [t for t in tensors if (graph.tensors[t].dtype or "").startswith(kinds)]


def _numbers(graph: Graph, tensors: Sequence[int]) -> list[int]:
    return [t for t in tensors if graph.tensors[t].dtype not in (None, "bool")]
