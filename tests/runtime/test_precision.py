"""What narrowing keeps, and the other forms in which tensors cross."""

import copy
import math

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner.core.graph import Tensor
from partitioner.core.precision import wire_bytes
from partitioner.core.units import format_dtype
from partitioner.wire.codec import decode, encode
from partitioner.wire.transport import gather, size_bytes
from tests.tracing.awkward import with_forward

# The error of one value, as a share of the largest in its group.
ERROR = {"fp16": 1e-3, "int8": 1e-2}
both = pytest.mark.parametrize("precision", ERROR)
sparse_is_beta = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def crossed(tensor, precision="fp32"):
    return decode(gather(encode(None, {"x": tensor}, precision)), None)[1]["x"]


@both
@pytest.mark.parametrize("shape", [(2, 9, 64), (2, 9, 8, 8), (18, 64)])
def test_a_large_token_or_channel_does_not_harm_the_others(precision, shape):
    scales = torch.logspace(-20, 20, 18).view(18, 1)
    rows = torch.rand(18, 64) * 2 - 1
    found = crossed((rows * scales).view(shape), precision).view(18, 64) / scales
    assert_close(found, rows, rtol=0, atol=ERROR[precision])
    assert not torch.equal(found, rows)


@both
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("extreme", ["min", "max", math.inf, -math.inf, math.nan, -1e4, -1e9])
def test_extreme_values_cross_exactly_and_harm_no_others(precision, dtype, rows, extreme):
    x = torch.rand(8, 200).to(dtype)
    value = getattr(torch.finfo(dtype), extreme) if isinstance(extreme, str) else extreme
    x[:rows, 5:9] = torch.tensor(value, dtype=torch.float64).to(dtype)
    assert_close(crossed(x, precision), x, rtol=0, atol=ERROR[precision], equal_nan=True)


@both
def test_zeros_stay_zeros(precision):
    x = torch.randn(8, 200) * (torch.rand(8, 200) > 0.5)
    x[0] = 0
    assert not crossed(x, precision)[x == 0].any()


@both
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize(
    "shape", [(), (0, 4), (4, 10), (5000,), (900, 4), (3, 50, 64), (2, 64, 7, 7), (2, 64, 1, 1)]
)
def test_the_planned_bytes_are_those_that_are_sent(precision, dtype, shape):
    x = torch.randn(shape).to(dtype)
    message = encode(None, {"x": x}, precision)
    described = Tensor("x", x.nbytes, 0, shape=shape, dtype=format_dtype(dtype))
    assert size_bytes(message[1:]) == wire_bytes(described, precision)
    assert size_bytes(message) <= size_bytes(encode(None, {"x": x}))


@both
def test_results_are_never_narrowed(precision):
    def forward(self, ids):
        early = self.early(ids)
        return early, self.late(early)

    model = with_forward(forward, early=nn.Embedding(9, 300), late=nn.Linear(300, 300)).eval()
    ids = torch.arange(9)
    with pt.Server(copy.deepcopy(model), ids, device="cpu") as server:
        for at in ("input", "early"):
            with pt.connect(server.address, model, ids, at=at, precision=precision) as remote:
                assert_close(remote(ids), model(ids), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8, torch.qint32])
def test_a_quantized_tensor_crosses_as_it_is(dtype):
    x = torch.quantize_per_tensor(torch.randn(4, 300), 0.03, 7, dtype)
    assert torch.equal(crossed(x.t(), "int8"), x.t())


@sparse_is_beta
@pytest.mark.parametrize("convert", ["to_sparse", "to_sparse_csr", "to_sparse_csc"])
@pytest.mark.parametrize("share", [0.0, 0.3])
def test_a_sparse_tensor_crosses_as_it_is(convert, share):
    x = getattr(torch.randn(40, 30) * (torch.rand(40, 30) < share), convert)()
    assert_close(crossed(x, "int8"), x, rtol=0, atol=0)


@sparse_is_beta
def test_a_sparse_index_that_is_out_of_range_is_refused():
    x = torch.sparse_coo_tensor([[9]], [1.0], (3,), check_invariants=False)
    with pytest.raises(pt.PartitionerError, match="damaged"):
        crossed(x)


@sparse_is_beta
@pytest.mark.parametrize("fetched", [False, True])
def test_a_tail_with_a_sparse_buffer_is_fetched_or_saved(fetched):
    def build():
        torch.manual_seed(0)
        model = with_forward(lambda self, x: torch.sparse.mm(self.adjacency, self.b(self.a(x))))
        model.register_buffer("adjacency", (torch.rand(4, 4) > 0.5).float().to_sparse())
        return model

    x, model, whole = torch.randn(4, 6), build(), build()
    with pt.Server(build(), x) as server, pt.connect(server.address, model, x, at="a") as remote:
        remote.step(x)
        if fetched:
            remote.fetch()
        else:
            model.load_state_dict(safetensors.torch.load_file(remote.close()), strict=False)
    whole(x).square().mean().backward()
    torch.optim.SGD(whole.parameters(), lr=0.001).step()
    assert_close(model.state_dict(), whole.state_dict())
