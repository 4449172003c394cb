"""Text files as Excel, Notepad and PowerShell save them."""

from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike, read_bytes
from partitioner.importers.layers import MAX_FILE_BYTES


def read_any_text(path: PathLike) -> str:
    """A file's text, in the encoding that its byte-order mark names, else UTF-8, else Windows'.

    Statistical detectors do worse on tables, which have few letters: they take `µs` for a Chinese
    character, and valid UTF-8 for something else.
    """
    from bs4.dammit import UnicodeDammit

    content = read_bytes(path, MAX_FILE_BYTES)
    if not content:
        raise PartitionerError(f"{path} is empty.")
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    if decoded.unicode_markup is None or decoded.contains_replacement_characters:
        raise PartitionerError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
        )
    return decoded.unicode_markup
