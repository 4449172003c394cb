"""State, changes and other paths, when the tail runs on a server."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner.execution.messages import encode
from partitioner.runtime.protocol import Entry, Put
from tests import patterns
from tests.tracing.awkward import with_forward

X = torch.linspace(-2, 2, 24).view(4, 6).sin()
Y = torch.tensor([0, 1, 2, 5])
pytestmark = pytest.mark.filterwarnings("ignore:The cut after")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def seeded(build):
    torch.manual_seed(0)
    return build()


@contextmanager
def served(build, args=(X,), kwargs=None, *, at, on_server=None, **options):
    """The remote model, the client's own, and an unsplit one."""
    model = seeded(build)
    with (
        pt.Server(seeded(on_server or build), args, kwargs, device="cpu", **options) as server,
        pt.connect(server.address, model, args, kwargs, at=at, **options) as remote,
    ):
        yield remote, model, seeded(build)


def step(model, *args, labels=None, loss=F.cross_entropy):
    """As the first step of the default optimizer, or any with no momentum."""
    model.zero_grad()
    (value := loss(model(*args), labels)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return value.item()


TRAINING = {"labels": Y, "loss": F.cross_entropy, "optimizer": lambda p: torch.optim.SGD(p, lr=0.1)}


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.GRUCell(6, 6), None

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden).detach()
        return self.hidden


def streaming():
    return nn.Sequential(nn.Linear(6, 6), Stream(), nn.Linear(6, 6)).eval()


def test_state_stays_on_the_server_until_it_is_looked_at():
    with served(streaming, at="0") as (remote, model, whole):
        line, calls = remote._client._line, []
        call = line.call
        line.call = lambda name, message: calls.append(name) or call(name, message)
        for _ in range(3):
            assert_close(remote(X), whole(X))
        assert calls == ["Run"] * 3
        assert_close(model[1].hidden + 0, whole[1].hidden)
        model[1].hidden = whole[1].hidden = None
        assert_close(remote(X), whole(X))
        assert calls == [*["Run"] * 3, "Fetch", "Put", "Run"]
    assert type(model[1].hidden) is torch.Tensor
    assert_close(model(X), whole(X))


def test_the_tail_starts_from_the_state_that_the_client_has():
    def warmed():
        (model := streaming())(X)
        return model

    with served(warmed, at="0", on_server=streaming) as (remote, _, whole):
        assert_close(remote(X), whole(X))


def test_state_that_a_later_call_replaced_is_never_read_stale():
    with served(streaming, at="0") as (remote, model, _):
        remote(X)
        old = model[1].hidden
        remote(X)
        with pytest.raises(pt.PartitionerError, match="no longer has it"):
            old.sum()


def test_a_restart_that_loses_state_is_an_error_and_leaves_the_model_usable():
    first, model = pt.Server(seeded(streaming), X, device="cpu"), seeded(streaming)
    with pt.connect(first.address, model, X, at="0") as remote:
        remote(X)
        first.stop()
        with (
            pt.Server(seeded(streaming), X, device="cpu", listen=first.address),
            pytest.raises(pt.PartitionerError, match="no longer has the state"),
        ):
            remote(X)
    assert model[1].hidden is None


def test_a_restart_keeps_changed_settings_and_other_paths():
    def build():
        tail = nn.LeakyReLU(0.1)
        return with_forward(lambda s, x: s.act(s.b(s.a(x)) * (len(x) % 2 or 2)), act=tail).eval()

    first, model = pt.Server(seeded(build), X, device="cpu"), seeded(build)
    with pt.connect(first.address, model, X, at="a") as remote:
        model.act.negative_slope = 0.7
        remote(X[:3])
        first.stop()
        with pt.Server(seeded(build), X, device="cpu", listen=first.address):
            assert_close(remote(X[:3]), model(X[:3]))


