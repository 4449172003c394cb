"""A server as its operator sees it: health checks, the log, metrics, and the cap on saved tails."""

import logging
import re
import signal
import socket
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import grpc
import pytest
import torch
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

import partitioner as pt
from partitioner.execution import encode
from partitioner.runtime.protocol import Fetch
from partitioner.runtime.server import saved_tails, server_log
from partitioner.runtime.server.session import Session
from partitioner.wire import Connection, NoAnswer
from partitioner.wire.transport import SERVICE
from tests.runtime.test_failures import age, assert_saved_tail_completes
from tests.runtime.test_remote import TOKEN, batches, small, tls  # noqa: F401

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "partitioner.server")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "partitioner.server"]


def probe(address, service="", **options):
    with grpc.insecure_channel(address) as channel:
        request = HealthCheckRequest(service=service)
        return HealthStub(channel).Check(request, timeout=30, **options).status


def code_of(call):
    with pytest.raises(grpc.RpcError) as failure:
        call()
    return failure.value.code()


def page(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}/metrics"
    ) as reply:
        return reply.read().decode()


def scrape(server):
    """Each value, by its name without the prefix and then its labels' values."""
    return {
        (own.name.removeprefix("partitioner_"), *own.labels.values()): own.value
        for family in text_string_to_metric_families(page(server.metrics_address))
        for own in family.samples
    }


def test_a_probe_needs_no_token_but_a_watch_does():
    with pt.Server(small(), token=TOKEN) as server:
        assert server.health_address is None and server.metrics_address is None
        assert probe(server.address) == probe(server.address, SERVICE) == SERVING
        header = [("authorization", f"Bearer {TOKEN}")]
        unknown = code_of(lambda: probe(server.address, "other", metadata=header))
        assert unknown == grpc.StatusCode.NOT_FOUND
        with grpc.insecure_channel(server.address) as channel:
            watch = HealthStub(channel).Watch
            refused = code_of(lambda: next(watch(HealthCheckRequest())))
            assert refused == grpc.StatusCode.UNAUTHENTICATED
            assert next(watch(HealthCheckRequest(), metadata=header)).status == SERVING


def test_beside_tls_a_plain_port_answers_probes_and_nothing_else(tls):  # noqa: F811
    with pt.Server(small(), token=TOKEN, health=0, **tls) as server:
        assert server.health_address.startswith("127.0.0.1:")
        assert probe(server.health_address) == SERVING
        with pytest.raises(pt.PartitionerError, match="not this version"):
            pt.connect(server.health_address, small(), at="0", token=TOKEN)
    assert code_of(lambda: probe(server.health_address)) == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("held", ["run", "save"])
def test_a_stopping_server_is_not_serving_while_it_ends_a_step_and_saves(held, monkeypatch):
    reached, released = threading.Event(), threading.Event()
    real = getattr(Session, held)

    def slow(*args):
        reached.set()
        assert released.wait(30)
        return real(*args)

    steps, work = list(batches(1)), small()
    with (
        pt.Server(small(), health=0) as server,
        pt.connect(server.address, work, at="2") as remote,
        ThreadPoolExecutor() as pool,
    ):
        monkeypatch.setattr(Session, held, slow)
        step = pool.submit(remote.step, steps[0][0], labels=steps[0][1])
        assert reached.wait(30) if held == "run" else step.result()
        stop = pool.submit(server.stop)
        assert server._gate.closed.wait(30) and reached.wait(30)
        assert probe(server.address) == probe(server.health_address) == NOT_SERVING
        with closing(Connection(server.address)) as line, pytest.raises(NoAnswer, match="stopping"):
            line.call("Beat", [])
        released.set()
        step.result(), stop.result()
        remote._client._line.timeout_s = 0.1
    assert_saved_tail_completes(work, *server.saved, steps)


