"""Declaring options, singly and in groups."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from typer import Option


def option(metavar: str | None, text: str, *names: str) -> Any:
    """An option with its help."""
    return Option(*names, metavar=metavar, help=text, show_default=False)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter whose type is a dataclass into options, and gather them again."""
    signature = inspect.signature(command)
    groups: dict[str, Any] = {
        n: p.annotation
        for n, p in signature.parameters.items()
        if dataclasses.is_dataclass(p.annotation)
    }
    parameters = [p for name, p in signature.parameters.items() if name not in groups]
    parameters += [
        p for group in groups.values() for p in inspect.signature(group).parameters.values()
    ]

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(
                **{field.name: given.pop(field.name) for field in dataclasses.fields(group)}
            )
        command(**given)

    spread.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    spread.__annotations__ = {p.name: p.annotation for p in parameters}
    return spread
