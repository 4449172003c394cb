"""A model with all that one step of it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.introspection.modules import unwrap
from partitioner.tracing import OutputNames, Signature, as_arguments, select_outputs
from partitioner.workloads.preprocessing import fitted


@dataclass(frozen=True)
class Workload:
    """A model, an example call and, for training, labels, a loss and an optimizer.

    `loss` takes the model's output and then the labels, if there are any. `labels` may be a
    function from the example's `args` and `kwargs` to labels that fit them. `optimizer` is a name,
    an optimizer, or a function from parameters to one. `batched` is false if the first axis of the
    input is no batch.

    `preprocess` lets the workload read data. It turns a PIL image into one sample, or a whole text
    into a list of samples. A sample is an input without its batch axis, or a dict of them by name.

    In inference, only the parts of the output that `outputs` names are kept, by key or position,
    and `postprocess` is then applied to them as the last node. A loss gets the whole output.
    """

    model: nn.Module
    args: Any = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    labels: Any = None
    loss: Callable[..., torch.Tensor] | None = None
    optimizer: Any = None
    name: str | None = None
    batched: bool = True
    preprocess: Callable[[Any], Any] | None = None
    outputs: OutputNames = ()
    postprocess: Callable[[Any], Any] | None = None

    def returned(self, output: Any) -> Any:
        """What an inference step gives, where the unsplit model gives `output`."""
        kept = select_outputs(output, self.outputs)
        return kept if self.postprocess is None else self.postprocess(kept)


def as_workload(
    model: nn.Module | Workload, args: Any = (), kwargs: Any = None, **given: Any
) -> Workload:
    """A complete workload from either form of call. What is `given` and not None takes over."""
    work = model if isinstance(model, Workload) else Workload(model)
    if not isinstance(work.model, nn.Module):
        raise PartitionerError(
            f"The model is a {type(work.model).__name__}, not a torch.nn.Module. "
            "For a model by name, use pt.workload(name)."
        )
    args, kwargs = as_arguments(args, kwargs)
    if not args and not kwargs:
        args, kwargs = as_arguments(work.args, work.kwargs)
    work = replace(
        work, args=args, kwargs=kwargs, **{k: v for k, v in given.items() if v is not None}
    )
    if work.postprocess is not None and not callable(work.postprocess):
        raise PartitionerError(
            f"postprocess is a {type(work.postprocess).__name__}, not a function of the output. "
            "For a function by name, use pt.workload(model, postprocess='file.py:name')."
        )
    if work.preprocess is not None:
        inputs = Signature.of(work.model).by_name(args, kwargs)
        work = replace(work, preprocess=fitted(work.preprocess, inputs))
    return replace(
        work,
        labels=work.labels(*args, **kwargs) if callable(work.labels) else work.labels,
        name=work.name or type(unwrap(work.model)).__name__,
    )
