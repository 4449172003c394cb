"""Clients that were really run along a rate trace."""

import itertools
import statistics
from typing import ClassVar

import msgspec

from partitioner.core.files import Document
from partitioner.core.profile import Seconds
from partitioner.core.tabular import Row, Tabular


class ReplayedFrame(msgspec.Struct, frozen=True, omit_defaults=True):
    """One call. `start_s` counts from the replay's start, and `cut` is the plan that was chosen.

    It `fell_back` to the device if the server was late.
    """

    start_s: Seconds
    latency_s: Seconds
    cut: str
    fell_back: bool = False


class ReplayedClient(msgspec.Struct, frozen=True, kw_only=True):
    """One client's frames, each begun when the last had ended, and their figures.

    `predicted_s` is the mean that the cost model gives for the same rule of choosing, where it has
    one. `moves` is how often a frame had another cut than the one before.
    """

    mean_s: Seconds
    worst_s: Seconds
    predicted_s: Seconds | None
    moves: int
    frames: tuple[ReplayedFrame, ...]

    @staticmethod
    def of(frames: list[ReplayedFrame], predicted_s: float | None = None) -> "ReplayedClient":
        """The client that ran these frames."""
        return ReplayedClient(
            mean_s=statistics.fmean(frame.latency_s for frame in frames),
            worst_s=max(frame.latency_s for frame in frames),
            predicted_s=predicted_s,
            moves=sum(one.cut != other.cut for one, other in itertools.pairwise(frames)),
            frames=tuple(frames),
        )


class Replay(msgspec.Struct, Document, Tabular, frozen=True, kw_only=True):
    """The result of `verify_trace`: three clients on the same part of one rate trace.

    `following` estimates the link as it goes. `fixed` keeps the best fixed cut. `foreseeing` knows
    the rates ahead, and gives each frame the plan that is predicted to end soonest. If the server
    was `remote`, the real link to it came on top of the emulated one.
    """

    FORMAT: ClassVar[str] = "replay"

    model: str
    start_s: Seconds
    duration_s: Seconds
    mean_uplink_bps: float
    mean_downlink_bps: float
    rtt_s: Seconds
    remote: bool
    following: ReplayedClient
    fixed: ReplayedClient
    foreseeing: ReplayedClient

    def __repr__(self) -> str:
        return f"<Replay of {self.model}>"

    def rows(self) -> list[Row]:
        """One row for each client."""
        clients = {"following": self.following, "fixed": self.fixed, "foreseeing": self.foreseeing}
        return [
            {
                "client": name,
                "frames": len(client.frames),
                "predicted_s": client.predicted_s,
                "mean_s": client.mean_s,
                "worst_s": client.worst_s,
                "moves": client.moves,
                "fallbacks": sum(frame.fell_back for frame in client.frames),
            }
            for name, client in clients.items()
        ]
