"""The safetensors library is the truth about the format."""

import random

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from partitioner.core.errors import PartitionerError
from partitioner.execution.messages import decode, encode
from partitioner.wire.transport import gather

BASE = torch.arange(30.0).view(2, 3, 5)
TENSORS = {
    **{
        str(dtype): BASE.to(dtype)
        for dtype in (torch.bool, torch.int8, torch.bfloat16, torch.int64, torch.float64)
    },
    "turned": BASE.transpose(0, 2),
    "column": BASE[:, 0, 0],
    "spread": BASE[0, 0, :1].expand(4),
    "scalar": BASE[1, 1, 1],
    "empty": BASE[:0],
}


def test_the_library_reads_what_is_written():
    assert_close(safetensors.torch.load(b"".join(encode(None, TENSORS))), TENSORS)


def test_what_the_library_writes_is_read():
    dense = {name: t.clone(memory_format=torch.contiguous_format) for name, t in TENSORS.items()}
    message = bytearray(safetensors.torch.save(dense, {"header": "7", "forms": "{}"}))
    header, tensors = decode(message, int)
    assert_close(tensors, TENSORS)
    assert header == 7


def test_received_tensors_are_aligned_as_torchs_own_and_the_largest_is_not_copied():
    sent = {"small": torch.ones(3), "large": torch.ones(1001), "odd": torch.ones(7)}
    _, found = decode(message := gather(encode(None, sent)), None)
    assert [tensor.data_ptr() % 64 for tensor in found.values()] == [0, 0, 0]
    message[:] = bytes(len(message))
    assert not found["large"].any() and found["odd"].all()


def test_a_damaged_header_is_refused_or_stays_within_the_message():
    message, rng, refused = bytearray().join(encode(None, TENSORS)), random.Random(0), 0
    for _ in range(500):
        damaged = message.copy()
        damaged[rng.randrange(700)] = rng.choice(b"0123456789-,[]F")
        try:
            assert sum(t.nbytes for t in decode(damaged, None)[1].values()) < len(message)
        except PartitionerError:
            refused += 1
    assert refused > 300
    with pytest.raises(PartitionerError, match="damaged"):
        decode(message[:-1], None)
