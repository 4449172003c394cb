"""Importing, as users call it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike, read_text
from partitioner.core.link import Link, RateTrace
from partitioner.core.options import parse_sizes
from partitioner.core.profile import Profile, parse_mode
from partitioner.importers import iperf, pipedream, table, traces
from partitioner.importers.cells import is_workbook
from partitioner.importers.layers import MAX_FILE_BYTES
from partitioner.importers.text import read_any_text


def import_profile(
    path: PathLike,
    *,
    mode: str | None = None,
    input_size: str | float | Mapping[str, str | float] | None = None,
) -> Profile:
    """A profile from a CSV or xlsx table, or from a PipeDream graph file.

    `input_size` is for a PipeDream graph whose inputs claim to have none.
    """
    chosen = None if mode is None else parse_mode(mode)
    sizes = parse_sizes(input_size)
    text = "" if is_workbook(path) else read_any_text(path)
    with _naming(path):
        if pipedream.SIGNATURE in text:
            return pipedream.read_pipedream(text, Path(path).stem, chosen or "training", sizes)
        if sizes:
            raise PartitionerError(
                "A table gives its input's size itself. Pass --input-size to plan."
            )
        return table.read_table(path, chosen)


def import_link(*paths: PathLike, rtt: str | float | None = None) -> Link:
    """A link from the output of `iperf3 --json` on the device: one run, or one each way."""
    found: dict[str, float] = {}
    for path in paths:
        text = read_text(path, MAX_FILE_BYTES)
        with _naming(path):
            run = iperf.read_iperf(text)
            for direction in run.keys() & found.keys() - {"rtt"}:
                raise PartitionerError(
                    f"It measures the {direction} a second time. Run one with -R."
                )
        found |= {key: min(value, found.get(key, value)) for key, value in run.items()}
    if "uplink" not in found:
        raise PartitionerError(
            "No iperf3 run measures the uplink. Add one that was made without -R."
        )
    return Link(
        found["uplink"], found.get("downlink"), found.get("rtt", 0.0) if rtt is None else rtt
    )


def import_trace(path: PathLike) -> RateTrace:
    """One direction's rate over time, from a Mahimahi file or columns of times and rates."""
    text = read_any_text(path)
    with _naming(path):
        return traces.read_trace(text)


def holds_json(path: PathLike) -> bool:
    """Whether a file is for `import_link`, whatever the shell's output was named."""
    return not is_workbook(path) and read_any_text(path).lstrip().startswith("{")


@contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except PartitionerError as error:
        raise PartitionerError(f"Cannot import {path}. {error}") from None
