import copy
import heapq
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import partitioner as pt
from partitioner.execution.messages import decode, encode
from partitioner.introspection.templates import tensors_in
from partitioner.runtime.agreement import check_weights, fingerprint
from partitioner.runtime.server.session import Session
from partitioner.wire import PacedLink, link_probe
from partitioner.wire.codecs.table import PRECISIONS
from partitioner.wire.connection import NoAnswer
from partitioner.wire.security import split_address
from partitioner.wire.transport import size_bytes
from tests.splitting import assert_same_training, fresh
from tests.tracing.awkward import MODELS, padded_encoder

TOKEN = "a-token-of-some-length"
pytestmark = pytest.mark.filterwarnings("ignore:The cut after")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PARTITIONER_TOKEN", raising=False)


def small(activation=nn.ReLU, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(6, 8), nn.BatchNorm1d(8), activation(inplace=True), nn.Linear(8, 8)
    model = nn.Sequential(*layers, nn.BatchNorm1d(8), nn.Linear(8, 3))
    return pt.Workload(model, (torch.randn(4, 6),), {}, torch.randint(3, (4,)), F.cross_entropy)


def batches(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for size in [4] * (count - 1) + [3]:
        yield (
            torch.randn(size, 6, generator=generator),
            torch.randint(3, (size,), generator=generator),
        )


def train_unsplit(work, steps):
    model, losses = copy.deepcopy(work.model), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for *args, labels in steps:
        optimizer.zero_grad()
        (loss := work.loss(model(*fresh(args)), labels)).backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


def assert_small_was_trained(state, steps):
    expected, _ = train_unsplit(small(), steps)
    assert_same_training(state, expected.state_dict(), small().model.state_dict())


def assert_trains_as_unsplit(build, at, steps):
    work = build()
    start = copy.deepcopy(work.model.state_dict())
    expected, losses = train_unsplit(work, steps)
    with (
        pt.Server(build(), device="cpu") as server,
        pt.connect(server.address, work, at=at) as remote,
    ):
        found = [remote.step(*fresh(args), labels=labels) for *args, labels in steps]
        assert found == pytest.approx(losses, rel=1e-4)
        assert_same_training(remote.state_dict(), expected.state_dict(), start)
        args = steps[-1][:-1]
        assert_close(
            tensors_in(remote.eval()(*fresh(args))), tensors_in(expected.eval()(*fresh(args)))
        )
    assert server.saved == []


@pytest.mark.parametrize("at", ["input", "1", "3", "5", "loss", ["0", "4"], ["input", "5"]])
def test_training_equals_unsplit_training(at):
    assert_trains_as_unsplit(small, at, list(batches(20)))


@pytest.mark.parametrize(
    ("name", "batch", "at"),
    [
        ("alexnet", "1x3x64x64", "features.5"),
        ("residual-learning", "2x1x16x16", "units.1.relu1"),
        ("siamese", ["3x24x20"] * 2, "tower.flatten#2"),
        ("mlp-resnet", "1x5000", "layers.2.fc1"),
        ("preact-resnet56", "2x3x16x16", "stage2.0.conv2"),
        ("preact-resnet56-masked", "2x3x16x16", ["stage1.3.relu1", "pool"]),
        ("preact-resnet56-multiply", "2x3x16x16", "stage3.1.bn3"),
    ],
)
def test_twenty_steps_of_each_workload(name, batch, at):
    work = pt.workload(name, inputs=batch)
    for module in work.model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    assert_trains_as_unsplit(lambda: copy.deepcopy(work), at, [(*work.args, work.labels)] * 20)


@pytest.mark.parametrize(
    "name",
    [
        "uses_sizes",
        "writes_through_views",
        "structured_output",
        "ties_weights",
        "checkpoints",
        "frozen_prefix",
    ],
)
def test_awkward_models_in_a_u(name):
    def build():
        torch.manual_seed(0)

        def loss(output, labels):
            return sum(t.float().sin().mean() for t in tensors_in(output)) * labels.sum()

        return pt.Workload(MODELS[name](), (torch.randn(4, 6),), {}, torch.ones(4).long(), loss)

    profile = pt.profile(build(), repeats=1, warmup=0, device="cpu")
    for plan in pt.plan_all(profile, profile, "wifi", private="labels")[::3]:
        assert_trains_as_unsplit(build, plan, list(batches(3)))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0), ("fp16", 1e-3), ("int8", 1e-2)])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e9])
