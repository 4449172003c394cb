"""Declaring options, singly and in groups."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from typer import Option


class OptionGroup:
    """Options that a command takes as one argument. They are the parameters of the class."""


def option(metavar: str | None, text: str, *names: str) -> Any:
    """An option with its help."""
    return Option(*names, metavar=metavar, help=text, show_default=False)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter that is an `OptionGroup` into options, and gather them again."""
    own = inspect.signature(command).parameters
    groups = {
        name: p.annotation
        for name, p in own.items()
        if OptionGroup in getattr(p.annotation, "__mro__", ())
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    parameters = [p for name, p in own.items() if name not in groups]
    parameters += [p for group in members.values() for p in group.values()]

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{member: given.pop(member) for member in members[name]})
        command(**given)

    spread.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    spread.__annotations__ = {p.name: p.annotation for p in parameters}
    return spread
