"""A server's seats for clients, and what becomes of the tail of a client that leaves."""

import logging
import tempfile
import time
from pathlib import Path

from partitioner.core.errors import PartitionerError, first_line
from partitioner.runtime import heartbeat
from partitioner.runtime.server.session import Session
from partitioner.wire import Forgotten

log = logging.getLogger("partitioner")
_MOST_REMEMBERED = 10_000


class Seats:
    """Sessions by key. A session is dropped only once its trained tail is safe.

    Only `hear` may be called from another thread than the worker's.
    """

    def __init__(self, count: int, folder: Path) -> None:
        self._count = count
        self._folder = folder
        self._sessions: dict[str, Session] = {}
        # For each client that has left, the file that its tail went to.
        self._left: dict[str, Path | None] = {}
        self.saved: list[Path] = []

    def __contains__(self, key: str) -> bool:
        return key in self._sessions

    def hear(self, key: str) -> None:
        """Note a sign of life."""
        if session := self._sessions.get(key):
            session.heard_s = time.monotonic()

    def session(self, key: str) -> Session:
        """The client's session, or an error that says what became of it."""
        self.hear(key)
        if key in self._sessions:
            return self._sessions[key]
        if key not in self._left:
            raise Forgotten(
                "It was restarted. A trained tail is in its --save-to folder if it was stopped in "
                "order, and is lost if it was killed."
            )
        reason = "The client fell silent, and its place went to another."
        if path := self._left[key]:
            raise Forgotten(f"{reason} Its tail was saved on the server, as {path}.")
        raise Forgotten(f"{reason} It had no trained tail to save.")

    def make_room(self) -> None:
        """If all seats are taken, free that of a dead client, or raise."""
        if len(self._sessions) < self._count:
            return
        refusal = f"It already has its limit of {self._count} clients."
        for key, session in sorted(self._sessions.items(), key=lambda item: item[1].heard_s):
            if time.monotonic() - session.heard_s < heartbeat.SILENCE_S:
                break
            try:
                self._drop(key, self._folder)
                return
            except PartitionerError:
                refusal = "It is full, and cannot save the tail of a dead client. See its log."
        raise PartitionerError(refusal)

    def add(self, key: str, session: Session) -> None:
        """Give a seat to a new client."""
        self._sessions[key] = session

    def leave(self, key: str, fetched_steps: int) -> Path | None:
        """Free a client's seat. Returns the file with its tail, unless the client has that."""
        if key in self._sessions or key not in self._left:
            self.session(key)
            self._drop(key, self._folder, fetched_steps)
        return self._left[key]

    def empty(self) -> None:
        """Save every trained tail. One that the folder will not take goes to a temporary one."""
        failures = []
        for key in list(self._sessions):
            try:
                self._drop(key, self._folder)
            except PartitionerError as error:
                failures.append(f"{error} {self._rescue(key)}")
        if failures:
            raise PartitionerError(" ".join(failures))

    def _rescue(self, key: str) -> str:
        try:
            self._drop(key, Path(tempfile.mkdtemp(prefix="partitioner-tails-")))
        except (OSError, PartitionerError):
            return "Nor could it be saved in a temporary folder."
        return f"It was saved as {self._left[key]} instead."

    def _drop(self, key: str, folder: Path, fetched_steps: int = 0) -> None:
        try:
            path = self._sessions[key].save(folder, fetched_steps)
        except Exception as error:
            cause = str(error) if isinstance(error, PartitionerError) else f"{first_line(error)}."
            log.error("A client's trained tail could not be saved. %s", cause)
            raise PartitionerError(f"A trained tail could not be saved. {cause}") from error
        if path:
            self.saved.append(path)
            log.warning("Saved a client's trained tail to %s.", path)
        del self._sessions[key]
        self._left[key] = path
        if len(self._left) > _MOST_REMEMBERED:
            del self._left[next(iter(self._left))]
