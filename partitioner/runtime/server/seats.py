"""A server's seats for clients, and what becomes of the tail of a client that leaves."""

import tempfile
import time
from pathlib import Path

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.profile import Mode
from partitioner.core.units import format_bytes
from partitioner.runtime import heartbeat
from partitioner.runtime.server.monitor import Monitor
from partitioner.runtime.server.refusals import Refusal
from partitioner.runtime.server.saved_tails import SavedTails
from partitioner.runtime.server.server_log import log
from partitioner.runtime.server.session import Session
from partitioner.wire import Forgotten

_MOST_REMEMBERED = 10_000
_STOPPED = "the server stopped"


class Seats:
    """Sessions by key. A session is dropped only once its trained tail is safe.

    Only `hear`, `len` and `reserved_bytes` may be used on another thread than the worker's.
    """

    def __init__(self, count: int, tails: SavedTails, monitor: Monitor) -> None:
        self._count = count
        self._tails = tails
        self._folder = tails.folder
        self._monitor = monitor
        self._sessions: dict[str, Session] = {}
        self._numbers: dict[str, int] = {}
        # The clients for whose tails room is kept.
        self._saving: set[str] = set()
        # For each client that has left, the file that its tail went to.
        self._left: dict[str, Path | None] = {}
        self.saved: list[Path] = []

    def __contains__(self, key: str) -> bool:
        return key in self._sessions

    def __len__(self) -> int:
        return len(self._sessions)

    def reserved_bytes(self) -> int:
        """The room that is kept for the tails of the clients now training."""
        return len(self._saving) * self._tails.tail_bytes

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

    def make_room(self, *, saving: bool) -> None:
        """Free a seat and, if a newcomer's tail may need `saving`, room for that. Or raise."""
        if saving:
            self._make_room_for_a_tail()
        refusal = f"It already has its limit of {self._count} clients."
        for key in self._dead():
            if len(self._sessions) >= self._count and not self._give_way(key):
                refusal = "It is full, and cannot save the tail of a dead client. See its log."
        if len(self._sessions) >= self._count:
            raise Refusal("full", refusal)

    def _make_room_for_a_tail(self) -> None:
        """Dead clients give way only where that could be enough."""
        tails = self._tails
        dead = [key for key in self._dead() if key in self._saving]
        while not tails.has_room_for(len(self._saving) + 1):
            if not dead or not tails.has_room_for(len(self._saving) - len(dead) + 1):
                raise Refusal(
                    "saved_tails",
                    f"It takes no more training, since a tail of up to "
                    f"{format_bytes(tails.tail_bytes)} would not fit within its --max-saved of "
                    f"{format_bytes(tails.cap_bytes)}. Saved tails take "
                    f"{format_bytes(tails.used_bytes())}, and {format_bytes(self.reserved_bytes())}"
                    " is kept for clients now training. Move tails out of its --save-to folder, "
                    "or raise the cap. Clients with mode='inference' are still served.",
                )
            self._give_way(dead.pop(0))

    def _dead(self) -> list[str]:
        """The clients that have fallen silent, the longest silent first."""
        heard_s = {key: session.heard_s for key, session in self._sessions.items()}
        latest_s = time.monotonic() - heartbeat.SILENCE_S
        return sorted((k for k in heard_s if heard_s[k] <= latest_s), key=heard_s.__getitem__)

    def _give_way(self, key: str) -> bool:
        try:
            self._drop(key, self._folder, "it fell silent, and another needed its place")
        except PartitionerError:
            return False
        return True

    def add(self, key: str, session: Session, mode: Mode, *, saving: bool) -> None:
        """Give a seat to a new client."""
        self._sessions[key] = session
        self._numbers[key] = self._monitor.connected(mode)
        if saving:
            self._saving.add(key)

    def leave(self, key: str, fetched_steps: int) -> Path | None:
        """Free a client's seat. Returns the file with its tail, unless the client has that."""
        if key in self._sessions or key not in self._left:
            self.session(key)
            self._drop(key, self._folder, "it closed", fetched_steps)
        return self._left[key]

    def empty(self) -> None:
        """Save every trained tail. One that the folder will not take goes to a temporary one."""
        failures = []
        for key in list(self._sessions):
            try:
                self._drop(key, self._folder, _STOPPED)
            except PartitionerError as error:
                failures.append(f"{error} {self._rescue(key)}")
        if failures:
            raise PartitionerError(" ".join(failures))

    def _rescue(self, key: str) -> str:
        try:
            self._drop(key, Path(tempfile.mkdtemp(prefix="partitioner-tails-")), _STOPPED)
        except (OSError, PartitionerError):
            return "Nor could it be saved in a temporary folder."
        return f"It was saved as {self._left[key]} instead."

    def _drop(self, key: str, folder: Path, why: str, fetched_steps: int = 0) -> None:
        try:
            path = self._sessions[key].save(folder, fetched_steps)
        except Exception as error:
            cause = str(error) if isinstance(error, PartitionerError) else f"{first_line(error)}."
            self._monitor.unsaved(self._numbers[key], cause)
            raise Refusal("unsaved", f"A trained tail could not be saved. {cause}") from error
        if path:
            self.saved.append(path)
            log.warning("Saved the trained tail of client %d to %s.", self._numbers[key], path)
        self._monitor.left(self._numbers.pop(key), why)
        self._saving.discard(key)
        del self._sessions[key]
        self._left[key] = path
        if len(self._left) > _MOST_REMEMBERED:
            del self._left[next(iter(self._left))]
