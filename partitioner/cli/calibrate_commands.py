"""The command that measures what compression saves and changes."""

from typing import Annotated

from partitioner.cli.option_groups import option
from partitioner.cli.options import MachineOptions, Model, ModelOptions, Output
from partitioner.cli.terminal import say
from partitioner.core.calibration import Calibration
from partitioner.core.files import check_replaceable
from partitioner.core.profile import parse_mode
from partitioner.core.units import parse_share


def calibrate(
    model: Model,
    data: Annotated[
        str, option("DATA", "A folder of images, a text file, or file.py:name.", "--data")
    ],
    output: Output,
    built: ModelOptions,
    machine: MachineOptions,
    mode: Annotated[
        str, option("MODE", "inference (the default) or training.", "--mode")
    ] = "inference",
    max_change: Annotated[
        str, option("SHARE", "The change that levels are sought for. Default: 1%.")
    ] = "1%",
    metric: Annotated[
        str | None,
        option("METRIC", "answers, error, or file.py:name of metric(output, labels).", "--metric"),
    ] = None,
    codec: Annotated[
        list[str] | None,
        option("CODEC", "Try only this, such as step or jpeg:90; or add file.py:name.", "--codec"),
    ] = None,
    at: Annotated[
        list[str] | None, option("NODE", "Measure this cut. Default: those that could win.")
    ] = None,
    samples: Annotated[
        int | None, option("N", "How many to take. Default: four times what the change needs.")
    ] = None,
) -> None:
    """Measure on your data how far each cut's tensors can be compressed.

    Example: partitioner calibrate timm:resnet50.a1_in1k --batch 1 --data photos -o resnet50.json
    """
    check_replaceable(output, Calibration)
    parse_mode(mode)
    budget = parse_share(max_change)
    from partitioner import calibration, reporting
    from partitioner.wire import FAMILIES, family_of
    from partitioner.workloads import import_codec, import_object

    result = calibration.calibrate(
        built.workload(model),
        data,
        mode=mode,
        metric=import_object(metric) if metric and ":" in metric else metric,
        codecs=[
            import_codec(name) if ":" in name and family_of(name) not in FAMILIES else name
            for name in codec or ()
        ],
        cuts=at or (),
        max_change=budget,
        samples=samples,
        save_to=output,
        progress=True,
        **vars(machine),
    )
    say(
        *reporting.calibration_lines(result),
        "",
        f"Wrote {output}. Plan with --calibration {output}.",
    )
