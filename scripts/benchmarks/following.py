"""A client that follows its link: along the public LTE trace, and through an outage and a restart.

`lte` has the device of `slow_device`, and `outage` one without AVX. With `namespaces` first, the
link is two network namespaces: `tc` sets the rates, and an outage drops every packet. Further
arguments choose the models.
"""

import itertools
import subprocess
import threading
import time
from contextlib import ExitStack, closing
from unittest import mock

import compression
import torch
from common import DATA, heading, median_s, row
from msgspec.structs import replace
from overlap import chosen, pretrained
from slow_device import SLOWNESS, slowed
from testbed import (
    ACCESS,
    IN_NAMESPACE,
    SERVER_SPACE,
    both_profiles,
    run,
    serving,
    shape,
    shaping,
    start,
)

import partitioner as pt
from partitioner.wire import Connection, PacedLink

DRIVES = ["resnet18", "resnet50"]
OUTAGE_S = 30
FRAME_INTERVAL_S = 0.5


class ShapedLink:
    """What `verify_trace` needs of a `PacedLink`, done by the kernel between the namespaces."""

    def __init__(self, address, link):
        self.address = address
        self._stopped = threading.Event()
        self._threads = []
        self.link = link

    def _set_link(self, link):
        self.close()
        shape(link.uplink_bps / 1e6, link.downlink_bps / 1e6)

    link = property(fset=_set_link)

    def replay(self, *traces):
        self._traces = traces

    def restart(self, position_s):
        self.close()
        self._origin_s = time.monotonic() - position_s
        self._stopped.clear()
        self._threads = [threading.Thread(target=self._follow, args=[way]) for way in (0, 1)]
        for thread in self._threads:
            thread.start()

    def _follow(self, way):
        trace = self._traces[way]
        command = ["tc", "-n", shaping(way, 1)[0], "-batch", "-"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as tc:
            ends_s = itertools.accumulate(itertools.cycle(trace.durations_s))
            for end_s, rate_bps in zip(ends_s, itertools.cycle(trace.rates_bps), strict=False):
                if end_s > self.position_s:
                    # tbf has no rate of 0.
                    print(shaping(way, max(rate_bps / 1e6, 0.008))[1], file=tc.stdin, flush=True)
                    if self._stopped.wait(end_s - self.position_s):
                        return

    @property
    def position_s(self):
        return time.monotonic() - self._origin_s

    def close(self):
        self._stopped.set()
        for thread in self._threads:
            thread.join()


def lte():
    columns = ["Following, ms", "Knows the rates, ms", "Behind it", "Best fixed cut, ms"]
    heading("Mean latency", "Model", *columns, "Moves", "Worst frame, s", "Fixed, worst")
    ways = (pt.import_trace(DATA / f"links/ATT-LTE-driving-2016.{way}") for way in ("up", "down"))
    uplink, downlink = ways
    for name in chosen(DRIVES):
        source, calibration, frames = pretrained(name)
        with ExitStack() as stack:
            address, _ = stack.enter_context(serving(source, "--batch=1"))
            if IN_NAMESPACE:
                stack.enter_context(
                    mock.patch("partitioner.verification.replay.PacedLink", ShapedLink)
                )
                stack.enter_context(
                    mock.patch("partitioner.verification.testbed.Connection", direct)
                )
            server = pt.profile(pt.workload(source, batch=1), mode="inference", budget=3)
            stack.enter_context(slowed())
            result = pt.verify_trace(
                # `verify` takes no scaled profile, but this process really is that slow.
                replace(server.scaled(SLOWNESS), scale=1.0),
                server,
                uplink,
                downlink,
                model=source,
                model_options={"batch": 1},
                remote=address,
                rtt=0.0 if IN_NAMESPACE else "50ms",
                duration=min(sum(uplink.durations_s), sum(downlink.durations_s)),
                data=frames,
                calibration=calibration,
                private="input",
                **ACCESS,
            )
        result.save(compression.OUTPUT / f"{name}-lte{'-namespaces' * IN_NAMESPACE}.json")
        own, best, fixed = result.following, result.foreseeing, result.fixed
        row(
            *(name, f"{1e3 * own.mean_s:.0f}"),
            *(f"{1e3 * best.mean_s:.0f}", f"{own.mean_s / best.mean_s - 1:+.1%}"),
            *(f"{1e3 * fixed.mean_s:.0f} ({fixed.frames[0].cut})", own.moves),
            *(f"{own.worst_s:.2f}", f"{fixed.worst_s:.2f}"),
        )


def direct(address, emulate, **options):
    return Connection(address, **options)


def outage():
    """A camera gives two frames a second. The link dies for 30 s, and later the server does."""
    source, calibration, frames = pretrained("resnet50")
    work = pt.workload(source, batch=1)
    profiles = both_profiles(source, 1, "inference")
    planner = pt.Planner(*profiles, calibration=calibration, private="input")
    with torch.no_grad():
        alone_s = median_s(lambda: work.model.eval()(frames[0]))
    link = pt.Link("50Mbps", rtt="10ms")
    events = []

    def note(name):
        events.append((name, time.perf_counter()))

    def trouble(first_server, servers, address, paced):
        time.sleep(3)
        note("outage")
        if paced:
            paced.replay(pt.RateTrace((OUTAGE_S, 1000.0), (0.0, link.uplink_bps)))
        else:
            run(f"ip -n {SERVER_SPACE} route add blackhole 192.0.2.1")
        time.sleep(OUTAGE_S)
        if not paced:
            run(f"ip -n {SERVER_SPACE} route delete blackhole 192.0.2.1")
        note("link is back")
        time.sleep(12)
        note("server is killed")
        first_server.close()
        servers.enter_context(serving(source, "--batch=1", port=address.split(":")[1]))
        note("server is back")
        time.sleep(10)

    def camera(thread):
        for number, frame in enumerate(itertools.cycle(frames)):
            taken_s.append(start_s + number * FRAME_INTERVAL_S)
            time.sleep(max(0.0, taken_s[-1] - time.perf_counter()))
            yield frame
            if not thread.is_alive():
                return

    with ExitStack() as stack:
        first_server = stack.enter_context(ExitStack())
        address, _ = first_server.enter_context(serving(source, "--batch=1"))
        servers = stack.enter_context(ExitStack())
        if IN_NAMESPACE:
            shape(link.uplink_bps / 1e6)
        paced = None if IN_NAMESPACE else stack.enter_context(closing(PacedLink(address, link)))
        target = paced.address if paced else address
        remote = stack.enter_context(pt.connect(target, work, at=planner, **ACCESS))
        thread = threading.Thread(target=trouble, args=(first_server, servers, address, paced))
        taken_s = []
        start_s = time.perf_counter()
        note("start")
        thread.start()
        answers = [
            (time.perf_counter(), remote.last_call) for _ in remote.map(camera(thread), live=True)
        ]

    print(f"\n{len(answers)} of {len(taken_s)} frames answered. The device takes {alone_s:.2f} s.")
    heading("From each event on", "Event", "Frames", "Served", "Latest, s", "First served after, s")
    for (name, from_s), (_, to_s) in itertools.pairwise([*events, ("", float("inf"))]):
        own = [
            (t, *answer) for t, answer in zip(taken_s, answers, strict=True) if from_s <= t < to_s
        ]
        served_s = [t - from_s for t, _, record in own if record.server_s]
        latest_s = max(end_s - t for t, end_s, _ in own)
        row(
            name,
            len(own),
            len(served_s),
            f"{latest_s:.2f}",
            f"{served_s[0]:.1f}" if served_s else "–",
        )


if __name__ == "__main__":
    start({lte: False, outage: True})
