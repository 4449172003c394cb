"""State that a model keeps, arguments that it writes to, and paths that it changes."""

import copy
import io
import threading
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from tests import patterns
from tests.splitting import assert_same_step, over_wire
from tests.tracing.awkward import with_forward

X = torch.linspace(-1, 1, 24).view(4, 6)
QUICK = {"device": "cpu", "repeats": 1, "warmup": 0}
pytestmark = pytest.mark.filterwarnings("ignore:The cut after")


def names(graph):
    return [node.name for node in graph.nodes]


def twins(build):
    model = build()
    return model, copy.deepcopy(model)


def stream():
    def forward(self, x):
        self.hidden = self.cell(self.a(x), self.hidden).detach()
        return self.b(self.hidden)

    return with_forward(forward, cell=nn.GRUCell(6, 6), hidden=None).eval()


def test_the_graph_says_where_each_kind_of_state_lives():
    links = [("hidden_state", "model"), ("writes_an_argument", "leaf"), ("growing_cache", "leaf")]
    graph = pt.trace(patterns.build(links), (X, patterns.new_notes()))
    found = {state.name: (state.kind, state.size_bytes) for state in graph.states}
    assert found["self.hidden"] == ("attribute", 24)
    assert found["notes"] == ("argument", 48)
    assert found["parts.growing_cache"] == ("resident", 24)
    assert found["layers.0.1"] == ("resident", 56)


def test_a_plan_pays_for_state_in_both_directions():
    here = pt.profile(stream(), X, mode="inference", **QUICK)
    plan = pt.plan(here, here, "4g", at="a")
    assert (plan.up_bytes, plan.down_bytes) == (2 * X.nbytes, 2 * X.nbytes)


def test_a_model_that_has_run_before_has_the_same_graph():
    model = patterns.build([("cache_filled_once", "model"), ("hidden_state", "block")]).eval()
    fresh = pt.trace(model, (X, patterns.new_notes()))
    model(X, patterns.new_notes())
    used = pt.trace(model, (X, patterns.new_notes()))
    assert (used.nodes, used.tensors) == (fresh.nodes, fresh.tensors)


def test_halves_of_a_stateful_model_can_be_saved_together_and_refuse_to_work_apart():
    model, whole = twins(stream)
    halves = pt.split(model, X, at="a")
    head, tail = copy.deepcopy(halves)
    for _ in range(3):
        assert_close(tail(*head(X)), whole(X))
    assert model.hidden is None
    with pytest.raises(pt.PartitionerError, match=r"use pt\.Server"):
        copy.deepcopy(tail)(*head(X))


def test_calls_that_overlap_cannot_share_state():
    head, tail = pt.split(stream(), X, at="a")
    first, second = head(X), head(X)
    tail(*first)
    with pytest.raises(pt.PartitionerError, match="hidden has changed since the first half"):
        tail(*second)


def test_calls_that_overlap_each_reach_their_own_arguments():
    def forward(self, x, out):
        out["y"] = self.b(self.a(x))
        return out

    head, tail = pt.split(model := with_forward(forward), (X, {}), at="a")
    outs = [{}, {}]
    sent = [head(X * k, out) for k, out in enumerate(outs)]
    assert tail(*sent[1]) is outs[1] and tail(*sent[0]) is outs[0]
    assert_close(outs, [model(X * k, {}) for k in range(2)])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("start", ["empty", "filled"])
def test_a_language_model_decodes_with_its_own_cache(start):
    # Earlier versions make the mask for several new tokens with vmap, which stays whole.
    hf = pytest.importorskip("transformers", minversion="5")
    torch.manual_seed(0)
    config = hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=30, initializer_range=0.5)
    model, ids = hf.GPT2LMHeadModel(config).eval(), torch.randint(30, (1, 8))

    def call(start, stop, cache):
        return {"input_ids": ids[:, start:stop], "past_key_values": cache, "use_cache": True}

    with torch.no_grad():
        example = call(0, 3, hf.DynamicCache())
        if start == "filled":
            example = call(3, 4, model(**example).past_key_values)
        length = example["past_key_values"].get_seq_length()
        head, tail = pt.split(model, (), example, at="transformer.h.0")
        assert example["past_key_values"].get_seq_length() == length
        cache, plain = hf.DynamicCache(), hf.DynamicCache()
        for span in [(0, 3), (3, 4), (4, 5), (5, 8)]:
            found = tail(*over_wire(head(**call(*span, cache))))
            assert found.past_key_values is cache
            assert_close(found.logits, model(**call(*span, plain)).logits)


