"""An emulated link: a relay on loopback that holds bytes back as a slower link would."""

import json
import os
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress

from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link, RateTrace, as_link
from partitioner.wire.security import split_address


class PacedLink:
    """Passes connections to `address` on to `server`, as slowly as `link` would.

    `server` is `HOST:PORT`, or a port on this machine. All connections share each direction's
    rate, and nothing is ever lost. The relay is a small process of its own, so that it neither
    waits for this one's interpreter lock nor takes it from a model that is being timed.
    """

    def __init__(self, server: int | str, link: Link | str) -> None:
        link = as_link(link)
        host, port = ("127.0.0.1", server) if isinstance(server, int) else split_address(server)
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "partitioner.wire.relay", host.strip("[]"), str(port)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        self._end = weakref.finalize(self, _end, self._process)
        self.link = link

    @property
    def link(self) -> Link:
        """Setting it ends a replay, and takes effect at once, also on bytes that are waiting."""
        return self._link

    @link.setter
    def link(self, link: Link) -> None:
        self._link = link
        self.replay(RateTrace((1.0,), (link.uplink_bps,)))

    def replay(self, uplink: RateTrace, downlink: RateTrace | None = None) -> None:
        """Follow these rates from now on, for as long as both last, and then start again.

        `link` still gives the round trip and, if `downlink` is None, the downlink's ratio.
        """
        ratio = 1.0 if downlink else self._link.downlink_bps / self._link.uplink_bps
        downlink = downlink or uplink
        lap_s = min(sum(uplink.durations_s), sum(downlink.durations_s))
        up = uplink.part(0.0, lap_s)
        down = downlink.part(0.0, lap_s)
        self._rates = (
            (up.durations_s, up.rates_bps),
            (down.durations_s, [ratio * rate_bps for rate_bps in down.rates_bps]),
        )
        self.restart()

    def restart(self, position_s: float = 0.0) -> None:
        """Go to this point of the rate traces."""
        assert self._process.stdin and self._process.stdout
        with self._lock:
            self._origin_s = time.monotonic() - position_s
            setting = json.dumps([*self._rates, self._link.rtt_s, self._origin_s])
            try:
                self._process.stdin.write(f"{setting}\n".encode())
                self._process.stdin.flush()
                self.address = f"127.0.0.1:{int(self._process.stdout.readline())}"
            except (OSError, ValueError):
                raise PartitionerError("The emulated link's process is not running.") from None

    @property
    def position_s(self) -> float:
        """How far the replay has come. It counts on when the rate traces start again."""
        return time.monotonic() - self._origin_s

    def close(self) -> None:
        """Break every connection, and take no more."""
        self._end()


def _end(process: "subprocess.Popen[bytes]") -> None:
    # Leaving the block closes the pipes, and waits.
    with suppress(OSError), process:
        process.kill()
