import copy
import getpass
import random
import socket
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner.profiling.rig import Rig
from partitioner.reporting.breakdown import cut_table
from partitioner.workloads.builtin import BUILT_IN
from tests import zoo
from tests.memory_truth import measured_bytes, predicted_bytes
from tests.splitting import assert_same_step, split_quietly
from tests.tracing.awkward import MODELS, with_forward

QUICK = {"device": "cpu", "repeats": 1, "warmup": 0}
MODES = ["training", "inference"]
ALEXNET_CUTS = [
    *(f"features.{k}" for k in (1, 2, 4, 5, 7, 9, 11, 12)),
    *("avgpool", "flatten"),
    *(f"classifier.{k}" for k in (0, 2, 3, 5, 6)),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_workload_profiles_and_plans(name, mode):
    work = pt.workload(name, batch=1)
    profile = pt.profile(work, mode=mode, **QUICK)
    plan = pt.plan(profile.scaled(20), profile, "wifi")
    assert plan.total_s == min(
        plan.total_s, *(p.total_s for p in pt.plan_all(profile.scaled(20), profile, "wifi"))
    )
    assert (profile.graph.nodes[-1].name == "loss") == (mode == "training")
    assert sum(node.parameter_bytes for node in profile.graph.nodes) == sum(
        p.nbytes for p in work.model.parameters()
    )
    if name == "alexnet":
        rows = cut_table(profile).data
        assert len(rows) == 22 + (mode == "training")
        assert [row["cut"] for row in rows if row["cut"] in ALEXNET_CUTS] == ALEXNET_CUTS
        assert [row["head_s"] for row in rows] == sorted(row["head_s"] for row in rows)
    if name == "residual-learning":
        inside = pt.plan(profile, profile, "wifi", at="units.1.relu2")
        assert {"units.0.add", "units.1.relu2"} < {c.tensor for c in inside.crossing}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MODELS)
def test_split_takes_every_cut_that_the_planner_offers(name, mode):
    model, args = MODELS[name]().train(mode == "training"), (torch.randn(4, 6),)
    profile = pt.profile(model, args, mode=mode, device="cpu", repeats=2, warmup=0)
    plans = [runner.plan for runner in pt.runners_up(profile.scaled(3), profile, pt.Link(1e12), 2)]
    if mode == "training":
        plans.append(pt.plan(profile.scaled(1e3), profile, pt.Link(1e12), private="labels"))
    for plan in plans:
        halves = split_quietly(model, args, at=plan)
        assert len(halves) == len(plan.stages)
        assert_same_step(model, halves, args)


def test_split_refuses_a_plan_that_parts_tied_weights():
    model, args = MODELS["calls_twice"](), (torch.randn(4, 6),)
    profile = pt.profile(model, args, mode="inference", **QUICK)
    with pytest.raises(pt.PartitionerError, match=r"share the parameter a\.weight"):
        pt.split(model, args, at=pt.plan(profile, profile, "4g", at="b"))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("transformers", name) for name in zoo.TRANSFORMERS),
        ("torchvision", "shufflenet_v2_x0_5"),
        ("torchvision", "googlenet"),
        ("segmentation", "lraspp_mobilenet_v3_large"),
        ("timm", "edgenext_xx_small"),
    ],
)
def test_other_peoples_models(family, name):
    pytest.importorskip({"transformers": "transformers", "timm": "timm"}.get(family, "torchvision"))
    if name == "gpt2":
        # Earlier versions make a padded batch's mask with vmap, which stays whole.
        pytest.importorskip("transformers", minversion="5")
    nodes, notes = zoo.check(family, name)
    assert nodes > 30 and not notes


@pytest.mark.parametrize("mode", MODES)
def test_predicted_memory_is_the_allocators(mode):
    work = pt.workload("preact-resnet56", batch=2)
    profile = pt.profile(work, mode=mode, **QUICK)
    for at in ("stage1.0.conv2", "stage3.2.relu1"):
        assert predicted_bytes(profile, at) == pytest.approx(
            measured_bytes(work, at, mode == "training"), rel=0.1
        )


def test_an_optimizer_that_updates_all_at_once_needs_its_workspace_all_at_once():
    work = pt.Workload(
        nn.Sequential(*(nn.Linear(128, 128) for _ in range(12))),
        (torch.randn(2, 128),),
        labels=torch.randn(2, 128),
        loss=nn.MSELoss(),
        optimizer=lambda parameters: torch.optim.Adam(parameters, foreach=True),
    )
    profile = pt.profile(work, **QUICK)
    assert predicted_bytes(profile, "7") == pytest.approx(measured_bytes(work, "7", True), rel=0.05)
    updates_s = [timing.update_s for timing in profile.timings]
    assert updates_s == pytest.approx([updates_s[0]] * 12 + [0]) and updates_s[0] > 0


def snapshot(model):
    return {
        "state": copy.deepcopy(model.state_dict()),
        "storage": [t.data_ptr() for t in model.state_dict().values()],
        "gradients": [p.grad if p.grad is None else p.grad.clone() for p in model.parameters()],
        "modes": [module.training for module in model.modules()],
        "hooks": [len(module._forward_hooks) for module in model.modules()],
        "log": len(model.log),
        "random": [torch.get_rng_state(), hash(random.getstate())],
        "threads": torch.get_num_threads(),
        "patches": [id(nn.Module.__call__), len(vars(nn.Module)), "len" in globals()],
    }


