"""Keeping what has been measured so far, so that an interrupted calibration can go on."""

import functools
import hashlib
import inspect
import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from partitioner.core.calibration import (
    Calibration,
)
from partitioner.core.files import PathLike, kind_of, read_document
from partitioner.introspection.templates import tensors_in
from partitioner.workloads import (
    Call,
)


def digest_of(calls: list[Call], options: object) -> str:
    """A hash. It is the same for the same calls in another order, as a loader may give them."""

    def of_call(call: Call) -> bytes:
        digest = hashlib.sha256()
        for tensor in tensors_in(call):
            flat = tensor.cpu().to_dense().contiguous().reshape(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
        return digest.digest()

    parts = itertools.chain([repr(options).encode()], sorted(map(of_call, calls)))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def source_of(given: object) -> object:
    """What tells the user's function or object from another, or from itself before an edit.

    That is its place in its file, all of that file, and the numbers and texts that it holds.
    """
    if given is None or isinstance(given, str):
        return given
    if isinstance(given, functools.partial):
        return source_of(given.func), _plain([*given.args, *given.keywords.values()])
    if inspect.ismethod(given):
        return source_of(given.__func__), source_of(given.__self__)
    held = list(getattr(given, "__dict__", {}).values())
    if inspect.isfunction(given):
        held += inspect.getclosurevars(given).nonlocals.values()
        # Code that was typed in has no file.
        held += [given.__code__.co_code, *given.__code__.co_names, *given.__code__.co_consts]
        held += given.__defaults__ or ()
    defined: Any = given if inspect.isroutine(given) else type(given)
    with suppress(OSError, TypeError):
        lines, line_number = inspect.findsource(defined)
        held += [*lines, line_number]
    return defined.__qualname__, _plain(held)


def _plain(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, int | float | str | bytes)]


def resumed(fresh: Calibration, path: PathLike | None) -> Calibration:
    """The interrupted run of the same calibration on this machine for `path`, or else `fresh`."""
    if path is None or kind_of(draft := draft_of(Path(path))) != Calibration.FORMAT:
        return fresh
    saved = read_document(draft, Calibration)
    return saved if (saved.digest, saved.machine) == (fresh.digest, fresh.machine) else fresh


def save(result: Calibration, path: Path) -> None:
    """An earlier calibration at `path` stays until this one is whole."""
    if result.pending:
        result.save(draft_of(path))
    else:
        result.save(path)
        draft_of(path).unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    """The file that holds an unfinished calibration for `path`."""
    return path.with_name(f"{path.name}.unfinished")
