"""Writing results to the terminal."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from partitioner.reporting import Table, one_line

# rich takes 0.6 ms for a row, so a longer table is written plainly, as it is to a pipe.
_MOST_RICH_ROWS = 200


def say(*parts: str | Table) -> None:
    """Print text in which names from files cannot steer the terminal."""
    for part in parts:
        if isinstance(part, str):
            print("\n".join(map(one_line, part.split("\n"))))
        elif sys.stdout.isatty() and len(part.data) <= _MOST_RICH_ROWS:
            import rich

            rich.print(part)
        else:
            print(part.to_text())


@contextmanager
def showing_log() -> Iterator[None]:
    """Write Partitioner's log to stderr, with times, and only there."""
    handler = logging.StreamHandler()
    layout = "%(asctime)s %(levelname)s %(message)s"
    handler.setFormatter(logging.Formatter(layout, "%Y-%m-%dT%H:%M:%S%z"))
    log = logging.getLogger("partitioner")
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    # A model's file may have set up logging of its own, which would repeat each line.
    log.propagate = False
    try:
        yield
    finally:
        log.propagate = True
        log.setLevel(level)
        log.removeHandler(handler)


def captioned(tables: list[Table]) -> list[str | Table]:
    """Each table under its caption, after a blank line."""
    return [part for table in tables for part in ("", table.caption, table)]


def say_json(value: Any, **extra: Any) -> None:
    """Print a result, with `extra` keys if there are any."""
    content = (
        msgspec.json.decode(value.to_json())
        if hasattr(value, "to_json")
        else msgspec.to_builtins(value)
    )
    content |= msgspec.to_builtins(extra)
    print(json.dumps({key: _without_fits(own) for key, own in content.items()}, indent=2))


def _without_fits(value: Any) -> Any:
    """A plan within a list is only to be read, and its codecs' fits can take megabytes."""
    if isinstance(value, dict):
        return {key: _without_fits(own) for key, own in value.items() if key != "fits"}
    return list(map(_without_fits, value)) if isinstance(value, list | tuple) else value
