"""Saying what a measurement is doing, with no thread that would disturb it."""

import sys


class ProgressLine:
    """One line on a terminal, redrawn; elsewhere, if `shown`, a line for each phase."""

    def __init__(self, title: str, *, shown: bool | None) -> None:
        self._title = title
        self._phase = ""
        self._shown = sys.stderr.isatty() if shown is None else shown

    def __call__(self, phase: str, detail: str = "") -> None:
        line = f"{self._title}: {phase}"
        if self._shown and sys.stderr.isatty():
            print(f"\r\x1b[K{line} {detail}", end="", file=sys.stderr, flush=True)
        elif self._shown and phase != self._phase:
            print(line, file=sys.stderr, flush=True)
        self._phase = phase

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown and sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