@pytest.mark.parametrize("failure", [None, RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("fails_at", [1, 5])
def test_the_model_comes_back_as_it_went_in(failure, fails_at):
    class Restless(nn.Linear):
        def forward(self, x):
            calls.append(random.random())
            self.weight.data.mul_(0.5)
            if failure and len(calls) >= fails_at:
                raise failure
            return super().forward(x)

    def forward(self, x):
        return self.b(self.drop(self.restless(self.frozen(self.norm(self.a(x.relu_()))))))

    calls, x = [], torch.randn(4, 6)
    model = with_forward(
        forward,
        norm=nn.BatchNorm1d(6),
        frozen=nn.BatchNorm1d(6).eval(),
        drop=nn.Dropout(),
        restless=Restless(6, 6),
        log=[],
    )
    model.b.register_forward_hook(lambda *_: model.log.append(1))
    model.a.weight.grad = torch.ones(6, 6)
    optimizer = torch.optim.Adam(model.parameters())
    before, given = snapshot(model), x.clone()
    for mode in MODES:
        calls.clear()
        try:
            pt.profile(
                model, (x,), mode=mode, threads=1, repeats=2, optimizer=optimizer, device="cpu"
            )
            assert failure is None
        except (pt.PartitionerError, KeyboardInterrupt):
            assert failure
        assert_close(snapshot(model), before, rtol=0, atol=0)
    assert (
        torch.equal(x, given) and not optimizer.state and optimizer.param_groups[0]["lr"] == 0.001
    )


def four_layers():
    return nn.Sequential(
        nn.Linear(6, 6), nn.Sequential(nn.Linear(6, 6), nn.ReLU()), nn.Linear(6, 6)
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("until", ["1", "1.1"])
def test_a_head_alone_plans_with_a_whole_server(mode, until):
    model, x = four_layers(), torch.randn(4, 6)
    options = {"mode": mode, "loss": nn.MSELoss(), "labels": x, **QUICK}
    server = pt.profile(model, x, **options)
    model[2].register_forward_hook(lambda *_: pytest.fail("ran past the head"))
    device = pt.profile(model, x, until=until, **options)
    assert [node.name for node in device.graph.nodes] == ["0", "1.0", "1.1"]
    assert (device.timings[1].backward_s > 0) == (mode == "training")
    plan = pt.plan(device, server.scaled(1e6), pt.Link(1e12))
    assert plan.device_nodes == ("0", "1.0", "1.1") and plan.baselines.all_device_s is None
    with pytest.raises(pt.PartitionerError, match="not measured"):
        pt.plan(device, server, "4g", at="2")


def test_running_out_of_memory_keeps_what_fitted(monkeypatch):
    step = Rig.step

    def cramped(rig, probe=None):
        if len(rig.nodes) > 2:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        step(rig, probe)

    monkeypatch.setattr(Rig, "step", cramped)
    profile = pt.profile(four_layers(), torch.randn(4, 6), repeats=2, device="cpu")
    assert [timing is not None for timing in profile.timings] == [True, True, False, False, False]
    assert "Memory ran out after 1.0" in profile.notes[0]


@pytest.mark.parametrize(
    ("x", "change", "mode", "cause"),
    [
        ((2, 6), None, "training", "batch size: the device's has x? ?.*2x6.*4x6"),
        ((4, 3, 6), None, "training", "input shape.*4x3x6.*4x6"),
        ((4, 6), nn.Module.double, "training", "dtype.*float64.*float32"),
        (
            (4, 6),
            None,
            "inference",
            "mode: the device's has inference, and the server's has training",
        ),
        (
            (4, 6),
            lambda m: m.append(nn.Tanh()),
            "training",
            "graph, at node 5.* 3 = Tanh.* loss = ",
        ),
        (
            (4, 6),
            lambda m: m[0].requires_grad_(False),
            "training",
            "graph, at node 1.*with gradient",
        ),
    ],
)
def test_profiles_that_differ_say_how(x, change, mode, cause):
    server, model = pt.profile(four_layers(), torch.randn(4, 6), **QUICK), four_layers()
    if change:
        change(model)
    device = pt.profile(model, torch.randn(x, dtype=model[0].weight.dtype), mode=mode, **QUICK)
    with pytest.raises(pt.PartitionerError, match=cause):
        pt.plan(device, server, "4g")


def test_an_output_that_the_loss_ignores_does_not_cross():
    model = with_forward(lambda self, x: {"early": (y := self.a(x)), "late": self.c(self.b(y))})
    profile = pt.profile(model, torch.randn(4, 6), loss=lambda out: out["late"].sum(), **QUICK)
    assert [c.tensor for c in pt.plan(profile, profile, "4g", at="b").crossing] == ["b"]


def test_a_profile_names_no_host_user_or_path():
    model = Path(__file__).parents[2] / "examples/rating.py"
    profile = pt.profile(pt.workload(f"{model}:build"), **QUICK)
    text = profile.to_json().decode()
    assert profile.method.optimizer.startswith("Adam") and profile.method.loss == "rating_loss"
    for secret in (socket.gethostname(), getpass.getuser(), str(Path.home()), str(model.parent)):
        assert f'"{secret}' not in text and f"/{secret}" not in text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_plans_with_a_cpu_and_gives_the_model_back():
    work = pt.workload("residual-learning")
    gpu, cpu = (pt.profile(work, repeats=3, device=device) for device in ("cuda", "cpu"))
    assert gpu.machine.accelerator and all(timing.backward_s > 0 for timing in gpu.timings[:3])
    assert pt.plan(cpu, gpu, "wifi").status == "optimal"
    assert all(parameter.is_cpu for parameter in work.model.parameters())
