"""Whatever breaks, no training is lost or applied twice, and nobody is told otherwise."""

import copy
import gc
import signal
import socket
import threading
from contextlib import closing, suppress

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner.runtime import heartbeat
from partitioner.runtime.server import session
from partitioner.runtime.server.seats import Seats
from partitioner.wire import PacedLink, transport
from partitioner.wire.connection import Connection, NoAnswer
from tests.runtime.test_remote import batches, small, train_unsplit

CUTS = ["1", ["0", "4"]]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def port_of(server):
    return int(server.address.rpartition(":")[2])


def lose_reply(remote, name, number=1):
    """The server does what that call asks, and the client hears nothing of it."""
    line, count = remote._client._line, iter(range(1, 1000))
    call = line.call

    def lossy(given, message):
        reply = call(given, message)
        if given == name and next(count) == number:
            raise NoAnswer("lost")
        return reply

    line.call = lossy


def assert_saved_tail_completes(work, path, steps):
    work.model.load_state_dict(safetensors.torch.load_file(path), strict=False)
    assert_close(work.model.state_dict(), train_unsplit(small(), steps)[0].state_dict())


def test_a_transfer_may_take_longer_than_the_timeout_in_either_direction():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Identity(), nn.Linear(600, 600))
        return pt.Workload(model, torch.randn(2, 600))

    x, whole = torch.randn(600, 600), build().model
    link = pt.Link("8Mbps", "8Mbps", "1ms")
    with (
        pt.Server(build()) as server,
        closing(PacedLink(port_of(server), link)) as paced,
        pt.connect(paced.address, build(), at="input") as remote,
    ):
        # The batch and the tail are each 1.4 s of this link.
        remote._client._line.timeout_s = 1.0
        remote._client._line.piece_bytes = transport.SMALLEST_PIECE_BYTES
        remote.step(x)
        whole(x).square().mean().backward()
        torch.optim.SGD(whole.parameters(), lr=0.001).step()
        assert_close(remote.state_dict(), whole.state_dict())


def test_a_stalled_stream_ends():
    released = threading.Event()
    handlers = {"Wait": lambda *_: released.wait() and []}
    server, port = transport.listen("127.0.0.1:0", handlers, workers=2)
    try:
        with (
            closing(Connection(f"127.0.0.1:{port}", timeout=0.1)) as line,
            pytest.raises(NoAnswer, match="did not answer"),
        ):
            line.call("Wait", [bytes(10**6)])
    finally:
        released.set()
        server.stop(1).wait()


def test_a_fetch_that_did_not_arrive_does_not_count():
    steps, work = list(batches(3)), small()
    with pt.Server(small()) as server, pt.connect(server.address, work, at="2") as remote:
        for x, y in steps:
            remote.step(x, labels=y)
        lose_reply(remote, "Fetch")
        with pytest.raises(NoAnswer):
            remote.fetch()
        assert_saved_tail_completes(work, remote.close(), steps)


def test_a_tail_is_fetched_in_parts(monkeypatch):
    monkeypatch.setattr(session, "_FETCH_BYTES", 100)
    steps = list(batches(1))
    with pt.Server(small()) as server, pt.connect(server.address, small(), at="0") as remote:
        remote.step(steps[0][0], labels=steps[0][1])
        assert_close(remote.state_dict(), train_unsplit(small(), steps)[0].state_dict())
        assert remote.close() is None


def test_a_save_that_fails_is_reported_and_the_tail_can_still_be_fetched(tmp_path):
    steps = list(batches(1))
    with (
        pt.Server(small(), save_to="tails") as server,
        pt.connect(server.address, small(), at="2") as remote,
    ):
        remote.step(steps[0][0], labels=steps[0][1])
        (tmp_path / "tails").write_text("in the way")
        with pytest.raises(pt.PartitionerError, match=r"could not be saved.*still holds the tail"):
            remote.close()
        assert_close(remote.state_dict(), train_unsplit(small(), steps)[0].state_dict())