def test_precisions_keep_their_accuracy_at_any_scale(precision, tolerance, scale):
    x = scale * torch.randn(100, 100, generator=torch.Generator().manual_seed(0))
    given = {"x": x, "same": x, "ids": torch.arange(5), "mask": torch.tensor([0, -torch.inf])}
    _, found = decode(
        bytearray().join(
            encode(None, given, dict.fromkeys(given.keys() - {"same"}, PRECISIONS[precision]))
        ),
        None,
    )
    assert_close(found.pop("x"), given.pop("x"), rtol=0, atol=tolerance * float(x.abs().max()))
    assert_close(found, given, rtol=0, atol=0)
    width = {"fp32": 4, "fp16": 2, "int8": 1}[precision]
    assert size_bytes(encode(None, {"x": x}, {"x": PRECISIONS[precision]})) == pytest.approx(
        width * x.numel(), abs=900
    )


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_narrow_training_stays_near(precision):
    steps = [(x.repeat(8, 1), y.repeat(8)) for x, y in batches(5)]
    with (
        pt.Server(small()) as server,
        pt.connect(server.address, small(), at="2", precision=precision) as remote,
    ):
        losses = [remote.step(x, labels=y) for x, y in steps]
        trained = remote.state_dict()
    model, expected = train_unsplit(small(), steps)
    assert losses != expected and losses == pytest.approx(expected, rel=0.05)
    # Five steps hardly move the loss, so only the weights show that both sides have trained.
    assert_same_training(trained, model.state_dict(), small().model.state_dict(), tolerance=0.02)


def test_several_clients_each_train_a_tail_of_their_own():
    def train(client, seed):
        with client:
            for x, y in batches(15, seed):
                client.step(x, labels=y)
            return client.state_dict()

    with pt.Server(small()) as server, ThreadPoolExecutor(4) as pool:
        clients = [pt.connect(server.address, small(), at=at) for at in ("0", "2", "3", ["0", "4"])]
        for seed, state in enumerate(pool.map(train, clients, range(4))):
            assert_small_was_trained(state, batches(15, seed))
        with pt.connect(server.address, small(), at="0", mode="inference") as remote:
            assert_close(remote(*small().args), small().model.eval()(*small().args))


def test_pruned_layers_hooks_on_weights_and_other_lengths():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 4))
        prune.l1_unstructured(model[1], "weight", 0.5)
        model[2].weight.register_hook(torch.zeros_like)
        return pt.Workload(model, torch.randint(9, (3, 5)))

    with pt.Server(build()) as server, pt.connect(server.address, build(), at="0") as remote:
        remote.step(torch.randint(9, (2, 7)), lr=0.1)
        trained, start = remote.fetch(), build().model.state_dict()
    assert torch.equal(trained["2.weight"], start["2.weight"])
    assert not torch.equal(trained["1.weight_orig"], start["1.weight_orig"])


def other_slope():
    return small(lambda inplace: nn.LeakyReLU(0.3, inplace))


@pytest.mark.parametrize(
    ("served", "build", "options", "message"),
    [
        (small, lambda: small(seed=1), {}, r"weights differ, in 0\.weight"),
        (
            small,
            lambda: small(nn.ELU),
            {},
            "the client has 2 = ELU.*the server has 2 = ReLU",
        ),
        (lambda: small(nn.LeakyReLU), other_slope, {}, "negative_slope of 2: the client has 0.3"),
        (small, small, {"optimizer": "adam"}, r"optimizer of 0\.weight: the client has Adam"),
        (small, small, {"loss": F.nll_loss}, "kind of loss"),
        (small, small, {"args": torch.randn(5, 6), "mode": "inference"}, "batch size.*5x6.*4x6"),
    ],
)
def test_another_model_is_refused_with_the_difference(served, build, options, message):
    with pt.Server(served()) as server, pytest.raises(pt.PartitionerError, match=message):
        pt.connect(server.address, build(), at="1", **options)


