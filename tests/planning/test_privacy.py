import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn

import partitioner as pt
from partitioner.core.graph import Graph, Node, State, Tensor, Tie
from partitioner.core.kinds import kind_mixes
from partitioner.core.privacy import labels_like, private_nodes
from tests.planning.graphs import floats, slow_and_fast
from tests.tracing.awkward import with_forward

FAST = pt.Link(1e12)


class Cast(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 6)

    def forward(self, x):
        return self.fc(x.type_as(self.fc.weight) + 0)


class Dense(nn.Module):
    """A leaf whose output holds its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        return torch.cat([x, F.linear(x, self.weight)], dim=1)


def as_stored(graph):
    """The graph as an earlier release saved it."""
    nodes = tuple(replace(node, mixes=None) for node in graph.nodes)
    return replace(graph, nodes=nodes, states=())


def sent(plan):
    return [crossing.tensor for crossing in plan.crossing if crossing.source == "device"]


@pytest.mark.parametrize("read", [lambda graph: graph, as_stored], ids=["traced", "stored"])
@pytest.mark.parametrize(
    ("first", "width", "mixer"),
    [
        (Cast, 6, "0.fc"),
        (nn.PReLU, 6, "1"),
        (lambda: nn.LayerNorm(6), 6, "1"),
        (lambda: nn.BatchNorm1d(6), 6, "1"),
        (Dense, 12, "1"),
        (lambda: nn.Linear(6, 6), 6, "0"),
    ],
)
def test_privacy_ends_at_the_first_layer_that_mixes(first, width, mixer, read):
    model = nn.Sequential(first(), nn.Linear(width, 5), nn.ReLU(), nn.Linear(5, 2)).eval()
    pair = slow_and_fast(read(pt.trace(model, torch.randn(4, 6))))
    assert sent(pt.plan(*pair, FAST, private="input")) == [mixer]


LOOKUPS = {
    "embedding": lambda self, x: self.table(x),
    "one_hot": lambda self, x: F.one_hot(x, 6).float(),
    "indexing": lambda self, x: self.table.weight[x],
}
MERGES = {
    "recurrent": lambda self, h: self.gru(h)[0],
    "attention": lambda self, h: (h @ h.mT).softmax(-1) @ h,
    "pointwise, then wide": lambda self, h: self.wide(self.pointwise(h.mT)).mT,
    "mean": lambda self, h: h.mean(1),
    "flatten": lambda self, h: self.flat(h.flatten(1)),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("merge", MERGES)
def test_no_row_that_crosses_stands_for_one_private_token(lookup, merge):
    def forward(self, x):
        return self.c(self.b(MERGES[merge](self, self.a(LOOKUPS[lookup](self, x)).tanh())))

    torch.manual_seed(0)
    layers = {"table": nn.Embedding(6, 6), "gru": nn.GRU(6, 6, batch_first=True)}
    layers |= {"pointwise": nn.Conv1d(6, 6, 1), "wide": nn.Conv1d(6, 6, 3)}
    model = with_forward(forward, flat=nn.Linear(48, 6), **layers).eval()
    x = torch.randint(6, (16, 8))
    plan = pt.plan(*slow_and_fast(pt.trace(model, x)), FAST, private="input")
    assert "c" not in plan.device_nodes
    head, _ = pt.split(model, x, at=plan)
    for tensor in head(x):
        rows = tensor.movedim(tensor.shape.index(6), -1).reshape(-1, 6)
        assert len(rows.round(decimals=4).unique(dim=0)) > 6


def test_which_kinds_mix():
    mixing = "Linear linear Conv2d conv_transpose1d LazyConv3d LSTM GRUCell MultiheadAttention "
    mixing += "matmul __rmatmul__ addmm einsum ParametrizedConv1d"
    others = "Embedding EmbeddingBag LayerNorm BatchNorm2d PReLU type_as mul checkpoint ConvBlock "
    others += "TransformerEncoderLayer LinearScale"
    assert [kind for kind in mixing.split() if not kind_mixes(kind)] == []
    assert [kind for kind in others.split() if kind_mixes(kind)] == []


def chain(*kinds, width=8):
    """Layers with parameters, one after another from `x`."""
    nodes = [Node(f"n{k}", kind, "", (k,), (), 4, True) for k, kind in enumerate(kinds)]
    made = [floats(node.name, 4, width, producer=k) for k, node in enumerate(nodes)]
    return Graph(tuple(nodes), (floats("x", 4, 8), *made), (len(nodes),))


@pytest.mark.parametrize(("width", "kept"), [(8, [0, 1]), (3, [0])])
def test_a_stored_einsum_mixes_only_if_its_result_cannot_be_its_input_scaled(width, kept):
    assert private_nodes(chain("einsum", "Linear", "Linear", width=width), "x") == kept


@pytest.mark.parametrize("side", [0, 1])
def test_what_a_trace_found_counts_above_a_kind_on_either_machine(side):
    stored = chain("Linear", "Linear", "Linear")
    traced = replace(stored, nodes=(replace(stored.nodes[0], mixes=False), *stored.nodes[1:]))
    pair = list(slow_and_fast(stored))
    pair[side] = replace(pair[side], graph=traced)
    assert sent(pt.plan(*pair, FAST, private="x")) == ["n1"]


def test_a_plan_says_that_it_took_a_tables_row_on_trust():
    plan = pt.plan(*slow_and_fast(chain("", "")), FAST, private="x")
    assert sent(plan) == ["n0"] and "Privacy ends at n0" in " ".join(plan.notes)


def two_branches(second, **fields):
    """`a` reads the input named `input`, `copy` and then `b` the other, and `sum` both."""
    tensors = [floats("input", 4, 8), floats(second, 4, 9)]
    tensors += [floats(name, 4, 2, producer=k) for k, name in enumerate(["copy", "b", "a", "sum"])]
    nodes = (
        Node("copy", "clone", "", (1,), (), 0),
        Node("b", "Linear", "", (2,), (), 4, True),
        Node("a", "Linear", "", (0,), (), 4, True),
        Node("sum", "add", "", (3, 4), (), 0),
    )
    return slow_and_fast(Graph(nodes, tuple(tensors), (5,), **fields))


@pytest.mark.parametrize("second", ["mask", "labels"])
def test_input_means_every_input_whatever_their_names(second):
    assert sent(pt.plan(*two_branches(second), FAST, private="input")) == ["b", "a"]


def test_an_input_named_input_can_still_be_given_a_size():
    plan = pt.plan(*two_branches("mask"), FAST, input_size={"input": 5})
    assert plan.up_bytes == 5 + 4 * 4 * 9


@pytest.mark.parametrize(("written", "crossing"), [(0, ["b", "a"]), (4, ["kept", "a"])])
def test_kept_state_is_private_only_if_what_was_written_to_it_is(written, crossing):
    state = State("kept", "attribute", reads=(1,), writes=(written,))
    plan = pt.plan(*two_branches("kept", states=(state,)), FAST, private="input")
    assert sent(plan) == crossing


@pytest.mark.parametrize(
    "fields",
    [
        {"states": (State("bank", "resident", nodes=(0, 2)),)},
        {"ties": (Tie((0, 2), "use bank, which changes", shares_state=True),)},
    ],
)
def test_a_buffer_carries_a_private_input_to_the_other_nodes_that_use_it(fields):
    device, _ = two_branches("mask", **fields)
    graph = replace(device.graph, tensors=(floats("x", 4, 8), *device.graph.tensors[1:]))
    assert sent(pt.plan(*slow_and_fast(graph), FAST, private="x")) == ["b", "a"]


def trained(model, x, labels, loss):
    profile = pt.profile(model, (x,), labels=labels, loss=loss, device="cpu", repeats=1, warmup=0)
    return slow_and_fast(profile.graph, "training")


def autoencoder():
    layers = [nn.Linear(6, 3), nn.ReLU(), nn.Linear(3, 5), nn.Linear(5, 6), nn.LayerNorm(6)]
    x = torch.randn(4, 6)
    return trained(nn.Sequential(*layers), x, x.clone(), F.mse_loss)


def test_labels_that_may_be_the_input_are_private_with_it():
    device, server = autoencoder()
    plan = pt.plan(device, server, FAST, private="input")
    assert [stage.nodes for stage in plan.stages] == [("0",), ("1", "2"), ("3", "4", "loss")]
    assert sent(plan) == ["0"] and "private too" in " ".join(plan.notes)
    (name,) = plan.options.private
    kept = [server.graph.nodes[index].name for index in private_nodes(server.graph, name)]
    assert tuple(kept) == plan.device_nodes


def test_a_language_models_flattened_labels_are_private_with_its_tokens():
    embed = nn.Sequential(nn.Embedding(9, 5), nn.Flatten(), nn.Linear(25, 20))
    rows = nn.Unflatten(1, (5, 4))
    layers = [embed, rows, nn.Linear(4, 4), nn.Linear(4, 9), nn.Flatten(0, 1)]
    tokens = torch.randint(9, (2, 6))
    pair = trained(nn.Sequential(*layers), tokens[:, :-1], tokens[:, 1:].flatten(), F.cross_entropy)
    assert pt.plan(*pair, FAST, private="input").stages[1].nodes == ("1", "2")


def test_a_classifiers_labels_may_still_cross():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 3))
    # Two floats take the bytes of one label.
    pair = trained(model, torch.randn(4, 2), torch.randint(3, (4,)), F.cross_entropy)
    assert sent(pt.plan(*pair, FAST, private="input")) == ["labels", "0"]


def test_private_labels_reach_back_to_a_layer_that_mixes_and_point_out_their_copy():
    plan = pt.plan(*autoencoder(), FAST, private="labels")
    assert plan.stages[2].nodes == ("3", "4", "loss")
    assert "add --private input" in " ".join(plan.notes)


@pytest.mark.parametrize("scores", [1, 2])
@pytest.mark.parametrize("linear_layers", [1, 2])
def test_the_gradient_that_crosses_is_not_a_binary_label_times_one_vector(scores, linear_layers):
    torch.manual_seed(0)
    layers = [nn.Linear(6, 9), nn.Linear(9, 9), nn.ReLU()]
    layers += [nn.Linear(9, 9) for _ in range(linear_layers - 1)]
    model, x = nn.Sequential(*layers, nn.Linear(9, scores)), torch.randn(16, 6)
    labels = F.one_hot(torch.randint(2, (16,)))[:, :scores].float()
    loss = F.cross_entropy if scores == 2 else F.binary_cross_entropy_with_logits
    plan = pt.plan(*trained(model, x, labels, loss), FAST, private="labels")
    first = int(plan.stages[2].nodes[0])
    hidden = model[:first](x)
    (gradient,) = torch.autograd.grad(loss(model[first:](hidden), labels), hidden)
    assert first == 1 and torch.linalg.matrix_rank(gradient, rtol=1e-4) > 1


@pytest.mark.parametrize(
    ("finish", "loss", "are_labels"),
    [
        (lambda out, y: {"loss": F.mse_loss(out, y[:, 1:])}, None, True),
        (lambda out, y: (out - y[:, 1:]).square().sum(1), torch.mean, True),
        (lambda out, y: (out, y[:, 1:]), lambda pair: F.mse_loss(*pair), True),
        (lambda out, y: out, None, False),
    ],
)
def test_labels_are_private_under_any_name(finish, loss, are_labels):
    def forward(self, x, y):
        return finish(self.c(self.b(self.a(x) + self.d(y))), y)

    model = with_forward(forward, d=nn.Linear(7, 6))
    args = (torch.randn(4, 6), torch.randn(4, 7))
    graph = pt.profile(model, args, mode="training", loss=loss, repeats=1, warmup=0).graph
    plan = pt.plan(*slow_and_fast(graph, "training"), FAST, private="labels")
    assert set(sent(plan)) == ({"x", "d"} if are_labels else {"x", "y"})
    assert ("in their place: y" in " ".join(plan.notes)) == are_labels


def stores_its_input(self, x):
    self.last = x
    return self.c(self.b(self.a(x)))


def returns_its_input(self, x):
    return self.c(self.b(self.a(x))), x


def reads_its_last_input(self, x):
    before, self.last = self.last, x
    return self.c(self.b(self.a(x) + before))


@pytest.mark.filterwarnings("ignore:The cut after")
@pytest.mark.parametrize("forward", [stores_its_input, returns_its_input, reads_its_last_input])
def test_the_head_hands_on_no_private_input_that_the_model_keeps_or_returns(forward):
    x = torch.randn(4, 6)
    model, whole = (with_forward(forward, last=torch.zeros(4, 6)).eval() for _ in range(2))
    whole.load_state_dict(model.state_dict())
    here = pt.profile(model, x, mode="inference", device="cpu", repeats=1, warmup=0)
    head, tail = pt.split(model, x, at=pt.plan(here, here, FAST, at="b", private=["input"]))
    for _ in range(2):
        crossing = head(x)
        assert not any(torch.equal(tensor, x) for tensor in crossing)
        torch.testing.assert_close(tail(*crossing), whole(x))


def test_a_product_that_adds_nothing_up_does_not_mix():
    model = with_forward(lambda self, x: self.a(x[..., None] @ self.row), row=torch.randn(1, 6))
    graph = pt.trace(model, torch.randn(4, 6))
    assert {node.name: node.mixes for node in graph.nodes}["matmul"] is False


class ResidualConvolution(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return x + super()._conv_forward(x, weight, bias)


@pytest.mark.parametrize(
    "scale",
    [
        lambda self, x: x @ torch.diag(self.a.bias),
        lambda self, x: F.linear(x, self.a.weight * torch.eye(6)),
        lambda self, x: torch.tensordot(x, self.a.bias, 0),
        lambda self, x: torch.einsum("...k,kj->...j", x[..., None], self.a.weight[:1]),
        lambda self, x: self.residual(x),
    ],
)
def test_a_learned_layer_that_only_scales_or_adds_to_its_input_does_not_mix(scale):
    model = with_forward(
        lambda self, x: self.c(self.b(scale(self, x))), residual=ResidualConvolution(4, 4, 1)
    )
    graph = pt.trace(model, torch.randn(4, 6))
    assert graph.nodes[private_nodes(graph, "input")[-1]].name == "b"


IMAGE = "4x3x32x32 float32"


@pytest.mark.parametrize(
    ("source", "labels", "loss", "crosses"),
    [
        (IMAGE, "4 int64", "loss", True),
        (IMAGE, "4x1000 float32", "loss", True),
        (IMAGE, "4x4 float32", "MSELoss", True),
        (IMAGE, "4x136 float32", "MSELoss", True),
        (IMAGE, "4x100 float32", "cross_entropy", True),
        ("4x32 int64", "4 int64", "loss", True),
        ("32x4 int64", "4 int64", "loss", True),
        ("4x32 int64", "4x100 float32", "CrossEntropyLoss", True),
        ("4x4 float32", "4x3 float32", "cross_entropy", True),
        ("4 int64", "4 float32", "MSELoss", True),
        ("3x112x92 float32", "1 float32", "loss", True),
        (IMAGE, "4x3x64x64 float32", "MSELoss", False),
        (IMAGE, "4x3x4x4 float32", "MSELoss", False),
        (IMAGE, "4x192 float32", "MSELoss", False),
        ("4x3x48x64 float32", "4x48 float32", "MSELoss", False),
        (IMAGE, "4x1024 float32", "binary_cross_entropy", False),
        (IMAGE, "4x32x32 int64", "cross_entropy", False),
        (IMAGE, "12288 int64", "cross_entropy", False),
        ("4x3x32x32 uint8", IMAGE, "MSELoss", False),
        ("4x32 int64", "4x31 int64", "cross_entropy", False),
        ("4x32 int64", "124 int64", "cross_entropy", False),
        ("32x4 int64", "31x4 int64", "cross_entropy", False),
        ("4x512 int64", "4x20 int64", "cross_entropy", False),
        ("1x32 int32", "32 int64", "cross_entropy", False),
        ("1x32 int64", "32x500 float32", "cross_entropy", False),
        ("4x96x7 float32", "4x95 float32", "MSELoss", False),
    ],
)
def test_labels_cross_only_if_they_are_clearly_a_summary(source, labels, loss, crosses):
    def tensor(name, text):
        shape, dtype = text.split()
        return Tensor(name, 4, shape=tuple(map(int, shape.split("x"))), dtype=dtype)

    nodes = (Node("loss", loss, "", (0, 1), (), 0),)
    graph = Graph(nodes, (tensor("x", source), tensor("labels", labels)))
    assert labels_like(graph, "input") == ([] if crosses else ["labels"])


def holding(layer, weight):
    layer.weight.data = weight.reshape(layer.weight.shape).clone()
    return layer


class Product(nn.Module):
    def __init__(self, function, weight):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(weight.clone())

    def forward(self, x):
        return self.function(x, self.weight)


WEIGHED = {
    "Linear": lambda w: holding(nn.Linear(12, 12), w),
    "Conv1d": lambda w: holding(nn.Conv1d(12, 12, 1), w),
    "ConvTranspose1d": lambda w: holding(nn.ConvTranspose1d(12, 12, 1), w.T),
    "linear": lambda w: Product(F.linear, w),
    "conv1d": lambda w: Product(F.conv1d, w[..., None]),
    "conv_transpose1d": lambda w: Product(F.conv_transpose1d, w.T[..., None]),
    "matmul": lambda w: Product(torch.matmul, w.T),
    "einsum": lambda w: Product(lambda x, own: torch.einsum("bci,oi->bco", x, own), w),
}


def mixes(layer, mode):
    model = nn.Sequential(layer, nn.PReLU())
    profile = pt.profile(model, torch.randn(2, 12, 12), mode=mode, repeats=1, warmup=0)
    return profile.graph.nodes[0].mixes


@pytest.mark.parametrize("kind", WEIGHED)
def test_a_fixed_weight_that_hands_a_value_on_alone_does_not_mix(kind):
    make, permutation, one_row = WEIGHED[kind], torch.eye(12).roll(1, 0), torch.rand(12, 12) + 1
    one_row[7, :-1] = 0
    for weight in (permutation, one_row):
        assert not mixes(make(weight), "inference")
        assert not mixes(make(weight).requires_grad_(False), "training")
    for weight in (torch.zeros(12, 12), torch.rand(12, 12) + 1):
        assert mixes(make(weight), "inference")
    # Training would change these values, and must not change the graph.
    assert mixes(make(permutation), "training")


def test_a_depthwise_upsampler_does_not_mix():
    assert not mixes(nn.ConvTranspose1d(12, 12, 2, stride=2, groups=12), "training")
    upsample = Product(lambda x, w: F.conv_transpose1d(x, w, groups=12), torch.ones(12, 1, 2))
    assert not mixes(upsample, "training")
