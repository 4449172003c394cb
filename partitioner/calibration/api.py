"""Calibrating a model, as users call it."""

import datetime
import functools
import hashlib
import itertools
import math
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from partitioner.calibration.cuts import input_cut, promising_cuts
from partitioner.calibration.gauges import Gauge, GradientAngle, Metric, choose_gauge
from partitioner.calibration.rig import Rig
from partitioner.calibration.survey import LOSSLESS, STARTS, Data, Pair, Survey
from partitioner.core.calibration import (
    DEFAULT_MAX_CHANGE,
    FEWEST_CALLS,
    Basis,
    Calibration,
    Choice,
    answers_needed,
)
from partitioner.core.cuts import heads_at
from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike, check_replaceable, kind_of, read_document
from partitioner.core.fits import Fit
from partitioner.core.profile import Mode, parse_mode
from partitioner.core.units import parse_share
from partitioner.hardware import (
    choose_device,
    clock_for,
    describe_machine,
    set_threads,
    settle_allocator,
)
from partitioner.introspection.places import detached_copy
from partitioner.introspection.sandbox import RandomState, Sandbox
from partitioner.introspection.templates import tensors_in
from partitioner.profiling import ProgressLine
from partitioner.runtime import TracedWorkload, own_codecs, weights_summary
from partitioner.wire import FAMILIES, Codec, codec_named, family_of, fits_for, time_codecs
from partitioner.workloads import (
    Call,
    Workload,
    as_workload,
    calls_in,
    find_batch,
    move_modules,
    read_data,
)

Wanted = str | Codec | tuple[str | Codec, str | Codec]
_DEFAULTS: dict[Mode, list[Pair]] = {
    "inference": [Pair(name) for name in (LOSSLESS, "uint8", "jpeg", "webp", "step", "transform")],
    "training": [
        *map(Pair, (LOSSLESS, "uint8", "jpeg")),
        *(Pair(name, "unbiased") for name in ("signs", "step")),
    ],
}
# Unless the user says how many samples to take, it is this many times what the budget needs.
_AMPLE = 4
_MOST_DATA_BYTES = 4_000_000_000


