"""Links from `iperf3 --json`."""

from typing import Any

import msgspec

from partitioner.core.errors import PartitionerError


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


class _Start(msgspec.Struct):
    test_start: _TestStart = msgspec.field(default_factory=_TestStart)
    accepted_connection: dict[str, Any] | None = None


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
    if text.count('"sum_received"') > 1 + (run.server_output_json is not None):
        # Before 3.11, --bidir wrote both directions' totals under one key.
        raise PartitionerError("It has several totals. Import one run each way, without --bidir.")
    direction = "downlink" if run.start.test_start.reverse else "uplink"
    if end.sum_received:
        found[direction] = end.sum_received.bits_per_second
    elif end.sum:
        found[direction] = end.sum.bits_per_second * (1 - end.sum.lost_percent / 100)
    if end.sum_received_bidir_reverse:
        found["downlink"] = end.sum_received_bidir_reverse.bits_per_second
    if rtts_us := [stream.sender.min_rtt for stream in end.streams if stream.sender.min_rtt]:
        found["rtt"] = min(rtts_us) / 1e6
    return found
