"""The emulated link. Its arithmetic is tested with no clock, and its sockets with no deadline."""

import math
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest

import partitioner as pt
from partitioner.core.link import RateTrace
from partitioner.planning.changing_link import Direction
from partitioner.wire import Connection, NoAnswer, PacedLink, listen, split_address
from partitioner.wire.bottleneck import Bottleneck, Rates


def steady(rate_bps):
    return Rates([1.0], [rate_bps])


def drain(bottleneck):
    """For each sender, its bytes and when the last arrived. Then the number of wake-ups."""
    data, ends_s, wake_ups = {}, {}, 0
    while (now_s := bottleneck.next_arrival_s) < math.inf:
        wake_ups += 1
        for sender, part in bottleneck.arrived(now_s):
            data.setdefault(sender, bytearray()).extend(part)
            ends_s[sender] = now_s
    return data, ends_s, wake_ups


@pytest.mark.parametrize("rate_bps", [1e5, 1e7, 5e8])
def test_bytes_take_their_time_at_the_rate_and_the_delay_with_few_wake_ups(rate_bps):
    bottleneck = Bottleneck(steady(rate_bps), 0.25)
    sent = random.Random(0).randbytes(int(rate_bps / 8 / 2))
    bottleneck.add(1e6, "a", sent)
    data, ends_s, wake_ups = drain(bottleneck)
    assert data == {"a": sent}
    assert ends_s["a"] - 1e6 == pytest.approx(0.75)
    assert wake_ups <= 51


def test_senders_share_the_rate_and_one_that_is_dropped_gives_up_its_share():
    bottleneck = Bottleneck(steady(8e6), 0.0)
    for sender, size_bytes in [("gone", 10**7), ("short", 10**6), ("long", 3 * 10**6)]:
        bottleneck.add(0.0, sender, bytes(size_bytes))
    bottleneck.drop(1.5, "gone")
    assert drain(bottleneck)[1] == pytest.approx({"gone": 1.5, "short": 2.5, "long": 4.5}, abs=0.03)


def test_a_change_holds_for_the_rest_of_a_packet():
    bottleneck = Bottleneck(steady(8.0), 0.0)
    bottleneck.add(0.0, "a", bytes(1000))
    bottleneck.change(500.0, steady(8000.0), 0.1)
    assert drain(bottleneck)[1] == pytest.approx({"a": 500.6})


@pytest.mark.parametrize("seed", range(20))
def test_a_transfer_along_a_rate_trace_ends_when_the_planner_says(seed):
    draw = random.Random(seed)
    rates_bps = [draw.choice([0, 0, 1e5, 3e6]) for _ in range(6)] + [1e6]
    draw.shuffle(rates_bps)
    trace = RateTrace(tuple(draw.uniform(0.01, 0.5) for _ in rates_bps), tuple(rates_bps))
    start_s, size_bytes = draw.uniform(0, 5), draw.randrange(1, 10**6)
    bottleneck = Bottleneck(Rates(trace.durations_s, trace.rates_bps, 100.0), 0.0)
    bottleneck.add(100 + start_s, "a", bytes(size_bytes))
    planned = Direction(trace, sum(trace.durations_s))
    (expected_s,) = planned.ends_s(np.array([start_s]), 8 * size_bytes)
    assert drain(bottleneck)[1]["a"] - 100 == pytest.approx(expected_s)


@contextmanager
def joined(link):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(PacedLink(listener.getsockname()[1], link)) as paced,
        socket.create_connection(split_address(paced.address), timeout=30) as client,
        listener.accept()[0] as server,
    ):
        server.settimeout(30)
        yield paced, client, server


def read_all(source):
    return b"".join(iter(lambda: source.recv(2**20), b""))


def test_more_than_the_relay_holds_arrives_whole_in_both_directions_and_then_its_end():
    sent = random.Random(0).randbytes(40 * 10**6)
    with joined(pt.Link("2Gbps", "4Gbps", "2ms")) as (_, client, server), ThreadPoolExecutor() as p:
        for source, target, rate_bps in [(client, server, 2e9), (server, client, 4e9)]:
            start_s = time.monotonic()
            received = p.submit(read_all, target)
            source.sendall(sent)
            source.shutdown(socket.SHUT_WR)
            assert received.result() == sent
            assert time.monotonic() - start_s > 8 * len(sent) / rate_bps


@pytest.mark.parametrize("way_out", ["link", "restart"])
def test_bytes_wait_through_an_outage_on_an_open_connection(way_out):
    with joined(pt.Link("1Gbps")) as (paced, client, server):
        paced.replay(RateTrace((1000.0, 1000.0), (0.0, 1e9)))
        client.sendall(b"kept")
        server.settimeout(0.05)
        with pytest.raises(TimeoutError):
            server.recv(4)
        assert 0.05 <= paced.position_s < 1000
        if way_out == "link":
            paced.link = pt.Link("1Gbps")
        else:
            paced.restart(1000.0)
            assert paced.position_s >= 1000
        server.settimeout(30)
        assert server.recv(4) == b"kept"


def test_an_emulated_link_is_shared_by_a_second_connection_and_ends_with_the_first():
    server, port = listen("127.0.0.1:0", {"Echo": lambda message, _: [message]}, workers=2)
    with closing(Connection(f"127.0.0.1:{port}", emulate=pt.Link("1Gbps", rtt="50ms"))) as line:
        with closing(line.another(30)) as second:
            start_s = time.monotonic()
            assert second.call("Echo", [b"a"]) == b"a"
            assert time.monotonic() - start_s > 0.05
        assert line.call("Echo", [b"b"]) == b"b"
    server.stop(0).wait()
    with pytest.raises(pt.PartitionerError, match="not running"):
        line.paced.restart()
    with (
        closing(Connection(f"127.0.0.1:{port}", emulate="wifi")) as line,
        pytest.raises(NoAnswer, match=f"127.0.0.1:{port} cannot be reached"),
    ):
        line.call("Echo", [b"c"])
