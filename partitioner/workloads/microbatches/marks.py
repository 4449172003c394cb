"""Which samples each element of an operator's result depends on, whatever the values are.

An element's *mark* has one bit for each sample. For a batch of three:

    x               x.softmax(1)    x.softmax(0)    x.flip(0)       a weight
    001 001         001 001         111 111         100 100         000 000
    010 010         010 010         111 111         010 010
    100 100         100 100         111 111         001 001

A rule may mark too much, but never too little. An operator that has no rule is taken to make every
element of its result from every element that it reads.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from partitioner.introspection.operators import Operation, names

Marks = NDArray[np.uint8]

# Those that torch does not tag as pointwise, in one release or another.
_POINTWISE = names("""
    zero
    to_copy clone copy fill masked_fill where native_dropout bernoulli normal uniform prelu_kernel
    hardswish hardsigmoid hardtanh hardshrink softshrink softplus elu celu gelu silu mish
    threshold leaky_relu log_sigmoid_forward rrelu_with_noise tril triu floor_divide rsub complex
    polar lift_fresh_copy fake_quantize_per_tensor_affine_cachemask
    fake_quantize_per_tensor_affine_cachemask_tensor_qparams
""")
POINTWISE_LOSSES = names("""
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits
""")
ROW_LOSSES = names("""
    nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward
""")
# Each works along the axes in its `dim`, and on every other position apart.
_ALONG_AN_AXIS = names("""
    sum nansum mean prod amax amin aminmax max min argmax argmin any all var std var_mean std_mean
    median nanmedian mode kthvalue logsumexp linalg_vector_norm norm count_nonzero softmax
    log_softmax safe_softmax cumsum cumprod cummax cummin logcumsumexp sort topk glu gather
    scatter scatter_add scatter_reduce fft_r2c fft_c2r fft_c2c
""")
# Each works on every position of its first axis apart. These are the beginnings of their names.
_ON_EACH_ROW = names("""
    convolution max_pool avg_pool adaptive_avg_pool adaptive_max_pool max_unpool upsample_
    reflection_pad replication_pad native_group_norm im2col col2im pixel_shuffle pixel_unshuffle
    channel_shuffle grid_sampler cudnn_grid_sampler affine_grid_generator scaled_dot_product_
    thnn_fused_ trilinear
""")
# Each only moves elements, so it can be run on the marks themselves.
MOVES = names("""
    cat stack constant_pad_nd repeat flip roll diag_embed slice_scatter select_scatter
