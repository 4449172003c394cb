"""A server that runs the tail of any cut of one model."""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import grpc
import torch
from torch import nn

from partitioner import wire
from partitioner.core.errors import PartitionerError, reason_of
from partitioner.core.files import PathLike, check_writable
from partitioner.core.profile import Mode
from partitioner.core.units import format_bytes, parse_bytes
from partitioner.execution import decode, encode
from partitioner.hardware import choose_device, describe_machine, set_threads, settle_allocator
from partitioner.introspection.sandbox import collector_paused
from partitioner.runtime import agreement, optimizer_state
from partitioner.runtime.coding import own_codecs
from partitioner.runtime.division import Named
from partitioner.runtime.protocol import (
    Close,
    Closed,
    Fetch,
    Load,
    Open,
    Opened,
    Put,
    Ready,
    Run,
    Sample,
    Trace,
    Updates,
)
from partitioner.runtime.server.monitor import Job, Monitor
from partitioner.runtime.server.refusals import Refusal
from partitioner.runtime.server.saved_tails import SavedTails
from partitioner.runtime.server.seats import Seats
from partitioner.runtime.server.server_log import log
from partitioner.runtime.server.session import Session
from partitioner.runtime.server.worker import Worker
from partitioner.runtime.traced import TracedWorkload
from partitioner.runtime.values import address_of
from partitioner.wire import Codec, Forgotten, Message, answer_probe
from partitioner.workloads import Workload, as_workload, move_modules

if TYPE_CHECKING:
    from partitioner.runtime.server.metrics import Metrics

_GRACE_S = 10.0
# These touch no tensor, and so do not wait for the worker.
_AT_ONCE = ("Beat", "Probe")
Crossing = TypeVar("Crossing", Run, Sample)