def calibrate(
    model: nn.Module | Workload,
    batches: Iterable[Any] | PathLike,
    *,
    mode: str = "inference",
    metric: Metric | str | None = None,
    codecs: Sequence[Wanted] = (),
    cuts: Sequence[str] = (),
    max_change: str | float = DEFAULT_MAX_CHANGE,
    samples: int | None = None,
    save_to: PathLike | None = None,
    device: str | torch.device | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Calibration:
    """Measure the bytes and the change of each codec, at the cuts that could win.

    Levels are sought that come near `max_change`. With `save_to`, what is measured is kept after
    each cut, and a run that was interrupted goes on from there. The model is left as it was.
    """
    chosen = parse_mode(mode)
    budget = parse_share(max_change)
    if not budget or (samples is not None and samples < 1):
        raise PartitionerError("Give a max_change above 0, and at least 1 sample.")
    if chosen == "training" and metric is not None:
        raise PartitionerError("In training the change is that of the gradient. Give no metric.")
    if save_to is not None:
        check_replaceable(save_to, Calibration)
        check_replaceable(_draft_of(Path(save_to)), Calibration)
    work = as_workload(model)
    if not work.args and not work.kwargs:
        raise PartitionerError("Calibrate a pt.Workload with an example: pt.Workload(model, x).")
    pairs, own = _wanted(codecs, chosen)
    if isinstance(batches, str | os.PathLike):
        batches = read_data(work, batches)
    calls = calls_in(work, batches)
    with (
        Sandbox(work.model, work.loss) as sandbox,
        ProgressLine(f"{work.name}, {chosen}", shown=progress) as say,
    ):
        set_threads(threads)
        settle_allocator()
        target = choose_device(device)
        sandbox.remember_random_state(target)
        say("tracing")
        move_modules(work, target)
        traced = TracedWorkload(work, target)
        graph = traced.in_mode(chosen).program.graph
        names = [cuts] if isinstance(cuts, str) else list(dict.fromkeys(cuts))
        for name in names:
            heads_at(graph, [name])
        rig = Rig(traced, chosen, input_cut(graph), keeps_heads=False)
        reader = _Reader(traced, chosen, rig, functools.partial(say, "the unsplit model"))
        data, basis = reader.read(calls, metric, budget, samples)
        basis.check_enough_for(budget)
        options = (chosen, getattr(metric, "__qualname__", metric), pairs, names, budget, basis)
        result = Calibration(
            model=str(work.name),
            mode=chosen,
            date=datetime.date.today().isoformat(),
            basis=basis,
            batch_size=find_batch(work, traced.in_mode(chosen).program).size,
            machine=describe_machine(target),
            step_s=reader.step_s,
            codec_times=time_codecs(),
            digest=_digest(data.calls, (*options, [tensor.shape for tensor in graph.inputs])),
            pending=tuple(names or promising_cuts(graph, rig.node_times_s())),
            graph=graph,
        )
        result = _resumed(result, save_to)
        while result.pending:
            cut = result.pending[0]
            said = functools.partial(say, f"the cut after {cut} ({len(result.pending) - 1} more)")
            survey = Survey(traced, chosen, cut, data, own, result.fits, said)
            choices = survey.choices(pairs, budget, math.inf if names else _to_beat(result, budget))
            result = _with(result, choices, survey.fits)
            if not result.pending and not result.choices:
                raise PartitionerError(
                    "No codec suits what crosses at these cuts. Only floating-point tensors of 512 "
                    "bytes or more are compressed, and uint8, jpeg and webp take only image inputs."
                )
            if save_to is not None:
                _save(result, Path(save_to))
    return result


def _wanted(codecs: Sequence[Wanted], mode: Mode) -> tuple[list[Pair], dict[str, Codec]]:
    """The pairs to try, and the user's own codecs. The defaults stay unless a built-in is named."""
    listed = [codecs] if isinstance(codecs, str | Codec) else codecs
    given = [own if isinstance(own, tuple) else (own,) for own in listed]
    own = own_codecs(c for pair in given for c in pair if not isinstance(c, str))

    def name_of(codec: str | Codec) -> str:
        if isinstance(codec, Codec):
            return codec.name
        # A transform cannot be made before it is fitted.
        is_open = codec in STARTS or family_of(codec) == "transform"
        return codec if is_open else codec_named(codec).name

    pairs = []
    for value, *gradient in given:
        is_rounded = isinstance(value, str) and FAMILIES.get(family_of(value)) and value != LOSSLESS
        default = "unbiased" if is_rounded else LOSSLESS
        pairs.append(Pair(name_of(value), name_of(gradient[0]) if gradient else default))
    names_a_built_in = any(isinstance(pair[0], str) for pair in given)
    return pairs if names_a_built_in else _DEFAULTS[mode] + pairs, own


class _Reader:
    """Takes calls from the data, and runs each unsplit. `step_s` is then what one example takes."""

    def __init__(
        self, traced: TracedWorkload, mode: Mode, rig: Rig, say: Callable[[str], None]
    ) -> None:
        self._traced = traced
        self._mode = mode
        self._rig = rig
        self._say = say
        self.step_s = 0.0

    def read(
        self, source: Iterator[Call], metric: Metric | str | None, budget: float, most: int | None
    ) -> tuple[Data, Basis]:
        """The first `most` samples or, with None, as many as are ample for the `budget`."""
        now_s = clock_for(self._traced.device).now_s
        calls: list[Call] = []
        references = []
        gauge: Gauge | None = GradientAngle() if self._mode == "training" else None
        times_s = []
        samples = 0
        answers = 0
        size_bytes = 0
        draws = False
        needs_labels = self._traced.work.labels is not None
        with self._rig.afresh():
            state = RandomState()
            for call in source:
                # A loader may fill the same tensors again, and may draw random numbers itself.
                calls.append(call := detached_copy(call))
                if self._mode == "training" and call.labels is None and needs_labels:
                    raise PartitionerError("The data has no labels. Give (inputs, labels) pairs.")
                state.restore()
                self._say(f"sample {samples + 1}")
                start_s = now_s()
                output = self._rig.output(call)
                times_s.append((now_s() - start_s) / call.samples)
                before, state = state, RandomState()
                draws = draws or state != before
                gauge = gauge or choose_gauge(self._traced.work, metric, output, call)
                references.append(gauge.reference(output, call))
                samples += call.samples
                answers += len(gauge.compare(references[-1], output, call))
                size_bytes += sum(
                    t.numel() * t.element_size() for t in tensors_in((call, references[-1]))
                )
                is_ample = len(calls) >= 2 * FEWEST_CALLS and answers >= _AMPLE * answers_needed(
                    budget
                )
                if (samples >= most if most else is_ample) or size_bytes > _MOST_DATA_BYTES:
                    break
        if not gauge or not answers:
            raise PartitionerError("The data holds no samples.")
        self.step_s = statistics.median(times_s) * max(call.samples for call in calls)
        has_state = bool(self._rig.first.program.graph.states)
        is_repeatable = self._mode == "inference" and not draws and not has_state
        weights = weights_summary(self._traced.weights)
        basis = Basis(gauge.measure, samples, len(calls), answers, weights)
        return Data(calls, references, gauge, is_repeatable), basis


def _digest(calls: list[Call], options: object) -> str:
    """It is the same for the same calls in another order, as a loader that shuffles gives them."""

    def of_call(call: Call) -> bytes:
        digest = hashlib.sha256()
        for tensor in tensors_in(call):
            flat = tensor.cpu().to_dense().contiguous().reshape(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
        return digest.digest()

    parts = itertools.chain([repr(options).encode()], sorted(map(of_call, calls)))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _resumed(fresh: Calibration, path: PathLike | None) -> Calibration:
    """The interrupted run of the same calibration on this machine for `path`, or else `fresh`."""
    if path is None or kind_of(draft := _draft_of(Path(path))) != Calibration.FORMAT:
        return fresh
    saved = read_document(draft, Calibration)
    return saved if (saved.digest, saved.machine) == (fresh.digest, fresh.machine) else fresh


def _save(result: Calibration, path: Path) -> None:
    """An earlier calibration at `path` stays until this one is whole."""
    if result.pending:
        result.save(_draft_of(path))
    else:
        result.save(path)
        _draft_of(path).unlink(missing_ok=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.unfinished")


def _to_beat(result: Calibration, budget: float) -> float:
    """The least that an earlier cut than the next sends within the budget, the input's apart."""
    inner = (choice for choice in result.choices if choice.cut != input_cut(result.graph))
    return min((c.size_bytes for c in inner if c.change.bound <= budget), default=math.inf)


def _with(result: Calibration, choices: list[Choice], fits: dict[str, Fit]) -> Calibration:
    """`result` after its next cut. Only fits that some choice uses are kept."""
    kept = dict(result.fits)
    for choice in choices:
        for name, fit in fits_for(choice, fits).items():
            kept[name] = kept.get(name, {}) | fit
    return replace(
        result, pending=result.pending[1:], choices=(*result.choices, *choices), fits=kept
    )
