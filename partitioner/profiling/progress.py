"""Saying what a measurement is doing, with no thread that would disturb it."""

from contextlib import ExitStack

from rich.console import Console
from rich.live import Live
from rich.text import Text


class ProgressLine(ExitStack):
    """One line on a terminal, redrawn; elsewhere, if `shown`, a line for each phase."""

    def __init__(self, title: str, *, shown: bool | None) -> None:
        super().__init__()
        self._title = title
        self._phase = ""
        self._console = Console(stderr=True)
        self._shown = self._console.is_terminal if shown is None else shown
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        if self._shown and self._console.is_terminal:
            self.enter_context(self._live)

    def __call__(self, phase: str, detail: str = "") -> None:
        if self._live.is_started:
            self._live.update(Text(f"{self._title}: {phase} {detail}"), refresh=True)
        elif self._shown and phase != self._phase:
            self._console.out(f"{self._title}: {phase}", highlight=False)
        self._phase = phase
