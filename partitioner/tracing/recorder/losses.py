"""The loss that ends a traced training step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.graph import LOSS
from partitioner.hardware import is_out_of_memory
from partitioner.introspection import places
from partitioner.introspection.templates import (
    Hole,
    Nest,
    OtherPath,
    Scope,
    Slot,
    TheLoss,
    tensors_in,
)
from partitioner.tracing.recorder.attributes import AttributeWatch
from partitioner.tracing.recorder.recorder import Recorder


@dataclass(frozen=True)
class Loss:
    """`function(output, labels)`, or `function(output)` where there are no labels."""

    function: Callable[..., torch.Tensor]
    labels: Any = None

    def chosen_for(self, output: Any) -> "Loss":
        """The default gives way to a loss that the model has computed itself."""
        has_own = self.function is mean_square and _loss_within(output) is not None
        return Loss(own_loss) if has_own else self

    def of(self, output: Any) -> torch.Tensor:
        """Its value for the model's output."""
        function = self.chosen_for(output).function
        return function(output) if self.labels is None else function(output, self.labels)


def mean_square(output: Any) -> torch.Tensor:
    """The default loss, over every floating-point output."""
    tensors = list({id(t): t for t in tensors_in(output) if t.is_floating_point()}.values())
    if not tensors:
        raise PartitionerError("The model has no floating-point output to train on. Give a loss.")
    total = torch.stack([tensor.square().sum() for tensor in tensors]).sum()
    return total / sum(tensor.numel() for tensor in tensors)


def own_loss(output: Any) -> torch.Tensor:
    """The loss that a model has computed itself, as those of Hugging Face do when given labels."""
    loss = _loss_within(output)
    assert loss is not None
    return loss


def _loss_within(output: Any) -> torch.Tensor | None:
    found = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return found if isinstance(found, torch.Tensor) else None


def as_loss(function: Callable[..., torch.Tensor] | None, labels: Any) -> Loss:
    """The user's loss, or the default."""
    if function is None and labels is not None:
        raise PartitionerError("There are labels but no loss to read them. Give loss= as well.")
    return Loss(function or mean_square, labels)


def record_loss(
    recorder: Recorder, watch: AttributeWatch, loss: Loss, output: Any, labels: Any
) -> torch.Tensor:
    """Run the loss, as the last action."""
    journal = recorder.journal
    loss = loss.chosen_for(output)
    read: set[int] = set()

    def run(*args: Any) -> Any:
        complaint = "The loss rejects the output or the labels"
        place = places.Place(places.LOSS)
        result = run_on_output(recorder, watch, place, loss.function, args, complaint)
        with recorder.watching(False):
            if not isinstance(result, torch.Tensor) or result.numel() != 1:
                raise PartitionerError("The loss must return one number, as a tensor.")
            if not result.requires_grad:
                raise PartitionerError("The loss depends on no trainable parameter. Use inference.")
            read.update(journal.calls[-1].used, [journal.slots.of(result)])
            watch.returning()
        return result

    arguments = (output,) if labels is None else (output, labels)
    result: torch.Tensor = recorder.whole(LOSS, TheLoss(loss.function), run, arguments, {})
    # An output that the loss never looks at need not cross to reach it.
    action = journal.actions[-1]
    unread = set(action.reads) - read
    action.name = LOSS
    action.kind = getattr(loss.function, "__name__", type(loss.function).__name__)
    action.reads = [slot for slot in action.reads if slot not in unread]
    action.args = _without(action.args, unread)
    action.may_turn = bool(unread)
    return result


def run_on_output(
    recorder: Recorder,
    watch: AttributeWatch,
    place: places.Place,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    complaint: str,
) -> Any:
    """Run a user's function that follows the model. `complaint` opens the error if it fails."""
    with recorder.watching(False):
        watch.code_begins(place, function)
    try:
        return function(*args)
    except Exception as error:
        pass_on(error)
        raise PartitionerError(f"{complaint}: {first_line(error)}") from error


def pass_on(error: Exception) -> None:
    """Raise an error again that is not the fault of the model's code."""
    if isinstance(error, PartitionerError) or is_out_of_memory(error):
        raise error


class _Absent(torch.Tensor):
    """In the place of a tensor that did not cross. A loss that turns to it later must not go on."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise OtherPath("The loss now reads an output that it did not read for the example.")


_ABSENT = torch.empty(0).as_subclass(_Absent)


class _Unread(Hole):
    def fill(self, scope: Scope) -> torch.Tensor:
        return _ABSENT


def _without(template: Any, slots: set[int]) -> Any:
    if isinstance(template, Nest):
        return Nest(template.build, tuple(_without(item, slots) for item in template.items))
    return _Unread() if isinstance(template, Slot) and template.index in slots else template
