"""One client's part of the model on a server."""

import secrets
import time
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.files import make_folder, write_atomically
from partitioner.profiling.clocks import clock_for
from partitioner.runtime import optimizer_state
from partitioner.runtime.agreement import named_tensors
from partitioner.runtime.copies import copy_of
from partitioner.runtime.division import (
    Division,
    Named,
    backward,
    describe,
    gradients,
    tune,
    update,
)
from partitioner.runtime.protocol import Fetch, Fetched, Load, Open, Ran, Run
from partitioner.runtime.traced import TracedWorkload
from partitioner.tracing.layers import plain_attributes, unwrap
from partitioner.tracing.optimizers import OptimizerWatch, make_optimizer, put_state, retarget
from partitioner.tracing.stages import Tensors
from partitioner.wire.codec import encode, in_parts
from partitioner.wire.transport import Message

_FETCH_BYTES = 64_000_000


class Session:
    """A training client gets weights of its own. Others share the server's, but not its buffers."""

    def __init__(self, traced: TracedWorkload, request: Open) -> None:
        work, self._now_s = traced.work, clock_for(traced.device).now_s
        self._precision, self._keep = request.precision, request.keep
        self._name = f"tail-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.safetensors"
        self._steps = 0
        self._sequence = 0
        self._outcome: Message | Exception = PartitionerError("Requests are counted from 1.")
        self._forward: tuple[Tensors, Tensors] | None = None

        trained: list[torch.Tensor] = []
        if blueprint := request.blueprints.get("training"):
            program = traced.in_mode("training").program
            trained = [tensor for node in blueprint.stages[1] for tensor in program.state(node)]
        copies: dict[int, Any] = {id(p): p for p in work.model.parameters()}
        for tensor in trained:
            copies.pop(id(tensor), None)
        self._original = work.model
        self._model = copy_of(work.model, copies)
        self._divisions = {
            mode: Division(traced.in_mode(mode), b.stages, self._model)
            for mode, b in request.blueprints.items()
        }
        self._tail: set[torch.Tensor] = set()
        parameters = (tensor for tensor in trained if isinstance(tensor, torch.nn.Parameter))
        self._optimizer = make_optimizer(work.optimizer, parameters)
        if division := self._divisions.get("training"):
            self._tail = set(division.state(division.remote))
        if self._optimizer:
            pairs = zip(work.model.parameters(), self._model.parameters(), strict=True)
            retarget(self._optimizer, dict(pairs))
        self._optimizer_watch = None
        if self._optimizer and isinstance(work.optimizer, torch.optim.Optimizer):
            self._optimizer_watch = OptimizerWatch(work.optimizer)
        self.heard_s = time.monotonic()

    def run(self, request: Run, tensors: Named) -> Message:
        """The reply to one request. One that is sent again gets the same reply, or error."""
        if request.sequence < self._sequence:
            raise PartitionerError(
                f"Call {request.sequence} is out of order: the last was {self._sequence}."
            )
        if request.sequence > self._sequence:
            self._sequence = request.sequence
            self._outcome = []
            try:
                self._outcome = self._run(request, tensors)
            except Exception as error:
                # The error itself would keep the failed call's activations alive.
                known = isinstance(error, PartitionerError)
                reason = str(error) if known else f"The call failed: {first_line(error)}"
                self._outcome = PartitionerError(reason)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def _run(self, request: Run, tensors: Named) -> Message:
        if request.mode not in self._divisions:
            raise PartitionerError("This client connected for inference.")
        division = self._divisions[request.mode]
        if request.mode == "inference":
            with torch.no_grad():
                return self._run_forward(division, request, tensors)
        if self._optimizer_watch:
            self._optimizer_watch.check()
            if self._optimizer_watch.has_new_state():
                raise PartitionerError(
                    "Its optimizer was given state after this client connected. Fetch the tail, "
                    "and connect again with that state in the client's optimizer."
                )
        tune(self._optimizer, self._model, request)
        run = self._run_backward if request.backward else self._run_forward
        return run(division, request, tensors)

    def _run_forward(self, division: Division, request: Run, tensors: Named) -> Message:
        shapes = division.check_arrival(tensors, request)
        start_s, training = self._now_s(), request.mode == "training"
        division.set_flags()
        division.premises.check()
        inputs = division.leaves(tensors, division.up)
        protect = [slot for slot in division.remote.overwritten if inputs[slot].requires_grad]
        outputs = division.remote.run(self._model, inputs, shapes, protect=protect)
        reply = {name: outputs[slot] for name, slot in division.down.items()}
        if training and division.loss_is_remote:
            pairs = [(loss, torch.ones_like(loss)) for loss in reply.values()]
            return self._finish(division, inputs, pairs, start_s, reply)
        if training:
            self._forward = inputs, outputs
        header = Ran(
            self._now_s() - start_s, [tuple(shapes[slot]) for slot in division.shapes_down]
        )
        return encode(header, reply, self._precision, division.exact)

    def _run_backward(self, division: Division, request: Run, tensors: Named) -> Message:
        if self._forward is None:
            raise PartitionerError("A backward call needs a forward call before it.")
        inputs, outputs = self._forward
        pairs = []
        for name, gradient in tensors.items():
            output = outputs.get(division.down.get(name, -1))
            if output is None or describe(output) != describe(gradient):
                raise PartitionerError(
                    f"A gradient of {describe(gradient)} fits no output of the forward call."
                )
            pairs.append((output, gradient))
        self._forward = None
        return self._finish(division, inputs, pairs, self._now_s(), {})

    def _finish(
        self,
        division: Division,
        inputs: Tensors,
        pairs: list[tuple[torch.Tensor, torch.Tensor]],
        start_s: float,
        loss: Named,
    ) -> Message:
        try:
            backward(pairs)
        except BaseException:
            self._model.zero_grad()
            raise
        update(self._optimizer)
        self._steps += 1
        header = Ran(self._now_s() - start_s, stepped=True)
        tensors = gradients(inputs, division.up) | loss
        return encode(header, tensors, self._precision, {*division.exact, *loss})

    def fetch(self, request: Fetch) -> Message:
        """The next part of the tail, or of its optimizer's state."""
        if request.optimizer:
            state = optimizer_state.flatten(self._optimizer, self._model, self._tail)
        else:
            state = self._tail_state()
        remaining = dict(list(state.items())[request.start :])
        part = next(in_parts(remaining, _FETCH_BYTES))
        header = Fetched(len(remaining) - len(part), self._steps, self._changed_attributes())
        return encode(header, part)

    def load(self, request: Load, tensors: Named) -> None:
        """Take on part of the state of the client's optimizer."""
        if self._optimizer:
            if request.first:
                self._optimizer.state.clear()
            put_state(self._optimizer, optimizer_state.unflatten(tensors, self._model))

    def save(self, folder: Path, fetched_steps: int) -> Path | None:
        """Write the tail under the model's own keys, if it has had more than `fetched_steps`."""
        if not self._keep or self._steps == fetched_steps:
            return None
        original = self._original.state_dict()
        tensors = {}
        for key, tensor in self._model.state_dict(keep_vars=True).items():
            if not isinstance(tensor, torch.Tensor) or tensor not in self._tail:
                continue
            # safetensors holds no sparse tensors. The client still has those that did not change.
            if tensor.layout != torch.strided and _same_sparse(tensor, original[key]):
                continue
            dense = tensor.detach().to_dense()
            tensors[key] = dense.to("cpu", memory_format=torch.contiguous_format, copy=True)
        make_folder(folder)
        write_atomically(
            folder / self._name, safetensors.torch.save(tensors, {"steps": str(self._steps)})
        )
        return folder / self._name

    def _changed_attributes(self) -> dict[str, dict[str, Any]]:
        changed = {}
        pairs = zip(
            unwrap(self._model).named_modules(), unwrap(self._original).modules(), strict=True
        )
        for (path, own), original in pairs:
            if found := plain_attributes(own).items() - plain_attributes(original).items():
                changed[path] = dict(found)
        return changed

    def _tail_state(self) -> Named:
        return {key: t for key, t in named_tensors(self._model).items() if t in self._tail}


def _same_sparse(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.shape != other.shape:
        return False
    difference = one.detach().to_sparse().float() - other.to_sparse().float()
    return not difference.coalesce().values().any()
