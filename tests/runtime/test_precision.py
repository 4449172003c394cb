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
from partitioner.core.library import shipped_profiles
from partitioner.core.units import format_dtype
from partitioner.execution.messages import decode, encode
from partitioner.runtime.client.tail import RemoteTail
from partitioner.wire.codecs.exactness import exact_tensors
from partitioner.wire.codecs.table import PRECISIONS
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
    return decode(gather(encode(None, {"x": tensor}, {"x": PRECISIONS[precision]})), None)[1]["x"]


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


@pytest.mark.parametrize("tokens", [1, 50])
def test_a_few_huge_channels_do_not_harm_the_others(tokens):
    x = torch.randn(1, tokens, 768)
    x[..., [36, 430, 496]] *= 200
    # One token has none, and is far larger than the others.
    x[:, 1:2] = 1e4 * torch.randn(768)
    error = (crossed(x, "int8") - x).abs()
    assert (error / x.abs().median(-1, keepdim=True).values).max() < 0.04


@both
@pytest.mark.parametrize("shape", [(4, 9, 200), (2, 3, 8, 8)])
def test_a_codec_makes_the_same_of_a_numpy_array(precision, shape):
    x = torch.randn(shape)
    x[0, 0, 0] = math.inf
    codec = PRECISIONS[precision]
    parts = codec.encode(x.numpy())
    assert sum(p.nbytes for p in parts.values()) == sum(p.nbytes for p in codec.encode(x).values())
    found = codec.decode(parts, shape).reshape(shape)
    assert_close(torch.from_numpy(found), crossed(x, precision))


@both
def test_zeros_stay_zeros(precision):
    x = torch.randn(8, 200) * (torch.rand(8, 200) > 0.5)
    x[0] = 0
    assert not crossed(x, precision)[x == 0].any()


@both
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize(
    "shape",
    [
        *[(), (0, 4), (4, 10), (5000,), (900, 4), (3, 50, 64), (2, 64, 7, 7), (2, 64, 1, 1)],
        *[(1, 128), (1, 144), (1, 1, 768), (2, 9, 200), (1, 2**15 - 1), (1, 2**15)],
    ],
)
def test_the_planned_bytes_are_those_that_are_sent(precision, dtype, shape):
    x = torch.randn(shape).to(dtype)
    message = encode(None, {"x": x}, {"x": PRECISIONS[precision]})
    described = Tensor("x", x.nbytes, 0, shape=shape, dtype=format_dtype(dtype))
    assert size_bytes(message[1:]) == PRECISIONS[precision].sent_bytes(described)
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


def profiled(model, x):
    return pt.profile(model, x, mode="inference", repeats=1, warmup=0, device="cpu")


def features_in_different_units():
    units = torch.logspace(5, -1, 10)
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(10), nn.Linear(10, 64), nn.Linear(64, 8))
    model[1].running_var.copy_(units.square())
    return model, torch.randn(64, 10) * units


def ids_among_features():
    def forward(self, x):
        return self.fc(torch.cat([self.table(x[:, 0].long()), x[:, 1:]], 1))

    x = torch.cat([torch.randint(9000, (256, 1)).float(), torch.randn(256, 7)], 1)
    return with_forward(forward, table=nn.Embedding(9001, 16), fc=nn.Linear(23, 8)), x


