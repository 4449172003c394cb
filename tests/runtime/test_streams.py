"""A stream gives what a loop over the unsplit model would, whatever overlaps or breaks."""

import itertools
import queue
import threading
from contextlib import closing, contextmanager

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner.core.schedule import MOST_FRAMES_UNDER_WAY
from partitioner.runtime.server.session import Session
from partitioner.wire import NoAnswer, PacedLink, pipe_service
from tests.runtime.test_failures import lose_reply
from tests.runtime.test_remote import batches, small, train_unsplit


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def frames(count, rows=4):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(rows, 6, generator=generator) for _ in range(count)]


def expected(inputs, build=small):
    model = build().model.eval()
    with torch.no_grad():
        return [model(x) for x in inputs]


@contextmanager
def connected(build=small, at="2", **options):
    with (
        pt.Server(build()) as server,
        pt.connect(server.address, build(), at=at, **{"mode": "inference"} | options) as remote,
    ):
        yield remote


def seeded(kind, *example):
    def build():
        torch.manual_seed(0)
        return pt.Workload(kind().eval(), example or torch.ones(4, 6))

    return build


@pytest.mark.parametrize("at", ["input", "2", ["0", "4"], "5"])
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_outputs_come_in_order_for_any_shapes(at, micro_batches):
    inputs = [*frames(10), *frames(3, rows=1), *frames(5, rows=7)]
    with connected(at=at, micro_batches=micro_batches) as remote:
        found = [(y, remote.last_call.frame) for y in remote.map(inputs)]
        assert list(remote.map([])) == []
    assert_close([y for y, _ in found], expected(inputs))
    assert [number for _, number in found] == list(range(len(inputs)))


def test_later_heads_run_while_the_server_has_the_first_frame(monkeypatch):
    third, run, heads = threading.Event(), Session.run, []
    with connected(timeout=20) as remote:
        monkeypatch.setattr(Session, "run", lambda *args: third.wait(20) and run(*args))
        head = remote._client._first["inference"].head
        own = head.run

        def counted(*args, **kwargs):
            heads.append(1)
            if len(heads) == 3:
                third.set()
            return own(*args, **kwargs)

        head.run = counted
        assert_close(list(remote.map(frames(6))), expected(frames(6)))


def test_an_endless_source_is_read_only_a_little_ahead_and_may_reuse_its_tensor():
    read = []

    def camera():
        buffer = torch.empty(4, 6)
        for number in itertools.count():
            read.append(number)
            yield buffer.fill_(number / 100)

    with connected() as remote:
        with closing(remote.map(camera())) as outputs:
            for number, y in zip(range(200), outputs, strict=False):
                assert_close([y], expected([torch.full((4, 6), number / 100)]))
                assert len(read) <= number + MOST_FRAMES_UNDER_WAY + 3
        assert not remote._client._traffic.under_way
        assert_close([remote(*frames(1))], expected(frames(1)))


def test_the_server_keeps_only_the_replies_that_may_be_asked_for_again():
    with (
        pt.Server(small()) as server,
        pt.connect(server.address, small(), at="2", mode="inference") as remote,
    ):
        for _ in remote.map(frames(200)):
            pass
        kept = server._seats.session(remote._client._tail.key)._ledger._outcomes
        assert 0 < len(kept) <= MOST_FRAMES_UNDER_WAY


def test_a_result_does_not_wait_for_the_next_frame():
    waiting = queue.SimpleQueue()
    inputs = frames(3)
    with connected() as remote:
        outputs = remote.map(iter(waiting.get, None), live=True)
        for x, y in zip(inputs, expected(inputs), strict=True):
            waiting.put(x)
            assert_close(next(outputs), y)
        waiting.put(None)
        assert list(outputs) == []


def test_a_live_source_drops_stale_frames_and_keeps_the_newest():
    inputs, asked, read = frames(50), threading.Event(), threading.Event()

    def camera():
        yield inputs[0]
        asked.wait(20)
        yield from inputs[1:]
        read.set()

    with connected() as remote:
        outputs = remote.map(camera(), drop_stale=True)
        first = next(outputs)
        asked.set()
        read.wait(20)
        assert_close([first, *outputs], expected([inputs[0], inputs[49]]))
        assert remote.last_call.frame == 49


@pytest.mark.parametrize("at", ["input", "2"])
@pytest.mark.parametrize("bad", [torch.zeros(4, 5), (torch.zeros(4, 6), torch.zeros(4)), "text"])
def test_a_failure_names_its_frame_and_comes_after_the_earlier_results(at, bad):
    inputs, found = frames(9), []
    with connected(at=at) as remote:
        with pytest.raises(pt.PartitionerError, match="Frame 5 failed") as failure:
            found.extend(remote.map([*inputs[:5], bad, *inputs[5:]]))
        assert failure.value.frame == 5
        assert_close(found, expected(inputs[:5]))
        assert_close(list(remote.map(inputs)), expected(inputs))


