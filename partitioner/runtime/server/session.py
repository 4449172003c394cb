"""One client's part of the model on a server."""

import copy
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.files import make_folder, write_atomically
from partitioner.core.graph import without_wrappers
from partitioner.core.profile import Mode
from partitioner.execution import (
    MOST_LATER_ROUTES,
    Tensors,
    Undo,
    apply_settings,
    encode,
    in_parts,
    make_optimizer,
    retarget,
    set_rate,
)
from partitioner.hardware import clock_for
from partitioner.introspection.modules import unwrap
from partitioner.introspection.places import Place, detached_copy
from partitioner.introspection.templates import OtherPath, Scope
from partitioner.runtime import optimizer_state
from partitioner.runtime.agreement import check_graph, named_state, named_tensors
from partitioner.runtime.call_descriptions import trace_call
from partitioner.runtime.coding import Coder, without_discarded
from partitioner.runtime.comparison import sample_stage
from partitioner.runtime.division import (
    Division,
    Named,
    describe,
    gradients,
    update,
)
from partitioner.runtime.logs import moving_out
from partitioner.runtime.optimizer_watch import OptimizerWatch, is_a_clients
from partitioner.runtime.protocol import (
    Fetch,
    Fetched,
    Load,
    Open,
    Part,
    Put,
    Ran,
    Run,
    Sample,
    Trace,
    Weights,
)
from partitioner.runtime.server.accumulation import Accumulation
from partitioner.runtime.server.copies import copy_of
from partitioner.runtime.server.ledger import Ledger
from partitioner.runtime.server.residence import Residence
from partitioner.runtime.traced import TracedWorkload, roots_of
from partitioner.runtime.values import has_address
from partitioner.wire import Codec, Forgotten, Message

_FETCH_BYTES = 64_000_000


