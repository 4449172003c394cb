"""Clients on a CPU and on a GPU, against a server on a GPU."""

import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import partitioner as pt
from tests.calibration.test_calibrate import classifier, images, plan_for
from tests.gpu.models import HABITS, awkward, build, node_names, reference
from tests.splitting import fresh, tensors_in
from tests.tracing.awkward import MODELS

pytestmark = pytest.mark.filterwarnings("ignore:The cut after")
CLIENTS = ["cpu", "cuda"]
CLOSE = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}
RATE = 0.05
STEPS = 3


def train_unsplit(work):
    optimizer = torch.optim.SGD(work.model.parameters(), lr=RATE, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = work.loss(work.model(*work.args), work.labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_split(remote, work):
    return [remote.step(*work.args, labels=work.labels, lr=RATE) for _ in range(STEPS)]


def assert_trains_as_unsplit(address, name, client, at):
    whole = build(name)
    losses = train_unsplit(whole)
    work = build(name, client)
    with pt.connect(address, work, at=at, mode="training") as remote:
        assert train_split(remote, work) == pytest.approx(losses, rel=1e-4), at
        assert_close(remote.state_dict(), whole.model.state_dict(), **CLOSE)
        output = remote.eval()(*work.args)
    assert output.device.type == client
    assert_close(output, whole.model.eval()(*whole.args), **CLOSE)


def serve(name):
    return pt.Server(pt.workload(reference(name)), device="cuda")


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("name", HABITS)
def test_training_at_every_cut(name, client):
    work = build(name)
    with serve(name) as server:
        for at in ["input", *node_names(work.model, work.args)]:
            assert_trains_as_unsplit(server.address, name, client, at)


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("name", HABITS)
def test_training_in_a_u_that_returns_at_every_node(name, client):
    work = build(name)
    with serve(name) as server:
        for at in node_names(work.model, work.args):
            assert_trains_as_unsplit(server.address, name, client, ["input", at])


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("name", MODELS)
def test_inference_at_every_cut_of_an_awkward_model(name, client):
    x = torch.randn(4, 6)
    model = awkward(name, training=False).to(client)
    if "autocast" in name and client == "cpu":
        pytest.skip("its autocast is for the CPU alone, so the two sides differ")
    args = (x.to(client),)
    expected = tensors_in(model(*fresh(args)))
    # A hook on a gradient is no node where there are no gradients.
    cuts = [at for at in node_names(model, args) if at != "register_hook"]
    with pt.Server(awkward(name, training=False), x, device="cuda") as server:
        for at in ["input", *cuts]:
            with pt.connect(server.address, model, args, at=at) as remote:
                assert_close(tensors_in(remote(*fresh(args))), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(("precision", "error"), [("fp16", 2e-3), ("int8", 5e-2)])
def test_narrow_tensors(precision, error, client):
    whole = build("convolutions")
    losses = train_unsplit(whole)
    work = build("convolutions", client)
    with (
        serve("convolutions") as server,
        pt.connect(server.address, work, at="2", precision=precision) as remote,
    ):
        assert train_split(remote, work) == pytest.approx(losses, abs=error)
        output = remote.eval()(*work.args).cpu()
    expected = whole.model.eval()(*whole.args)
    assert 0 < (output - expected).abs().max() < error * expected.abs().max()


def test_a_tail_that_was_not_fetched_is_saved_from_the_gpu():
    whole = build("given_lengths")
    train_unsplit(whole)
    work = build("given_lengths")
    with serve("given_lengths") as server:
        remote = pt.connect(server.address, work, at="embedding")
        train_split(remote, work)
    remote.close()
    work.model.load_state_dict(safetensors.torch.load_file(server.saved[0]), strict=False)
    assert_close(work.model.state_dict(), whole.model.state_dict(), **CLOSE)


@pytest.mark.parametrize(
    ("name", "at"), [("given_lengths", ["embedding", "lstm"]), ("shifted_labels", "2")]
)
def test_a_cpu_client_against_the_serve_command_in_another_process(name, at):
    command = ["serve", reference(name), "--device=cuda", "--listen=127.0.0.1:0"]
    with subprocess.Popen(
        [sys.executable, "-m", "partitioner", *command],
        stdout=subprocess.PIPE,
        text=True,
        # It turns TF32 off in the server too.
        env=os.environ | {"NVIDIA_TF32_OVERRIDE": "0"},
    ) as server:
        try:
            address = server.stdout.readline().split()[-1].removesuffix(".")
            assert_trains_as_unsplit(address, name, "cpu", at)
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.mark.parametrize(
    ("name", "mode", "client"),
    [
        ("convolutions", "training", "cpu"),
        ("given_lengths", "inference", "cuda"),
        ("data_parallel", "inference", "cpu"),
    ],
)
def test_verify(name, mode, client):
    work = pt.workload(reference(name))
    device = pt.profile(work, mode=mode, device=client, repeats=2)
    server = pt.profile(work, mode=mode, device="cuda", repeats=2)
    with serve(name) as running:
        options = {"model": reference(name), "remote": running.address, "repeats": 1}
        result = pt.verify(device, server, pt.Link("1Gbps"), **options)
    assert len(result.cuts) >= 3
    assert max(cut.output_error for cut in result.cuts) < 1e-4


@pytest.mark.parametrize("client", CLIENTS)
def test_a_plan_that_was_calibrated_on_a_gpu_changes_what_it_says(client):
    calibration = pt.calibrate(classifier(), [images()], max_change="5%", cuts=["2"], device="cuda")
    profile = pt.profile(classifier(), mode="inference", repeats=2, device="cpu")
    plan = plan_for(max(calibration.choices, key=lambda c: c.change.bound), calibration, profile)
    with (
        pt.Server(classifier(), device="cuda") as server,
        pt.connect(server.address, classifier(), at=plan, device=client) as remote,
    ):
        found = torch.cat([remote(x).argmax(1).cpu() for x in images().split(4)])
    changed = (found != classifier().model(images()).argmax(1)).double().mean()
    assert changed == pytest.approx(plan.change, abs=0.025)