""")
# Their results take only a shape from the tensor that they are given.
_BLANKS = ("new_", "empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")


def is_pointwise(operation: Operation) -> bool:
    """Whether each element is made from those at the same position."""
    return operation.has_tag("pointwise") or operation.name in _POINTWISE


def is_blank(operation: Operation) -> bool:
    """Whether the result depends on the values of no tensor."""
    return operation.name.startswith(_BLANKS)


def works_on_rows(operation: Operation) -> bool:
    """Whether it is one of the layers that know their first axis to be a batch."""
    return operation.name.startswith(_ON_EACH_ROW)


def is_mixed(marks: Marks) -> bool:
    """Whether any element depends on several samples."""
    return bool((marks & (marks - np.uint8(1) * (marks > 0))).any())


def union(marks: Marks, axes: Iterable[int] | None = None) -> Marks:
    """The marks along those axes as one, with the axes kept."""
    chosen = None if axes is None or not marks.ndim else tuple(axes)
    return np.asarray(np.bitwise_or.reduce(marks, axis=chosen, keepdims=True))


def _only(marks: Marks, *kept: int) -> Marks:
    """The union along all other axes."""
    return union(marks, set(range(marks.ndim)) - {axis % max(marks.ndim, 1) for axis in kept})


def _together(marks: Iterable[Marks]) -> Marks:
    return np.asarray(functools.reduce(operator.or_, marks, np.zeros((), np.uint8)))


def _lying(vector: Marks, axis: int, rank: int) -> Marks:
    """One mark for each position of `axis`, in a tensor with `rank` axes."""
    return vector.reshape([-1 if own == axis % rank else 1 for own in range(rank)])


@dataclass
class Rules:
    """The marks of one operation's results, from the marks `of` what it reads."""

    operation: Operation
    of: Callable[[Tensor], Marks]

    def marks(self, result: Tensor) -> Marks:
        """They broadcast to the result's shape."""
        try:
            return np.broadcast_to(self._by_rule(result), result.shape)
        except (ValueError, IndexError, RuntimeError, ZeroDivisionError):
            return self._everything()

    def selects_by_value(self) -> bool:
        """Whether the samples' values decide the result's shape, which Python can then read."""
        operation = self.operation
        if operation.name == "index":
            masks = (index for index in operation.tensors[1:] if index.element_size() == 1)
            return any(self.of(mask).any() for mask in masks)
        return operation.has_tag("dynamic_output_shape") and operation.name != "ctc_loss"

    def before_reduction(self) -> Marks:
        """Those of a loss's terms."""
        if self.operation.name in POINTWISE_LOSSES:
            return _together(self._read())
        scores, target, *others = self._read()
        terms = union(scores, [min(1, scores.ndim - 1)]).ravel()
        return terms | _only(target, *range(scores.ndim - 1)).ravel() | self._all_of(others)

    def _by_rule(self, result: Tensor) -> Marks:
        operation = self.operation
        name = operation.name
        if name in (*POINTWISE_LOSSES, *ROW_LOSSES):
            terms = self.before_reduction()
            return terms.reshape(result.shape) if result.dim() else self._everything()
        if is_pointwise(operation):
            return _together(self._read())
        if name in _ALONG_AN_AXIS:
            return self._along_an_axis(result)
        if works_on_rows(operation):
            return self._on_each_row(result)
        if name in MOVES:
            return self._moved()
        if "batch_norm" in name:
            return self._batch_norm(result)
        if name in ("mkldnn_rnn_layer", "cudnn_rnn", "miopen_rnn", "lstm_mps"):
            return self._recurrent(result)
        if name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv"):
            return self._product()
        if name in ("native_layer_norm", "fused_rms_norm"):
            values, *others = self._read()
            count = len(operation.arguments["normalized_shape"])
            return union(values, range(-count, 0)) | self._all_of(others)
        if name == "embedding":
            table, indices = self._read()
            return indices[..., None] | self._all_of([table])
        if name in ("index", "unsafe_index", "index_select"):
            return self._indexed()
        if name == "ctc_loss":
            scores, *others = self._read()
            rows = (_only(own, 0).ravel() for own in others)
            return _lying(_only(scores, 1).ravel() | _together(rows), 0, result.dim())
        if name.startswith("embedding_bag"):
            return self._bags()
        if name == "index_put":
            return self._put()
        return self._everything()

    def _read(self) -> list[Marks]:
        return [self.of(tensor) for tensor in self.operation.tensors]

    def _all_of(self, marks: Iterable[Marks]) -> Marks:
        return _together(union(own).reshape(()) for own in marks)

    def _everything(self) -> Marks:
        return self._all_of(self._read())

    def _along_an_axis(self, result: Tensor) -> Marks:
        dim = self.operation.arguments.get("dim")
        axes = [dim] if isinstance(dim, int) else dim or None
        marks = _together(union(own, axes) for own in self._read())
        return marks if marks.ndim == result.dim() else marks.reshape(result.shape)

    def _on_each_row(self, result: Tensor) -> Marks:
        shared = [self.operation.arguments.get(name) for name in ("weight", "bias")]
        return _together(
            _lying(self._all_of([marks]), 0, result.dim())
            if any(tensor is own for own in shared)
            else _lying(_only(marks, 0), 0, result.dim())
            for tensor, marks in zip(self.operation.tensors, self._read(), strict=True)
            if marks.any()
        )

    def _batch_norm(self, result: Tensor) -> Marks:
        values, *others = self._read()
        if self.operation.arguments.get("training", "no_training" not in self.operation.name):
            values = _only(values, 1)
        return (values if result.dim() > 1 else values.ravel()) | self._all_of(others)

    def _recurrent(self, result: Tensor) -> Marks:
        """The batch is the sequence's second axis by default, and a state's last but one."""
        arguments = self.operation.arguments
        if arguments.get("batch_sizes"):
            return self._everything()
        is_batch_first = self.operation.name != "mkldnn_rnn_layer" and arguments["batch_first"]
        axis = 0 if is_batch_first else 1
        sequence, *others = self._read()
        states = (_only(own, -2).ravel() for own in others if own.any())
        samples = _only(sequence, axis).ravel() | _together(states)
        return _lying(samples, axis if result is self.operation.results[0] else -2, result.dim())

    def _bags(self) -> Marks:
        table, indices, offsets, *weights = self._read()
        starts = self.operation.arguments["offsets"].cpu().numpy()
        bags = np.bitwise_or.reduceat(_together([indices, *weights]), starts)
        return bags[:, None] | self._all_of([table, offsets])

    def _product(self) -> Marks:
        *added, left, right = self._read()
        if right.ndim == 1:
            return _together([*added, union(left, [-1]).ravel(), union(right)])
        return _together([*added, union(left, [-1]), union(right, [-2])])

    def _moved(self) -> Marks:
        def as_marks(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [as_marks(part) for part in value]
            return torch.from_numpy(self.of(value).copy()) if isinstance(value, Tensor) else value

        given = self.operation.arguments.items()
        moved: Tensor = self.operation.function(
            **{k: as_marks(v) for k, v in given if k != "value"}
        )
        return moved.numpy()

    def _indexed(self) -> Marks:
        """An index that comes from the samples may point anywhere along its axis."""
        source = self.of(self.operation.tensors[0])
        indices = self._indices()
        if any(index is not None and index.dtype == torch.bool for index in indices):
            return _index(source, indices) | self._all_of(self._read()[1:])
        free = [a for a, index in enumerate(indices) if index is not None and self.of(index).any()]
        marks = _index(np.broadcast_to(union(source, free), source.shape), indices)
        if not free:
            return marks
        used = [axis for axis, index in enumerate(indices) if index is not None]
        chosen = _together(self._read()[1:])
        before = used[0] if used[-1] - used[0] == len(used) - 1 else 0
        return marks | chosen.reshape(*chosen.shape, *[1] * (marks.ndim - before - chosen.ndim))

    def _indices(self) -> list[Tensor | None]:
        arguments = self.operation.arguments
        if "indices" in arguments:
            return list(arguments["indices"])
        return [*[None] * (arguments["dim"] % arguments["self"].dim()), arguments["index"]]

    def _put(self) -> Marks:
        """`x[mask] = number`, or one value stored at constant positions."""
        target, *chosen, values = self._read()
        indices = self._indices()
        stored = self._all_of([values])
        if not self._all_of(chosen):
            if self.operation.arguments["accumulate"]:
                return target | stored
            marks = torch.from_numpy(target.copy())
            marks[_as_key(indices)] |= torch.from_numpy(values.copy())
            return marks.numpy()
        mask = indices[0]
        if len(indices) == 1 and mask is not None and mask.dtype == torch.bool and values.size == 1:
            return (
                target | chosen[0].reshape(*mask.shape, *[1] * (target.ndim - mask.dim())) | stored
            )
        return self._everything()


def _as_key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index.cpu() for index in indices)


def _index(marks: Marks, indices: list[Tensor | None]) -> Marks:
    return torch.from_numpy(marks.copy())[_as_key(indices)].numpy()
