"""Making reports, as users call it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike, read_document
from partitioner.core.link import Link, as_link
from partitioner.core.options import AUTO, Options, parse_options
from partitioner.core.units import parse_rate
from partitioner.core.verification import Verification
from partitioner.planning import Batches, may_have_batch
from partitioner.reporting.document import RECIPE, Report
from partitioner.reporting.pairing import Calibrations, Profiles, pair_profiles, with_calibrations
from partitioner.reporting.recipe import Case, Recipe


def report(
    device: Profiles,
    server: Profiles,
    links: Link | str | Sequence[Link | str],
    *,
    edge: Profiles | None = None,
    calibration: Calibrations | None = None,
    style: Any = "ieee",
    width: Any = "single",
    start: str | float | None = None,
    stop: str | float | None = None,
    verifications: Sequence[Verification] = (),
    **options: Any,
) -> Report:
    """Figures, tables and text for a paper. `**options` are those of `plan`.

    Each side is one profile, or several as a folder or a dict, which are paired by name. So is
    `calibration`. The sweep runs from `start` to `stop`: by default 100 kbit/s to 1 Gbit/s, widened
    to take in the links.
    """
    chosen = tuple(map(as_link, [links] if isinstance(links, Link | str) else links))
    rates = [link.uplink_bps for link in chosen]
    cases = pair_profiles([side for side in (device, server, edge) if side is not None])
    if calibration is not None:
        cases = with_calibrations(cases, calibration)
    profiled = {(case.device.model, case.device.mode) for case in cases}
    for result in verifications:
        if (result.model, result.mode) not in profiled:
            raise PartitionerError(
                f"The verification is of {result.model}, {result.mode}, and no profile is."
            )
    recipe = Recipe(
        style=style,
        width=width,
        links=chosen,
        from_bps=min([1e5, *(rate / 3 for rate in rates)]) if start is None else parse_rate(start),
        to_bps=max([1e9, *(rate * 3 for rate in rates)]) if stop is None else parse_rate(stop),
        options=parse_options(options),
        verifications=tuple(verifications),
        cases=cases,
    )
    return Report(replace(recipe, cases=tuple(_at_one_size(own, recipe.options) for own in cases)))


def _at_one_size(case: Case, options: Options) -> Case:
    """A report shows and keeps its profiles at the batch size that it plans for."""
    assert options.batch_size != AUTO
    batches = Batches(case.device, case.server, case.edge)
    profiles = batches.at(options.batch_size or batches.own_size())
    return replace(
        case, device=profiles["device"], server=profiles["server"], edge=profiles.get("edge")
    )


def remake(folder: PathLike) -> Report:
    """The report whose inputs are saved in `folder`."""
    recipe = read_document(Path(folder) / RECIPE, Recipe)
    profiles = [p for case in recipe.cases for p in (case.device, case.server, case.edge) if p]
    batch_size = recipe.options.batch_size
    # Saved inputs cannot be corrected, so a batch that was not the measured one gives way to it.
    if isinstance(batch_size, int) and not all(
        may_have_batch(profile, batch_size) for profile in profiles
    ):
        recipe = replace(recipe, options=replace(recipe.options, batch_size=None))
    return Report(recipe)
