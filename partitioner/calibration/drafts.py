"""Keeping what has been measured so far, so that an interrupted calibration can go on."""

import hashlib
import itertools
from pathlib import Path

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