def test_bad_messages_are_refused_and_others_are_still_served():
    work = small()
    with (
        pt.Server(small(), max_message="20kB") as server,
        pt.connect(server.address, work, at="0", mode="inference") as remote,
    ):
        client, good = remote._client, torch.zeros(4, 8)

        def run(tensors, **fields):
            division = client._first["inference"]
            return lambda: encode(replace(client._exchanges.request(division), **fields), tensors)

        refusals = [
            (run({"1": torch.zeros(4, 9)}), "0 arrived as 4x9 float32, not 4x8"),
            (run({"1": good.double()}), "arrived as 4x8 float64"),
            (run({"1": good, "9": good}), "exactly these tensors"),
            (run({"1": torch.zeros(0, 2**32)}), "outside the limit"),
            (run({"1": good}, number=7), "has not traced a path"),
            (run({"1": good}, mode="training"), "connected for inference"),
            (run({"1": good}, session="guess"), "no longer knows this client"),
            (run({"1": good}, sequence=1), "out of order"),
            ([pickle.dumps(good)], "damaged"),
            (run({"1": good})()[:1], "damaged"),
            ([bytes(30_000)], "larger than max"),
            ([bytes(3_000_000)], "larger than max"),
        ]
        for message, reason in refusals:
            with pytest.raises(pt.PartitionerError, match=reason):
                client._line.call("Run", message() if callable(message) else message)
            assert_close(remote(*work.args), small().model.eval()(*work.args))
        with pytest.raises(pt.PartitionerError, match=r"over the server's limit of 20\.0 kB"):
            remote(torch.zeros(1000, 6))


def test_too_many_clients_are_refused_until_one_leaves():
    with pt.Server(small(), max_clients=1) as server:
        with (
            pt.connect(server.address, small(), at="0"),
            pytest.raises(pt.PartitionerError, match="limit of 1 clients"),
        ):
            pt.connect(server.address, small(), at="0")
        pt.connect(server.address, small(), at="0").close()


@pytest.mark.parametrize("at", ["1", ["0", "4"]])
@pytest.mark.parametrize("lost", [1, 2])
def test_a_step_whose_reply_is_lost_is_applied_once(at, lost):
    steps = list(batches(4))
    with pt.Server(small()) as server, pt.connect(server.address, small(), at=at) as remote:
        call, count = remote._client._line.call, iter(range(1, 100))

        def lossy(*args, **kwargs):
            reply = call(*args, **kwargs)
            if next(count) == lost:
                raise NoAnswer("lost")
            return reply

        remote._client._line.call = lossy
        for x, y in steps:
            try:
                remote.step(x, labels=y)
            except NoAnswer:
                remote.step(x.clone(), labels=y)
        assert_small_was_trained(remote.state_dict(), steps)


def test_a_stalled_server_gives_an_error_and_the_step_can_be_completed(monkeypatch):
    released, run = threading.Event(), Session.run
    monkeypatch.setattr(Session, "run", lambda *args: released.wait() and run(*args))
    steps = list(batches(1))
    with pt.Server(small()) as server, pt.connect(server.address, small(), at="1") as remote:
        remote._client._line.timeout_s = 0.1
        try:
            with pytest.raises(pt.PartitionerError, match="did not answer within 100 ms"):
                remote.step(steps[0][0], labels=steps[0][1])
        finally:
            released.set()
        remote._client._line.timeout_s = 60
        assert_small_was_trained(remote.state_dict(), steps)


DYING = """
import os, torch, partitioner as pt
from torch import nn

class Fuse(nn.Module):
    def forward(self, x):
        if os.environ.get("ARMED") and len(x) == 7:
            os.kill(os.getpid(), 9)
        return x * 2

def build():
    return pt.Workload(nn.Sequential(nn.Linear(6, 6), Fuse(), nn.Linear(6, 3)), torch.randn(4, 6))
"""


@pytest.fixture
def served(tmp_path):
    (tmp_path / "net.py").write_text(DYING)
    command = [sys.executable, "-m", "partitioner", "serve", "net.py:build", "--listen=127.0.0.1:0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"ARMED": "1"}
    ) as process:
        try:
            yield process, process.stdout.readline().split()[-1].rstrip(".")
        finally:
            process.kill()