def test_tracing_leaves_a_configuration_that_the_model_fills_in_as_it_was():
    hf = pytest.importorskip("transformers")
    config = hf.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=9)
    model = hf.BertForSequenceClassification(config).eval()
    batch = {"input_ids": torch.randint(9, (2, 5)), "labels": torch.tensor([0, 1])}
    graph = pt.trace(model, (), batch)
    assert config.problem_type is None and len(graph.nodes) > 10
    assert pt.trace(model, (), batch) == graph
    head, tail = pt.split(model, (), batch, at="bert.embeddings")
    found = tail(*head(**batch))
    assert config.problem_type == "single_label_classification"
    assert_close(found.loss, model(**batch).loss)


def test_a_model_with_accelerates_hooks_traces_alike_twice():
    accelerate = pytest.importorskip("accelerate")
    layers = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    model = accelerate.dispatch_model(layers, dict.fromkeys("012", "cpu"), force_hooks=True)
    graph = pt.trace(model, X)
    assert len(graph.nodes) > 3 and pt.trace(model, X) == graph
    assert_same_step(model, pt.split(model, X, at="1"), (X,))


def test_a_buffer_that_is_written_with_gradients_on_stays_a_plain_buffer():
    def forward(self, x):
        self.memory[:] = self.a(x)
        return self.b(self.memory)

    model = with_forward(forward)
    model.register_buffer("memory", torch.zeros(4, 6))
    pt.trace(model, X)
    assert model.memory.grad_fn is None and not model.memory.any()
    model(X)
    used = model.memory.clone()
    pt.trace(model, 2 * X)
    assert_close(model.memory, used)


def test_layers_that_share_a_list_can_be_cut_between():
    def push(self, x):
        self.stack.append(x)
        return x

    stack = []
    ends = [with_forward(f, stack=stack) for f in (push, lambda self, x: x + self.stack.pop())]
    model = nn.Sequential(nn.Linear(6, 6), ends[0], nn.Linear(6, 6), ends[1])
    assert names(pt.trace(model, X)) == ["0", "2", "3.add"]
    assert_same_step(model, pt.split(model, X, at="2"), (X,))
    assert stack == []


def test_auxiliary_losses_of_blocks_leave_the_model_cuttable():
    def block(self, x):
        self.aux = self.a(x).square().mean()
        return self.b(x)

    def forward(self, x):
        return self.blocks(x), sum(own.aux for own in self.blocks)

    model = with_forward(forward, blocks=nn.Sequential(with_forward(block), with_forward(block)))
    for at in names(pt.trace(model, X)):
        assert_same_step(model, pt.split(model, X, at=at), (X,))
    assert len(pt.trace(model, X).nodes) > 6


def test_features_that_a_hook_collects_leave_the_model_cuttable():
    def forward(self, x):
        return self.c(self.b(self.a(x))) + self.features["a"]

    model = with_forward(forward, features={})
    model.a.register_forward_hook(lambda module, args, out: model.features.update(a=out))
    assert_same_step(model, pt.split(model, X, at="b"), (X,))


def test_hooks_that_log_activations_tie_no_layers_together():
    model, by_name, in_order = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3))), {}, []

    def hook_for(name):
        def hook(module, args, output):
            by_name[name] = output.detach()
            in_order.append(name)

        return hook

    for name, layer in model.named_children():
        layer.register_forward_hook(hook_for(name))
    assert len(pt.trace(model, X).cut_points) == 3
    head, tail = pt.split(model, X, at="0")
    assert (by_name, in_order) == ({}, [])
    assert_close(tail(*head(X[:3])), by_name["2"])
    assert in_order == ["0", "1", "2"]