def test_a_stopping_server_saves_elsewhere_what_its_folder_will_not_take(tmp_path, caplog):
    steps, work = list(batches(1)), small()
    with (
        pt.Server(small(), save_to="tails") as server,
        pt.connect(server.address, work, at="2", timeout=5) as remote,
    ):
        remote.step(steps[0][0], labels=steps[0][1])
        (tmp_path / "tails").write_text("in the way")
        with pytest.raises(pt.PartitionerError, match=r"could not be saved.*instead"):
            server.stop()
        remote._client._line.timeout_s = 0.1
    assert "closed without fetching" in caplog.text
    assert_saved_tail_completes(work, *server.saved, steps)


@pytest.mark.parametrize("at", CUTS)
@pytest.mark.parametrize("between", ["nothing", "state_dict", "eval"])
def test_a_retry_applies_a_batch_with_a_nan_once(at, between):
    def build():
        work = small()
        work.model[0].register_forward_pre_hook(lambda _, args: args[0].nan_to_num())
        return work

    steps = list(batches(2))
    steps[0][0][0, 0] = torch.nan
    expected, losses = train_unsplit(build(), steps)
    with pt.Server(build()) as server, pt.connect(server.address, build(), at=at) as remote:
        lose_reply(remote, "Run")
        with pytest.raises(NoAnswer):
            remote.step(steps[0][0], labels=steps[0][1])
        if between == "state_dict":
            remote.state_dict()
        elif between == "eval":
            remote.eval()(steps[1][0])
        assert [remote.train().step(x.clone(), labels=y) for x, y in steps] == pytest.approx(losses)
        assert_close(remote.state_dict(), expected.state_dict())


def test_a_tensor_that_is_filled_with_the_next_batch_is_no_retry():
    steps = list(batches(3))[:2]
    x, y = copy.deepcopy(steps[0])
    with pt.Server(small()) as server, pt.connect(server.address, small(), at="input") as remote:
        lose_reply(remote, "Run")
        with pytest.raises(NoAnswer):
            remote.step(x, labels=y)
        remote.step(x.copy_(steps[1][0]), labels=y.copy_(steps[1][1]))
        assert_close(remote.state_dict(), train_unsplit(small(), steps)[0].state_dict())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x * self.calls.add_(1)


def test_an_inference_call_that_is_sent_again_runs_once_on_each_side():
    x = torch.ones(2)
    model, served, whole = (nn.Sequential(Counting(), Counting()).eval() for _ in range(3))
    with pt.Server(served, x) as server, pt.connect(server.address, model, x, at="0") as remote:
        lose_reply(remote, "Run")
        with pytest.raises(NoAnswer):
            remote(x)
        for _ in range(2):
            assert_close(remote(x), whole(x))


@pytest.mark.parametrize("at", CUTS)
@pytest.mark.parametrize("place", ["forward", "waiting", "backward", "update"])
def test_a_step_that_ctrl_c_broke_off_is_applied_once(at, place):
    steps, work, armed = list(batches(3)), small(), []

    def press(*_):
        if armed and armed.pop():
            signal.raise_signal(signal.SIGINT)

    with pt.Server(small()) as server, pt.connect(server.address, work, at=at) as remote:
        client = remote._client
        if place == "backward":
            work.model[0].weight.register_hook(press)
        else:
            owner, name = {
                "forward": (client._first["training"].head, "run"),
                "waiting": (client._line, "call"),
                "update": (client._optimizer._own, "step"),
            }[place]
            inner = getattr(owner, name)
            setattr(owner, name, lambda *args, **kwargs: (inner(*args, **kwargs), press())[0])
        for x, y in steps:
            armed.append(True)
            with pytest.raises(KeyboardInterrupt):
                remote.step(x, labels=y)
            remote.step(x, labels=y)
        assert_close(remote.state_dict(), train_unsplit(small(), steps)[0].state_dict())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_batch_that_only_the_server_applied_is_not_applied_again():
    work = small()
    with pt.Server(small()) as server, pt.connect(server.address, work, at="1") as remote:
        hook = work.model[0].weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            remote.step(*work.args, labels=work.labels)
        hook.remove()
        with pytest.raises(pt.PartitionerError, match="go on with the next batch"):
            remote.step(*work.args, labels=work.labels)
        assert remote.state_dict()["4.num_batches_tracked"] == 1