def test_a_server_killed_in_mid_step_gives_a_clear_error(served):
    with pt.connect(served[1], pt.workload("net.py:build"), at="0") as remote:
        remote.step(torch.randn(4, 6))
        with pytest.raises(pt.PartitionerError, match=f"server at {served[1]} cannot be reached"):
            remote.step(torch.randn(7, 6))


def test_stopping_the_server_saves_what_was_trained(served, tmp_path):
    process, address = served
    work = pt.workload("net.py:build")
    with pt.connect(address, work, at="0") as remote:
        remote.step(*work.args)
        trained = remote.state_dict()
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    (path,) = (tmp_path / "partitioner-tails").iterdir()
    assert_close(safetensors.torch.load_file(path), {k: trained[k] for k in ("2.weight", "2.bias")})
    assert not torch.equal(trained["2.bias"], pt.workload("net.py:build").model[2].bias)


def test_a_tail_that_was_not_fetched_is_saved_when_its_client_leaves():
    steps, work = list(batches(3)), small()
    with pt.Server(small()) as server:
        with pt.connect(server.address, work, at="2") as remote:
            for x, y in steps:
                remote.step(x, labels=y)
        work.model.load_state_dict(safetensors.torch.load_file(*server.saved), strict=False)
    assert_small_was_trained(work.model.state_dict(), steps)


@pytest.fixture
def tls(request):
    name = getattr(request, "param", "IP:127.0.0.1")
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=x"
    subprocess.run(
        [*command.split(), "-addext", f"subjectAltName={name}"],
        check=True,
        capture_output=True,
    )
    return {"tls_cert": "cert.pem", "tls_key": "key.pem"}


def test_other_addresses_need_tls_and_a_token(tls):
    for options in ({}, {"token": TOKEN}, tls):
        with pytest.raises(pt.PartitionerError, match="needs --tls-cert, --tls-key and a token"):
            pt.Server(small(), listen="0.0.0.0:0", **options)
    with pytest.raises(pt.PartitionerError, match="at least 16"):
        pt.Server(small(), token="short")


def test_tls_and_the_token_are_both_enforced(tls):
    with pt.Server(small(), token=TOKEN, **tls) as server:
        for options, message in [
            ({"tls_ca": "cert.pem"}, "token is missing or wrong"),
            ({"tls_ca": "cert.pem", "token": TOKEN + "x"}, "token is missing or wrong"),
            ({"token": TOKEN}, "same TLS settings"),
        ]:
            with pytest.raises(pt.PartitionerError, match=message):
                pt.connect(server.address, small(), at="0", **options)
        with pt.connect(server.address, small(), at="0", tls_ca="cert.pem", token=TOKEN) as remote:
            work = small()
            expected = work.loss(work.model(*work.args), work.labels).item()
            assert remote.step(*work.args, labels=work.labels) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("tls", "named", "other"),
    [("DNS:localhost", "localhost", "127.0.0.1"), ("IP:127.0.0.1", "127.0.0.1", "localhost")],
    indirect=["tls"],
)
def test_through_an_emulated_link_tls_checks_the_servers_own_name(tls, named, other):
    options = {"at": "0", "tls_ca": "cert.pem", "emulate": pt.Link("1Gbps")}
    with pt.Server(small(), token=TOKEN, **tls) as server:
        port = split_address(server.address)[1]
        pt.connect(f"{named}:{port}", small(), token=TOKEN, **options).close()
        with pytest.raises(pt.PartitionerError, match="same TLS settings"):
            pt.connect(f"{other}:{port}", small(), token=TOKEN, **options)
        with pytest.raises(pt.PartitionerError, match="token is missing or wrong"):
            pt.connect(f"{named}:{port}", small(), **options)


def test_stopping_twice_is_harmless():
    with pt.Server(small()) as server:
        server.stop()
    assert server.saved == []


def test_a_port_in_use_is_refused():
    with pt.Server(small()) as server, pytest.raises(pt.PartitionerError, match="port in use"):
        pt.Server(small(), listen=server.address)