def test_modules_that_share_a_counter_stay_together():
    def tick(self, x):
        self.clock.now += 1
        return self.a(x) * self.clock.now

    def build():
        torch.manual_seed(0)
        clock = SimpleNamespace(now=0)
        return nn.Sequential(
            with_forward(tick, clock=clock), with_forward(tick, clock=clock)
        ).eval()

    assert [point.added for point in pt.trace(build(), X).cut_points] == [(0, 1)]


@pytest.mark.parametrize(
    "use",
    [
        lambda h: h / h.abs().max().item(),
        lambda h: h * (float(h.detach().sum()) ** 2 + 1),
        lambda h: h.repeat(1, 2)[:, int(h.argmax()) % 6 :][:, :6],
        lambda h: h.sin() if h.sum().item() > 0 else h,
    ],
)
def test_a_number_that_is_read_into_python_is_carried(use):
    torch.manual_seed(0)
    model = with_forward(lambda self, x: self.b(use(self.a(x))))
    graph = pt.trace(model, X)
    assert "item" in names(graph)
    for at in names(graph):
        halves = pt.split(model, X, at=at)
        for x in (X, X + 3, X - 3, X + 3):
            assert_same_step(model, halves, (x,))


def test_a_number_that_decides_a_loop_keeps_the_model_whole():
    def forward(self, x):
        for _ in range(x.argmax().item() % 3):
            x = self.a(x)
        return self.b(x)

    assert names(pt.trace(with_forward(forward), X)) == ["model"]


def test_a_number_that_a_whole_model_returns_is_never_stale():
    model = with_forward(lambda self, x: (self.a(x), x.tolist()[0][0]))
    head, tail = pt.split(model, X, at="input")
    with pytest.raises(pt.PartitionerError, match="Only tensors can change"):
        tail(*head(X + 1))


def test_a_path_that_turns_after_a_batch_norm_updates_it_once():
    def forward(self, x):
        h = nn.functional.dropout(self.norm(self.a(x)), 0.5)
        return self.c(h.sin() if h[1:].shape[0] % 2 else h) * (2 if h[0, 0] > h[0, 1] else 3)

    model = with_forward(forward, norm=nn.BatchNorm1d(6))
    generator = torch.Generator().manual_seed(0)
    for at in names(pt.trace(model, X)):
        halves = pt.split(model, X, at=at)
        for size in (4, 5, 4, 5, 6, 4):
            assert_same_step(model, halves, (torch.randn(size, 6, generator=generator),))


def test_einops_leaves_sizes_symbolic_and_its_cache_clean():
    einops = pytest.importorskip("einops")
    model = with_forward(lambda s, x: s.b(einops.rearrange(s.a(x), "(b k) d -> k b d", k=2)))
    head, tail = copy.deepcopy(pt.split(model, X, at="a"))
    for x in (X, X.repeat(3, 1)):
        assert_close(tail(*head(x)), model(x))


def test_a_model_that_uses_a_size_as_a_key_is_followed():
    model = with_forward(lambda self, x: self.b(self.a(x) * {6: 2.0}[x.shape[1]]))
    assert_same_step(model, copy.copy(pt.split(model, X, at="a")), (X[:3],))


def test_an_argument_that_points_back_to_itself():
    def data(x):
        whole = SimpleNamespace()
        whole.store = SimpleNamespace(parent=whole, x=x)
        return whole

    class Reader(nn.Module):
        def forward(self, data):
            return data.store.parent.store.x.exp()

    model = with_forward(lambda self, data: self.a(self.reader(data)), reader=Reader())
    head, tail = pt.split(model, (data(X),), at="input")
    assert_close(tail(*head(data(2 * X))), model(data(2 * X)))


def test_the_order_of_a_dict_is_followed():
    model = with_forward(lambda self, parts: self.a(torch.cat(list(parts.values()))))
    head, tail = pt.split(model, ({"p": X, "q": -X},), at="cat")
    assert_close(tail(*head({"q": -X, "p": X})), model({"q": -X, "p": X}))


