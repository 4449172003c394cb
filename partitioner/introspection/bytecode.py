"""Hints about what the model's code is doing with a value, from its instructions."""

import ast
import bisect
import dis
import enum
import functools
import itertools
import linecache
import sys
import zlib
from collections.abc import Iterable
from types import CodeType
from typing import NamedTuple

import torch

from partitioner.introspection.origins import caller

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


@functools.lru_cache(maxsize=4096)
def has_try(code: CodeType) -> bool:
    """Whether the function has a `try`, or names `suppress`."""
    return "suppress" in code.co_names or any(
        first.opname == "SETUP_FINALLY"  # Python 3.10
        or (first.opname == "PUSH_EXC_INFO" and second.opname != "WITH_EXCEPT_START")
        for first, second in itertools.pairwise(_instructions(code))
    )


class Use(enum.Enum):
    """What code does with a list or a dict. A log is written to, and tells its writer nothing."""

    READS = enum.auto()
    # As in `log.append(x)`.
    APPENDS = enum.auto()
    # As in `log[key] = x`, or `log[key] += 1`.
    STORES = enum.auto()
    # It reads what others own, such as a trainer. What it changes there is not the model's state.
    OBSERVES = enum.auto()


def use_of_attribute(name: str) -> Use:
    """What the model is about to do with the attribute that it is reading."""
    frame = caller()
    instructions = _instructions(frame.f_code)
    at = bisect.bisect_left(instructions, frame.f_lasti, key=lambda i: i.offset)
    is_here = at < len(instructions) and instructions[at].argval == name
    return _use(instructions, at) if is_here else Use.READS


def _use(instructions: list[dis.Instruction], at: int) -> Use:
    """What becomes of the value that an instruction loads, by following it on the stack."""
    depth = 1
    for i in itertools.islice(instructions, at + 1, None):
        if depth == 1 and i.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            return _USES_OF_METHODS.get(i.argval, Use.READS)
        repeats_both = i.opname == "DUP_TOP_TWO" or (i.opname == "COPY" and i.arg == 2)
        if depth == 2 and (i.opname == "STORE_SUBSCR" or repeats_both):
            return Use.STORES
        depth += dis.stack_effect(i.opcode, i.arg, jump=False)
        if depth < 2 or "JUMP" in i.opname:
            break
    return Use.READS


_USES_OF_METHODS = {
    **dict.fromkeys(("append", "extend"), Use.APPENDS),
    **dict.fromkeys(("update", "__setitem__"), Use.STORES),
}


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
    # Of each global and closure variable.
    uses: dict[str, Use]
    stored_attributes: frozenset[str]
    # Every global and attribute.
    names: frozenset[str]
    # Those, and every text, which may be a key.
    words: frozenset[str]
    imports: tuple[str, ...]
    # Whether it can read attributes that it does not name, and whether it asks `a is b`.
    reads_indirectly: bool
    compares_identity: bool


def nested_code(code: CodeType) -> list[CodeType]:
    """The code, and that of each function and comprehension in it."""
    inner = (c for constant in code.co_consts if isinstance(c := constant, CodeType))
    return [code, *(part for own in inner for part in nested_code(own))]


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """What the code names."""
    parts = nested_code(code)
    listings = list(map(_instructions, parts))
    every = [i for listing in listings for i in listing]
    uses: dict[str, Use] = {}
    for listing in listings:
        for at, i in enumerate(listing):
            if i.opname.endswith(("_GLOBAL", "_DEREF")):
                use = _use(listing, at) if i.opname.startswith("LOAD") else Use.READS
                uses[i.argval] = use if uses.get(i.argval, use) is use else Use.READS
    names = frozenset(name for part in parts for name in part.co_names)
    return Mentions(
        tuple(dict.fromkeys(i.argval for i in every if i.opname.endswith("_GLOBAL"))),
        uses,
        frozenset(i.argval for i in every if i.opname == "STORE_ATTR"),
        names,
        names | {text for part in parts for text in part.co_consts if isinstance(text, str)},
        tuple(i.argval for i in every if i.opname == "IMPORT_NAME"),
        not names.isdisjoint(("vars", "asdict", "__dict__")) or _builds_names(every),
        any(b.opname == "IS_OP" and "LOAD_FAST" in a.opname for a, b in itertools.pairwise(every)),
    )


def _builds_names(instructions: list[dis.Instruction]) -> bool:
    """Whether any call of `getattr` has something else than a plain text for the name."""
    for at, i in enumerate(instructions):
        if i.opname == "LOAD_GLOBAL" and i.argval == "getattr":
            rest = (own for own in instructions[at + 2 :] if own.opname != "LOAD_ATTR")
            name, after = (*itertools.islice(rest, 2), i, i)[:2]
            is_whole = after.opname.startswith(("LOAD_CONST", "PRECALL", "CALL"))
            if name.opname != "LOAD_CONST" or not is_whole:
                return True
    return False
