"""The commands that write reports."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from partitioner.cli.option_groups import option
from partitioner.cli.options import (
    LinkOptions,
    OutputFolder,
    PlanningOptions,
    SweepStart,
    SweepStop,
)
from partitioner.cli.terminal import say
from partitioner.core.files import read_document
from partitioner.core.library import load_profiles
from partitioner.core.verification import Verification


def report(
    device: Annotated[
        str, Argument(metavar="DEVICE", help="The device's profile, or a folder of them.")
    ],
    server: Annotated[
        str, Argument(metavar="SERVER", help="The server's, under the same file names.")
    ],
    output: OutputFolder,
    link: LinkOptions,
    planning: PlanningOptions,
    style: Annotated[str, option("STYLE", "ieee (the default) or acm.", "--style")] = "ieee",
    width: Annotated[
        str, option("WIDTH", "Of the figures: single (the default) or double column.", "--width")
    ] = "single",
    start: SweepStart = "",
    stop: SweepStop = "",
    verification: Annotated[
        list[Path] | None, option("FILE", "A result that verify saved.")
    ] = None,
) -> None:
    """Write the figures, tables and methods text for a paper.

    With folders of profiles, --calibration can be a folder too, under the same file names.

    Example: partitioner report pi.json gpu.json --link 4g --link wifi -o evaluation
    """
    links = link.links()
    options = planning.keywords()
    for side, name in planning.profile_names(device, server).items():
        options[side] = load_profiles(name, planning.scales[side])
    results = [read_document(path, Verification) for path in verification or ()]
    from partitioner import reporting

    reporting.report(
        links=links,
        style=style,
        width=width,
        start=start or None,
        stop=stop or None,
        verifications=results,
        **options,
    ).save(output)
    say(f"Wrote {output}. Open {output / 'index.html'}, or run pdflatex on report.tex there.")


def remake(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="An earlier report.")],
    output: OutputFolder,
) -> None:
    """Make a report again from the inputs that it saved.

    Example: partitioner remake evaluation -o evaluation-again
    """
    from partitioner import reporting

    reporting.remake(folder).save(output)
    say(f"Wrote {output}.")