def test_each_connection_leaving_and_refusal_has_a_line_and_none_quotes_a_client(lines):
    work = small()
    options = {"token": TOKEN, "max_clients": 1, "max_message": "100kB", "metrics": 0}
    with pt.Server(small(), **options) as server:
        with pytest.raises(pt.PartitionerError, match="token"):
            pt.connect(server.address, small(), at="0", token="a-wrong-token-of-some-length")
        with pytest.raises(pt.PartitionerError, match="weights differ"):
            pt.connect(server.address, small(seed=1), at="0", token=TOKEN)
        with pt.connect(server.address, work, at="0", token=TOKEN) as remote:
            key = remote._client._tail.key
            with pytest.raises(pt.PartitionerError, match="limit of 1"):
                pt.connect(server.address, small(), at="0", token=TOKEN)
            with pytest.raises(pt.PartitionerError, match="7654321"):
                remote.step(*work.args, labels=torch.full_like(work.labels, 7654321))
        with closing(Connection(server.address, token=TOKEN)) as line:
            with pytest.raises(pt.PartitionerError, match="no longer knows"):
                line.call("Fetch", encode(Fetch("x\nClient 9 connected"), {}))
            # The first goes whole, since the link has been quick, and the second in pieces.
            for size_bytes in (200_000, 2_000_000):
                line.piece_bytes = 2**19
                with pytest.raises(pt.PartitionerError, match="larger than max"):
                    line.call("Run", [bytes(size_bytes)])
        shown = page(server.metrics_address) + "".join(lines())
        refusals = {k[1]: n for k, n in scrape(server).items() if k[0] == "refusals_total" and n}
    found = [re.sub(r"127\.0\.0\.1:\d+", "PEER", line).split(":")[0] for line in lines()[2:]]
    assert [line.replace(" from PEER", "") for line in found] == [
        "Refused a call (token)",
        "Refused the call Open (mismatch)",
        "Client 1 connected, for training.",
        "Refused the call Open (full)",
        "Refused the call Run (failed)",
        "Client 1 left",
        "Refused the call Fetch (unknown_client)",
        "Refused a call (oversized)",
        "Refused a call (oversized)",
        "Stopping.",
    ]
    assert all("from PEER" in line for line in found[:4])
    once = dict.fromkeys(["token", "mismatch", "full", "failed", "unknown_client"], 1)
    assert refusals == once | {"oversized": 2}
    assert not re.search(rf"\b7654321\b|of-some-length|Client 9|{key}", shown)