def test_a_model_that_differentiates_by_its_input():
    def forward(self, x):
        u = self.b(self.a(x).tanh())
        return u, torch.autograd.grad(u.sum(), x, create_graph=True)[0]

    model, x = with_forward(forward), X.clone().requires_grad_()
    assert pt.profile(model, x, device="cpu", repeats=2, warmup=0).total_s > 0
    head, tail = pt.split(model, x, at="input")
    assert_close(tail(*head(x)), model(x))


def test_a_whole_model_that_changes_its_argument_is_refused():
    def forward(self, x, seen):
        seen.append(x.tolist())
        return self.a(x)

    with pytest.raises(pt.PartitionerError, match="changes its argument seen"):
        pt.split(with_forward(forward), (X, []), at="input")


def test_the_extra_state_of_a_container_is_saved_and_loaded_with_the_halves():
    def build():
        model = with_forward(lambda self, x: self.b(self.a(x) * self.scale), scale=1.0)
        type(model).get_extra_state = lambda self: self.scale
        type(model).set_extra_state = lambda self, scale: setattr(self, "scale", scale)
        return model

    saved, loaded = build(), build()
    saved.scale = 3.0
    head, tail = pt.split(loaded, X, at="a")
    for half, source in zip((head, tail), pt.split(saved, X, at="a"), strict=True):
        half.load_state_dict(source.state_dict())
    assert_close(tail(*head(X)), saved(X))


def test_a_logger_of_the_models_is_left_alone():
    class Writer:
        def __init__(self):
            self.file, self.lock, self.lines = io.StringIO(), threading.Lock(), 0

        def write(self):
            self.lines += 1

    model = with_forward(lambda self, x: self.writer.write() or self.b(self.a(x)), writer=Writer())
    assert names(pt.trace(model, X)) == ["a", "b"]


@pytest.mark.filterwarnings("ignore")
def test_packed_weights_count():
    layers = nn.Sequential(nn.Linear(6, 10), nn.LSTM(10, 4))
    model = torch.ao.quantization.quantize_dynamic(layers, {nn.Linear, nn.LSTM})
    sizes = [node.parameter_bytes for node in pt.trace(model.eval(), X[None]).nodes]
    assert sizes == [6 * 10 + 4 * 10, 16 * (10 + 4) + 2 * 4 * 16]


def test_a_plan_that_knew_less_cannot_let_a_private_input_out():
    model = nn.Sequential(nn.PReLU(), nn.Linear(6, 6)).eval()
    here = pt.profile(model, X, mode="inference", **QUICK)
    plan = pt.plan(here, here, "wifi", at="0")
    plan = replace(plan, options=replace(plan.options, private=("input",)))
    with pytest.raises(pt.PartitionerError, match="lets the private input leave"):
        pt.split(model, X, at=plan)


class Leaf(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.weight, self.use = nn.Parameter(torch.randn(6, 6)), use

    def forward(self, x):
        return self.use(x, self.weight)


@pytest.mark.parametrize(
    ("use", "mixes"),
    [
        (lambda x, w: (x @ w.T).relu(), True),
        (lambda x, w: torch.einsum("bi,io->bo", x, w), True),
        (lambda x, w: torch.addmm(w[0], x, w), True),
        (lambda x, w: torch.cat([x, x @ w], 1)[:, :6], False),
        (lambda x, w: x + x @ w, False),
        (lambda x, w: torch.addmm(x, x, w), False),
        (lambda x, w: torch.einsum("bi,i->bi", x, w[0]), False),
        (lambda x, w: x.type_as(w) * w[0], False),
        (lambda x, w: torch.from_numpy(x.detach().numpy()) + x @ w, False),
    ],
)
@pytest.mark.parametrize("as_leaf", [True, False])
def test_privacy_ends_only_where_nothing_holds_the_input(use, mixes, as_leaf):
    first = Leaf(use)
    if not as_leaf:
        first.unused = nn.Identity()
    model = nn.Sequential(first, nn.Linear(6, 6), nn.Linear(6, 6))
    here = pt.profile(model, X, mode="inference", **QUICK)
    plans = pt.plan_all(here, here, "wifi", private="input")
    assert any("1" not in plan.device_nodes for plan in plans if not plan.violations) == mixes
