"""The commands that make and show profiles."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument

from partitioner.cli.option_groups import OptionGroup, option
from partitioner.cli.options import (
    InputSizes,
    MachineOptions,
    Model,
    ModelOptions,
    Output,
    OutputFolder,
    Rtt,
    pairs,
)
from partitioner.cli.terminal import captioned, say
from partitioner.core.calibration import Calibration
from partitioner.core.errors import PartitionerError
from partitioner.core.files import check_replaceable
from partitioner.core.library import load_profile, open_named, shipped_profiles
from partitioner.core.profile import Profile, parse_mode
from partitioner.core.units import parse_seconds
from partitioner.reporting import findings_of, title

ProfileName = Annotated[str, Argument(metavar="PROFILE", help="A file, or a shipped name.")]
BatchSize = Annotated[
    int | None, option("N", "Of a profile of several sizes: this one, measured or between them.")
]


def _at_batch(profile: Profile, size: int | None) -> Profile:
    return profile if size is None else profile.at_batch(size)


@dataclass(frozen=True)
class SamplingOptions(OptionGroup):
    repeats: Annotated[int | None, option("N", "Samples. Default: until the spread is small.")] = (
        None
    )
    warmup: Annotated[int | None, option("N", "Warm-up steps. Default: until times settle.")] = None
    budget: Annotated[str, option("TIME", "How long sampling may go on. Default: 10s.")] = "10s"

    def __post_init__(self) -> None:
        parse_seconds(self.budget)  # Before the wait for torch.


@dataclass(frozen=True)
class ProfiledModelOptions(ModelOptions):
    batch: Annotated[
        str | None, option("N[,N...]", "Another batch size, or several for one profile: 1,8,32.")
    ] = None  # type: ignore[assignment]


def _parse_batch(text: str) -> int | list[int]:
    """One size, or a list of them."""
    try:
        sizes = [int(word) for word in text.split(",")]
    except ValueError:
        raise PartitionerError(f"Cannot read --batch {text}. Write 8, or 1,8,32.") from None
    return sizes if len(sizes) > 1 else sizes[0]


def profile(
    model: Model,
    output: Output,
    built: ProfiledModelOptions,
    machine: MachineOptions,
    sampling: SamplingOptions,
    mode: Annotated[
        str, option("MODE", "training (the default) or inference.", "--mode")
    ] = "training",
    until: Annotated[str | None, option("NODE", "Measure only the head, up to this node.")] = None,
) -> None:
    """Measure every node of a model on this machine.

    Example: partitioner profile alexnet --mode inference -o pi.json
    """
    check_replaceable(output, Profile)
    parse_mode(mode)
    batch = None if built.batch is None else _parse_batch(built.batch)
    from partitioner import profiling
    from partitioner.workloads import workload

    keywords = built.keywords()
    keywords["batch"] = None if isinstance(batch, list) else batch
    result = profiling.profile(
        workload(model, **keywords),
        mode=mode,
        batch_sizes=batch if isinstance(batch, list) else None,
        until=until,
        progress=True,
        **vars(machine),
        **vars(sampling),
    )
    result.save(output)
    say(title(result), *findings_of(result), f"Wrote {output}.")


def profile_all(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="As for profile.")],
    output: OutputFolder,
    machine: MachineOptions,
    sampling: SamplingOptions,
    mode: Annotated[list[str] | None, option("MODE", "Default: both.", "--mode")] = None,
    batch: Annotated[
        list[str] | None,
        option(
            "N[,N...]", "Each --batch gives one file, of those sizes. Default: the model's own."
        ),
    ] = None,
) -> None:
    """Profile several models, modes and batch sizes. Run it again to resume.

    Example: partitioner profile-all alexnet resnet18 --batch 1,8,32 -o pi
    """
    batches = [_parse_batch(text) for text in batch or ()]
    from partitioner import profiling

    failures = []
    modes = mode or ("training", "inference")
    options = vars(machine) | vars(sampling)
    for name, outcome in profiling.profile_all(
        models, output, modes=modes, batches=batches, progress=True, **options
    ):
        if isinstance(outcome, PartitionerError):
            failures.append(f"{name}: {outcome}")
        else:
            say(f"{output / name}: {outcome}")
    if failures:
        raise PartitionerError("\n".join(dict.fromkeys(failures)))


def show(
    name: Annotated[
        str | None, Argument(metavar="[PROFILE]", help="With none, list the shipped ones.")
    ] = None,
    memory: Annotated[bool, option(None, "Also show each node's memory.", "--memory")] = False,
    batch_size: BatchSize = None,
) -> None:
    """Print a profile's nodes and cut points.

    Example: partitioner show pi.json
    """
    if name is None:
        return say(*shipped_profiles())
    from partitioner import reporting

    loaded = open_named(name, Profile, Calibration)
    if isinstance(loaded, Calibration):
        return say(*reporting.calibration_lines(loaded))
    assert isinstance(loaded, Profile)
    loaded = _at_batch(loaded, batch_size)
    if memory and not loaded.memory:
        raise PartitionerError(f"{name} holds no memory measurements.")
    tables = [reporting.node_table(loaded)]
    if memory:
        tables.append(reporting.memory_table(loaded))
    tables.append(reporting.cut_table(loaded, tails=memory))
    if loaded.other_sizes:
        tables.append(reporting.batch_table(loaded))
    return say(title(loaded), *captioned(tables), "", *findings_of(loaded))


def import_(
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="A CSV or xlsx table, a PipeDream graph, or one or two iperf3 JSON files.",
        ),
    ],
    output: Output,
    mode: Annotated[
        str | None, option("MODE", "Default: training, if there are backward times.", "--mode")
    ] = None,
    input_size: InputSizes = None,
    rtt: Rtt = None,
) -> None:
    """Make a profile or a link from other measurements.

    Example: partitioner import phone.csv --mode inference -o phone.json
    """
    from partitioner.importers import holds_json, import_link, import_profile

    if files[0].suffix.lower() == ".json" or holds_json(files[0]):
        if mode or input_size:
            raise PartitionerError("--mode and --input-size are for a profile, not for a link.")
        link = import_link(*files, rtt=rtt)
        link.save(output)
        return say(link.describe(), f"Wrote {output}.")
    if len(files) > 1:
        raise PartitionerError("Import one table or graph at a time.")
    if rtt:
        raise PartitionerError("--rtt is for iperf3's output, not for a table or a graph.")
    result = import_profile(
        files[0], mode=mode, input_size=pairs(input_size, "--input-size", "input")
    )
    result.save(output)
    return say(title(result), *findings_of(result), f"Wrote {output}.")


def export(name: ProfileName, output: Output, batch_size: BatchSize = None) -> None:
    """Write a profile as a CSV or xlsx table.

    Example: partitioner export pi.json -o pi.csv
    """
    from partitioner.importers import export_table

    export_table(_at_batch(load_profile(name), batch_size), output)
    say(f"Wrote {output}.")