def test_a_flood_of_one_kind_is_cut_short_and_counted_and_hides_no_other(lines, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(server_log, "time", clock)
    log = server_log.ServerLog(burst=2)
    for topic in ["token"] * 50 + ["left"]:
        log.write(topic, logging.INFO, f"{topic}.")
    clock.monotonic = lambda: 1.0
    for _ in range(4):
        log.write("token", logging.INFO, "token.")
    log.close()
    assert lines() == [
        *("token.", "token.", "left.", "token. 48 such lines were left out."),
        "3 lines of the kind token were left out.",
    ]


def test_two_servers_each_count_their_own_calls_bytes_and_times():
    work = small()
    with pt.Server(small(), metrics=":0") as used, pt.Server(small(), metrics="0") as idle:
        assert used.metrics_address.startswith("127.0.0.1:")
        with pt.connect(used.address, work, at="2") as remote:
            records = []
            for _ in range(3):
                remote.step(*work.args, labels=work.labels)
                records.append(remote.last_call)
            during = scrape(used)
        after, other = scrape(used), scrape(idle)
    assert during["calls_total", "Run", "ok"] == during["waiting_seconds_count", "Run"] == 3
    assert during["received_bytes_total", "Run"] == sum(own.up_bytes for own in records)
    assert during["sent_bytes_total", "Run"] == sum(own.down_bytes for own in records)
    held_s = during["computing_seconds_sum", "Run"] + during["waiting_seconds_sum", "Run"]
    assert sum(own.server_s for own in records) < held_s < sum(own.total_s for own in records)
    assert (during["clients",], after["clients",], other["clients",]) == (1, 0, 0)
    assert after["connections_total", "training"] == 1
    saved_bytes = used.saved[0].stat().st_size
    assert during["saved_tails_bytes",] == after["reserved_tails_bytes",] == 0
    assert after["saved_tails_bytes",] == saved_bytes <= during["reserved_tails_bytes",]
    assert after["max_saved_bytes",] == 10**10
    assert ("calls_total", "Run", "ok") not in other
    with pytest.raises(OSError, match="refused"):
        page(used.metrics_address)


def test_an_address_that_is_taken_or_unreadable_is_named_and_the_others_are_given_back():
    with pt.Server(small(), metrics=0, health=0) as first:
        free = {"metrics": first.metrics_address, "health": first.health_address}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        for option in ("listen", "metrics", "health"):
            with pytest.raises(pt.PartitionerError, match=f"Cannot listen on {address}"):
                pt.Server(small(), **free | {option: address})
    pt.Server(small(), **free).stop()
    with pytest.raises(pt.PartitionerError, match="Cannot read the address 'True'"):
        pt.Server(small(), metrics=True)


def wide():
    """Its weights dwarf a file's header."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(100, 100), torch.nn.Linear(100, 100))
    return pt.Workload(model, (torch.randn(2, 100),))


def tail_bytes():
    return saved_tails._largest_tail_bytes(wide().model)


def test_at_the_cap_training_is_refused_and_nothing_is_deleted_or_left_unsaved(tmp_path):
    folder = tmp_path / "tails"
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(10 * tail_bytes()))
    old = folder / "tail-old.safetensors"
    old.write_bytes(bytes(tail_bytes()))
    work, cap_bytes = wide(), 3 * tail_bytes()

    def assert_only_inference_is_served():
        with pytest.raises(pt.PartitionerError, match=r"no more training.*--max-saved"):
            pt.connect(server.address, wide(), at="0")
        with pt.connect(server.address, wide(), at="0", mode="inference") as remote:
            torch.testing.assert_close(remote(*work.args), work.model.eval()(*work.args))

    with pt.Server(wide(), save_to=folder, max_saved=cap_bytes) as server:
        admitted = [pt.connect(server.address, wide(), at="input") for _ in range(2)]
        assert_only_inference_is_served()
        for remote in admitted:
            remote.step(*work.args)
            assert remote.close()
        assert_only_inference_is_served()
        assert sum(path.stat().st_size for path in (old, *server.saved)) <= cap_bytes
        old.unlink()
        pt.connect(server.address, wide(), at="0").close()


def test_a_dead_client_gives_up_the_room_that_was_kept_for_it(lines):
    with (
        pt.Server(wide(), max_saved=tail_bytes()) as server,
        pt.connect(server.address, wide(), at="0") as dead,
    ):
        dead._client._tail.stop_heartbeat()
        age(server)
        pt.connect(server.address, wide(), at="0").close()
        assert "Client 1 left: it fell silent, and another needed its place." in lines()


def test_the_default_cap_has_room_for_a_large_model(tmp_path):
    model = torch.nn.Linear(10**5, 10**5, device="meta")
    assert saved_tails.SavedTails(tmp_path, None, model, 8).has_room_for(16)


def test_serve_shows_its_log_and_answers_on_the_addresses_that_it_names():
    command = [sys.executable, "-m", "partitioner", "serve", "residual-learning"]
    command += ["--input=2x1x16x16", "--listen=127.0.0.1:0", "--max-saved=5MB"]
    with subprocess.Popen(
        [*command, "--metrics=0", "--health=0"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            address = process.stdout.readline().split()[-1].rstrip(".")
            start = "".join(process.stderr.readline() for _ in range(3))
            _, metrics, health = re.findall(r"127\.0\.0\.1:\d+", start)
            assert "0 B of at most 5.00 MB" in start
            assert probe(health) == SERVING
            work = pt.workload("residual-learning", inputs="2x1x16x16")
            with pt.connect(address, work, at="input", mode="inference"):
                assert "partitioner_clients 1.0" in page(metrics)
            process.send_signal(signal.SIGTERM)
            log = process.communicate()[1]
        finally:
            process.kill()
    assert re.search(r"^\d{4}-\S+ INFO Client 1 connected from 127.*\n.*Client 1 left", log)
