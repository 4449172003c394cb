import copy
import io
import random
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner.execution.halves.api import split_programs
from partitioner.tracing.api import trace_program
from tests.splitting import assert_same_step, split_quietly
from tests.tracing.awkward import KEPT_WHOLE, MODELS, padded_encoder, with_forward


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def batch(size=4):
    return (torch.randn(size, 6),)


def names(graph):
    return [node.name for node in graph.nodes]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_every_named_cut_is_the_model_in_both_modes_at_any_batch(name, training):
    model = MODELS[name]().train(training)
    graph = pt.trace(model, batch())
    assert len(graph.nodes) >= 3
    for at in ["input", *names(graph)]:
        halves = split_quietly(model.train(training), batch(), at=at)
        for size in (4, 2, 7):
            assert_same_step(model, halves, batch(size))
        for half in halves:
            half.train(not training)
        assert_same_step(model.train(not training), halves, batch(3))


@pytest.mark.parametrize("name", MODELS)
def test_any_valid_cut_in_three_is_the_model(name):
    """The planner also picks cuts that follow no order of execution."""
    model, rng = MODELS[name]().eval(), random.Random(0)
    program = trace_program(model, batch())
    nodes = range(len(program.graph.nodes))
    for _ in range(12):
        head = program.graph.closure(rng.sample(nodes, 1))
        both = program.graph.closure([*head, *rng.sample(nodes, 2)])
        stages = [sorted(head), sorted(both - head), sorted(set(nodes) - both)]
        assert_same_step(model, split_programs([program], stages, "input"), batch(5))


@pytest.mark.parametrize("name", KEPT_WHOLE)
def test_what_cannot_be_cut_stays_whole_and_says_where(name):
    model = MODELS[name]()
    graph = pt.trace(model, batch())
    assert names(graph) == ["0", "1", "2"]
    assert "1 stays whole" in graph.notes[0]
    with pytest.raises(pt.PartitionerError, match="inside '1', which stays whole"):
        pt.split(model, batch(), at="1.a")


def test_sizes_and_gradients_in_the_graph():
    graph = pt.trace(MODELS["frozen_prefix"](), batch())
    found = [(t.name, t.size_bytes, t.needs_gradient) for t in graph.tensors]
    assert found == [("x", 96, False), ("frozen", 96, False), ("a", 96, True), ("b", 96, True)]
    assert [node.parameter_bytes for node in graph.nodes] == [168] * 3


def test_a_module_called_twice_has_two_nodes_and_its_weights_count_once():
    model = MODELS["calls_twice"]()
    graph = pt.trace(model, batch())
    assert names(graph) == ["a", "b", "a#2", "b#2", "c"]
    assert [node.parameter_bytes for node in graph.nodes] == [168, 168, 0, 0, 168]
    with pytest.warns(UserWarning, match="grew to take in b, a#2, b#2: a and a#2 share"):
        head, _ = pt.split(model, batch(), at="a")
    assert set(head.state_dict()) == {"a.weight", "a.bias", "b.weight", "b.bias"}
    head, _ = pt.split(model.eval(), batch(), at="a")
    assert set(head.state_dict()) == {"a.weight", "a.bias"}


def test_keyword_dict_and_integer_inputs():
    def forward(self, batch, repeats, *, mask=None):
        y = self.embedding(batch["ids"]).mean(1) + batch["x"]
        for _ in range(repeats):
            y = self.a(y)
        return {"y": self.b(y) * mask}

    def call(size, length):
        given = {"ids": torch.randint(9, (size, length)), "x": torch.randn(size, 6)}
        return (given, 2), {"mask": torch.rand(size, 1) > 0.5}

    model = with_forward(forward, embedding=nn.Embedding(9, 6)).eval()
    graph = pt.trace(model, *call(4, 3))
    assert [tensor.name for tensor in graph.inputs] == ["batch.ids", "batch.x", "mask"]
    head, tail = pt.split(model, *call(4, 3), at="a")
    (given, _), kwargs = call(2, 5)
    assert_same_step(
        model, (head, tail), (), {"batch": dict(reversed(given.items())), "repeats": 2} | kwargs
    )
    assert_same_step(model, (head, tail), (given, 3), kwargs)
    with pytest.raises(pt.PartitionerError, match=r"repeats=\d, and this call gives 4"):
        copy.deepcopy(head)(given, 4, **kwargs)
    with pytest.raises(pt.PartitionerError, match=r"tensor as mask.*rejects its input"):
        head(given, 2)


