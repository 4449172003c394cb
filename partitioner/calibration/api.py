"""Calibrating a model, as users call it."""

import datetime
import functools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from partitioner.calibration import drafts
from partitioner.calibration.cuts import input_cut, promising_cuts
from partitioner.calibration.data import Reader
from partitioner.calibration.gauges import Metric
from partitioner.calibration.rig import Rig
from partitioner.calibration.survey import STARTS, Pair, Survey
from partitioner.core.calibration import (
    DEFAULT_MAX_CHANGE,
    Calibration,
    Choice,
)
from partitioner.core.cuts import heads_at
from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike, check_replaceable
from partitioner.core.fits import Fit
from partitioner.core.profile import Mode, parse_mode
from partitioner.core.units import parse_share
from partitioner.execution import present_autocast
from partitioner.hardware import (
    choose_device,
    describe_machine,
    set_threads,
    settle_allocator,
)
from partitioner.introspection.sandbox import Sandbox
from partitioner.profiling import ProgressLine
from partitioner.runtime import LOSSLESS, TracedWorkload, own_codecs
from partitioner.wire import FAMILIES, Codec, codec_named, family_of, fits_for, time_codecs
from partitioner.workloads import (
    Call,
    Workload,
    as_workload,
    calls_in,
    find_batch,
    move_modules,
)

Wanted = str | Codec | tuple[str | Codec, str | Codec]
_DEFAULTS: dict[Mode, list[Pair]] = {
    "inference": [Pair(name) for name in (LOSSLESS, "uint8", "jpeg", "webp", "step", "transform")],
    "training": [
        *map(Pair, (LOSSLESS, "uint8", "jpeg")),
        *(Pair(name, "unbiased") for name in ("signs", "step")),
    ],
}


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
    if present_autocast():
        raise PartitionerError(
            "An autocast around calibrate would not reach a server. Put it inside the model's "
            "forward."
        )
    if save_to is not None:
        check_replaceable(save_to, Calibration)
        check_replaceable(drafts.draft_of(Path(save_to)), Calibration)
    work = as_workload(model)
    if not work.args and not work.kwargs:
        raise PartitionerError("Calibrate a pt.Workload with an example: pt.Workload(model, x).")
    pairs, own = _wanted(codecs, chosen)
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
        program = traced.in_mode(chosen).program
        graph = program.graph
        batch_size = find_batch(work, program).size
        example = Call(work.args, work.kwargs, work.labels, batch_size or 1)
        names = [cuts] if isinstance(cuts, str) else list(dict.fromkeys(cuts))
        for name in names:
            heads_at(graph, [name])
        rig = Rig(traced, chosen, input_cut(graph), keeps_heads=False)
        reader = Reader(traced, chosen, rig, example, functools.partial(say, "the unsplit model"))
        data, basis = reader.read(calls, metric, budget, samples)
        basis.check_enough_for(budget)
        code = [drafts.source_of(part) for part in (metric, work.loss, *own.values())]
        layers = (traced.in_mode(chosen).settings, [tensor.shape for tensor in graph.inputs])
        result = Calibration(
            model=str(work.name),
            mode=chosen,
            date=datetime.date.today().isoformat(),
            basis=basis,
            batch_size=batch_size,
            machine=describe_machine(target),
            step_s=reader.step_s,
            codec_times=time_codecs(),
            digest=drafts.digest_of(
                data.calls, (chosen, pairs, names, budget, basis, code, layers)
            ),
            pending=tuple(names or promising_cuts(graph, rig.node_times_s())),
            graph=graph,
        )
        result = drafts.resumed(result, save_to)
        while result.pending:
            cut = result.pending[0]
            said = functools.partial(say, f"the cut after {cut} ({len(result.pending) - 1} more)")
            survey = Survey(traced, chosen, cut, data, own, result.fits, said)
            choices = survey.choices(pairs, budget, math.inf if names else _to_beat(result, budget))
            result = _with(result, choices, survey.fits)
            if not result.pending and not result.choices:
                raise PartitionerError(
                    "No codec suits what crosses at these cuts. Only floating-point tensors of 512 "
                    "bytes or more are compressed, and uint8, jpeg and webp take only image "
                    "inputs. transform is for inference with no state and no random draws."
                )
            if save_to is not None:
                drafts.save(result, Path(save_to))
    return result


def _wanted(codecs: Sequence[Wanted], mode: Mode) -> tuple[list[Pair], dict[str, Codec]]:
    """The pairs to try, and the user's own codecs. The defaults stay unless a built-in is named."""
    listed = [codecs] if isinstance(codecs, str | Codec) else codecs
    given = [own if isinstance(own, tuple) else (own,) for own in listed]
    if any(len(pair) not in (1, 2) or (len(pair) == 2 and mode != "training") for pair in given):
        raise PartitionerError(
            "A tuple among the codecs is (codec, gradient_codec), which is only for training."
        )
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


def _to_beat(result: Calibration, budget: float) -> float:
    """The least that an earlier cut than the next sends within the budget, the input's apart."""
    at_the_input = input_cut(result.graph)
    inner = (choice for choice in result.choices if choice.cut != at_the_input)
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