def power_before_a_log():
    def forward(self, x):
        power = torch.fft.rfft(x).abs().square()
        return self.fc(torch.log(power @ self.filters + 1e-6))

    model = with_forward(forward, fc=nn.Linear(32, 8))
    model.register_buffer("filters", (torch.arange(65)[:, None] // 2 == torch.arange(32)).float())
    tone = torch.sin(torch.arange(128) * math.pi / 4)
    return model, tone + 0.003 * torch.randn(2, 1, 16, 128)


def features_as_integers():
    model, x = features_in_different_units()
    return with_forward(lambda self, x: self.net(x.float()), net=model), x.long()


def features_with_four_axes():
    def forward(self, x):
        return self.fc((x / self.units).permute(0, 3, 1, 2)).mean(2)

    model = with_forward(forward, fc=nn.Conv2d(3, 8, 1))
    model.register_buffer("units", torch.tensor([1e5, 10, 0.1]))
    return model, torch.randn(2, 12, 16, 3) * model.units


class Decibels(nn.Module):
    def forward(self, power):
        return 10 * power.log10()


def fourier_weights_before_a_hidden_log():
    def forward(self, x):
        power = self.real(x).square() + self.imaginary(x).square()
        return self.fc(self.decibels(power.mT))

    angles = torch.arange(1, 32).view(-1, 1, 1) * torch.arange(64) * math.pi / 32
    parts = {"real": nn.Conv1d(1, 31, 64, 64), "imaginary": nn.Conv1d(1, 31, 64, 64)}
    for layer, weight in zip(parts.values(), (angles.cos(), angles.sin()), strict=True):
        layer.weight.data = weight
        layer.bias = None
    model = with_forward(forward, decibels=Decibels(), fc=nn.Linear(31, 8), **parts)
    return model, torch.sin(torch.arange(4096) * math.pi / 4) + 0.001 * torch.randn(2, 1, 4096)


@both
@pytest.mark.parametrize(
    "build",
    [
        features_in_different_units,
        features_as_integers,
        features_with_four_axes,
        ids_among_features,
        power_before_a_log,
        fourier_weights_before_a_hidden_log,
    ],
)
def test_every_cut_keeps_the_answer_and_sends_what_was_planned(build, precision, monkeypatch):
    def counting(*args):
        message = pack(*args)
        sent_bytes.append(size_bytes(message[1:]))
        return message

    sent_bytes = []
    pack = RemoteTail.pack
    monkeypatch.setattr(RemoteTail, "pack", counting)
    model, x = build()
    profile, expected = profiled(model.eval(), x), model(x)
    with pt.Server(copy.deepcopy(model), x, device="cpu") as server:
        for at in ["input", *(point.name for point in profile.graph.cut_points[:-1])]:
            plan = pt.plan(profile, profile, "wifi", at=at, precision=precision)
            with pt.connect(server.address, model, x, at=plan) as remote:
                assert (remote(x) - expected).norm() < 0.02 * expected.norm(), at
                assert sent_bytes[-1] == plan.up_bytes, at


def exact_names(model, x):
    graph = profiled(model.eval(), x).graph
    return {graph.tensors[t].name for t in exact_tensors(graph).difference(graph.outputs)}


@pytest.mark.parametrize(
    ("between", "exact"),
    [
        (lambda h: h.relu().log1p(), {"a", "relu"}),
        (lambda h: h.to(torch.int32).float(), {"a"}),
        (lambda h: h.mul(9).round_(), {"a", "mul"}),
        (lambda h: h.relu() / h.exp(), {"a", "exp"}),
        (lambda h: h.softmax(-1).log(), {"softmax"}),
        (lambda h: h * h.square().mean(-1, keepdim=True).rsqrt(), {"mean"}),
        (lambda h: h / h.norm(dim=-1, keepdim=True), {"norm"}),
        (lambda h: (h / 8).log_softmax(-1), set()),
        (lambda h: h * (h > 0) + torch.zeros_like(h, dtype=torch.int64), set()),
        (lambda h: h.max(1, keepdim=True).values, set()),
    ],
)
def test_only_what_an_operation_would_magnify_is_exact(between, exact):
    layers = {"a": nn.Linear(64, 64), "b": nn.Linear(64, 64)}
    model = with_forward(lambda self, x: self.b(between(self.a(x))), **layers)
    assert exact_names(model, torch.randn(2, 3, 4, 64)) == {"x", *exact}


class GainInDecibels(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(64))

    def forward(self, x):
        return self.gain * x.log()


@pytest.mark.parametrize(
    ("between", "is_exact"),
    [
        (lambda self, h: 1 / h, True),
        (lambda self, h: self.gain.gain / h, True),
        (lambda self, h: self.gain(h), True),
        (lambda self, h: h / 2, False),
        (lambda self, h: h / self.gain.gain, False),
    ],
)
def test_a_reciprocal_and_a_log_inside_a_layer_are_seen(between, is_exact):
    def forward(self, x):
        return self.b(between(self, self.a(x).exp()))

    model = with_forward(forward, a=nn.Linear(64, 64), b=nn.Linear(64, 64), gain=GainInDecibels())
    assert ("exp" in exact_names(model, torch.randn(2, 3, 4, 64))) == is_exact


def test_a_result_is_exact_before_its_views_and_concatenations():
    def forward(self, x):
        boxes, scores = self.conv(x).permute(0, 2, 3, 1).sigmoid().split(4, -1)
        return torch.cat([boxes * 640, scores], -1).view(1, -1, 8)

    model, x = with_forward(forward, conv=nn.Conv2d(3, 8, 1)).eval(), torch.randn(1, 3, 16, 16)
    with pt.Server(copy.deepcopy(model), x, device="cpu") as server:
        for at in ("split", "cat"):
            with pt.connect(server.address, model, x, at=at, precision="int8") as remote:
                assert_close(remote(x), model(x), rtol=0, atol=0)


def test_what_a_loss_reads_is_exact():
    model = nn.Sequential(nn.Conv1d(3, 8, 1), nn.Softmax(1), nn.Flatten())
    options = {"loss": lambda p: -p.log().mean(), "repeats": 1, "warmup": 0}
    graph = pt.profile(model, torch.randn(2, 3, 64), mode="training", **options).graph
    assert {graph.tensors[t].name for t in exact_tensors(graph)} == {"1", "2"}


@pytest.mark.parametrize("first", [nn.BatchNorm2d(3), nn.ZeroPad2d(1), nn.Upsample(20)])
def test_an_image_is_narrowed_on_its_way_to_a_convolution(first):
    model = nn.Sequential(first, nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1))
    assert not exact_names(model, torch.randn(2, 3, 16, 16))


def test_features_are_exact_in_a_concatenation_but_not_along_a_residual_connection():
    def forward(self, x):
        return self.b(torch.cat([(x + self.a(x)).relu(), x], -1).flatten(1))

    model = with_forward(forward, a=nn.Linear(8, 8), b=nn.Linear(64, 8))
    assert exact_names(model, torch.randn(2, 4, 8)) == {"x", "cat", "flatten"}


@pytest.mark.parametrize(("length", "is_exact"), [(100, False), (10, True)])
def test_a_signal_is_narrowed_if_each_channel_has_its_own_scale(length, is_exact):
    model = nn.Sequential(nn.Conv1d(6, 8, 3), nn.Conv1d(8, 8, 1))
    assert bool(exact_names(model, torch.randn(2, 6, length))) == is_exact


def test_an_input_size_is_held_against_the_exact_input():
    model, x = features_in_different_units()
    profile = profiled(model.eval(), x)
    plan = pt.plan(profile, profile, "wifi", at="input", precision="int8", input_size=x.nbytes // 2)
    with (
        pt.Server(copy.deepcopy(model), x, device="cpu") as server,
        pytest.raises(pt.PartitionerError, match="counts on sending"),
    ):
        pt.connect(server.address, model, x, at=plan)


def test_the_shipped_models_are_narrowed_up_to_their_last_layer_with_weights():
    for name in shipped_profiles():
        graph = pt.load(name).graph
        weighted = [node for node in graph.nodes if node.has_parameters]
        assert exact_tensors(graph).isdisjoint(t for node in weighted for t in node.inputs), name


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