@pytest.mark.parametrize("name", ["fills_a_buffer", "uses_sizes", "in_place", "transformer"])
def test_halves_follow_to(name):
    model = MODELS[name]().eval()
    for at in names(pt.trace(model, batch())):
        head, tail = split_quietly(copy.deepcopy(model), batch(), at=at)
        x = batch()[0].double()
        assert_close(tail.double()(*head.double()(x)), copy.deepcopy(model).double()(x))
        if name != "uses_sizes":
            assert tail.to("meta")(*head.to("meta")(x.to("meta"))).is_meta


def test_halves_follow_the_mode_of_the_model_they_share_layers_with():
    model = MODELS["reads_its_mode"]()
    halves = pt.split(model, batch(), at="dropout")
    assert_same_step(model.eval(), halves, batch())


def test_halves_can_be_copied_and_saved():
    model, (x,) = MODELS["in_place"]().eval(), batch()
    head, tail = pt.split(model, (x,), at="norm")
    torch.save(head, file := io.BytesIO())
    head, tail = torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(tail)
    expected = model(x)
    nn.init.zeros_(model.c.weight)
    assert_close(tail(*head(x)), expected)


def test_a_small_view_crosses_small_and_is_not_overwritten():
    model = with_forward(lambda self, x: self.b(self.a(x.repeat(50, 1))[:1].relu_()))
    nn.init.constant_(model.a.bias, -9.0)
    head, tail = pt.split(model, batch(), at="getitem")
    (crossing,) = head(*batch())
    before = crossing.clone()
    assert (before < 0).any(), "the ReLU would change nothing"
    tail(crossing)
    assert crossing.untyped_storage().nbytes() == 24
    assert_close(crossing, before)


