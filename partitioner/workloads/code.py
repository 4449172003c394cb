"""Importing what the user names on the command line. Nothing that a file names is imported."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from partitioner.core.errors import PartitionerError, first_line, suggest
from partitioner.wire import Codec


def import_object(reference: str) -> Any:
    """The object `file.py:name` or `package.module:name`."""
    source, _, name = reference.rpartition(":")
    if source.endswith(".py") and not Path(source).is_file():
        raise PartitionerError(f"There is no file {source}.")
    try:
        found = (
            _import_file(Path(source).resolve())
            if source.endswith(".py")
            else _import_module(source)
        )
    except (Exception, SystemExit) as error:
        raise PartitionerError(f"Importing {source} failed: {first_line(error)}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            raise PartitionerError(f"{source} has no {name!r}.{suggest(part, dir(found))}")
        found = getattr(found, part)
    return found


def made_by(reference: str, function: Callable[[], Any]) -> Any:
    """The result of the `function` that `reference` names."""
    try:
        return function()
    except Exception as error:
        raise PartitionerError(
            f"Calling {reference} with no arguments failed: {first_line(error)}"
        ) from error


def import_codec(reference: str) -> Codec:
    """The user's own codec, from `file.py:name` of an instance, a class or a function."""
    if ":" not in reference:
        raise PartitionerError(f"Name your own codec as file.py:name, not {reference!r}.")
    found = import_object(reference)
    codec = found if isinstance(found, Codec) or not callable(found) else made_by(reference, found)
    if not isinstance(codec, Codec):
        raise PartitionerError(f"{reference} gives a {type(codec).__name__}, not a pt.Codec.")
    return codec


def _import_module(name: str) -> ModuleType:
    if "" not in sys.path:
        sys.path.append("")
    return importlib.import_module(name)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    """As a script would be run, with its folder on the path, but not as `__main__`."""
    sys.path.insert(0, str(path.parent))
    specification = importlib.util.spec_from_file_location(f"_partitioner_user_{path.stem}", path)
    assert specification and specification.loader
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module
