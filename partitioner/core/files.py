"""Reading and writing the files that users keep."""

import hashlib
import json
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, TypeVar

import msgspec

from partitioner.core.errors import PartitionerError
from partitioner.core.migrations import MIGRATIONS

PathLike = str | os.PathLike[str]
# A profile of 20,000 nodes with 100 samples each takes about 100 MB.
MAX_DOCUMENT_BYTES = 500_000_000
_TABLE = "table"


class Document:
    """Something saved as one JSON object, which starts with its `format` and `version`."""

    __slots__ = ()
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def to_json(self) -> bytes:
        """The bytes that `save` writes."""
        header = msgspec.json.encode(_Header(f"partitioner-{self.FORMAT}", self.VERSION))
        return header[:-1] + b"," + msgspec.json.encode(self)[1:] + b"\n"

    def save(self, path: PathLike) -> None:
        """Write a JSON file, all at once or not at all. It replaces only one of its own format."""
        check_replaceable(path, type(self))
        write_atomically(path, self.to_json())


class _Header(msgspec.Struct):
    format: str = ""
    version: int = 0


class _Receipt(msgspec.Struct, Document):
    FORMAT: ClassVar[str] = "receipt"

    sha256: list[str]


D = TypeVar("D", bound=Document)


def read_document(path: PathLike, *kinds: type[D]) -> D:
    """The document at `path`, which must be one of `kinds`."""
    by_format = {f"partitioner-{kind.FORMAT}": kind for kind in kinds}
    wanted = " or ".join(kind.FORMAT for kind in kinds)
    text = read_text(path, MAX_DOCUMENT_BYTES)
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format not in by_format:
            raise PartitionerError(f"its format is {header.format or 'not stated'}.")
        kind = by_format[header.format]
        if header.version > kind.VERSION:
            raise PartitionerError(
                f"it has the newer format version {header.version}, and this release reads "
                f"up to {kind.VERSION}. Upgrade Partitioner."
            )
        if header.version < 1:
            raise PartitionerError("it states no format version.")
        if header.version < kind.VERSION:
            return msgspec.json.decode(_migrated(text, kind, header.version), type=kind)
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        if found := re.search(r'"(\w+)":\s*\[?[-\d.e,\s]*(NaN|Infinity)', text):
            raise PartitionerError(f"{path} is damaged: its {found[1]} holds {found[2]}.") from None
        raise PartitionerError(f"{path} is damaged, or is not a {wanted}: {error}.") from None
    except PartitionerError as error:
        raise PartitionerError(f"Cannot use {path} as a {wanted}: {error}") from None


def _migrated(text: str, kind: type[Document], version: int) -> bytes:
    content = msgspec.json.decode(text)
    try:
        for migrate in MIGRATIONS[kind.FORMAT][version - 1 :]:
            migrate(content)
    except (KeyError, TypeError, AttributeError) as error:
        raise msgspec.DecodeError(f"it is not as version {version} was ({error!r})") from None
    return msgspec.json.encode(content)


def read_bytes(path: PathLike, limit_bytes: int) -> bytes:
    """The file's content, unless there is more than `limit_bytes` of it."""
    try:
        if Path(path).stat().st_size > limit_bytes:
            raise PartitionerError(f"{path} is over the limit of {limit_bytes / 1e6:.0f} MB.")
        return Path(path).read_bytes()
    except OSError as error:
        raise PartitionerError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: PathLike, limit_bytes: int) -> str:
    """The text of a JSON file, which is UTF-8, UTF-16 or UTF-32, without its byte-order mark."""
    content = read_bytes(path, limit_bytes)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise PartitionerError(
            f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        ) from None


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace the file all at once, so that a crash leaves the old one whole."""
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    check_writable(path)
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise PartitionerError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)


def make_folder(path: PathLike) -> None:
    """Make the folder, and those above it, if it is not there."""
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PartitionerError(f"Cannot make the folder {path}: {error.strerror}.") from None


def save_table(path: PathLike, content: bytes) -> None:
    """Write a CSV or xlsx file. It replaces only an earlier export that nobody has edited.

    An edited table looks like any other, and has no place for a `format`. So a hidden receipt
    beside it holds the digest of what was written. The receipt is written first and also holds the
    digest of the table being replaced, so either table is recognized after a crash.
    """
    _check_kind(path, _TABLE)
    digests = [_digest(content)]
    if Path(path).is_file():
        digests.append(_digest(read_bytes(path, MAX_DOCUMENT_BYTES)))
    _Receipt(digests).save(_receipt_of(path))
    write_atomically(path, content)


def kind_of(path: PathLike) -> str | None:
    """Which of our outputs a file is, such as `plan` or `table`. None if it is anything else."""
    with suppress(PartitionerError):
        exported = read_document(_receipt_of(path), _Receipt).sha256
        if _digest(read_bytes(path, MAX_DOCUMENT_BYTES)) in exported:
            return _TABLE
    with suppress(PartitionerError, msgspec.DecodeError, RecursionError):
        stated = msgspec.json.decode(read_text(path, MAX_DOCUMENT_BYTES), type=_Header).format
        if stated.startswith("partitioner-"):
            return stated.removeprefix("partitioner-")
    return None


def check_replaceable(path: PathLike, kind: type[Document]) -> None:
    """Fail now, and not after a long measurement, if a `kind` cannot be saved as `path`."""
    _check_kind(path, kind.FORMAT)


def _check_kind(path: PathLike, kind: str) -> None:
    """An output may take the place of nothing, of an empty file, or of one of its own kind."""
    check_writable(path)
    if not Path(path).is_file() or Path(path).stat().st_size == 0:
        return
    found = kind_of(path)
    if found is None:
        raise PartitionerError(
            f"{path} is in the way: it is not a {kind} as Partitioner wrote it. "
            "Name another file, or delete that one."
        )
    if found != kind:
        raise PartitionerError(f"{path} holds a {found}. Name another file for the {kind}.")


def _receipt_of(path: PathLike) -> Path:
    table = Path(path).resolve()
    return table.parent / f".{table.name}.receipt"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def check_writable(path: PathLike) -> None:
    """Fail now, and not after a long measurement, if `path` cannot become a file."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise PartitionerError(f"Cannot write {path}: it is not a regular file. Name a file.")
    if target.exists() and not os.access(target, os.W_OK):
        raise PartitionerError(f"Cannot write {path}: it is read-only.")
    if not target.parent.is_dir():
        raise PartitionerError(f"Cannot write {path}: its folder does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise PartitionerError(f"Cannot write {path}: its folder is read-only.")