def compiled(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.compile(model, backend="eager")


@pytest.mark.parametrize("wrap", [nn.DataParallel, compiled])
def test_wrappers_keep_their_keys_and_leave_names_alone(wrap):
    inner = MODELS["skips"]()
    model = wrap(inner).cpu()  # DataParallel moves its module to a lone GPU.
    assert names(pt.trace(model, batch())) == names(pt.trace(inner, batch()))
    assert_same_step(inner, split_quietly(model, batch(), at="b"), batch(3))


def test_a_choice_in_the_model_itself_is_checked_at_each_call():
    model = with_forward(lambda self, x: self.c(self.a(x) if x.sum() > 0 else self.b(x)))
    x = torch.ones(4, 6)
    assert "test_split.py" in pt.trace(model, (x,)).notes[0]
    head, tail = pt.split(model, (x,), at="a")
    assert_close(tail(*head(2 * x)), model(2 * x))
    with pytest.raises(pt.PartitionerError, match=r"depends on a value at test_split.py:\d+"):
        copy.deepcopy(head)(-x)
    for sign in (-1, 1, -1):
        assert_same_step(model, (head, tail), (sign * x,))


def test_a_helper_method_without_weights_stays_whole_on_its_own():
    def keep_positive(self, y):
        kept = y[y > 0]
        return kept[:5] if len(kept) > 5 else kept

    model = with_forward(lambda self, x: self.keep_positive(self.b(self.a(x))))
    type(model).keep_positive = keep_positive
    assert names(pt.trace(model, batch())) == ["a", "b", "keep_positive"]
    halves = pt.split(model, batch(), at="a")
    for size in (1, 9):
        assert_same_step(model, halves, batch(size))


def test_sizes_that_a_whole_module_returns_follow_the_input():
    class Flat(nn.Module):
        def forward(self, x):
            return x.flatten(), x.shape[0]

    def forward(self, x):
        flat, rows = self.flat(self.a(x))
        return self.b(flat.exp().view(rows, -1))

    model = with_forward(forward, flat=Flat())
    assert_same_step(model, pt.split(model, batch(), at="exp"), batch(7))


def test_a_shape_that_changes_the_path_is_followed_but_not_by_a_copy():
    model = with_forward(lambda self, x: self.c(self.a(x) if x.shape[0] % 2 else self.b(x)))
    head, tail = pt.split(model, batch(4), at="b")
    assert_same_step(model, (head, tail), batch(6))
    with pytest.raises(pt.PartitionerError, match=r"depends on a shape at test_split.py:\d+"):
        copy.deepcopy(head)(*batch(3))
    assert_same_step(model, (head, tail), batch(3))


def test_a_model_whose_state_never_settles_stays_whole():
    def forward(self, x):
        self.calls.append(None)
        return self.b(self.a(x)) * len(self.calls)

    model, (x,) = with_forward(forward, calls=[]), batch()
    assert names(pt.trace(model, (x,))) == ["model"]
    head, tail = pt.split(model, (x,), at="model")
    assert_close(2 * tail(*head(x)), tail(*head(x)))
    with pytest.raises(
        pt.PartitionerError, match=r"stays whole: its state \(calls\) has another form"
    ):
        pt.split(model, (x,), at="a")


@pytest.mark.parametrize("at", ["input", "a", "b", "c"])
def test_results_that_the_model_leaves_on_itself_are_there_after_the_halves(at):
    model, (x,) = MODELS["leaves_results_on_itself"](), batch(3)
    head, tail = pt.split(model, batch(), at=at)
    assert model.penalty == 0
    tail(*head(x))
    found = (model.penalty, model.features)
    model(x)
    assert found[0].requires_grad
    assert_close(found, (model.penalty, model.features))


def test_weights_that_a_change_of_mode_writes_come_back_as_they_were():
    model, args = MODELS["merges_in_eval_mode"](), batch()
    before = copy.deepcopy(model.state_dict())
    halves = pt.split(model, args, at="a")
    pt.profile(model, args, mode="inference", device="cpu", repeats=1, warmup=0)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    head, tail = copy.deepcopy(halves)
    assert_close(tail(*head(*args)), model(*args))


def test_halves_refuse_a_train_method_that_they_cannot_repeat():
    def train(self, mode=True):
        self.a.requires_grad_(False)
        return nn.Module.train(self, mode)

    type(model := MODELS["skips"]()).train = train
    with pytest.raises(pt.PartitionerError, match=r"own train\(\) changes a.weight"):
        pt.split(model, batch(), at="a")[0].train()
    assert not pt.split(model.train(), batch(), at="a")[0].eval().training


def test_a_model_that_changes_a_mode_for_its_next_call_stays_whole():
    def forward(self, x):
        h = self.norm(self.a(x))
        self.norm.eval()
        return self.b(h)

    assert names(pt.trace(with_forward(forward, norm=nn.BatchNorm1d(6)), batch())) == ["model"]


def test_a_model_that_sets_a_layers_attribute_stays_whole():
    def forward(self, x):
        self.drop.p = 0.0
        return self.b(self.drop(self.a(x)))

    graph = pt.trace(with_forward(forward, drop=nn.Dropout()), batch())
    assert names(graph) == ["model"]


def test_a_private_input_stays_on_the_device_in_the_other_mode_too():
    def forward(self, x):
        h = self.c(self.b(self.a(x)))
        return h if self.training else h + x

    model, (x,) = with_forward(forward), batch()
    here = pt.profile(model, x, device="cpu", repeats=1, warmup=0)
    head, tail = pt.split(model, x, at=pt.plan(here, here, "wifi", private="x", at="a"))
    assert_close(tail(*head(x)), model(x))
    with pytest.raises(pt.PartitionerError, match="no such cut"):
        head.eval()(x)


def test_halves_share_no_weights_for_the_sake_of_the_other_mode():
    model, (x,) = padded_encoder(), batch()
    head, tail = pt.split(model, x, at="encoder.layers.0")
    assert not set(head.parameters()) & set(tail.parameters())
    with pytest.raises(pt.PartitionerError, match=r"no such cut.*enable_nested_tensor"):
        head.eval()(x)


def test_a_tensor_that_leaks_out_of_a_module_keeps_both_ends_together():
    class Leaky(nn.Module):
        def forward(self, x):
            self.penalty = x.square().mean()
            return x + 1

    block = with_forward(lambda self, x: self.a(self.leaky(x)) + self.leaky.penalty, leaky=Leaky())
    model = nn.Sequential(nn.Linear(6, 6), block, nn.Linear(6, 6))
    assert names(pt.trace(model, batch())) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("at", "message"),
    [("bb", "Did you mean 'b'"), (3, "Give a plan"), (["c", "a"], "not in the order")],
)
def test_bad_cuts(at, message):
    with pytest.raises(pt.PartitionerError, match=message):
        pt.split(MODELS["skips"](), batch(), at=at)


def test_a_rejected_input_is_named():
    with pytest.raises(pt.PartitionerError, match=r"rejects its input \(x 4x5\): RuntimeError"):
        pt.trace(MODELS["skips"](), (torch.randn(4, 5),))
