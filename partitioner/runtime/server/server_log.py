"""A server's log lines, of which no client can cause a flood."""

import logging
import threading
import time
from dataclasses import dataclass

log = logging.getLogger("partitioner.server")

_LINES_PER_S = 1.0


@dataclass
class _Allowance:
    lines: float
    at_s: float
    left_out: int = 0


class ServerLog:
    """Each topic may have a `burst` of lines, and then one a second.

    So a flood of one topic hides no other. The topic's next line says how many were left out.
    """

    def __init__(self, burst: int) -> None:
        self._burst = burst
        self._allowances: dict[str, _Allowance] = {}
        self._lock = threading.Lock()

    def write(self, topic: str, level: int, line: str) -> None:
        """`line` must hold nothing that a client has chosen."""
        with self._lock:
            now_s = time.monotonic()
            own = self._allowances.setdefault(topic, _Allowance(self._burst, now_s))
            own.lines = min(self._burst, own.lines + (now_s - own.at_s) * _LINES_PER_S)
            own.at_s = now_s
            if own.lines < 1:
                own.left_out += 1
                return
            own.lines -= 1
            if own.left_out:
                line += f" {own.left_out} such lines were left out."
            own.left_out = 0
        log.log(level, "%s", line)

    def close(self) -> None:
        """Say what was left out and has not been told yet."""
        with self._lock:
            for topic, own in self._allowances.items():
                if own.left_out:
                    log.warning("%d lines of the kind %s were left out.", own.left_out, topic)
            self._allowances.clear()