class Server:
    """Serves from the moment it is made until `stop`, or the end of a `with` block.

    The model moves to `device`, and is never trained itself. Tails that clients trained and did
    not fetch are written to `save_to`, and new training is refused where they might come to over
    `max_saved`. Clients may use the built-in codecs, and these `codecs`.

    `metrics` is an address for Prometheus, and `health` one for probes that cannot use TLS. Each
    is `HOST:PORT`, or a port on loopback. `metrics_address` and `health_address` are those in use.
    """

    def __init__(
        self,
        model: nn.Module | Workload,
        args: Any = (),
        kwargs: Any = None,
        *,
        loss: Callable[..., torch.Tensor] | None = None,
        labels: Any = None,
        optimizer: Any = None,
        codecs: Iterable[Codec] = (),
        listen: str = "127.0.0.1:0",
        token: str | None = None,
        tls_cert: PathLike | None = None,
        tls_key: PathLike | None = None,
        max_clients: int = 8,
        max_message: str | int = "256MB",
        save_to: PathLike = "partitioner-tails",
        max_saved: str | int | None = None,
        metrics: str | int | None = None,
        health: str | int | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        token = wire.find_token(token)
        credentials = wire.server_credentials(listen, token, tls_cert, tls_key)
        self._codecs = own_codecs(codecs)
        self._max_message_bytes = parse_bytes(max_message)
        if not 1 <= max_clients <= 1000:
            raise PartitionerError(f"Cannot serve {max_clients} clients. Give from 1 to 1000.")
        cap_bytes = None if max_saved is None else parse_bytes(max_saved)
        self.metrics_address = None if metrics is None else wire.on_loopback_by_default(metrics)
        self.health_address = None if health is None else wire.on_loopback_by_default(health)
        self._health = wire.Health()
        folder = Path(save_to).resolve()
        check_writable(folder / "tail" if folder.exists() else folder)
        work = as_workload(model, args, kwargs, loss=loss, labels=labels, optimizer=optimizer)
        self._traced = TracedWorkload(work, choose_device(device))
        self._stopped = False
        set_threads(threads)
        settle_allocator()
        self._prepare()
        self._tails = SavedTails(folder, cap_bytes, work.model, max_clients)
        figures = self._make_metrics() if self.metrics_address else None
        self._monitor = Monitor(max_clients, figures)
        self._seats = Seats(max_clients, self._tails, self._monitor)
        self.saved = self._seats.saved
        self._gate = wire.Gate(token, self._monitor.refused, self._health.public())

        # Whatever touches a tensor runs on the worker: MPS must be used from one thread at a time.
        self._jobs: dict[str, Job] = {
            "Open": self._open,
            "Put": self._put,
            "Sample": self._sample,
            "Ready": self._ready,
            "Trace": self._trace,
            "Run": self._run,
            "Fetch": self._fetch,
            "Load": self._load,
            "Close": self._close,
            "Beat": self._beat,
            "Probe": answer_probe,
        }
        # If one address is taken, the others are given back.
        with ExitStack() as listeners:
            self._worker = Worker()
            listeners.callback(self._worker.close)
            if figures and self.metrics_address:
                port = figures.listen(self.metrics_address)
                listeners.callback(figures.close)
                self.metrics_address = _with_port(self.metrics_address, port)
            if self.health_address:
                probed, port = self._health.listen(self.health_address)
                listeners.callback(lambda: probed.stop(0).wait())
                self.health_address = _with_port(self.health_address, port)
            self._server, port = wire.listen(
                listen,
                {name: _refusing(functools.partial(self._call, name)) for name in self._jobs},
                workers=4 * max_clients + 8,
                max_message_bytes=self._max_message_bytes,
                credentials=credentials,
                gate=self._gate,
                health=self._health,
                pipe=wire.pipe_handler(self._submit, self._max_message_bytes, self._gate.closed),
            )
            self._helpers = listeners.pop_all()
        self.address = _with_port(listen, port)
        self._log_start()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def compute_until(self, stopping: threading.Event) -> None:
        """Compute on the calling thread. The main one is quicker than the background."""
        self._worker.work_until(stopping)

    def stop(self) -> None:
        """Let running steps end, and save every trained tail. `saved` then lists the files."""
        if self._stopped:
            return
        log.info("Stopping.")
        self._health.stopping()
        # The port stays open for health checks, unless a call must be broken off.
        if not self._gate.close(_GRACE_S):
            self._server.stop(0).wait()
        try:
            # If this raises, the tails that are left stay in memory for another `stop`.
            self._worker.call(self._seats.empty)
        finally:
            self._server.stop(0).wait()
            self._monitor.close()
        self._helpers.close()
        self._stopped = True

    def _job(
        self, name: str, message: memoryview, peer: str | None = None
    ) -> Callable[[], Message]:
        """The call of that name, for the worker to run. Only in this form is it logged and counted.

        `peer` is the caller's address, as gRPC gives it.
        """
        if name not in self._jobs:
            self._monitor.refused("damaged", peer)
            raise PartitionerError("The server has no such call.")
        return self._monitor.watched(name, self._jobs[name], message, peer)

    def _call(self, name: str, message: memoryview, peer: str) -> Message:
        job = self._job(name, message, peer)
        reply: Message = job() if name in _AT_ONCE else self._worker.call(job)
        return reply

    def _submit(self, name: str, message: memoryview, peer: str) -> "Future[Message]":
        """Start a call that came through a pipe. All wait for the worker, to keep their order."""
        return self._worker.submit(self._job(name, message, peer))

    def _make_metrics(self) -> "Metrics":
        from partitioner.runtime.server.metrics import Metrics

        tails = self._tails
        metrics = Metrics()
        metrics.gauge("clients", "Clients that have a place.", lambda: len(self._seats))
        metrics.gauge("saved_tails_bytes", "The tails in the folder.", tails.used_bytes)
        metrics.gauge(
            "reserved_tails_bytes",
            "Room kept for the tails of clients now training.",
            lambda: self._seats.reserved_bytes(),
        )
        metrics.gauge("max_saved_bytes", "The cap on both together.", lambda: tails.cap_bytes)
        return metrics

    def _log_start(self) -> None:
        tails = self._tails
        log.info(
            "Listening on %s. Saved tails take %s of at most %s, in %s.",
            self.address,
            format_bytes(tails.used_bytes()),
            format_bytes(tails.cap_bytes),
            tails.folder,
        )
        if self.metrics_address:
            log.info("Metrics are at http://%s/metrics.", self.metrics_address)
        if self.health_address:
            log.info("Health checks without TLS are answered on %s.", self.health_address)

    def _prepare(self) -> None:
        """Do now what the first client would otherwise wait for."""
        traced = self._traced
        work = self._traced.work
        move_modules(work, traced.device)
        self._machine = describe_machine(traced.device)
        self._cannot: dict[Mode, PartitionerError] = {}
        self._updates: Updates = {}
        for mode in get_args(Mode):
            try:
                traced.in_mode(mode)
                if mode == "training":
                    self._updates = traced.updates()
            except PartitionerError as error:
                self._cannot[mode] = error
        if len(self._cannot) > 1:
            raise self._cannot["inference"]
        self._weights = traced.weights

    @collector_paused()
    def _open(self, message: memoryview) -> Message:
        request, _ = decode(message, Open)
        trains = any(blueprint.mode == "training" for blueprint in request.blueprints)
        if request.session in self._seats and not trains:
            # An opening that was broken off may have changed settings. This one starts afresh.
            self._seats.leave(request.session, 0)
        if request.session not in self._seats:
            try:
                self._check_agreement(request)
            except PartitionerError as error:
                raise Refusal("mismatch", str(error)) from None
            saving = trains and request.keep
            self._seats.make_room(saving=saving)
            session = Session(self._traced, request, self._max_message_bytes, self._codecs)
            mode: Mode = "training" if trains else "inference"
            self._seats.add(request.session, session, mode, saving=saving)
        state = self._seats.session(request.session).state_to_start_from(request.weights)
        addresses = [address_of(place) for place in state]
        platform = self._weights.platform
        return encode(Opened(self._max_message_bytes, platform, self._machine, addresses), {})

    def _check_agreement(self, request: Open) -> None:
        used: set[int] = set()
        kept: set[int] = set()
        for blueprint in request.every_blueprint():
            if (mode := blueprint.mode) in self._cannot:
                raise PartitionerError(f"It cannot run {mode}. {self._cannot[mode]}")
            traced = self._traced.in_mode(mode)
            agreement.check_graph(blueprint, traced.program.graph, traced.settings)
            program = traced.program
            used.update(id(t) for node in blueprint.stages[1] for t in program.state(node))
            # What the tail changes itself is state, and starts from the client's.
            kept.update(
                id(program.values[slot].tensor) for slot in program.recording.changed_buffers
            )
            kept.update(id(r.place.get(self._traced.roots)) for r in program.recording.residents)
            if mode == "training":
                agreement.check_training(request, self._updates)
                optimizer_state.check_same(request.optimizer_state, self._traced.state_checksums())
        named = agreement.named_tensors(self._traced.work.model).items()
        agreement.check_weights(
            request.weights,
            self._weights,
            {k for k, t in named if id(t) in used and id(t) not in kept},
        )

    def _put(self, message: memoryview) -> Message:
        request, tensors = decode(message, Put, self._traced.device)
        self._seats.session(request.session).put(request, tensors)
        return []

    def _sample(self, message: memoryview) -> Message:
        request, tensors = self._decode_crossing(message, Sample)
        return self._seats.session(request.session).sample(request, tensors)

    def _ready(self, message: memoryview) -> Message:
        request, _ = decode(message, Ready)
        self._seats.session(request.session).is_ready = True
        return []

    def _trace(self, message: memoryview) -> Message:
        request, tensors = decode(message, Trace, self._traced.device)
        self._seats.session(request.session).trace(request, tensors)
        return []

    def _run(self, message: memoryview) -> Message:
        request, tensors = self._decode_crossing(message, Run)
        return self._seats.session(request.session).run(request, tensors)

    def _decode_crossing(self, message: memoryview, kind: type[Crossing]) -> tuple[Crossing, Named]:
        """Only the codecs that the client opened its session with can run."""

        def agreed(request: Crossing) -> Mapping[str, Codec]:
            return self._seats.session(request.session).coder(request.cut).known

        return decode(message, kind, self._traced.device, agreed, self._max_message_bytes)

    def _fetch(self, message: memoryview) -> Message:
        request, _ = decode(message, Fetch)
        return self._seats.session(request.session).fetch(request)

    def _load(self, message: memoryview) -> Message:
        request, tensors = decode(message, Load)
        self._seats.session(request.session).load(request, tensors)
        return []

    def _close(self, message: memoryview) -> Message:
        request, _ = decode(message, Close)
        path = self._seats.leave(request.session, request.fetched_steps)
        return encode(Closed(str(path) if path else None), {})

    def _beat(self, message: memoryview) -> Message:
        self._seats.hear(bytes(message).decode())
        return []


def _with_port(address: str, port: int) -> str:
    return f"{wire.split_address(address)[0]}:{port}"


def _refusing(handler: Callable[[memoryview, str], Message]) -> wire.Handler:
    def handle(message: memoryview, context: Any) -> Message:
        try:
            return handler(message, context.peer())
        except Exception as error:
            is_unknown = isinstance(error, Forgotten)
            code = grpc.StatusCode.NOT_FOUND if is_unknown else grpc.StatusCode.FAILED_PRECONDITION
            reason = reason_of(error)
        return list(context.abort(code, reason[:1000]))

    return handle
