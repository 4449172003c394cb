"""Hints about what the model's code is doing with a value, from its instructions."""

import ast
import dis
import functools
import itertools
import linecache
import sys
import zlib
from collections.abc import Iterable
from types import CodeType
from typing import NamedTuple

import torch

from partitioner.tracing.origins import caller

# `x.dtype in (torch.float16, torch.bfloat16)` reaches its comparison within this many.
_LOOKAHEAD = 7


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]


def _upcoming() -> list[dis.Instruction]:
    """The instruction that the model is at, and the next few."""
    frame = caller()
    rest = (i for i in _instructions(frame.f_code) if i.offset >= frame.f_lasti)
    return list(itertools.islice(rest, _LOOKAHEAD))


def spelled_dtypes() -> set[torch.dtype]:
    """The dtypes that the running function spells out, as in `torch.float32`."""
    words = itertools.pairwise(i.argval for i in _instructions(caller().f_code))
    named = (vars(torch).get(b) for a, b in words if a == "torch" and isinstance(b, str))
    return {value for value in named if isinstance(value, torch.dtype)}


def inspects_result() -> bool:
    """Whether the dtype that is being read may be compared, or have its limits looked up."""
    compares = any(i.opname in ("COMPARE_OP", "IS_OP", "CONTAINS_OP") for i in _upcoming())
    return compares or "finfo" in caller().f_code.co_names


def is_looping() -> bool:
    """Whether a `for` is starting."""
    return _upcoming()[0].opname == "GET_ITER"


def is_appending(attribute: str) -> bool:
    """Whether the attribute that is being read is only added to, as in `self.log.append(x)`."""
    upcoming = _upcoming()
    return len(upcoming) > 1 and upcoming[0].argval == attribute and _appends(upcoming[1])


def _appends(instruction: dis.Instruction) -> bool:
    loads = instruction.opname in ("LOAD_METHOD", "LOAD_ATTR")
    return loads and instruction.argval in ("append", "extend")


@functools.lru_cache(maxsize=256)
def only_calls(filename: str | None, name: str) -> bool:
    """Whether a file does nothing with `name` but call it, so that a function can stand in."""
    tree = ast.parse("".join(linecache.getlines(filename or "")))
    harmless: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            harmless.add(node.func)
        for field in ("annotation", "returns"):
            harmless.update(ast.walk(getattr(node, field, None) or ast.Pass()))
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]
    return bool(uses) and harmless.issuperset(uses)


def digests(functions: Iterable[CodeType]) -> dict[str, str]:
    """What tells an edited function from the original. Only the same Python has the same keys."""
    by_name: dict[str, set[str]] = {}
    for code in functions:
        name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
        key = f"code of {name} (Python {sys.version_info[0]}.{sys.version_info[1]})"
        by_name.setdefault(key, set()).add(_digest(code))
    return {key: " ".join(sorted(found)) for key, found in by_name.items()}


@functools.lru_cache(maxsize=4096)
def _digest(code: CodeType) -> str:
    """Of the instructions, without docstrings, line numbers or the names of variables."""
    words = []
    for part in nested_code(code):
        for i in _instructions(part):
            is_named = i.opname.endswith(("_CONST", "_ATTR", "_METHOD", "_GLOBAL", "KW_NAMES"))
            value = sorted(map(repr, i.argval)) if isinstance(i.argval, frozenset) else i.argval
            is_code = isinstance(value, CodeType) or (isinstance(value, str) and "<" in value)
            words.append((i.opname, value if is_named and not is_code else i.arg))
    return f"{zlib.crc32(repr(words).encode()):08x}"


class Mentions(NamedTuple):
    """The names in some code, its inner functions included."""

    globals: tuple[str, ...]
    # Globals and closure variables that are only added to.
    appended: frozenset[str]
    stored_attributes: frozenset[str]
    # Every global and attribute.
    names: frozenset[str]
    # Those, and every text, which may be a key.
    words: frozenset[str]


def nested_code(code: CodeType) -> list[CodeType]:
    """The code, and that of each function and comprehension in it."""
    inner = (c for constant in code.co_consts if isinstance(c := constant, CodeType))
    return [code, *(part for own in inner for part in nested_code(own))]


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """What the code names."""
    parts = nested_code(code)
    pairs = [pair for part in parts for pair in itertools.pairwise(_instructions(part))]
    variables = [(a, b) for a, b in pairs if a.opname.endswith(("_GLOBAL", "_DEREF"))]
    otherwise_used = {a.argval for a, b in variables if not _appends(b)}
    names = frozenset(name for part in parts for name in part.co_names)
    return Mentions(
        tuple(dict.fromkeys(a.argval for a, _ in variables if a.opname.endswith("_GLOBAL"))),
        frozenset({a.argval for a, _ in variables} - otherwise_used),
        frozenset(a.argval for a, _ in pairs if a.opname == "STORE_ATTR"),
        names,
        names | {text for part in parts for text in part.co_consts if isinstance(text, str)},
    )
