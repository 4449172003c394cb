"""A module that runs its head here and its tail on a server."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike
from partitioner.core.graph import LABELS
from partitioner.core.link import Link
from partitioner.core.plan import Plan
from partitioner.core.profile import Mode, parse_mode
from partitioner.execution import CutChoice
from partitioner.hardware import choose_device
from partitioner.introspection import internals
from partitioner.introspection.modules import unwrap
from partitioner.introspection.sandbox import collector_paused
from partitioner.introspection.templates import tensors_in
from partitioner.runtime.client.calls import CallRecord
from partitioner.runtime.client.client import Client
from partitioner.runtime.client.plans import coder_for, head_device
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
        if self.training:
            raise PartitionerError(
                "Train with step(..., labels=...), or call eval() for the model's output."
            )
        return self._client.infer(args, kwargs)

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


@collector_paused()
def connect(
    address: str,
    model: nn.Module | Workload,
    args: Any = (),
    kwargs: Any = None,
    *,
    at: CutChoice,
    mode: str | None = None,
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
) -> RemoteModel:
    """Join the server at `address`, which must have the same model, example and weights.

    `at` is a plan, a node's name, or two names for the U shape. The mode and the codecs default
    to the plan's; with no plan, to the model's own mode and none. The model moves to `device`,
    which defaults to the kind that the plan was profiled on. With `emulate`, each message also
    waits as long as that link would take.
    """
    work = as_workload(model, args, kwargs, loss=loss, labels=labels, optimizer=optimizer)
    if isinstance(at, Plan):
        mode = mode or at.mode
    coder = coder_for(at if isinstance(at, Plan) else None, precision, codec, gradient_codec)
    chosen = parse_mode(mode or ("training" if work.model.training else "inference"))
    tensors = (*work.model.parameters(), *tensors_in((work.args, work.kwargs)))
    present = tensors[0].device if tensors else torch.device("cpu")
    here = present
    if device is not None:
        here = choose_device(device)
    elif isinstance(at, Plan):
        here = head_device(at, present)
    if here != present:
        move_modules(work, here)
    line = Connection(address, token=token, tls_ca=tls_ca, timeout=timeout, emulate=emulate)
    try:
        client = Client(TracedWorkload(work, here), line, at, chosen, coder)
        return RemoteModel(client, work, chosen)
    except BaseException:
        line.close()
        raise
