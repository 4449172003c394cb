"""What this machine spends on sending and receiving, apart from the link itself."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from partitioner import wire
from partitioner.core.profile import Packing, WireCost
from partitioner.execution import decode, encode
from partitioner.hardware import clock_for
from partitioner.wire import PRECISIONS, time_codecs

# From a few numbers to a tensor that no longer fits the nearer caches.
_SIZES_BYTES = (4, wire.PIECE_BYTES, 2**22)
_RUNS = 3
_CALLS = 15
# Long enough for threads and cores to go to sleep, as they do while the other machine works.
_PAUSE_S = 0.02
_PAUSES = 5


@functools.cache
def measure_wire(device: torch.device, threads: int) -> WireCost:
    """Pack tensors, and pass them over loopback within this process, once for each set-up.

    Both ends of a call run here, so each is charged half.
    """
    now_s = clock_for(device).now_s

    def median_s(runs: int, action: Callable[..., Any], *args: Any) -> float:
        times_s = []
        for _ in range(runs):
            start_s = now_s()
            action(*args)
            times_s.append(now_s() - start_s)
        return statistics.median(times_s)

    server, port = wire.listen("127.0.0.1:0", {"Drop": lambda *_: []}, workers=2)
    try:
        with wire.dial(f"127.0.0.1:{port}") as channel:
            drop = wire.Method(channel, "Drop")
            empty = encode(None, {})
            carry_s = median_s(_CALLS, drop, empty)
            piece_s = median_s(_CALLS, drop, [bytes(wire.PIECE_BYTES)])
            wake_s = _wake_s(functools.partial(drop, empty), device, now_s)
    finally:
        server.stop(1).wait()
    pack_s = median_s(_CALLS, encode, None, {})
    unpack_s = median_s(_CALLS, decode, wire.gather(empty), Any)

    packing = {}
    tensors = [{"x": torch.linspace(-1, 1, size // 4, device=device)} for size in _SIZES_BYTES]
    for codec in PRECISIONS.values():
        codecs = {"x": codec}
        send_s = []
        receive_s = []
        for tensor in tensors:
            message = wire.gather(encode(None, tensor, codecs))
            # Only one piece is copied while the link waits. The rest overlap with sending.
            end_s = max(0.0, piece_s - carry_s) / 2 * min(1, len(message) / wire.PIECE_BYTES)
            send_s.append(end_s + max(0.0, median_s(_RUNS, encode, None, tensor, codecs) - pack_s))
            receive_s.append(
                end_s + max(0.0, median_s(_RUNS, decode, message, Any, device) - unpack_s)
            )
        packing[codec.name] = Packing(_SIZES_BYTES, tuple(send_s), tuple(receive_s))
    return WireCost(carry_s / 2 + pack_s + unpack_s + wake_s, packing, time_codecs())


def _wake_s(call: Callable[[], Any], device: torch.device, now_s: Callable[[], float]) -> float:
    """How much longer one end of a call, and the first work after it, take after a wait."""
    square = torch.ones(256, 256, device=device)

    def timed_s() -> float:
        start_s = now_s()
        call()
        called_s = now_s()
        for _ in range(4):
            square @ square
        return (called_s - start_s) / 2 + now_s() - called_s

    extras_s = []
    for _ in range(_PAUSES):
        time.sleep(_PAUSE_S)
        extras_s.append(timed_s() - timed_s())
    return max(0.0, statistics.median(extras_s))