class SimulatedLink:
    """Stands for the probe's connection, clock and threads. Time passes only as `link` says.

    Bytes queue for each direction, and the round trips of calls on different threads overlap.
    The first call also has to connect, and each batch of calls starts `lag_s` late.
    """

    def __init__(self, link, lag_s):
        self.link = link
        self.lag_s = lag_s
        self.now_s = 0.0
        self.free_at_s = {"up": 1.0, "down": 0.0}

    def call(self, name, message):
        request = memoryview(b"".join(message))
        reply = memoryview(b"".join(link_probe.answer_probe(request)))
        self.carry("up", len(request), self.link.uplink_bps)
        self.carry("down", len(reply), self.link.downlink_bps)
        return reply

    def carry(self, direction, count_bytes, rate_bps):
        sent_s = max(self.now_s, self.free_at_s[direction]) + 8 * count_bytes / rate_bps
        self.free_at_s[direction] = sent_s
        self.now_s = sent_s + self.link.rtt_s / 2

    def close(self):
        pass

    def pool(self, thread_count):
        def map_on_threads(function, items):
            idle_at_s = [self.now_s + self.lag_s] * thread_count
            for item in items:
                self.now_s = heapq.heappop(idle_at_s)
                yield function(item)
                heapq.heappush(idle_at_s, self.now_s)
            self.now_s = max(idle_at_s)

        return nullcontext(SimpleNamespace(map=map_on_threads))


@pytest.mark.parametrize(("lag_s", "tolerance"), [(0.0, 1e-3), (0.01, 0.011)])
@pytest.mark.parametrize(
    ("uplink_bps", "downlink_bps", "rtt_s"),
    [(2e5, 1e6, 0.6), (5e6, 14e6, 0.05), (3e8, 1e8, 0.002)],
)
def test_a_known_link_is_measured(uplink_bps, downlink_bps, rtt_s, lag_s, tolerance, monkeypatch):
    """A rate is timed for a second or more, so a lag of 10 ms costs it at most 1%."""
    line = SimulatedLink(pt.Link(uplink_bps, downlink_bps, rtt_s), lag_s)
    monkeypatch.setattr(link_probe, "Connection", lambda address: line)
    monkeypatch.setattr(link_probe, "ThreadPoolExecutor", line.pool)
    monkeypatch.setattr(link_probe, "time", SimpleNamespace(perf_counter=lambda: line.now_s))
    found = pt.measure_link("simulated")
    assert found.uplink_bps == pytest.approx(uplink_bps, rel=tolerance)
    assert found.downlink_bps == pytest.approx(downlink_bps, rel=tolerance)
    assert found.rtt_s == pytest.approx(rtt_s, rel=1e-3)


def test_the_link_command_measures_a_real_connection(cli):
    """A busy machine can only make the link look slower, so only that side is bounded."""
    link = pt.Link("2Mbps", "4Mbps", "20ms")
    with (
        pt.Server(small()) as server,
        closing(PacedLink(int(server.address.split(":")[1]), link)) as paced,
    ):
        assert cli("link", paced.address, "-o", "link.json").status == 0
    found = pt.load("link.json")
    assert found.rtt_s >= link.rtt_s
    assert found.uplink_bps < 1.2 * link.uplink_bps
    assert found.downlink_bps < 1.2 * link.downlink_bps


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("at", ["a", "encoder.layers.0", "encoder"])
def test_evaluating_uses_the_trained_weights_where_eval_mode_has_other_nodes(at):
    model, x = padded_encoder(), torch.randn(4, 6)
    with (
        pt.Server(copy.deepcopy(model), x, device="cpu") as server,
        pt.connect(server.address, model, x, at=at) as remote,
    ):
        for _ in range(2):
            remote.step(x, lr=0.1)
            found, whole = remote.eval()(x), padded_encoder().eval()
            whole.load_state_dict(remote.state_dict())
            with torch.no_grad():
                assert_close(found, whole(x))


def test_only_rounding_between_unlike_machines_passes_for_the_same_weights():
    model = small().model
    server = fingerprint(model)
    with torch.no_grad():
        model[0].weight.copy_(model[0].weight.nextafter(torch.tensor(1.0)))
    rounded = fingerprint(model)
    check_weights(replace(rounded, platform="aarch64"), server)
    with torch.no_grad():
        model[0].weight[1, 1] += 1e-3
    for client in (rounded, replace(fingerprint(model), platform="aarch64")):
        with pytest.raises(pt.PartitionerError, match=r"differ, in 0\.weight\."):
            check_weights(client, server)
