"""A module that runs its head here and its tail on a server."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike
from partitioner.core.graph import LABELS
from partitioner.core.link import Link, Radio
from partitioner.core.plan import Plan
from partitioner.core.profile import Mode, parse_mode
from partitioner.execution import CutChoice
from partitioner.hardware import choose_device
from partitioner.introspection import internals
from partitioner.introspection.modules import unwrap
from partitioner.introspection.sandbox import collector_paused
from partitioner.introspection.templates import tensors_in
from partitioner.planning import Planner
from partitioner.runtime.client.client import Client
from partitioner.runtime.client.errands import CallRecord
from partitioner.runtime.client.menu import Menu
from partitioner.runtime.client.plans import coder_for, head_device
from partitioner.runtime.coding import Coder
from partitioner.runtime.traced import TracedWorkload
from partitioner.tracing import Signature
from partitioner.wire import Codec, Connection
from partitioner.workloads import Workload, as_workload, move_modules


class RemoteModel(nn.Module):
    """Called in eval mode it is the whole model; `step` trains it. `connect` makes one.

    It shares its layers with the model that it was given, whose head it trains in place.
    """

    def __init__(self, client: Client, work: Workload, mode: Mode) -> None:
        super().__init__()
        self.training = mode == "training"
        self._client = client
        named = work.labels is None and LABELS in Signature.of(work.model).positional
        self._model_takes_labels = named or LABELS in work.kwargs
        self._loss_takes_labels = work.labels is not None
        fetch = functools.partial(_fetch_optimizer, weakref.ref(client))
        self._hook = client.fetch_optimizer_on_use(fetch)
        for registry in internals.REGISTRIES:
            vars(self)[registry] = vars(client.model)[registry]

    def __getattr__(self, name: str) -> Any:
        """Its attributes are the model's, as its layers are."""
        if self._is_the_models(name):
            return getattr(unwrap(self._client.model), name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_the_models(name):
            setattr(unwrap(self._client.model), name, value)
        else:
            super().__setattr__(name, value)

    def _is_the_models(self, name: str) -> bool:
        client = vars(self).get("_client")
        is_own = name in vars(self) or name.startswith("_")
        return client is not None and not is_own and name in vars(unwrap(client.model))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's output in eval mode, with no gradient."""
        self._check_is_in_eval_mode()
        return self._client.infer(args, kwargs)

    def map(
        self, frames: Iterable[Any], *, live: bool = False, drop_stale: bool = False
    ) -> Iterator[Any]:
        """The model's output for each frame, in order, with the device, link and server all busy.

        A frame is the model's argument, a tuple of its arguments, or a dict of them. `frames` may
        be endless, and is read a little ahead. A `live` source is read on another thread, so that
        no output waits for its next frame. With `drop_stale` it is also read as fast as it gives
        frames, and only the newest is run. `last_call.frame` says which that was.
        """
        self._check_is_in_eval_mode()
        return self._client.map(frames, live=live, drop_stale=drop_stale)

    def _check_is_in_eval_mode(self) -> None:
        if self.training:
            raise PartitionerError(
                "Train with step(..., labels=...), or call eval() for the model's output."
            )

    @property
    def last_call(self) -> CallRecord | None:
        """What the latest call or step sent, and what its parts took."""
        return self._client.last_call

    def train(self, mode: bool = True) -> "RemoteModel":
        """Choose between `step` and calls. Each module gets the mode that it was traced in."""
        self.training = mode
        self._client.set_mode("training" if mode else "inference")
        return self

    def step(self, *args: Any, labels: Any = None, lr: float | None = None, **kwargs: Any) -> float:
        """One training step on both machines. Returns the loss. `lr` sets the learning rate.

        `labels` go to the loss, and to the model if it took them in the example. If the step fails
        for want of an answer, or by Ctrl-C, call it again with the same batch: it is then
        completed, not repeated.
        """
        if self._model_takes_labels and labels is not None:
            kwargs[LABELS] = labels
            labels = labels if self._loss_takes_labels else None
        return self._client.step(args, kwargs, labels, None if lr is None else float(lr))

    def fetch(self) -> dict[str, Any]:
        """Copy this client's tail from the server into the model, and give its `state_dict`."""
        state: dict[str, Any] = self.state_dict()
        return state

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The whole model's, with the tail as the server has it now."""
        self._client.fetch()
        return self._client.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Refused, because it would not reach the server."""
        raise PartitionerError("Load the weights on both sides before connecting.")

    def close(self) -> str | None:
        """Give up this client's place. The server saves a tail that was not fetched.

        Returns the path of that file on the server. If it cannot be written, this raises and the
        client stays open.
        """
        saved = self._client.close()
        if self._hook:
            self._hook.remove()
        return saved

    def __getstate__(self) -> dict[str, Any]:
        raise PartitionerError("A client cannot be copied or pickled. Save its state_dict().")

    def __enter__(self) -> "RemoteModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _fetch_optimizer(reference: "weakref.ref[Client]") -> None:
    if client := reference():
        client.fetch_optimizer()


def _coders_of_a_planner(
    mode: str | None,
    micro_batches: int | None,
    precision: str | None,
    codec: str | Codec | None,
    gradient_codec: str | Codec | None,
) -> Callable[[Plan], Coder]:
    """Each plan has the codecs that it was priced with. `codec` only supplies the user's own."""
    overrides = (precision, gradient_codec, isinstance(codec, str), micro_batches not in (None, 1))
    if mode != "inference" or any(overrides):
        raise PartitionerError(
            "A client that follows its link runs inference as the Planner prices it. Leave out "
            "mode, micro_batches, precision and the names of codecs."
        )
    return functools.partial(coder_for, own=[codec] if isinstance(codec, Codec) else [])


@collector_paused()
def connect(
    address: str,
    model: nn.Module | Workload,
    args: Any = (),
    kwargs: Any = None,
    *,
    at: CutChoice | Planner,
    mode: str | None = None,
    micro_batches: int | None = None,
    precision: str | None = None,
    codec: str | Codec | None = None,
    gradient_codec: str | Codec | None = None,
    loss: Callable[..., torch.Tensor] | None = None,
    labels: Any = None,
    optimizer: Any = None,
    device: str | None = None,
    token: str | None = None,
    tls_ca: PathLike | None = None,
    timeout: str | float = 60.0,
    emulate: Link | str | None = None,
    radio: Radio | None = None,
) -> RemoteModel:
    """Join the server at `address`, which must have the same model, example and weights.

    `at` is a plan, a node's name, two names for the U shape, or a `Planner`, with which the client
    follows its link. The mode, codecs and `micro_batches` default to the plan's; with no plan, to
    the model's own mode and none. The model moves to `device`, which defaults to the kind that the
    plan was profiled on. With `emulate`, all bytes pass through that link. A `Planner` that counts
    energy needs the link's `radio`.
    """
    work = as_workload(model, args, kwargs, loss=loss, labels=labels, optimizer=optimizer)
    cuts = Menu(at, radio) if isinstance(at, Planner) else at
    plan = cuts.plans[0] if isinstance(cuts, Menu) else cuts if isinstance(cuts, Plan) else None
    if plan:
        mode = mode or plan.mode
    if isinstance(cuts, Menu):
        coder: Any = _coders_of_a_planner(mode, micro_batches, precision, codec, gradient_codec)
    else:
        coder = coder_for(plan, precision, codec, gradient_codec)
    chosen = parse_mode(mode or ("training" if work.model.training else "inference"))
    tensors = (*work.model.parameters(), *tensors_in((work.args, work.kwargs)))
    present = tensors[0].device if tensors else torch.device("cpu")
    here = present
    if device is not None:
        here = choose_device(device)
    elif plan:
        here = head_device(plan, present)
    if here != present:
        move_modules(work, here)
    line = Connection(address, token=token, tls_ca=tls_ca, timeout=timeout, emulate=emulate)
    try:
        traced = TracedWorkload(work, here)
        client = Client(traced, line, cuts, chosen, coder, micro_batches=micro_batches)
        return RemoteModel(client, work, chosen)
    except BaseException:
        line.close()
        raise
