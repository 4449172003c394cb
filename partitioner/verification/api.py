"""Running cuts for real, and setting what they took beside what was predicted."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from partitioner.core.errors import PartitionerError, some_of
from partitioner.core.files import PathLike
from partitioner.core.link import Link, as_link
from partitioner.core.plan import Plan
from partitioner.core.profile import Profile
from partitioner.core.verification import Figure, Verification
from partitioner.introspection.sandbox import Sandbox
from partitioner.planning import Planner, Problem
from partitioner.profiling import ProgressLine
from partitioner.verification.bench import Bench
from partitioner.verification.testbed import Testbed, at_planned_batch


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

    For the objective `throughput`, inference is timed as a stream. The batch and the micro-batches
    are the plan's, and the best plan without micro-batches then runs too.
    """
    link = as_link(link)
    problem = Planner(device, server, **options).problem_at(link)
    if (repeats is not None and repeats < 1) or (cuts or 0) < 0:
        raise PartitionerError("Give at least 1 repeat, and no negative number of cuts.")
    with Sandbox() as stack:
        say = stack.enter_context(ProgressLine("verify", shown=progress))
        model_options = at_planned_batch(model_options, device, problem)
        testbed = Testbed(problem, model, model_options, data, codecs)
        best = problem.best(link)
        plans = _candidates(problem, best, cuts, allowed_only=remote is not None)
        if remote is None:
            say("starting a server")
            stack.enter_context(testbed.start_server(link))
        else:
            testbed.use_server(remote, token, tls_ca)
        figure, notes = _figure(best, testbed)
        bench = Bench(testbed, figure, repeats)
        results = []
        for number, plan in enumerate(plans, 1):
            say(f"cut {number} of {len(plans)}, {plan.label}")
            results.append(bench.measure(plan, best))
        say("finalists")
        fastest, regret = bench.play_off(plans, results)
    for reason, labels in bench.refusals.items():
        notes.append(f"A real client would be refused for {some_of(labels)}. {reason}")
    return Verification(
        model=device.model,
        mode=device.mode,
        link=link,
        precision=problem.options.precision,
        emulated=remote is None,
        cuts=tuple(results),
        fastest=fastest,
        regret=regret,
        figure=figure,
        batch_size=best.batch_size,
        notes=tuple(notes),
    )


def _figure(best: Plan, testbed: Testbed) -> tuple[Figure, list[str]]:
    """Which of a plan's figures to check, and a note if that is not the one that was asked for."""
    if best.options.objective != "throughput":
        return "total_s", []
    if best.mode == "training":
        reason = "A training step needs the weights of the last, so steps cannot overlap"
    elif best.options.clients > 1:
        reason = f"One client ran, where the plan is for {best.options.clients}"
    elif testbed.has_state:
        reason = "The model keeps state between calls, so its frames cannot overlap"
    else:
        return "step_s", []
    return "total_s", [f"{reason}. The times are those of single steps, and not of a stream."]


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
    sequential = problem.sequential
    others = [sequential.best_if_any(best.link)] if best.micro_batches > 1 else []
    if problem.calibration:
        others += [
            sequential.uncompressed_plan(best.link),
            problem.compressed_input_plan(best.link),
        ]
    baselines = [plan for plan in others if plan and not (allowed_only and plan.violations)]
    plans = (*unsplit, *baselines, *inner, best)
    distinct = {(plan.device_nodes, plan.codec, plan.micro_batches): plan for plan in plans}
    return sorted(distinct.values(), key=lambda plan: len(plan.device_nodes))
