"""Links from `iperf3 --json`."""

import math
from typing import Any

import msgspec

from partitioner.core.errors import PartitionerError
from partitioner.core.units import format_rate

# A run that delivers this much of what it was allowed to send has not shown the link's limit.
_NEAR_CAP = 0.9


class _Sum(msgspec.Struct):
    bits_per_second: float
    lost_percent: float = 0.0


class _Sender(msgspec.Struct):
    min_rtt: float | None = None


class _Stream(msgspec.Struct):
    sender: _Sender = msgspec.field(default_factory=_Sender)


class _End(msgspec.Struct):
    streams: list[_Stream] = []
    sum: _Sum | None = None
    sum_received: _Sum | None = None
    sum_received_bidir_reverse: _Sum | None = None


class _TestStart(msgspec.Struct):
    reverse: int = 0
    protocol: str = "TCP"
    num_streams: int = 1
    target_bitrate: float | None = None
    fqrate: float = 0.0


class _Start(msgspec.Struct):
    test_start: _TestStart = msgspec.field(default_factory=_TestStart)
    accepted_connection: dict[str, Any] | None = None
    target_bitrate: float | None = None


class _Iperf(msgspec.Struct):
    start: _Start
    end: _End
    error: str | None = None
    server_output_json: dict[str, Any] | None = None


def read_iperf(text: str) -> dict[str, float]:
    """Those of `uplink`, `downlink` and `rtt` that a run, with the device as its client, gives.

    Rates are what arrived. The round trip is the shortest seen, since the test fills the queues.
    """
    try:
        run = msgspec.json.decode(text, type=_Iperf)
    except (msgspec.DecodeError, RecursionError) as error:
        raise PartitionerError(f"It is not the output of iperf3 --json: {error}.") from None
    end = run.end
    found = {}
    if run.error or not (end.sum_received or end.sum):
        raise PartitionerError(
            f"That iperf3 run did not finish: {run.error or 'it has no totals'}."
        )
    if run.start.accepted_connection:
        raise PartitionerError("It is the server's output. Import the one from the device.")
    sides = 1 if run.server_output_json is None else 2
    if text.count('"sum_received"') > sides:
        # Before 3.11, --bidir wrote both directions' totals under one key.
        raise PartitionerError("It has several totals. Import one run each way, without --bidir.")
    direction = "downlink" if run.start.test_start.reverse else "uplink"
    if end.sum_received:
        found[direction] = end.sum_received.bits_per_second
    elif end.sum:
        found[direction] = end.sum.bits_per_second * (1 - end.sum.lost_percent / 100)
    if end.sum_received_bidir_reverse:
        found["downlink"] = end.sum_received_bidir_reverse.bits_per_second
    cap_bps = _cap_bps(run)
    if max(found.values()) >= _NEAR_CAP * cap_bps:
        raise PartitionerError(
            f"That run sent at most {format_rate(cap_bps)}, and the link kept up, so its capacity "
            "is unknown. Run iperf3 without -u, -b and --fq-rate."
        )
    if rtts_us := [stream.sender.min_rtt for stream in end.streams if stream.sender.min_rtt]:
        found["rtt"] = min(rtts_us) / 1e6
    return found


def _cap_bps(run: _Iperf) -> float:
    """The rate that the sender was held to. The options limit each stream, and 0 is no limit."""
    test = run.start.test_start
    target_bps = run.start.target_bitrate if test.target_bitrate is None else test.target_bitrate
    if target_bps is None and test.protocol == "UDP" and run.end.sum:
        # Old versions do not record the cap, but UDP has one by default, and sends at it.
        return run.end.sum.bits_per_second
    return test.num_streams * min(target_bps or math.inf, test.fqrate or math.inf)
