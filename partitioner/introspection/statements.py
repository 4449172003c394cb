"""What kind of statement the model's code is in, from its source."""

import ast
import functools
import itertools
import linecache
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType

from partitioner.introspection.bytecode import has_try
from partitioner.introspection.origins import is_models_file

# Functions that show a text to a person, and do nothing else with it.
_SHOWS_TEXT = re.compile(
    r".*assert.*|(.*_)?check|p?print|write|(warn|warning|info)(_once)?|debug|error|log"
    r"|record_function|range_push"
)
_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")
# These follow from a program's own names and types, so the example meets them as any input would.
_ERRORS_OF_CODE = {
    *("AttributeError", "ImportError", "ModuleNotFoundError", "KeyError", "NameError"),
    *("StopIteration", "TypeError", "KeyboardInterrupt"),
}


def is_making_a_message() -> bool:
    """Whether the text that is being made goes only to an assertion, an error, a log or a print."""
    for frame in _frames():
        code = frame.f_code
        is_models = is_models_file(code.co_filename) or code.co_name == "forward"
        if is_models and code.co_name not in _COMPREHENSIONS:
            # A lambda is not run by the statement that it is written in.
            return code.co_name != "<lambda>" and frame.f_lineno in _message_lines(code)
    return False


def catching_line(outermost: CodeType) -> str | None:
    """The line of a model's `try` or `suppress` that would go on if torch failed now.

    Only the frames within the latest call of `outermost` count.
    """
    for frame in itertools.takewhile(lambda frame: frame.f_code is not outermost, _frames()):
        code = frame.f_code
        if is_models_file(code.co_filename) and has_try(code):
            for lines in _guarded_lines(code):
                if frame.f_lineno in lines:
                    return f"{Path(code.co_filename).name}:{lines.start}"
    return None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def _statements(code: CodeType) -> list[ast.stmt]:
    """Those on the lines of a function. Code that was typed at a prompt may have none."""
    tree = _parsed("".join(linecache.getlines(code.co_filename)))
    last = max((line for _, _, line in code.co_lines() if line), default=0)
    found = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    return [node for node in found if code.co_firstlineno <= node.lineno <= last]


def _lines(first: ast.expr | ast.stmt, last: ast.expr | ast.stmt) -> range:
    return range(first.lineno, (last.end_lineno or last.lineno) + 1)


def _name(node: ast.AST | None) -> str:
    """The last word of `torch.linalg.LinAlgError`, say."""
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


@functools.lru_cache(maxsize=1024)
def _message_lines(code: CodeType) -> set[int]:
    statements = _statements(code)
    messages = {statement: _message_in(statement) for statement in statements}
    shown = {node for part in messages.values() if part for node in ast.walk(part)}
    names = (n for s in statements for n in ast.walk(s) if isinstance(n, ast.Name))
    used = {name.id for name in names if isinstance(name.ctx, ast.Load) and name not in shown}
    lines: set[int] = set()
    others: set[int] = set()
    for statement, part in messages.items():
        match statement:
            # As in `message = f"..."`, before `assert fits, message`.
            case ast.Assign(targets=[ast.Name(id=name)]) if name in {*code.co_varnames} - used:
                part = statement
        if part:
            lines.update(_lines(part, part))
        else:
            others.add(statement.lineno)
    return lines - others


def _message_in(statement: ast.stmt) -> ast.expr | ast.stmt | None:
    match statement:
        case ast.Raise() | ast.Assert():
            return statement
        case (
            ast.Expr(value=ast.Call() as call)
            | ast.With(items=[ast.withitem(context_expr=ast.Call() as call)])
        ) if _SHOWS_TEXT.fullmatch(_name(call.func)):
            return call
    return None


@functools.lru_cache(maxsize=1024)
def _guarded_lines(code: CodeType) -> list[range]:
    """With no source to read, any line of a function that has a `try` may be within it."""
    if not (statements := _statements(code)):
        return [range(code.co_firstlineno, sys.maxsize)]
    guards = (s for s in statements if isinstance(s, ast.Try | ast.With))
    return [_lines(guard, guard.body[-1]) for guard in guards if _survives_failure(guard)]


def _survives_failure(guard: ast.Try | ast.With) -> bool:
    caught: list[ast.expr | None] = []
    if isinstance(guard, ast.With):
        for call in (item.context_expr for item in guard.items):
            if isinstance(call, ast.Call) and _name(call.func) == "suppress":
                caught += call.args
    else:
        for handler in guard.handlers:
            leaves = any(
                isinstance(node, ast.Return | ast.Continue | ast.Break)
                for node in ast.walk(handler)
            )
            if leaves or not isinstance(handler.body[-1], ast.Raise):
                caught += getattr(handler.type, "elts", [handler.type])
    return any(_name(kind) not in _ERRORS_OF_CODE for kind in caught)
