"""Profiles made on a GPU, against what torch itself reports."""

import copy
import gc
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from tests.gpu.models import BUILT_IN, HABITS, MODES, awkward, build
from tests.splitting import split_quietly
from tests.tracing.awkward import MODELS

QUICK = {"repeats": 1, "warmup": 0}


def assert_plans_with_a_cpu(work, mode):
    gpu = pt.profile(work, mode=mode, device="cuda", **QUICK)
    cpu = pt.profile(work, mode=mode, device="cpu", **QUICK)
    assert gpu.machine.accelerator == torch.cuda.get_device_name()
    assert all(gpu.timings) and gpu.memory and not gpu.notes
    assert pt.plan(cpu, gpu, "wifi").status == "optimal"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_workloads_plan_with_a_cpu(name, mode):
    assert_plans_with_a_cpu(pt.workload(name, batch=1), mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [*HABITS, "data_parallel"])
def test_gpu_habits_plan_with_a_cpu(name, mode):
    assert_plans_with_a_cpu(build(name), mode)


@pytest.mark.parametrize("name", MODELS)
def test_awkward_models_plan_with_a_cpu(name):
    if "autocast" in name:
        pytest.skip("its autocast is for the CPU alone, so the two profiles differ")
    work = pt.Workload(awkward(name, training=True), (torch.randn(4, 6),))
    for mode in MODES:
        assert_plans_with_a_cpu(work, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", HABITS)
@pytest.mark.parametrize(("home", "device"), [("cpu", "cuda"), ("cuda", "cuda"), ("cuda", "cpu")])
def test_the_model_and_the_generators_come_back_untouched(home, device, name, mode):
    """cuDNN warns of an RNN whose weights are not in one block, which fails the test."""

    def snapshot():
        return {
            "state": copy.deepcopy(model.state_dict()),
            "storage": [tensor.data_ptr() for tensor in model.state_dict().values()],
            "gradients": [copy.deepcopy(parameter.grad) for parameter in model.parameters()],
            "random": [torch.get_rng_state(), torch.cuda.get_rng_state()],
        }

    work = build(name, home)
    model = work.model
    model.register_forward_hook(lambda module, inputs, output: F.dropout(output))
    model(*work.args).sum().backward()
    before = snapshot()
    pt.profile(work, mode=mode, device=device, repeats=2, warmup=0)
    assert_close(snapshot(), before, rtol=0, atol=0)
    model(*work.args).sum().backward()


def test_profiling_leaves_nothing_on_the_gpu():
    work = pt.workload("residual-learning")
    # cuBLAS keeps a workspace from its first call on.
    pt.profile(work, device="cuda", **QUICK)
    gc.collect()
    before_bytes = torch.cuda.memory_allocated()
    pt.profile(work, device="cuda", **QUICK)
    gc.collect()
    assert torch.cuda.memory_allocated() == before_bytes


def head_peak_bytes(work, at, training):
    """The most that the head holds in a step, by the allocator's own count."""
    head, _ = split_quietly(work.model.train(training), work.args, at=at)
    head = copy.deepcopy(head)

    def peak_bytes():
        gc.collect()
        before_bytes = torch.cuda.memory_allocated()
        own = copy.deepcopy(head).cuda()
        args = [tensor.cuda() for tensor in work.args]
        optimizer = torch.optim.SGD(own.parameters(), lr=0.0, momentum=0.9)
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            with torch.set_grad_enabled(training):
                sent = [tensor for tensor in own(*args) if tensor.requires_grad]
            if training:
                torch.autograd.backward(sent, [torch.ones_like(tensor) for tensor in sent])
                del sent
                optimizer.step()
                optimizer.zero_grad()
        return torch.cuda.max_memory_allocated() - before_bytes

    peak_bytes()  # The libraries take their lasting workspace here.
    return peak_bytes()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("name", "batch", "cuts"),
    [
        ("alexnet", 8, ["features.5", "classifier.3"]),
        ("mlp-resnet", 1, ["layers.0", "layers.2.fc1"]),
        ("preact-resnet56", 16, ["stage1.0.conv2", "stage3.2.relu1"]),
    ],
)
def test_predicted_memory_is_the_allocators(name, batch, cuts, mode):
    work = pt.workload(name, batch=batch)
    profile = pt.profile(work, mode=mode, device="cuda", **QUICK)
    predicted = [pt.plan(profile, profile, "wifi", at=at).device_memory_bytes for at in cuts]
    measured = [head_peak_bytes(work, at, mode == "training") for at in cuts]
    assert predicted == pytest.approx(measured, rel=0.1)