def test_the_sources_own_error_is_raised_as_it_is():
    def camera():
        yield from frames(3)
        raise OSError("unplugged")

    found = []
    with connected() as remote, pytest.raises(OSError, match="unplugged"):
        found.extend(remote.map(camera()))
    assert_close(found, expected(frames(3)))


def test_one_batch_is_not_taken_for_frames():
    with connected() as remote, pytest.raises(pt.PartitionerError, match="iterable of frames"):
        remote.map(torch.zeros(4, 6))


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(6, 6)
        self.b = nn.Linear(6, 6)

    def forward(self, x, y, scale=1.0):
        return self.b(self.a(x) + y) * scale


def test_a_frame_may_hold_several_arguments():
    x, y = frames(2)
    build = seeded(Two, x, y)
    with connected(build, at="a") as remote, torch.no_grad():
        found = list(remote.map([(x, y), [y, x], {"y": x, "x": x, "scale": 3.0}, (x, y)]))
        model = build().model
        assert_close(found, [model(x, y), model(y, x), model(x, x, 3.0), model(x, y)])


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(6, 6) for _ in range(4))

    def forward(self, x):
        x = self.a(x if x.sum() > 0 else x * 2)
        x = self.b(x)
        return self.c(x) if x[0, 0] > 0 else self.d(x)


def test_frames_take_their_own_paths():
    with connected(seeded(Branching), at="a") as remote:
        assert_close(list(remote.map(frames(40))), expected(frames(40), seeded(Branching)))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(6, 6)
        self.cell = nn.GRUCell(6, 6)
        self.hidden = torch.zeros(4, 6)

    def forward(self, x):
        self.hidden = self.cell(self.a(x), self.hidden)
        return self.hidden


def test_a_model_with_state_sees_each_frame_after_the_last_and_after_a_reset():
    whole = seeded(Remembering)().model
    with connected(seeded(Remembering), at="a") as remote, torch.no_grad():
        for number, (x, y) in enumerate(zip(frames(9), remote.map(frames(9)), strict=True)):
            assert_close(y, whole(x))
            if number == 4:
                remote.hidden = whole.hidden = torch.ones(4, 6)


class Scale(nn.Module):
    factor = 1.0

    def forward(self, x):
        return x * self.factor


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(6, 6)
        self.scale = Scale()
        self.scale.factor = 1.0
        self.shift = 0.0

    def forward(self, x):
        return self.scale(self.a(x + self.shift))


@pytest.mark.parametrize("at", ["a", ["input", "a"]])
def test_a_change_in_mid_stream_holds_from_the_next_output_on(at):
    whole = seeded(Scaled)().model
    with connected(seeded(Scaled), at=at, emulate=pt.Link("100Mbps", rtt="20ms")) as remote:
        for number, (x, y) in enumerate(zip(frames(60), remote.map(frames(60)), strict=True)):
            assert_close(y, whole(x))
            for model in (whole, remote):
                if number in (10, 11, 40):
                    model.scale.factor += 1.0
                if number in (20, 40):
                    model.shift += 1.0
                if number == 30 and at == "a":
                    with torch.no_grad():
                        model.a.bias.add_(1.0)


def test_calls_steps_and_other_streams_may_come_in_between():
    inputs, steps = frames(20), list(batches(1))
    trained = train_unsplit(small(), steps)[0].eval()
    with connected(at=["0", "3"], mode="training") as remote:
        remote.eval()
        pairs = zip(remote.map(inputs), remote.map(inputs[::-1]), strict=True)
        for (one, other), x, z in zip(pairs, inputs, inputs[::-1], strict=True):
            assert_close([one, other, remote(x)], expected([x, z, x]))
        outputs = remote.map([inputs[0]] * 50)
        found = [next(outputs)]
        remote.train().step(steps[0][0], labels=steps[0][1])
        found += outputs
    assert_close(found, [*expected(inputs[:1]), *[trained(inputs[0])] * 49])


def test_a_stream_outlives_a_restart_and_an_idle_pipe(monkeypatch):
    monkeypatch.setattr(pipe_service, "_IDLE_S", 0.05)
    inputs, found = frames(30), []
    server = pt.Server(small())
    with pt.connect(server.address, small(), at="2", mode="inference") as remote:
        for y in remote.map(inputs):
            found.append(y)
            if len(found) == 5:
                stream = remote._client._tail.pipe._stream
                while not stream.has_ended:
                    remote._client._tail.pipe.pause()
            if len(found) == 10:
                server.stop()
                server = pt.Server(small(), listen=server.address)
    server.stop()
    assert_close(found, expected(inputs))


