"""Whether labels may hold an input, judged by their shapes and dtypes."""

import math
import re

from partitioner.core.graph import LOSS, Graph, Tensor, names_labels
from partitioner.core.inputs import inputs_covered, label_inputs
from partitioner.core.kinds import plain_kind

# Losses whose labels are class probabilities. Binary cross-entropy also trains autoencoders.
_CLASS_LOSSES = re.compile(r"(?<!binary)crossentropy|kldiv")
# Tokens and classes have these. Bytes and 16-bit integers are pixels and sound, as floats are.
INDEX_DTYPES = ("int32", "int64")
# As many targets as the corners of a quadrilateral have.
_FEW_VALUES = 8
_IMAGE_AXES = 4
# Labels of a third of an image could be one of its colour planes.
_COLOURS = 3
_SMALLEST_THUMBNAIL_SIDE = 4


def labels_like(graph: Graph, name: str) -> list[str]:
    """The labels that may be the input `name`, as an autoencoder's or a language model's are.

    Another size or dtype does not rule that out, so these are all but the clear summaries.
    """
    if names_labels(name):
        return []
    inputs = [graph.tensors[tensor] for tensor in inputs_covered(graph, name)]
    loss = graph.nodes[graph.index[LOSS]].kind if LOSS in graph.index else ""
    classifies = bool(_CLASS_LOSSES.search(plain_kind(loss)))
    return [
        labels.name
        for labels in (graph.tensors[tensor] for tensor in label_inputs(graph))
        if not all(_is_summary(labels, tensor, classifies=classifies) for tensor in inputs)
    ]


def _is_summary(labels: Tensor, source: Tensor, *, classifies: bool) -> bool:
    """Whether each sample's labels are a class, a few targets or a score for each class."""
    if labels.shape is None or source.shape is None:
        return labels.size_bytes != source.size_bytes
    # The batch is an input's first axis or, in a sequence, its second. Labels that start with
    # neither may be flattened, and count as those of one sample.
    is_batched = bool(labels.shape) and labels.shape[0] in source.shape[:2]
    sample_count = max(labels.shape[0], 1) if is_batched else 1
    sample_shape = labels.shape[1:] if is_batched else labels.shape
    count = math.prod(sample_shape)
    source_count = math.prod(source.shape) // sample_count
    are_indices = labels.dtype in INDEX_DTYPES
    are_alike = are_indices == (source.dtype in INDEX_DTYPES)

    if count == 0 or source_count == 0:
        return True
    if count == 1:
        return source_count > 1 or not are_alike
    if count <= _FEW_VALUES and 2 * count <= source_count:
        return True
    is_vector = is_batched and count in sample_shape
    if not is_vector or source_count in (1, count):
        return False
    if classifies and not are_indices:
        return True
    # A long vector beside a sequence of its own kind could be a stretch or a channel of it.
    is_image = len(source.shape) >= _IMAGE_AXES
    if is_image and not are_indices and _may_be_thumbnail(count, *source.shape[-2:]):
        return False
    return (is_image or not are_alike) and _COLOURS * count < source_count


def _may_be_thumbnail(count: int, height: int, width: int) -> bool:
    """Whether a grey or coloured picture, square or in these proportions, has `count` values."""
    return any(
        count == colours * rows * columns
        for rows in range(_SMALLEST_THUMBNAIL_SIDE, height + 1)
        for columns in (rows, round(rows * width / height))
        for colours in (1, _COLOURS)
    )