def test_a_buffer_that_training_rebinds_is_fetched_and_saved():
    def build():
        return patterns.build([("rebound_buffer", "leaf")])

    notes, model, whole = patterns.new_notes(), build(), build()
    with pt.Server(build(), (X, notes), device="cpu", **TRAINING) as server:
        with pt.connect(server.address, model, (X, notes), at="first", **TRAINING) as remote:
            for _ in range(2):
                remote.step(X, notes, labels=Y), step(whole, X, notes, labels=Y)
        model.load_state_dict(saved := safetensors.torch.load_file(*server.saved), strict=False)
    assert "parts.rebound_buffer.mean" in saved
    assert_close(model.state_dict(), whole.state_dict())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_language_model_decodes_with_the_callers_cache():
    # Earlier versions make the mask for several new tokens with vmap, which stays whole.
    hf = pytest.importorskip("transformers", minversion="5")
    config = hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=30, initializer_range=0.5)
    ids = torch.arange(8)[None]

    def call(start, stop, cache):
        return {"input_ids": ids[:, start:stop], "past_key_values": cache, "use_cache": True}

    def build():
        return hf.GPT2LMHeadModel(config).eval()

    example, cache, plain = call(0, 3, hf.DynamicCache()), hf.DynamicCache(), hf.DynamicCache()
    with served(build, (), example, at="transformer.h.0") as (remote, _, whole), torch.no_grad():
        for span in [(0, 3), (3, 4), (4, 5), (5, 8)]:
            assert_close(remote(**call(*span, cache)).logits, whole(**call(*span, plain)).logits)


def test_a_model_that_computes_its_own_loss_needs_none_given():
    hf = pytest.importorskip("transformers")
    batch = {"input_ids": torch.arange(10).view(2, 5), "labels": torch.tensor([0, 1])}

    def build():
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=10, **sizes, **still))

    with served(build, (), batch, at="bert.embeddings") as (remote, _, whole):
        assert remote.step(**batch) == pytest.approx(whole(**batch).loss.item())
        assert remote.step(**batch) > 0


@pytest.mark.parametrize("at", ["input", "layer2"])
def test_a_resnet_takes_other_image_sizes(at):
    def build():
        return pt.workload("resnet18").model.eval()

    with served(build, (torch.randn(1, 3, 32, 32),), at=at) as (remote, _, whole):
        for shape in [(1, 3, 64, 64), (2, 3, 47, 33)]:
            assert_close(remote(x := torch.randn(shape)), whole(x))


@pytest.mark.parametrize("at", ["input", "a", "norm", "gt", ["a", "norm"], ["a", "b"]])
def test_a_path_that_turns_in_any_stage_trains_once(at):
    def forward(self, x):
        h = self.b(self.norm(self.a(x)))
        h = h.sin() if h[1:].shape[0] % 2 else h
        return self.c(h * 2 if h[0, 0] > h[0, 1] else h - 1)

    def build():
        return with_forward(forward, norm=nn.BatchNorm1d(6))

    generator = torch.Generator().manual_seed(0)
    with served(build, at=at, **TRAINING) as (remote, _, whole):
        for size in (4, 5, 4, 5, 6, 4, 4):
            x, y = torch.randn(size, 6, generator=generator), torch.arange(size)
            assert remote.step(x, labels=y) == pytest.approx(step(whole, x, labels=y), rel=1e-4)
        assert_close(remote.state_dict(), whole.state_dict())


def test_weights_that_only_another_path_uses_are_trained():
    def build():
        return with_forward(lambda s, x: s.b(s.a(x)) if len(x) % 2 == 0 else s.c(s.a(x)))

    with served(build, at="a", **TRAINING) as (remote, _, whole):
        for size in (4, 3, 3, 2):
            remote.step(X[:size], labels=Y[:size]), step(whole, X[:size], labels=Y[:size])
        assert_close(remote.state_dict(), whole.state_dict())


def one_layer():
    return nn.Sequential(nn.Linear(6, 6))


def test_an_input_that_needs_a_gradient_gets_it():
    with served(one_layer, at="input", **TRAINING) as (
        remote,
        _,
        whole,
    ):
        own, plain = (X.clone().requires_grad_() for _ in range(2))
        remote.step(own, labels=Y), step(whole, plain, labels=Y)
    assert_close(own.grad, plain.grad)


def test_numbers_among_the_labels_follow_each_step():
    def mixup(output, labels):
        one, other, share = labels
        return share * F.cross_entropy(output, one) + (1 - share) * F.cross_entropy(output, other)

    options = TRAINING | {"loss": mixup, "labels": (Y, Y.flip(0), 0.5)}
    with served(one_layer, at="0", **options) as (remote, _, whole):
        for labels in [(Y, Y.flip(0), share) for share in (0.9, 0.2)]:
            expected = step(whole, X, labels=labels, loss=mixup)
            assert remote.step(X, labels=labels) == pytest.approx(expected)


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = 0

    def forward(self, output, labels):
        return F.cross_entropy(output[0], labels) + (self.beta and self.beta * output[1].mean())