def test_a_dead_link_ends_a_stream_with_the_frame_that_was_due():
    found = []
    with (
        pt.Server(small()) as server,
        closing(PacedLink(server.address, pt.Link("100Mbps"))) as paced,
        pt.connect(paced.address, small(), at="2", mode="inference") as remote,
    ):
        remote._client._line.timeout_s = 0.3
        with pytest.raises(NoAnswer, match=r"Frame \d+ failed.*did not answer") as failure:
            for y in remote.map(frames(100)):
                found.append(y)
                paced.replay(pt.RateTrace((100.0, 1.0), (0.0, 1.0)))
        assert failure.value.frame == len(found)
        paced.link = pt.Link("100Mbps")
        remote._client._line.timeout_s = 30
        assert_close(list(remote.map(frames(5))), expected(frames(5)))
    assert_close(found, expected(frames(len(found))))


def test_a_closed_client_ends_its_stream():
    with connected() as remote:
        outputs = remote.map(frames(100))
        next(outputs)
        remote.close()
        with pytest.raises(pt.PartitionerError, match="closed"):
            list(outputs)


def test_the_source_is_read_on_the_callers_thread_unless_it_is_live():
    def source():
        for x in frames(3):
            threads.add(threading.current_thread())
            yield x

    with connected() as remote:
        for live in (False, True):
            threads = set()
            assert_close(list(remote.map(source(), live=live)), expected(frames(3)))
            assert (threading.current_thread() in threads) != live


def test_a_live_source_can_be_used_again_while_its_last_read_goes_on():
    reading, released = threading.Event(), threading.Event()

    def camera():
        yield from frames(1)
        reading.set()
        released.wait(20)
        yield from frames(4)

    source = camera()
    with connected() as remote:
        with closing(remote.map(source, live=True)) as outputs:
            next(outputs)
            reading.wait(20)
        threading.Timer(0.1, released.set).start()
        assert_close(list(remote.map(source, live=True)), expected(frames(4)[1:]))


def test_a_source_that_changes_the_model_under_earlier_frames_is_refused():
    with connected(seeded(Scaled), at="a", emulate=pt.Link("100Mbps", rtt="200ms")) as remote:

        def sweep():
            for number, x in enumerate(frames(9)):
                remote.scale.factor = float(number)
                yield x

        with pytest.raises(pt.PartitionerError, match="source of the frames has changed the model"):
            list(remote.map(sweep()))


def test_a_write_to_a_plain_tensor_of_the_head_holds_from_the_next_output_on():
    def build():
        work = seeded(Scaled)()
        work.model.shift = torch.zeros(6)
        return work

    whole = build().model
    with connected(build, at="a", emulate=pt.Link("100Mbps", rtt="20ms")) as remote:
        for x, y in zip(frames(12), remote.map(frames(12)), strict=True):
            assert_close(y, whole(x))
            for model in (whole, remote):
                model.shift.add_(1.0)


@pytest.mark.parametrize("broken_at", ["Sample", "Put", "Ready"])
def test_a_server_runs_nothing_for_a_client_whose_reopening_was_broken_off(broken_at):
    build, x = seeded(Scaled), frames(1)[0]
    whole, server = build().model, pt.Server(build())
    with pt.connect(server.address, build(), at="a") as remote:
        remote.scale.factor = whole.scale.factor = 5.0
        remote(x)
        server.stop()
        server = pt.Server(build(), listen=server.address)
        line = remote._client._line
        call = line.call

        def interrupted(name, message):
            if name == broken_at:
                line.call = call
                raise KeyboardInterrupt
            return call(name, message)

        line.call = interrupted
        with pytest.raises(KeyboardInterrupt):
            remote(x)
        assert_close(list(remote.map([x] * 5)), [whole(x)] * 5)
    server.stop()


def test_a_call_that_was_broken_off_is_not_answered_with_an_old_result():
    x, whole = frames(1)[0], seeded(Scaled)().model
    with connected(seeded(Scaled), at="a") as remote:
        lose_reply(remote, "Run")
        with pytest.raises(NoAnswer):
            remote(x)
        remote.shift = whole.shift = 1.0
        assert_close(remote(x), whole(x))


def test_a_stream_keeps_to_the_plans_limit_of_memory():
    def build():
        torch.manual_seed(0)
        return pt.Workload(nn.Sequential(nn.Identity(), nn.Tanh()).eval(), torch.ones(250, 1000))

    def source():
        for number in range(12):
            ahead.append(number - len(outputs))
            yield torch.ones(250, 1000)

    here = pt.profile(build(), mode="inference", repeats=1, warmup=0)
    peak_bytes = pt.plan(here, here, "wifi", at="0").device_memory_bytes
    # Each further frame holds 4 MB.
    plan = pt.plan(here, here, "wifi", at="0", memory_limit=peak_bytes + 5_000_000)
    ahead, outputs = [], []
    with connected(build, at=plan, emulate=pt.Link("1Gbps", rtt="50ms")) as remote:
        outputs.extend(remote.map(source()))
    assert max(ahead) <= 1
    assert len(outputs) == 12
