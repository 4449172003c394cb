"""Writing results to the terminal."""

import json
from typing import Any

import msgspec

from partitioner.reporting.escapes import one_line
from partitioner.reporting.table import Table


def captioned(table: Table) -> str:
    """A table under its caption, after a blank line."""
    return f"\n{table.caption}\n{table.to_text()}"


def say(*lines: str) -> None:
    """Print text in which names from files cannot steer the terminal."""
    print("\n".join(one_line(part) for line in lines for part in line.split("\n")))


def say_json(value: Any, **extra: Any) -> None:
    """Print a result, with `extra` keys if there are any."""
    content = (
        msgspec.json.decode(value.to_json())
        if hasattr(value, "to_json")
        else msgspec.to_builtins(value)
    )
    print(json.dumps(content | msgspec.to_builtins(extra) if extra else content, indent=2))