class Session:
    """A training client gets weights of its own. Others share the server's, but not its buffers."""

    def __init__(
        self,
        traced: TracedWorkload,
        request: Open,
        max_message_bytes: int,
        codecs: Mapping[str, Codec],
    ) -> None:
        work = traced.work
        self._traced = traced
        self._now_s = clock_for(traced.device).now_s
        self._coders = [Coder(coding, codecs) for coding in request.codings]
        self._keep = request.keep
        self._key_prefix = "".join(f"{wrapper}." for wrapper in request.wrappers)
        if without_wrappers(f"{self._key_prefix}key") != "key":
            raise PartitionerError("The client's model is in a wrapper that is not known.")
        self._max_message_bytes = max_message_bytes
        self._name = f"tail-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.safetensors"
        self._steps = 0
        self._ledger = Ledger()
        self.is_ready = False
        self._undo: Undo | None = None
        self._divisions = {
            (b.mode, b.cut, 0): Division(traced.in_mode(b.mode), b.stages, cut=b.cut)
            for b in request.every_blueprint()
        }
        # Each division that has trained here, whose weights make up the tail.
        self._trained = [d for d in self._divisions.values() if d.traced.mode == "training"]

        # Another path may use weights that the example does not. Those are the server's too.
        here = {t for d in self._trained for t in d.state(work.model, d.head, d.last)}
        trained = [p for p in work.model.parameters() if self._trained and p not in here]
        tree = Scope(work.model, {}, {})
        written = (s.fill(tree) for d in self._divisions.values() for s in d.remote.changing)
        own = set(map(id, (*trained, *written)))
        copies: dict[int, Any] = {id(p): p for p in work.model.parameters() if id(p) not in own}
        self._model = copy_of(work.model, copies)
        self._roots = roots_of(self._model, self._copy_of_loss(copies))
        self._accumulation = Accumulation(self._model)
        self._residence = Residence(self._roots, traced.vocabulary, traced.device)
        self._residence.follow(list(self._divisions.values()))

        self._optimizer = make_optimizer(work.optimizer, trained)
        if self._optimizer:
            pairs = zip(work.model.parameters(), self._model.parameters(), strict=True)
            self._optimizer = retarget(self._optimizer, dict(pairs))
        self._optimizer_watch = None
        if self._optimizer and isinstance(work.optimizer, torch.optim.Optimizer):
            self._optimizer_watch = OptimizerWatch(work.optimizer)
        self.heard_s = time.monotonic()

    def _copy_of_loss(self, copies: dict[int, Any]) -> Any:
        """A loss may keep state, or be told of a new setting, so each client has its own."""
        if not any(division.loss_is_remote for division in self._trained):
            return None
        loss = self._traced.work.loss
        return (
            copy_of(loss, copies)
            if isinstance(loss, torch.nn.Module)
            else copy.deepcopy(loss, copies)
        )

    def coder(self, cut: int) -> Coder:
        """The codecs of one of the client's cuts."""
        if not 0 <= cut < len(self._coders):
            raise PartitionerError(f"This client has no cut with the number {cut}.")
        return self._coders[cut]

    def state_to_start_from(self, client: Weights) -> list[Place]:
        """The state that the tail reads, and buffers of its state in which the client differs."""
        own = self._traced.weights.extra
        divisions = self._divisions.values()
        differing = {key for key, mark in client.extra.items() if own.get(key, mark) != mark}
        return [
            place
            for division in divisions
            for place in division.server_state
            if has_address(place) and (place in division.read_state or place.name in differing)
        ]

    def put(self, request: Put, tensors: Named) -> None:
        """Take on settings and state that the client has changed."""
        self._residence.put(request.entries, tensors)

    def sample(self, request: Sample, tensors: Named) -> Message:
        """What the example's stage makes of the client's tensors."""
        division = self._division(request.mode, request.cut, 0)
        shapes = division.check_arrival(tensors, request.shapes)
        inputs = division.leaves(tensors, division.up)
        sampled, _ = sample_stage(division, self._model, self._roots, inputs, shapes)
        return encode(sampled, {})

    def trace(self, request: Trace, tensors: Named) -> None:
        """Learn another path, if the server's own model takes it too."""
        blueprint = request.blueprint
        self._division(blueprint.mode, blueprint.cut, 0)
        if blueprint.number < 1 or len(request.kept) > MOST_LATER_ROUTES:
            raise PartitionerError(f"A client may have {MOST_LATER_ROUTES} other paths in a mode.")
        overrides = {
            place: detached_copy(place.get(self._roots)) for place in self._residence.changed
        }
        traced = trace_call(self._traced, request, tensors, overrides, self._max_message_bytes)
        check_graph(blueprint, traced.program.graph, traced.settings)
        division = Division(traced, blueprint.stages, blueprint.number, blueprint.cut)
        self._divisions = {
            (mode, cut, number): known
            for (mode, cut, number), known in self._divisions.items()
            if (mode, cut) != (blueprint.mode, blueprint.cut) or number in (0, *request.kept)
        }
        self._divisions[blueprint.mode, blueprint.cut, blueprint.number] = division
        if blueprint.mode == "training" and not self._tail().issuperset(
            division.state(self._model, division.remote)
        ):
            self._trained.append(division)
        self._residence.follow(list(self._divisions.values()))

    def _division(self, mode: Mode, cut: int, number: int) -> Division:
        if (mode, 0, 0) not in self._divisions:
            raise PartitionerError("This client connected for inference.")
        if (mode, cut, number) not in self._divisions:
            raise PartitionerError(f"It has not traced a path with the number {number}.")
        return self._divisions[mode, cut, number]

    def run(self, request: Run, tensors: Named) -> Message:
        """The reply to one request. One that is sent again gets the same reply, or error."""
        if not self.is_ready:
            raise Forgotten("It has not finished taking a new place.")
        return self._ledger.reply(request, lambda: self._run(request, tensors))

    def _run(self, request: Run, tensors: Named) -> Message:
        division = self._division(request.mode, request.cut, request.number)
        if request.undo:
            return encode(self._take_back(request), {})
        if request.mode == "inference":
            with torch.no_grad():
                return self._run_forward(division, request, tensors)
        if self._optimizer_watch:
            self._optimizer_watch.check()
            # A client in this process may have been given the very same instance, and follows it.
            is_shared = is_a_clients(self._traced.work.optimizer)
            if self._optimizer_watch.has_new_state() and not is_shared:
                raise PartitionerError(
                    "Its optimizer was given state after this client connected. Fetch the tail, "
                    "and connect again with that state in the client's optimizer."
                )
        if self._optimizer and request.updates:
            named = named_state(self._model).items()
            apply_settings(self._optimizer, {t: request.updates.get(key, {}) for key, t in named})
        if self._optimizer and request.lr is not None:
            set_rate(self._optimizer, request.lr)
        self._accumulation.enter(request.part)
        if request.skips:
            return encode(Ran(0.0, stepped=self._backward(request.part, None)), {})
        run = self._run_backward if request.backward else self._run_forward
        return run(division, request, tensors)

    def _run_forward(self, division: Division, request: Run, tensors: Named) -> Message:
        shapes = division.check_arrival(tensors, request.shapes)
        start_s = self._now_s()
        division.set_flags(self._model)
        inputs = division.leaves(tensors, division.up)
        protect = [slot for slot in division.remote.overwritten if inputs[slot].requires_grad]
        self._undo = Undo(division.remote, self._model, self._roots) if request.tentative else None
        logs = {name: log for name, log in division.logs.items() if name in request.logs}
        try:
            with moving_out(logs) as appended:
                outputs = division.remote.run(
                    self._model, inputs, shapes, protect=protect, roots=self._roots
                )
        except OtherPath as failure:
            header = self._take_back(request)
            header.other_path = (str(failure), failure.found)
            return encode(header, {})
        except Exception as error:
            if self._undo:
                self._undo.restore()
            cause = f"The call failed: {first_line(error)} {division.unlike_the_example(tensors)}"
            raise PartitionerError(cause.strip()) from None
        reply = {name: outputs[slot] for name, slot in division.down.items()}
        header = Ran(0.0, [tuple(shapes[slot]) for slot in division.shapes_down], logs=appended)
        if division.loss_is_remote:
            assert division.loss_slot is not None
            loss = outputs[division.loss_slot]
            weight = torch.full_like(loss, request.part.weight)
            header.stepped = self._backward(request.part, [(loss, weight)])
            reply |= _gradients(division, inputs, request)
        elif request.mode == "training":
            self._accumulation.forwards[request.part.number] = (division, inputs, outputs)
        header.state = self._residence.report(division)
        header.compute_s = self._now_s() - start_s
        return self.coder(request.cut).reply(division, header, reply)

    def _take_back(self, request: Run) -> Ran:
        """Undo the latest run, if it was tentative."""
        if self._undo:
            self._undo.restore()
        self._undo = None
        if request.mode == "training":
            self._accumulation.forwards.pop(request.part.number, None)
        return Ran(0.0, state=self._residence.report())

    def _run_backward(self, division: Division, request: Run, tensors: Named) -> Message:
        forward = self._accumulation.forwards.get(request.part.number)
        if forward is None or forward[0] is not division:
            raise PartitionerError("A backward call needs a forward call before it.")
        _, inputs, outputs = forward
        pairs = []
        for name, gradient in tensors.items():
            output = outputs[division.down[name]] if name in division.down else None
            if output is None or describe(output) != describe(gradient):
                raise PartitionerError(
                    f"A gradient of {describe(gradient)} fits no output of the forward call."
                )
            pairs.append((output, gradient))
        del self._accumulation.forwards[request.part.number]
        start_s = self._now_s()
        stepped = self._backward(request.part, pairs)
        header = Ran(self._now_s() - start_s, stepped=stepped, state=self._residence.report())
        return self.coder(request.cut).reply(
            division, header, _gradients(division, inputs, request)
        )

    def _backward(self, part: Part, pairs: list[tuple[torch.Tensor, torch.Tensor]] | None) -> bool:
        """Add a micro-batch's gradients. After the step's last, update the weights, and say so."""
        self._undo = None
        is_complete = self._accumulation.add(part, pairs)
        if is_complete:
            update(self._optimizer)
            self._steps += 1
        self._residence.detach()
        return is_complete

    def fetch(self, request: Fetch) -> Message:
        """The next part of the tail, of its optimizer's state, or of its own state."""
        if request.numbers:
            state = self._residence.tensors(request.numbers)
        elif request.optimizer:
            state = optimizer_state.flatten_with_groups(self._optimizer, self._model, self._tail())
        else:
            # The client's mirror has the state that was reported.
            reported = {id(place.get(self._roots)) for place in self._residence.changed}
            changed = self._tail().union(
                *(division.changed_by_a_call(self._model) for division in self._divisions.values())
            )
            named = named_tensors(self._model).items()
            state = {key: t for key, t in named if t in changed and id(t) not in reported}
        remaining = dict(list(state.items())[request.start :])
        part = next(in_parts(remaining, _FETCH_BYTES))
        return encode(Fetched(len(remaining) - len(part), self._steps), part)

    def load(self, request: Load, tensors: Named) -> None:
        """Take on part of the state of the client's optimizer."""
        if self._optimizer:
            if request.first:
                optimizer_state.clear_state(self._optimizer)
            state = optimizer_state.unflatten(tensors, self._model)
            optimizer_state.put_state(self._optimizer, state)

    def save(self, folder: Path, fetched_steps: int) -> Path | None:
        """Write the tail under the client's keys, if it has had more than `fetched_steps`."""
        if not self._keep or self._steps == fetched_steps:
            return None
        original = unwrap(self._traced.work.model).state_dict()
        tail = self._tail()
        tensors = {}
        for key, tensor in unwrap(self._model).state_dict(keep_vars=True).items():
            if not isinstance(tensor, torch.Tensor) or tensor not in tail:
                continue
            # safetensors holds no sparse tensors. The client still has those that did not change.
            if tensor.layout != torch.strided and _same_sparse(tensor, original[key]):
                continue
            dense = tensor.detach().to_dense()
            on_host = dense.to("cpu", memory_format=torch.contiguous_format, copy=True)
            tensors[self._key_prefix + key] = on_host
        make_folder(folder)
        write_atomically(
            folder / self._name, safetensors.torch.save(tensors, {"steps": str(self._steps)})
        )
        return folder / self._name

    def _tail(self) -> set[torch.Tensor]:
        """As they are now: a step may have put other tensors in the place of buffers."""
        return {
            t for division in self._trained for t in division.state(self._model, division.remote)
        }


def _gradients(division: Division, inputs: Tensors, request: Run) -> Named:
    arrived = division.going_up(inputs)
    return without_discarded(gradients(inputs, division.up), arrived, request.sparse)


def _same_sparse(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.shape != other.shape:
        return False
    difference = one.detach().to_sparse().float() - other.to_sparse().float()
    return not difference.coalesce().values().any()
