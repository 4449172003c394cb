"""What can be shown of an accelerator's demands without one. `meta` stands in for its device."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

import partitioner as pt
from partitioner.hardware.out_of_memory import is_out_of_memory
from partitioner.profiling.rig import Rig
from partitioner.workloads.placement import place

META = torch.device("meta")


def test_lengths_stay_on_the_cpu_and_labels_that_look_like_them_move():
    def use(example):
        for side in ("source", "target"):
            if not example[f"{side}_lengths"].is_cpu:
                pack_padded_sequence(torch.ones(3, 2), example[f"{side}_lengths"])
        return [name for name, tensor in example.items() if tensor.is_cpu]

    vectors = {
        name: torch.tensor([3, 2]) for name in ("labels", "source_lengths", "target_lengths")
    }
    example = {"words": torch.ones(3, 2)} | vectors
    assert place(example, META, use) == ["source_lengths", "target_lengths"]


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    packed = pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False)
    placed = place(packed, META, lambda example: example)
    assert [tensor.device.type for tensor in placed] == ["meta", "cpu", "meta", "meta"]


@pytest.mark.parametrize(
    ("message", "device", "tries"),
    [
        ("found cuda:0 and cpu", "meta", 4),
        ("found cuda:0 and cpu", "cpu", 1),
        ("shapes cannot be multiplied", "meta", 1),
        ("CUDA out of memory, so try the CPU", "meta", 1),
    ],
)
def test_what_no_placement_mends_is_raised_as_it_first_was(message, device, tries):
    def use(example):
        errors.append(RuntimeError(message))
        raise errors[-1]

    errors = []
    with pytest.raises(RuntimeError) as raised:
        place((torch.ones(2, 2), torch.ones(2), torch.ones(2)), torch.device(device), use)
    assert raised.value is errors[0] and len(errors) == tries


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: out of memory",
    ],
)
def test_a_librarys_failure_to_allocate_keeps_the_head_that_fitted(message, monkeypatch):
    step = Rig.step

    def cramped(rig, probe=None):
        if len(rig.nodes) > 1:
            raise RuntimeError(message)
        step(rig, probe)

    monkeypatch.setattr(Rig, "step", cramped)
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 6))
    profile = pt.profile(model, torch.ones(4, 6), repeats=1, device="cpu")
    assert "Memory ran out after 0" in profile.notes[0]


@pytest.mark.parametrize(("free_bytes", "expected"), [(2**20, True), (2**32, False)])
def test_a_vague_failure_is_a_lack_of_memory_only_on_a_full_gpu(free_bytes, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_bytes, 2**33))
    assert is_out_of_memory(RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")) == expected
    assert not is_out_of_memory(RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM"))


def test_a_gpu_that_starts_after_a_workload_was_built_gets_the_users_seed(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    torch.manual_seed(7)
    pt.workload("siamese")
    assert seeds == [7, 0, 7]
