"""The model, its inputs and a server, checked against the profiles that made the predictions."""

import itertools
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from partitioner.core.differences import difference
from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike
from partitioner.core.link import Link
from partitioner.core.plan import Plan
from partitioner.core.profile import Machine, Profile
from partitioner.hardware import choose_device, describe_machine, set_threads
from partitioner.introspection.modes import switch
from partitioner.introspection.modules import wrapped
from partitioner.introspection.places import detached_copy
from partitioner.introspection.sandbox import Sandbox
from partitioner.introspection.templates import tensors_in
from partitioner.planning import Problem
from partitioner.runtime import Client, Coder, Menu, TracedWorkload, coder_for
from partitioner.tracing import Signature
from partitioner.verification.local_server import emulated
from partitioner.wire import Connection, PacedLink
from partitioner.workloads import (
    Call,
    Workload,
    calls_in,
    import_codec,
    move_modules,
    place,
    workload,
)

_MOST_EXAMPLES = 15
# The arguments, keyword arguments and labels of one step.
Example = tuple[Any, Any, Any]


class Testbed:
    """Builds the model as the device's profile ran it. It sets torch's threads, and leaves them so.

    Clients can be made once it has a server, from `use_server` or `start_server`.
    """

    def __init__(
        self,
        problem: Problem,
        model: str,
        model_options: Mapping[str, Any],
        data: Iterable[Any] | PathLike | None,
        codecs: Sequence[str],
    ) -> None:
        if not isinstance(model, str):
            raise PartitionerError("verify builds the model by name: model='file.py:name'.")
        own, self._server_machine = _machines(problem)
        if problem.calibration and data is None:
            raise PartitionerError(
                "What a codec sends depends on the values, and the example's are random. Give "
                "--data like the calibration's."
            )
        self.mode = problem.device.mode
        self._recipe = (model, model_options, codecs)
        self._codecs = list(map(import_codec, codecs))
        set_threads(own.threads)
        here = choose_device(own.device)
        _check_hardware("device", own, describe_machine(here))
        self.traced = TracedWorkload(workload(model, **model_options), here)
        move_modules(self.traced.work, here)
        graph = self.traced.in_mode(self.mode).program.graph
        if found := difference(graph, problem.cost.graph):
            raise PartitionerError(
                f"{model} differs from the profiles in {found.what}: it has {found.one}, and they "
                f"have {found.other}. Give the model options that were used for profiling."
            )
        self.has_state = bool(graph.states)
        self._writes_arguments = any(state.kind == "argument" for state in graph.states)
        self.is_local = False
        self._run_unsplit(_examples(self.traced.work, data))

    def _run_unsplit(self, examples: list[Example]) -> None:
        """Put the `examples` on the device, and note the output that is `expected` of the first."""
        work = self.traced.work

        def run(placed: list[Example]) -> None:
            self.examples = placed
            args, kwargs, _ = detached_copy(placed[0])
            self.expected = tensors_in(work.returned(work.model(*args, **kwargs)))

        with Sandbox(work.model) as sandbox, torch.no_grad():
            switch(work.model, sandbox, training=False)
            # As in a trace, wrappers are passed over: DataParallel would scatter over every GPU.
            for module in work.model.modules():
                if (inner := wrapped(module)) is not None:
                    vars(module)["forward"] = inner
            place(examples, self.traced.device, run)

    def example(self, number: int) -> Example:
        """Each of `examples` in turn. A model that writes to its arguments gets a copy."""
        example = self.examples[number % len(self.examples)]
        return detached_copy(example) if self._writes_arguments else example

    def frame(self, number: int) -> object:
        """An example as `map` takes it: a tuple, or a dict if some arguments are given by name."""
        args, kwargs, _ = self.example(number)
        if not kwargs:
            return tuple(args)
        names = Signature.of(self.traced.work.model).positional
        if len(names) < len(args):
            raise PartitionerError(
                "A frame of a stream gives its arguments all by position or all by name, and this "
                "model's example needs both. Verify it with --objective latency."
            )
        return dict(zip(names, args, strict=False)) | kwargs

    def use_server(
        self,
        address: str,
        token: str | None,
        tls_ca: PathLike | None,
        paced: PacedLink | None = None,
    ) -> None:
        """Have clients connect to a server that is running, through `paced` if it is given."""
        self._address = address
        self._access: dict[str, Any] = {"token": token, "tls_ca": tls_ca, "emulate": paced}

    @contextmanager
    def start_server(self, link: Link) -> Iterator[PacedLink]:
        """Have clients connect to a new process here, over the emulated link that this gives."""
        token = secrets.token_urlsafe(24)
        with emulated(*self._recipe, self._server_machine, link, token) as paced:
            self.use_server(paced.address, token, None)
            self.is_local = True
            yield paced

    @contextmanager
    def client(self, at: Plan | Menu, timeout_s: float, *, real: bool) -> Iterator[Client]:
        """A `real` client checks and mirrors all that one from `connect` does.

        Any other does not, and so may share the model with others, and leaves no tail behind.
        """
        with ExitStack() as stack:
            line = Connection(self._address, timeout=timeout_s, **self._access)
            stack.enter_context(closing(line))
            coder = self._coder(at) if isinstance(at, Plan) else self._coder
            client = Client(self.traced, line, at, self.mode, coder, keep=real)
            stack.callback(self._close, client)
            _check_hardware("server", self._server_machine, client.server_machine)
            yield client

    def _coder(self, plan: Plan) -> Coder:
        return coder_for(plan, own=self._codecs)

    def _close(self, client: Client) -> None:
        if (saved := client.close()) and self.is_local:
            Path(saved).unlink()