def age(server):
    for own in server._seats._sessions.values():
        own.heard_s -= heartbeat.SILENCE_S


def test_a_dead_client_gives_way_and_is_told_where_its_tail_is():
    steps, work = list(batches(1)), small()
    with (
        pt.Server(small(), max_clients=1) as server,
        pt.connect(server.address, work, at="2") as first,
    ):
        first.step(steps[0][0], labels=steps[0][1])
        first._client._tail.stop_heartbeat()
        age(server)
        pt.connect(server.address, small(), at="0").close()
        with pytest.raises(pt.PartitionerError, match=f"saved on the.*{server.saved[0].name}"):
            first.fetch()
    assert_saved_tail_completes(work, *server.saved, steps)


def test_an_idle_client_keeps_its_place_until_it_is_dropped(monkeypatch):
    heard, hear = threading.Event(), Seats.hear
    monkeypatch.setattr(heartbeat, "INTERVAL_S", 0.01)
    monkeypatch.setattr(Seats, "hear", lambda *args: (hear(*args), heard.set()))
    with pt.Server(small(), max_clients=1) as server:
        idle = pt.connect(server.address, small(), at="0")
        age(server)
        heard.clear()
        assert heard.wait(30)
        with pytest.raises(pt.PartitionerError, match="limit of 1 clients"):
            pt.connect(server.address, small(), at="0")
        stop = idle._client._tail.stop_heartbeat
        del idle
        gc.collect()
        assert not stop.alive


class Forgetful:
    """Like a router that drops a connection without telling either end."""

    def __init__(self, port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = [self._listener]
        self._forgotten = set()
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def forget(self):
        self._forgotten = set(self._sockets)

    def close(self):
        for own in self._sockets:
            with suppress(OSError), own:
                own.shutdown(socket.SHUT_RDWR)

    def _accept(self, port):
        with suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))]
                self._sockets += ends
                for way in (ends, ends[::-1]):
                    threading.Thread(target=self._pass_on, args=way, daemon=True).start()

    def _pass_on(self, source, target):
        with suppress(OSError):
            while piece := source.recv(2**16):
                if source not in self._forgotten:
                    target.sendall(piece)


def test_a_dead_connection_is_dialled_again():
    steps = list(batches(1))
    with (
        pt.Server(small()) as server,
        closing(Forgetful(port_of(server))) as link,
        pt.connect(link.address, small(), at="1") as remote,
    ):
        link.forget()
        remote._client._line.timeout_s = 0.1
        with pytest.raises(NoAnswer):
            remote.step(steps[0][0], labels=steps[0][1])
        remote._client._line.timeout_s = 30
        remote.step(steps[0][0], labels=steps[0][1])
        assert_close(remote.state_dict(), train_unsplit(small(), steps)[0].state_dict())


def test_after_a_restart_inference_goes_on_and_training_is_refused():
    work = small()
    with (
        pt.Server(small()) as first,
        pt.connect(first.address, small(), at="1", mode="inference") as inferring,
        pt.connect(first.address, small(), at="1") as training,
    ):
        training.step(*work.args, labels=work.labels)
        first.stop()
        with (
            pt.Server(small(seed=1), listen=first.address),
            pytest.raises(pt.PartitionerError, match="weights differ"),
        ):
            inferring(*work.args)
        with pt.Server(small(), listen=first.address):
            assert_close(inferring(*work.args), work.model.eval()(*work.args))
            with pytest.raises(pt.PartitionerError, match=r"restarted.*lost if it was killed"):
                training.step(*work.args, labels=work.labels)
            inferring.close(), training.close()
