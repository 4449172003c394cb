"""Running clients for real along a rate trace."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike
from partitioner.core.link import Link, Radio, RateTrace
from partitioner.core.plan import Plan
from partitioner.core.profile import Profile
from partitioner.core.replay import Replay, ReplayedClient, ReplayedFrame
from partitioner.core.units import format_seconds, parse_seconds
from partitioner.introspection.sandbox import Sandbox
from partitioner.planning import ChangingLink, Planner
from partitioner.profiling import ProgressLine
from partitioner.runtime import Client, Menu
from partitioner.verification.foresight import Foresight, allowed_plans
from partitioner.verification.local_server import MOST_CLIENTS
from partitioner.verification.testbed import Testbed, at_planned_batch
from partitioner.wire import PacedLink

_DEFAULT_DURATION_S = 60.0
_LONGEST_S = 86_400.0
_WARMUP_FRAMES = 3
_TURN_S = 5.0
# Each plan of the client that knows the rates takes a place, and a server has 8 by default.
_PLACES_ON_A_REMOTE = 6
_QUICK_LINK = Link("1Gbps")


def verify_trace(
    device: Profile,
    server: Profile,
    uplink: RateTrace,
    downlink: RateTrace | None = None,
    *,
    model: str,
    model_options: Mapping[str, Any] | None = None,
    remote: str | None = None,
    token: str | None = None,
    tls_ca: PathLike | None = None,
    rtt: str | float = 0.0,
    downlink_ratio: float = 1.0,
    radio: Radio | None = None,
    start: str | float = 0.0,
    duration: str | float | None = None,
    data: Iterable[Any] | PathLike | None = None,
    codecs: Sequence[str] = (),
    progress: bool | None = None,
    **options: Any,
) -> Replay:
    """Run three inference clients in turns, each on the rate trace's `duration` from `start` on.

    One follows its link, one keeps the best fixed cut for that part of the rate trace, and one
    knows the rates ahead. `duration` defaults to the rest of the rate trace, or 60 s if that is
    less. With `remote`, the emulated link comes on top of the real one, which the predictions
    leave out. The other arguments are those of `plan_trace` and `verify`.
    """
    planner = Planner(device, server, **options)
    if device.mode != "inference" or planner.problem.options.objective != "latency":
        raise PartitionerError(
            "A replay measures the latency of inference. Give inference profiles, and no other "
            "objective."
        )
    start_s = parse_seconds(start)
    uplink, downlink = _part(uplink, downlink, start_s, duration)
    fixed = planner.plan_trace(
        uplink, downlink, rtt=rtt, downlink_ratio=downlink_ratio, radio=radio
    ).fixed
    menu = Menu(planner, radio)
    changing = ChangingLink(uplink, downlink, downlink_ratio)
    duration_s = changing.duration_s
    mean = Link(changing.up.mean_bps, changing.down.mean_bps, rtt, radio=radio)
    steady = Foresight([fixed], changing, 1)
    places = MOST_CLIENTS - 2 if remote is None else _PLACES_ON_A_REMOTE
    foresight = Foresight([fixed, *allowed_plans(planner.problem, mean)], changing, places)
    with Sandbox() as stack:
        say = stack.enter_context(ProgressLine("verify", shown=progress))
        model_options = at_planned_batch(model_options, device, planner.problem)
        testbed = Testbed(planner.problem, model, model_options, data, codecs)
        if testbed.has_state:
            raise PartitionerError(
                f"{model} keeps state between calls, so its frames cannot each take another cut."
            )
        if remote is None:
            say("starting a server")
            paced = stack.enter_context(testbed.start_server(mean))
        else:
            paced = stack.enter_context(closing(PacedLink(remote, mean)))
            testbed.use_server(remote, token, tls_ca, paced)
        track = _Track(testbed, paced, (uplink, downlink), mean)
        say("connecting")
        following, kept, foreseeing = track.race(menu, [steady, foresight], say)
    return Replay(
        model=device.model,
        start_s=start_s,
        duration_s=duration_s,
        mean_uplink_bps=mean.uplink_bps,
        mean_downlink_bps=mean.downlink_bps,
        rtt_s=mean.rtt_s,
        remote=remote is not None,
        following=ReplayedClient.of(following),
        fixed=ReplayedClient.of(kept, steady.mean_s(duration_s)),
        foreseeing=ReplayedClient.of(foreseeing, foresight.mean_s(duration_s)),
    )


def _part(
    uplink: RateTrace, downlink: RateTrace | None, start_s: float, duration: str | float | None
) -> tuple[RateTrace, RateTrace | None]:
    whole_s = min(sum(way.durations_s) for way in (uplink, downlink or uplink))
    rest_s = whole_s - start_s
    duration_s = min(rest_s, _DEFAULT_DURATION_S) if duration is None else parse_seconds(duration)
    # Durations that were added up may fall short of a round figure by their rounding.
    if not 0 < duration_s <= rest_s + 1e-6:
        raise PartitionerError(
            f"The trace lasts {format_seconds(whole_s)}. Give a start, and a duration above 0, "
            "that lie within it."
        )
    return uplink.part(start_s, duration_s), downlink and downlink.part(start_s, duration_s)


class _Runner(NamedTuple):
    """`choose` gives the client for a frame that begins at that position of the rate traces."""

    choose: Callable[[float], Client]
    frames: list[ReplayedFrame]


class _Track:
    """Each client begins at the start of the rate traces, and keeps its own position in them."""

    def __init__(
        self,
        testbed: Testbed,
        paced: PacedLink,
        rates: tuple[RateTrace, RateTrace | None],
        mean: Link,
    ) -> None:
        self._testbed = testbed
        self._paced = paced
        self._rates = rates
        self._mean = mean

    def race(
        self, menu: Menu, foresights: list[Foresight], say: Callable[[str], None]
    ) -> list[list[ReplayedFrame]]:
        """The frames of the client that follows the link, and those of one for each foresight.

        They take short turns, so that a change in the machine's speed falls on all alike.
        """
        duration_s = sum(self._rates[0].durations_s)
        with Sandbox(self._testbed.traced.work.model), ExitStack() as stack:
            # A client that closes in an outage would wait for its end.
            quicken = functools.partial(setattr, self._paced, "link", _QUICK_LINK)
            quicken()
            others = [self._foreseeing(stack, foresight) for foresight in foresights]
            # The mean rates are all that it knows at the start.
            self._paced.link = self._mean
            following = self._warm(stack, menu)
            stack.callback(quicken)
            runners = [_Runner(choose, []) for choose in (lambda _: following, *others)]
            self._paced.replay(*self._rates)
            for turn in range(math.ceil(duration_s / _TURN_S)):
                say(f"{format_seconds(turn * _TURN_S)} of {format_seconds(duration_s)}")
                for runner in runners:
                    self._run(runner, min((turn + 1) * _TURN_S, duration_s))
        return [runner.frames for runner in runners]

    def _foreseeing(self, stack: ExitStack, foresight: Foresight) -> Callable[[float], Client]:
        """Each plan has a client that is connected and warm, so a move costs nothing."""
        clients = [self._warm(stack, plan) for plan in foresight.plans]
        return lambda start_s: clients[foresight.choose(start_s)]

    def _warm(self, stack: ExitStack, at: Plan | Menu) -> Client:
        client = stack.enter_context(self._testbed.client(at, _LONGEST_S, real=True))
        for number in range(_WARMUP_FRAMES):
            client.infer(*self._testbed.example(number)[:2])
        return client

    def _run(self, runner: _Runner, until_s: float) -> None:
        frames = runner.frames
        self._paced.restart(frames[-1].start_s + frames[-1].latency_s if frames else 0.0)
        while (start_s := self._paced.position_s) < until_s or not frames:
            client = runner.choose(start_s)
            args, kwargs, _ = self._testbed.example(len(frames))
            began_s = time.perf_counter()
            client.infer(args, kwargs)
            latency_s = time.perf_counter() - began_s
            record = client.last_call
            assert record
            frames.append(ReplayedFrame(start_s, latency_s, record.cut, record.fell_back))
