"""Running cuts for real, and setting what they took beside what was predicted."""

import itertools
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from partitioner.core.differences import difference
from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike
from partitioner.core.link import Link, as_link
from partitioner.core.plan import Plan
from partitioner.core.profile import Machine, Profile
from partitioner.core.verification import Verification
from partitioner.hardware import choose_device, describe_machine, set_threads
from partitioner.introspection.places import detached_copy
from partitioner.introspection.sandbox import Sandbox
from partitioner.introspection.templates import tensors_in
from partitioner.planning import Planner, Problem
from partitioner.profiling import ProgressLine
from partitioner.runtime import TracedWorkload
from partitioner.verification.bench import MOST_REPEATS, Bench, check_hardware
from partitioner.verification.local_server import emulated
from partitioner.workloads import Call, Workload, calls_in, import_codec, move_modules, workload


def verify(
    device: Profile,
    server: Profile,
    link: Link | str,
    *,
    model: str,
    model_options: Mapping[str, Any] | None = None,
    remote: str | None = None,
    token: str | None = None,
    tls_ca: PathLike | None = None,
    cuts: int | None = 3,
    repeats: int | None = None,
    data: Iterable[Any] | PathLike | None = None,
    codecs: Sequence[str] = (),
    progress: bool | None = None,
    **options: Any,
) -> Verification:
    """Run the best cut, both baselines and `cuts` others; with `cuts=None`, every cut point.

    `model` and `model_options` are those of `workload`. With no `remote`, a server starts in
    another process here and `link` is emulated. With one, `link` describes the real link.
    Steps run on `data`, as `calibrate` takes it, or else on the example.
    `codecs` are the user's own that a calibration has measured, each as `file.py:name`.
    """
    if not isinstance(model, str):
        raise PartitionerError("verify builds the model by name: model='file.py:name'.")
    link = as_link(link)
    problem = Planner(device, server, **options).problem
    own, other = _check_verifiable(problem)
    if (repeats is not None and repeats < 1) or (cuts or 0) < 0:
        raise PartitionerError("Give at least 1 repeat, and no negative number of cuts.")
    if problem.calibration and data is None:
        raise PartitionerError(
            "What a codec sends depends on the values, and the example's are random. Give --data "
            "like the calibration's."
        )
    own_codecs = list(map(import_codec, codecs))
    best = problem.best(link)
    plans = _candidates(problem, best, cuts, allowed_only=remote is not None)
    with Sandbox() as stack:
        say = stack.enter_context(ProgressLine("verify", shown=progress))
        set_threads(own.threads)
        here = choose_device(own.device)
        check_hardware("device", own, describe_machine(here))
        traced = TracedWorkload(workload(model, **model_options or {}), here)
        move_modules(traced.work, here)
        if found := difference(traced.in_mode(device.mode).program.graph, problem.cost.graph):
            raise PartitionerError(
                f"{model} differs from the profiles in {found.what}: it has {found.one}, and they "
                f"have {found.other}. Give the model options that were used for profiling."
            )
        examples = _examples(traced.work, data)
        if (address := remote) is None:
            say("starting a server")
            token = secrets.token_urlsafe(24)
            tls_ca = None
            address = stack.enter_context(
                emulated(model, model_options or {}, codecs, other, link, token)
            )
        access = {"token": token, "tls_ca": tls_ca}
        bench = Bench(traced, other, address, access, repeats, own_codecs, examples)
        results = []
        for number, plan in enumerate(plans, 1):
            say(f"cut {number} of {len(plans)}, {plan.label}")
            results.append(bench.measure(plan, best))
        say("finalists")
        fastest, regret = bench.play_off(plans, results)
    return Verification(
        model=device.model,
        mode=device.mode,
        link=link,
        precision=problem.options.precision,
        emulated=remote is None,
        cuts=tuple(results),
        fastest=fastest,
        regret=regret,
    )


def _check_verifiable(problem: Problem) -> tuple[Machine, Machine]:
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


def _examples(work: Workload, data: Iterable[Any] | PathLike | None) -> list[Any]:
    """The first few calls with the example's shapes, which are the ones that were predicted."""
    if data is None:
        return [(work.args, work.kwargs, work.labels)]

    def shapes(call: Call | Workload) -> list[Any]:
        return [tensor.shape for tensor in tensors_in((call.args, call.kwargs))]

    calls = itertools.islice(calls_in(work, data), 10 * MOST_REPEATS)
    fitting = itertools.islice((c for c in calls if shapes(c) == shapes(work)), MOST_REPEATS)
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


def _candidates(
    problem: Problem, best: Plan, count: int | None, *, allowed_only: bool
) -> list[Plan]:
    """On a real link, a cut that breaks a constraint is not run: it could send what is private."""
    stride = 1 if count is None else 1 + problem.cost.node_count // max(200, 4 * count)
    points = problem.cut_points(best.link, stride)
    inner = [plan for plan in points if plan.is_split and not plan.violations]
    if count is not None and count < len(inner):
        inner = [inner[(2 * k + 1) * len(inner) // (2 * count)] for k in range(count)]
    unsplit = [plan for plan in points if not plan.is_split and not plan.violations]
    if not allowed_only:
        unsplit = list(problem.unsplit_plans(best.link).values())
    if problem.calibration:
        others = (problem.uncompressed_plan(best.link), problem.compressed_input_plan(best.link))
        unsplit += [plan for plan in others if plan and not (allowed_only and plan.violations)]
    distinct = {(plan.device_nodes, plan.codec): plan for plan in (*unsplit, *inner, best)}
    return sorted(distinct.values(), key=lambda plan: len(plan.device_nodes))