@pytest.mark.parametrize("at", ["a", ["a", "b"]])
def test_a_loss_that_warms_up_is_followed(at):
    def build():
        return with_forward(lambda self, x: (self.b(h := self.a(x)), h.square()))

    model, whole, loss = seeded(build), seeded(build), Annealed()
    with (
        pt.Server(seeded(build), X, device="cpu", **TRAINING | {"loss": Annealed()}) as server,
        pt.connect(server.address, model, X, at=at, **TRAINING | {"loss": loss}) as remote,
    ):
        for loss.beta in (0, 10, 2.5):
            expected = step(whole, X, labels=Y, loss=loss)
            assert remote.step(X, labels=Y) == pytest.approx(expected)
        assert_close(remote.state_dict(), whole.state_dict())


SCALE = 2.0
LOSSES = []
COUNTS = {"tail": 0}


class Leaf(nn.Module):
    def __init__(self, scale=1.0, offset=0.0, mode="sin"):
        super().__init__()
        self.config = SimpleNamespace(scale=scale, limit=100.0, names={"mode": mode})
        self.register_buffer("offset", torch.full((6,), offset), persistent=False)

    def forward(self, x):
        x = getattr(x, self.config.names["mode"])() * self.config.scale * SCALE
        return (x + self.offset).clamp(max=self.config.limit)


def with_leaf(leaf=Leaf, change=lambda model: None):
    def build():
        change(model := nn.Sequential(nn.Linear(6, 6), leaf(), nn.Linear(6, 6)).eval())
        return model

    return build


def edited(forward):
    """A class of the same name, as in an edited file."""
    return type("Leaf", (Leaf,), {"forward": forward})


def doubling_hook(model):
    model[2].register_forward_hook(lambda module, args, output: 2 * output)


def rarely_different():
    def forward(self, x):
        return x.sin() if x.max() < 1e6 else x.cos()

    return edited(forward)()


def rarely_the_same():
    def forward(self, x):
        return x.sin() if x.max() < 1e6 else x.tan()

    return edited(forward)()


@pytest.mark.parametrize(
    ("client", "server", "cause"),
    [
        (with_leaf(), with_leaf(edited(lambda self, x: x.cos())), "result of 1, on a test input"),
        (with_leaf(rarely_the_same), with_leaf(rarely_different), "code of forward"),
        (with_leaf(), with_leaf(lambda: Leaf(scale=1.5)), r"value 1\.config\.scale"),
        (with_leaf(), with_leaf(change=lambda m: setattr(m[1].config, "limit", 90.0)), "limit"),
        (with_leaf(), with_leaf(lambda: Leaf(mode="cos")), "result of 1, on a test input"),
        (with_leaf(), with_leaf(lambda: Leaf(offset=1e-6)), r"weights differ, in 1\.offset"),
        (with_leaf(), with_leaf(change=doubling_hook), "result of 2, on a test input"),
        (with_leaf(change=doubling_hook), with_leaf(), "result of 2, on a test input"),
        (with_leaf(change=lambda m: m[2].bias.register_hook(torch.neg)), with_leaf(), "hooks"),
    ],
)
def test_a_server_that_computes_something_else_is_refused(client, server, cause):
    with pytest.raises(pt.PartitionerError, match=cause), served(client, at="0", on_server=server):
        pass


@pytest.mark.filterwarnings("ignore")
def test_a_server_with_other_packed_weights_is_refused():
    def build(scale=1):
        layers = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
        layers[1].weight.data[0, 0] *= scale
        return torch.ao.quantization.quantize_dynamic(layers, {nn.Linear}).eval()

    with served(build, at="0") as (remote, _, whole):
        assert_close(remote(X), whole(X))
    with (
        pytest.raises(pt.PartitionerError, match="weights differ"),
        served(build, at="0", on_server=lambda: build(-1)),
    ):
        pass