@contextmanager
def room_for(size_bytes):
    """Have this process's allocator refuse more than that, on top of what it holds."""
    gc.collect()
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    allowed_bytes = torch.cuda.memory_reserved() + size_bytes
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / total_bytes)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(("mode", "room", "fitting"), [("inference", 3.6, 3), ("training", 7.6, 2)])
def test_weights_that_do_not_fit_leave_the_longest_head(mode, room, fitting):
    """`room` counts layers' weights. Training holds a gradient and a momentum beside each."""
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(8)))
    x = torch.randn(2, 4096)
    before = copy.deepcopy(model.state_dict())
    whole = pt.profile(model, x, mode=mode, device="cuda", **QUICK)
    with room_for(room * model[0].weight.nbytes):
        cramped = pt.profile(model, x, mode=mode, device="cuda", **QUICK)
    measured = [node.name for node, t in zip(whole.graph.nodes, cramped.timings, strict=True) if t]
    assert measured == [str(layer) for layer in range(fitting)]
    assert f"Memory ran out after {measured[-1]}" in cramped.notes[0]
    assert list(pt.plan(cramped, whole.scaled(1e6), pt.Link(1e12)).device_nodes) == measured
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("mode", MODES)
def test_an_activation_that_does_not_fit_ends_the_head(mode):
    """The head has an RNN, whose `lengths` stay on the CPU in this search too."""

    class Swelling(nn.Module):
        def __init__(self, tagger):
            super().__init__()
            self.tagger = tagger

        def forward(self, words, lengths):
            return self.tagger(words, lengths).repeat(2**23, 1)[:4]

    work = build("given_lengths")
    pt.profile(work, mode=mode, device="cuda", **QUICK)
    with room_for(200e6):
        profile = pt.profile(Swelling(work.model), work.args, mode=mode, device="cuda", **QUICK)
    assert "Memory ran out after tagger.out" in profile.notes[0]


def test_a_first_node_that_does_not_fit_is_refused():
    with room_for(30e6), pytest.raises(pt.PartitionerError, match="Not even the first node"):
        pt.profile(nn.Linear(4096, 8192), torch.randn(2, 4096), device="cuda", **QUICK)


def test_a_model_that_cannot_run_on_a_gpu_says_why():
    with pytest.raises(pt.PartitionerError, match=r"rejects its input.*cuda"):
        pt.profile(MODELS["constants"](), torch.randn(4, 6), device="cuda", **QUICK)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_profile_under_autocast_has_the_narrow_tensors(dtype, mode):
    work = build("convolutions")
    with torch.autocast("cuda", dtype):
        profile = pt.profile(work, mode=mode, device="cuda", repeats=2, warmup=0)
    (first,) = (tensor for tensor in profile.graph.tensors if tensor.name == "0")
    assert first.size_bytes == 4 * 8 * 6 * 6 * 2


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "rmsprop", "fused"])
def test_each_optimizer_updates_the_layers_with_weights(optimizer):
    def fused(parameters):
        return torch.optim.AdamW(parameters, fused=True)

    chosen = fused if optimizer == "fused" else optimizer
    profile = pt.profile(build("convolutions"), optimizer=chosen, device="cuda", **QUICK)
    updated = [timing.update_s > 0 for timing in profile.timings]
    assert updated == [node.has_parameters for node in profile.graph.nodes]


def test_building_a_workload_leaves_the_gpus_generator_alone():
    torch.rand(3, device="cuda")
    before = torch.cuda.get_rng_state()
    pt.workload("siamese")
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_building_a_workload_neither_starts_cuda_nor_seeds_it():
    program = """if True:
        import torch, partitioner as pt
        torch.manual_seed(7)
        pt.workload("mlp-resnet")
        print(torch.cuda.is_initialized(), torch.cuda.initial_seed())
    """
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["False", "7"]
