"""Lists outside the model to which the server's stage appends, as a loss does with its accuracy.

What a call adds on the server is moved to the client's list of the same name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from partitioner.introspection.places import Outside
from partitioner.runtime.values import Reader, Unsendable, Writer
from partitioner.tracing import Resident

Logs = dict[str, list[Any]]


def logs_of(residents: list[Resident]) -> Logs:
    """The lists among the state of a stage, by name."""
    outside = (r.place for r in residents if r.is_outside_log and isinstance(r.place.root, Outside))
    return {place.name: log for place in outside if type(log := place.holder({})) is list}


@contextmanager
def moving_out(logs: Logs) -> Iterator[Logs]:
    """When the block has ended, what it gives has the trees of all that the block appended."""
    lengths = {name: len(log) for name, log in logs.items()}
    moved: Logs = {}
    yield moved
    for name, log in logs.items():
        writer = Writer(_refuse, plain_text=True)
        moved[name] = [writer.tree(item) for item in log[lengths[name] :]]
        del log[lengths[name] :]


def move_in(logs: Logs, moved: Logs, reader: Reader) -> None:
    """Append what a call has added on the server."""
    for name, trees in moved.items():
        logs[name].extend(map(reader.value, trees))


def _refuse(_: Any) -> None:
    raise Unsendable("The tail has added a tensor to a list outside the model.")