def at_planned_batch(
    model_options: Mapping[str, Any] | None, device: Profile, problem: Problem
) -> dict[str, Any]:
    """The model's options, with the batch that the plan takes of a profile of several sizes."""
    options = dict(model_options or {})
    if device.other_sizes and (problem.options.batch_size or options.get("batch") is None):
        options["batch"] = problem.batch_size
    return options


def _machines(problem: Problem) -> tuple[Machine, Machine]:
    if problem.edge or problem.options.input_bytes:
        raise PartitionerError(
            "verify runs one server and sends tensors, so it takes no --edge or --input-size."
        )
    machines = []
    for side, profile in problem.cost.profiles.items():
        if profile.real_machine is None:
            raise PartitionerError(
                f"The {side}'s profile is {profile.describe()}, so no machine here takes those "
                "times. verify needs unscaled profiles, measured on the machines that it runs on."
            )
        machines.append(profile.real_machine)
    return machines[0], machines[1]


def _check_hardware(side: str, profiled: Machine, present: Machine) -> None:
    def hardware(machine: Machine) -> str:
        return f"{machine.describe()} ({machine.cores} cores)"

    if hardware(profiled) != hardware(present):
        raise PartitionerError(
            f"The {side}'s profile is from other hardware: {hardware(profiled)}, where the {side} "
            f"now is {hardware(present)}. Profile it again there."
        )


def _examples(work: Workload, data: Iterable[Any] | PathLike | None) -> list[Example]:
    """The first few calls with the example's shapes, which are the ones that were predicted."""
    if data is None:
        return [(work.args, work.kwargs, work.labels)]

    def shapes(call: Call | Workload) -> list[Any]:
        return [tensor.shape for tensor in tensors_in((call.args, call.kwargs))]

    calls = itertools.islice(calls_in(work, data), 10 * _MOST_EXAMPLES)
    fitting = itertools.islice((c for c in calls if shapes(c) == shapes(work)), _MOST_EXAMPLES)
    examples = [
        detached_copy((c.args, c.kwargs, work.labels if c.labels is None else c.labels))
        for c in fitting
    ]
    if not examples:
        raise PartitionerError(
            "None of the data's first batches has the shapes that were profiled. Give batches of "
            "at least the example's size, with samples of its size."
        )
    return examples
