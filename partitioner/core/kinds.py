"""What a layer or an operation is known to do, from the name of its kind."""

import re

from partitioner.core.graph import Node

# Kinds of layers and operations, in lower case and without underscores.
_MIXING_KINDS = re.compile(
    r"""(lazy|parametrized|nondynamicallyquantizable)?
    ( (bi)?linear | conv(transpose)?[123]d | convolution
    | (rnn|rnntanh|rnnrelu|lstm|gru)(cell)?
    | multiheadattention(forward)?
    | r?matmul | mm | bmm | mv | tensordot | addmm | addmv | addbmm | baddbmm | einsum
    )""",
    re.VERBOSE,
)
_ACTIVATIONS = re.compile(
    r".*(elu|silu|mish|swish|tanh|sigmoid|softplus|glu|activation|rnn|lstm|gru|attention).*"
)
# A small change in what these read can be a large one in what they make.
_MAGNIFYING = re.compile(
    r"""log(2|10|1p|it)? | xlogy | logmel.* | .*todb | mfcc | binarycrossentropy | bceloss
    | round | floor | ceil | trunc | frac | floordiv(ide)? | f?mod | remainder | eq | ne | isin
    | sin | cos | tan | inv | inverse | linalg(inv|solve|cholesky)""",
    re.VERBOSE,
)


def plain_kind(kind: str) -> str:
    """In lower case and without underscores, so that a layer and its function are spelt alike."""
    return kind.lower().replace("_", "")


def kind_mixes(kind: str) -> bool:
    """Whether a layer or an operation of this kind mixes values, when it has a weight."""
    return bool(_MIXING_KINDS.fullmatch(plain_kind(kind)))


def kind_activates(kind: str) -> bool:
    """Whether this kind is known to be, or to apply, an activation function."""
    return bool(_ACTIVATIONS.fullmatch(plain_kind(kind)))


def is_kind(node: Node, kinds: re.Pattern[str]) -> bool:
    """Whether `kinds` matches the node's `plain_kind`."""
    return bool(kinds.fullmatch(plain_kind(node.kind)))


def kind_magnifies(kind: str) -> bool:
    """Whether an operation of this kind can turn a small change into a large one."""
    return bool(_MAGNIFYING.fullmatch(plain_kind(kind)))