def test_random_layers_and_a_head_of_the_clients_own_are_no_difference():
    def build():
        noise = with_forward(lambda self, x: self.a(x) + torch.randn_like(x))
        return nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Linear(6, 6), noise)

    def with_own_head():
        (model := build())[0].register_forward_hook(lambda module, args, output: output.round())
        return model

    with served(with_own_head, at="0", on_server=build, **TRAINING) as (remote, _, _):
        assert remote.step(X, labels=Y) > 0


def test_settings_of_the_tail_are_followed_for_that_client_alone():
    with (
        pt.Server(seeded(with_leaf()), X, device="cpu") as server,
        pt.connect(server.address, model := seeded(with_leaf()), X, at="0") as remote,
        pt.connect(server.address, other := seeded(with_leaf()), X, at="0") as second,
    ):
        model[1].config.scale = 3.0
        model[1].offset = torch.ones(6)
        assert_close([remote(X), second(X)], [model(X), other(X)])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m, patch: patch.setitem(globals(), "SCALE", 3.0), "SCALE was 2.0.*no part of the"),
        (lambda m, patch: m[1].config.names.update(mode="cos"), r"cannot take the client's 1\.con"),
        (lambda m, patch: m[1].offset.add_(1), r"1\.offset was written to"),
    ],
)
def test_what_cannot_reach_the_server_is_refused(change, cause, monkeypatch):
    with served(with_leaf(), at="0") as (remote, model, _):
        change(model, monkeypatch)
        with pytest.raises(pt.PartitionerError, match=cause):
            remote(X)


def test_a_tail_that_appends_to_a_global_list_is_refused():
    def forward(self, x):
        LOSSES.append(x.mean())
        return x

    with (
        pytest.raises(pt.PartitionerError, match="changes LOSSES by way of a global"),
        served(with_leaf(edited(forward)), at="0"),
    ):
        pass


def test_a_tail_may_count_its_calls_in_a_global():
    def forward(self, x):
        COUNTS["tail"] += 1
        return x.sin()

    with served(with_leaf(edited(forward)), at="0") as (remote, _, whole):
        COUNTS["tail"] = 0
        assert_close([remote(X), remote(X)], [whole(X)] * 2)
    assert COUNTS["tail"] == 3


def test_features_that_a_hook_collects_reach_the_model():
    def build():
        model = with_forward(lambda s, x: s.c(s.b(s.a(x))) + s.features["b"], features={})
        model.b.register_forward_hook(lambda module, args, out: model.features.update(b=out))
        return model.eval()

    with served(build, at="a") as (remote, model, whole):
        for x in (X, -X):
            assert_close([remote(x), model.features], [whole(x), whole.features])


def test_a_clients_text_never_crosses_and_the_server_takes_none():
    def build():
        return with_forward(lambda self, x, who: self.b(self.a(x) * len(who))).eval()

    with served(build, (X, "nobody"), at="a") as (remote, _, _):
        tail, sent = remote._client._tail, []
        call = tail._line.call
        tail._line.call = lambda name, parts: sent.append(b"".join(parts)) or call(name, parts)
        with pytest.raises(pt.PartitionerError, match="own example does not have"):
            remote(X, "a patient's name")
        assert sent and not any(b"patient" in message for message in sent)
        for entry, cause in [
            (Entry(("model", ("path",)), ["text", "/etc"]), "takes no text"),
            (Entry(("model", ("_modules", "a", "_parameters", "bias", "x")), 1), "has no"),
        ]:
            with pytest.raises(pt.PartitionerError, match=cause):
                call("Put", encode(Put(tail.key, [entry]), {}))


def test_verify_runs_a_model_that_writes_to_its_arguments(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch, partitioner as pt\n"
        "class Net(torch.nn.Sequential):\n"
        "    def forward(self, x, seen):\n"
        "        seen['all'] = torch.cat([seen['all'], self[0](x)])\n"
        "        return self[1](seen['all'])\n"
        "def build():\n"
        "    layers = torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)\n"
        "    return pt.Workload(Net(*layers), (torch.ones(4, 6), {'all': torch.ones(1, 6)}))\n"
    )
    work = pt.workload("net.py:build")
    before = copy.deepcopy(work.args)
    here = pt.profile(work, mode="inference", device="cpu", repeats=1, warmup=0)
    result = pt.verify(here, here, pt.Link("1Gbps"), model="net.py:build", repeats=1, cuts=1)
    assert [cut.output_error for cut in result.cuts] == pytest.approx([0] * len(result.cuts))
    assert_close(work.args, before)
