"""Micro-batches against the whole batch, on data that the example did not show."""

import copy
import functools
import random
import re
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import partitioner as pt
from partitioner.introspection.templates import tensors_in
from partitioner.tracing import as_loss
from partitioner.workloads import Splitter

CPU = torch.device("cpu")
CLASSES = 5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    """`run(self, *inputs)`, with the given parts."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        self.fc = nn.Linear(4, CLASSES)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def gradients(work, parts):
    work.model.zero_grad()
    total = 0
    for args, kwargs, labels, weight in parts:
        loss = as_loss(work.loss, labels).of(work.model(*args, **kwargs)) * weight
        loss.backward()
        total += loss.detach()
    return total, {n: p.grad for n, p in work.model.named_parameters() if p.grad is not None}


def assert_trains_alike(work, args, kwargs, labels):
    splitter = Splitter(work, "training", CPU)
    assert splitter.coupling is None
    work.model.train()
    whole = gradients(work, [(args, kwargs, labels, 1)])
    for count in (2, 3, 100):
        parts = splitter.split(args, kwargs, labels, count)
        assert 1 < len(parts) <= count
        torch.testing.assert_close(gradients(work, parts), whole, rtol=1e-4, atol=1e-4)


def assert_infers_alike(work, *args, **kwargs):
    splitter = Splitter(work, "inference", CPU)
    assert splitter.coupling is None
    work.model.eval()
    whole = work.returned(work.model(*args, **kwargs))
    for count in (2, 3, 100):
        parts = splitter.split(args, kwargs, None, count)
        assert len(parts) > 1
        joined = splitter.join([work.returned(work.model(*p.args, **p.kwargs)) for p in parts])
        assert type(joined) is type(whole)
        torch.testing.assert_close(tensors_in(joined), tensors_in(whole), rtol=1e-4, atol=1e-4)


def classes(size, hard=False):
    labels = torch.randint(CLASSES, (size,))
    return labels.index_fill(0, torch.tensor([0, 1, 2, 5]), -100) if hard else labels


def known_classes(size, hard=False):
    return classes(size)


def scores(size, hard=False):
    return torch.rand(size, CLASSES)


def masks(size, hard=False):
    return (torch.rand(size, CLASSES) > 0.5).float() if hard else torch.ones(size, CLASSES)


WEIGHTS = torch.tensor([0.1, 1, 2, 0.5, 3])
PENALTY = nn.Parameter(torch.ones(3))


def focal(out, y):
    chance = (out.softmax(1) * F.one_hot(y, CLASSES)).sum(1)
    return (-((1 - chance) ** 2) * chance.log()).mean()


def accumulated(out, y):
    total = 0
    for row, target in zip(out, y, strict=True):
        total += F.mse_loss(row, target)
    return total / len(out)


def padding_ignored(out, y):
    y = y.clone()
    y[y == 0] = -100
    return F.cross_entropy(out, y)


INDEPENDENT_LOSSES = {
    "cross-entropy": (F.cross_entropy, classes),
    "class weights": (nn.CrossEntropyLoss(WEIGHTS), classes),
    "ignore_index": (nn.CrossEntropyLoss(ignore_index=2), known_classes),
    "smoothing": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), classes),
    "summed cross-entropy": (nn.CrossEntropyLoss(WEIGHTS, reduction="sum"), classes),
    "mean of terms": (lambda o, y: F.cross_entropy(o, y, reduction="none").mean(), classes),
    "nll": (lambda o, y: F.nll_loss(o.log_softmax(1), y, WEIGHTS), classes),
    "two heads": (lambda o, y: F.cross_entropy(o, y) + 0.4 * F.cross_entropy(o * 2, y), classes),
    "labels masked in the loss": (padding_ignored, known_classes),
    "labels filled": (lambda o, y: F.cross_entropy(o, y.masked_fill(y == 1, -100)), classes),
    "one-hot labels": (lambda o, y: F.cross_entropy(o, y.argmax(1), WEIGHTS), scores),
    "soft labels": (nn.CrossEntropyLoss(WEIGHTS), scores),
    "with another mean": (lambda o, y: F.cross_entropy(o, y) + o.square().mean(), known_classes),
    "with a penalty": (lambda o, y: F.cross_entropy(o, y) + PENALTY.norm(), classes),
    "focal": (focal, known_classes),
    "margin": (F.multi_margin_loss, known_classes),
    "gathered": (lambda o, y: -o.log_softmax(1).gather(1, y[:, None]).mean(), known_classes),
    "indexed": (lambda o, y: -o.log_softmax(1)[torch.arange(len(y)), y].mean(), known_classes),
    "weight by class": (lambda o, y: (WEIGHTS[y] * o.sum(1)).mean(), known_classes),
    "mse": (F.mse_loss, scores),
    "l1": (F.l1_loss, scores),
    "huber": (F.huber_loss, scores),
    "summed mse": (nn.MSELoss(reduction="sum"), scores),
    "bce": (lambda o, y: F.binary_cross_entropy(o.sigmoid(), y), scores),
    "bce of logits": (nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), scores),
    "batchmean": (lambda o, y: F.kl_div(o.log_softmax(1), y, reduction="batchmean"), scores),
    "sum by size": (lambda o, y: (o - y).abs().sum() / o.numel(), scores),
    "mean times size": (lambda o, y: F.mse_loss(o, y) * len(o), scores),
    "cosine": (lambda o, y: 1 - F.cosine_similarity(o, y).mean(), scores),
    "dice of each": (lambda o, y: 1 - ((o * y).sum(1) / (o.exp() + y).sum(1)).mean(), masks),
    "masked sum": (lambda o, y: (o * y).sum(), masks),
    "a loop": (accumulated, scores),
    "default": (None, lambda *_: None),
}


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("name", INDEPENDENT_LOSSES)
def test_weighted_parts_give_the_loss_and_gradients_of_the_whole(name, size):
    loss, labels = INDEPENDENT_LOSSES[name]
    work = pt.Workload(nn.Linear(4, CLASSES), (torch.randn(size, 4),), {}, labels(size), loss)
    assert_trains_alike(work, (torch.randn(11, 4),), {}, labels(11, True))


def when_large(out, y):
    loss = F.mse_loss(out, y)
    return loss * 2 if loss > 100 else loss


COUPLED_LOSSES = {
    "contrastive": (lambda o, y: F.cross_entropy(o @ y.T, torch.arange(len(o))), scores),
    "rmse": (lambda o, y: F.mse_loss(o, y).sqrt(), scores),
    "dice": (lambda o, y: 1 - (o * y).sum() / (o.exp().sum() + y.sum()), masks),
    "mean over a mask": (lambda o, y: (o * y).sum() / y.sum(), masks),
    "mean over a count": (lambda o, y: (o * y).sum() / y.sum().item(), masks),
    "mean over a list": (lambda o, y: (o * y).sum() / sum(y.sum(1).tolist()), masks),
    "selection": (lambda o, y: o[y > 0].mean(), masks),
    "masked_select": (lambda o, y: o.masked_select(y > 0).mean(), masks),
    "selected labels": (lambda o, y: F.cross_entropy(o[y >= 0], y[y >= 0]), classes),
    "empty selection": (lambda o, y: o.mean() + o[y > 9].sum() / (1 + len(o[y > 9])), masks),
    "a new tensor": (lambda o, y: o.mean() / torch.tensor([own.max() for own in y]).max(), masks),
    "a copy": (lambda o, y: o.mean() / torch.as_tensor(y.max(), dtype=torch.half), masks),
    "nanmean": (lambda o, y: (o - y).nanmean(), scores),
    "hardest": (lambda o, y: (o - y).abs().flatten().topk(2).values.mean(), scores),
    "maximum": (lambda o, y: (o - y).max(), scores),
    "norm": (lambda o, y: (o - y).norm(), scores),
    "clamped mean": (lambda o, y: F.mse_loss(o, y).clamp(max=1e6), scores),
    "a branch": (when_large, scores),
    "tiny balance": (lambda o, y: F.mse_loss(o, y) + 1e-9 * o.mean(0).square().sum(), scores),
    "tiny variance": (lambda o, y: F.mse_loss(o, y) + 1e-9 * o.var(), scores),
    "mean and tiny sum": (lambda o, y: F.mse_loss(o, y) + 1e-9 * o.sum(), scores),
    "mean and idle sum": (lambda o, y: F.mse_loss(o, y) + (o - 99).relu().sum(), scores),
    "sum and penalty": (lambda o, y: (o - y).sum() + 1e-9 * PENALTY.norm(), scores),
    "penalty by size": (lambda o, y: F.mse_loss(o, y) + 1e-9 * PENALTY.norm() / len(o), scores),
    "mean by size": (lambda o, y: F.mse_loss(o, y) + 1e-9 * o.mean() / len(o), scores),
    "counted and mean": (lambda o, y: F.cross_entropy(o, y, ignore_index=9) + o.mean(), classes),
    "class balance": (lambda o, y: F.cross_entropy(o, y, 1 / (1 + y.bincount(None, 5))), classes),
    "neighbours": (lambda o, y: (o - o.roll(1, 0)).square().mean(), scores),
    "shuffled": (lambda o, y: (o - o[torch.randperm(len(o))]).square().mean(), scores),
    "first eight": (lambda o, y: F.mse_loss(o[:8], y[:8]), scores),
    "first only": (lambda o, y: F.mse_loss(o[0], y[0]), scores),
    "by position": (lambda o, y: (o.exp().sum(1) * torch.arange(len(o))).mean(), scores),
    "distances": (lambda o, y: torch.cdist(o, y).mean(), scores),
}


@pytest.mark.parametrize("name", COUPLED_LOSSES)
def test_a_coupled_loss_is_found_though_the_example_hides_it(name):
    loss, labels = COUPLED_LOSSES[name]
    work = pt.Workload(nn.Linear(4, CLASSES), (torch.ones(1, 4),), {}, labels(1), loss)
    splitter = Splitter(work, "training", CPU)
    assert "loss" in splitter.coupling
    parts = splitter.split((torch.randn(8, 4),), {}, labels(8), 3)
    assert [part.weight for part in parts] == [3 / 8, 3 / 8, 2 / 8]


def images(size):
    return torch.randn(size, 3, 32, 32)


def sequences(size):
    return torch.randn(size, 6, 4)


def frozen(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
    return model


def torchvision_model(name, **options):
    from torchvision import models

    return models.get_model(name, num_classes=CLASSES, **options)


def small_vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(32, 8, 1, 2, 8, 8, num_classes=CLASSES)


def small_swin():
    from torchvision.models import SwinTransformer

    return SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4], 1, 0, 0, 0, CLASSES)


def small_cnn(*middle):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), *middle, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, CLASSES)
    )


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, normalizes):
        ctx.normalizes = normalizes
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient / (gradient.norm() if ctx.normalizes else 1), None


def recurrent(kind, **options):
    layer = kind(4, 4, 2, batch_first=True, **options)
    return Net(lambda m, x: m.fc(m.layer(x)[0][:, -1, :4]), layer=layer)


def unrolled(m, x):
    state = x.new_zeros(len(x), 4)
    for step in x.unbind(1):
        state = m.cell(step, state)
    return m.fc(state)


def filled_in_place(m, x):
    out = torch.zeros(len(x), CLASSES)
    for k in range(len(x)):
        out[k] = m.fc(x[k]).sum(0)
    return out


def input_gradient(m, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(m.fc(x).tanh().sum(), x, create_graph=True)
    return m.fc(slope).mean(1)


INDEPENDENT_MODELS = {
    "frozen resnet": (lambda: frozen(torchvision_model("resnet18")), images),
    "vit": (small_vit, images),
    "swin": (small_swin, images),
    "norms": (lambda: small_cnn(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.PReLU()), images),
    "resampling": (
        lambda: small_cnn(
            *(nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear"), nn.Hardswish(True)),
            *(nn.ReflectionPad2d(1), nn.PixelUnshuffle(2), nn.ConvTranspose2d(16, 4, 2)),
            *(nn.LocalResponseNorm(2), nn.ZeroPad2d(1), nn.AvgPool2d(2), nn.ELU(True)),
        ),
        images,
    ),
    "lstm": (lambda: recurrent(nn.LSTM, bidirectional=True), sequences),
    "gru": (lambda: recurrent(nn.GRU), sequences),
    "cell": (lambda: Net(unrolled, cell=nn.GRUCell(4, 4)), sequences),
    "loop over samples": (lambda: Net(filled_in_place), sequences),
    "einsum": (lambda: Net(lambda m, x: m.fc(torch.einsum("btd,bsd->bd", x, x))), sequences),
    "checkpoint": (
        lambda: Net(lambda m, x: checkpoint(m.fc, x, use_reentrant=False).mean(1)),
        sequences,
    ),
    "reversal": (lambda: Net(lambda m, x: Reversal.apply(m.fc(x), False).mean(1)), sequences),
    "encoder": (
        lambda: Net(
            lambda m, x: m.fc(m.layer(x.transpose(0, 1))[0]),
            layer=nn.TransformerEncoderLayer(4, 2, 8, 0),
        ),
        sequences,
    ),
}


@pytest.mark.parametrize("name", INDEPENDENT_MODELS)
def test_an_ordinary_model_is_independent(name):
    build, inputs = INDEPENDENT_MODELS[name]
    work = pt.Workload(build().double(), (inputs(2).double(),), {}, classes(2), F.cross_entropy)
    is_frozen = name == "frozen resnet"
    if not is_frozen:
        assert_trains_alike(work, (inputs(7).double(),), {}, classes(7, True))
    work.model.float()
    work = pt.Workload(work.model, (inputs(2),), {}, classes(2), F.cross_entropy)
    assert Splitter(work, "training", CPU).coupling is None
    assert_infers_alike(work, inputs(7))


def noisy(m, x):
    from torchvision.ops import stochastic_depth

    x = stochastic_depth(F.dropout1d(F.dropout(x, 0.5), 0.5), 0.5, "row") + torch.randn_like(x)
    return m.fc(m.layer(x)).mean(1)


def test_dropout_does_not_couple_and_nothing_is_left_changed():
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.5, batch_first=True)
    model = Net(lambda m, x: Reversal.apply(noisy(m, x), False), layer=layer).eval()
    work = pt.Workload(model, (sequences(4),), {}, classes(4), F.cross_entropy)
    model.fc.weight.grad = gradient = torch.ones_like(model.fc.weight)
    before = copy.deepcopy((model.state_dict(), work.args, torch.get_rng_state()))
    assert Splitter(work, "training", CPU).coupling is None
    torch.testing.assert_close((model.state_dict(), work.args, torch.get_rng_state()), before)
    assert model.fc.weight.grad is gradient
    assert gradient.eq(1).all()
    assert model.fc.bias.grad is None
    assert not model.training


def counting(m, x):
    m.calls += 1
    return m.fc(x).mean(1) * min(m.calls / 1000, 1)


def remembering(m, x):
    m.centre.lerp_(x.mean((0, 1)), 1e-9)
    return m.fc(x - m.centre).mean(1)


def starting_from_data(m, x):
    if not m.is_ready:
        m.shift.data.copy_(x.mean((0, 1)))
        m.is_ready = True
    return m.fc(x - m.shift).mean(1)


def decaying(m, x):
    m.fc.weight.data.mul_(1 - 1e-6)
    return m.fc(x).mean(1)


COUPLED_MODELS = {
    "changes fc.weight": lambda: Net(decaying),
    "layer norm .BatchNorm1d. normalizes": lambda: Net(
        lambda m, x: m.fc(m.norm(x)).mean(1), norm=nn.BatchNorm1d(6)
    ),
    "changes calls": lambda: Net(counting, calls=0),
    "changes centre": lambda: Net(remembering, centre=nn.Buffer(torch.zeros(4))),
    "changes layer.*_u": lambda: Net(
        lambda m, x: m.layer(x).mean(1), layer=nn.utils.spectral_norm(nn.Linear(4, CLASSES))
    ),
    "softmax": lambda: Net(lambda m, x: m.fc(x).softmax(0).mean(1)),
    "cumsum": lambda: Net(lambda m, x: m.fc(x).cumsum(0).mean(1)),
    "`max`": lambda: Net(lambda m, x: m.fc(x / x.abs().max().clamp(min=100)).mean(1)),
    "`add`": lambda: Net(lambda m, x: m.fc(x + 1e-9 * x.flip(0)).mean(1)),
    "`mean`|pooled": lambda: Net(lambda m, x: m.fc(x).view(6, -1, CLASSES).mean(0)),
    "custom backward": lambda: Net(lambda m, x: Reversal.apply(m.fc(x), True).mean(1)),
    "single sample": lambda: Net(lambda m, x: m.fc(x).mean(1).squeeze().softmax(1)),
    "pooled": lambda: Net(starting_from_data, is_ready=False, shift=nn.Parameter(torch.zeros(4))),
}


@pytest.mark.parametrize("cause", COUPLED_MODELS)
def test_a_coupled_model_is_named(cause):
    work = pt.Workload(COUPLED_MODELS[cause](), (sequences(4),), {}, classes(4), F.cross_entropy)
    before = copy.deepcopy(work.model.state_dict())
    assert re.search(cause, Splitter(work, "training", CPU).coupling)
    torch.testing.assert_close(work.model.state_dict(), before, rtol=0, atol=0)


def hugging_face(kind, head, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 30}
    config = transformers.AutoConfig.for_model(kind, **sizes, pad_token_id=0, **options)
    for name in vars(config):
        if "drop" in name and isinstance(getattr(config, name), float):
            setattr(config, name, 0.0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def text(size, length, padded):
    ids = torch.randint(1, 30, (size, length))
    lengths = torch.randint(2, length, (size, 1)) if padded else torch.full((size, 1), length)
    mask = torch.arange(length) < lengths
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


@pytest.mark.parametrize(
    ("kind", "head", "options"),
    [
        ("bert", "MaskedLM", {"intermediate_size": 8}),
        ("bert", "SequenceClassification", {"intermediate_size": 8}),
        ("gpt2", "CausalLM", {}),
        ("gpt2", "SequenceClassification", {}),
        ("llama", "CausalLM", {"intermediate_size": 8}),
    ],
)
@pytest.mark.parametrize("size", [1, 4])
def test_a_language_model_is_weighted_by_this_steps_labels(kind, head, options, size):
    def with_labels(call):
        labels = call["input_ids"].masked_fill(call["attention_mask"] == 0, -100)
        if len(labels) > 4:
            labels[2, 1:] = -100
        return call | {"labels": labels if "LM" in head else call["input_ids"][:, 0] % 2}

    model = hugging_face(kind, head, **options)
    work = pt.Workload(model, (), with_labels(text(size, 4, padded=False)))
    assert_trains_alike(work, (), with_labels(text(7, 9, padded=True)), None)
    assert_infers_alike(pt.Workload(model, (), text(size, 4, False)), **text(7, 9, padded=True))


def test_a_part_in_which_no_label_counts_joins_its_neighbour():
    work = pt.Workload(nn.Linear(4, CLASSES), (torch.randn(4, 4),), {}, classes(4), F.cross_entropy)
    splitter = Splitter(work, "training", CPU)

    def parts(*labels):
        found = splitter.split(torch.randn(len(labels), 4), {}, torch.tensor(labels), len(labels))
        return [(len(part.labels), part.weight) for part in found]

    assert parts(-100, 1, -100, 2, -100) == [(2, 0.5), (3, 0.5)]
    assert parts(-100, -100) == [(2, 1.0)]


def test_a_coupled_workload_has_no_part_without_a_label_either():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, CLASSES))
    work = pt.Workload(model, (torch.randn(4, 4),), {}, classes(4), F.cross_entropy)
    parts = Splitter(work, "training", CPU).split(torch.randn(8, 4), {}, classes(8, True), 4)
    assert [(len(part.labels), part.weight) for part in parts] == [(4, 0.5), (2, 0.25), (2, 0.25)]


def test_ctc_over_bags_of_words():
    def loss(out, labels):
        return F.ctc_loss(out.view(len(out), 6, CLASSES).log_softmax(2).transpose(0, 1), *labels)

    def call(size):
        lengths = torch.randint(5, 7, (size,)), torch.randint(1, 4, (size,))
        return (torch.randint(9, (size, 3)),), {}, (torch.randint(1, 5, (size, 3)), *lengths)

    assert_trains_alike(pt.Workload(nn.EmbeddingBag(9, 6 * CLASSES), *call(2), loss), *call(7))


def along(function):
    return [lambda x, axis=axis: function(x, axis) for axis in range(3)]


# Each keeps three axes. Which of them holds the samples changes on the way.
OPERATIONS = [
    *along(torch.softmax),
    *along(torch.cumsum),
    *along(lambda x, axis: x.sort(axis).values),
    *along(lambda x, axis: x.flip(axis)),
    *along(lambda x, axis: x + x.roll(1, axis)),
    *along(lambda x, axis: x - x.amax(axis, keepdim=True)),
    *along(lambda x, axis: x * x.select(axis, 0).unsqueeze(axis)),
    *along(lambda x, axis: x.gather(axis, x.argsort(axis))),
    *along(lambda x, axis: x.index_select(axis, torch.arange(x.shape[axis]))),
    *along(lambda x, axis: torch.cat([x, x], axis)),
    *along(lambda x, axis: x.transpose(axis, axis - 1)),
    *along(lambda x, axis: x.transpose(axis, axis - 1)),
    lambda x: x.transpose(0, 1).reshape(x.shape),
    lambda x: x @ x.mT,
    lambda x: x @ torch.ones(x.shape[2], 2),
    lambda x: F.layer_norm(x, x.shape[1:]),
    lambda x: F.group_norm(x, 1),
    lambda x: F.avg_pool1d(x, 3, 1, 1),
    lambda x: F.conv1d(x, torch.ones(2, x.shape[1], 1)),
    lambda x: F.scaled_dot_product_attention(*[x[:, None].contiguous()] * 3)[:, 0],
    lambda x: x[torch.arange(len(x)), x[:, :, 0].argmax(1)][:, None] + x,
    lambda x: x.clone().index_put_((x > 0,), torch.tensor(0.5)),
    lambda x: x.clone().add_(x[0]),
]


def test_no_random_chain_of_operations_is_called_independent_that_is_not():
    independent = 0
    for seed in range(150):
        chain = random.Random(seed).choices(OPERATIONS, k=3)

        def run(m, x, chain=chain):
            return functools.reduce(lambda value, operation: operation(value), chain, m.fc(x))

        # Zeros make most chains look independent to a comparison of values.
        work = pt.Workload(Net(run, fc=nn.Linear(4, 4, bias=False)), (torch.zeros(2, 6, 4),))
        if Splitter(work, "inference", CPU).coupling is None:
            independent += 1
            assert_infers_alike(work, sequences(7))
    assert 30 < independent < 120


def test_a_batch_stays_whole_if_an_ignored_class_sets_two_means_apart():
    loss = INDEPENDENT_LOSSES["with another mean"][0]
    work = pt.Workload(nn.Linear(4, CLASSES), (torch.randn(4, 4),), {}, classes(4), loss)
    parts = Splitter(work, "training", CPU).split(torch.randn(8, 4), {}, classes(8, True), 2)
    assert [(len(part.labels), part.weight) for part in parts] == [(8, 1.0)]


@pytest.mark.parametrize("size", [2, 3, 6])
def test_a_tensor_without_a_batch_goes_whole_though_its_length_is_the_batchs(size):
    def run(m, x, mask, table):
        return m.fc(m.layer(x + table, mask))

    def loss(out, labels):
        return F.cross_entropy(out[..., :size].flatten(0, 1), labels["flat"], labels["weights"])

    def call(count):
        labels = {"flat": torch.randint(size, (count * size,)), "weights": torch.rand(size)}
        shared = {"mask": torch.randn(size, size), "table": torch.randn(size, 4)}
        return (torch.randn(count, size, 4),), shared, labels

    layer = nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True)
    model = Net(run, layer=layer, fc=nn.Linear(4, 8))
    work = pt.Workload(model, *call(size), loss)
    for count in (size, 7):
        assert_trains_alike(work, *call(count))


def test_a_sequence_first_lstm_is_divided_and_joined_on_its_second_axis():
    def call(size):
        return torch.randn(6, size, 4), (torch.randn(2, size, 3), torch.randn(2, size, 3))

    assert_infers_alike(pt.Workload(nn.LSTM(4, 3, 2), call(2)), *call(5))


Pair = namedtuple("Pair", "first second")


@dataclass
class Record:
    rows: list
    note: str


def test_outputs_are_joined_in_the_models_own_structure():
    def run(m, batch):
        y = m.fc(batch["x"]) + torch.stack([extra.sum() for extra in batch["extras"]])[:, None]
        rows = [{"row": row} for row in y]
        return {"pair": Pair(y.T, m.fc.weight * 2), "record": Record(rows, "a"), "top": y.max(1)}

    def batch(size):
        return {"x": torch.randn(size, 4), "extras": [torch.randn(k + 5) for k in range(size)]}

    work = pt.Workload(Net(run), (batch(4),))
    assert_infers_alike(work, batch(7))
    splitter = Splitter(work, "inference", CPU)
    parts = splitter.split((whole := batch(5),), {}, None, 2)
    assert parts[1].args[0]["x"].data_ptr() == whole["x"][3].data_ptr()
    joined = splitter.join([work.model(*part.args) for part in parts])
    assert (type(joined["pair"]), joined["record"].note) == (Pair, "a")
    assert len(joined["record"].rows) == len(joined["top"].indices) == 5
    with pytest.raises(pt.PartitionerError, match=r"\['extras'\] has 3 entries for 5 samples"):
        splitter.split((whole | {"extras": whole["extras"][:3]},), {}, None, 2)
    with pytest.raises(pt.PartitionerError, match="mask was no such tensor in the example"):
        splitter.split((whole,), {"mask": torch.ones(5)}, None, 2)


def test_an_output_that_is_a_mean_over_the_batch_is_coupled_and_cannot_be_joined():
    work = pt.Workload(Net(lambda m, x: (m.fc(x), x.mean(0))), (torch.ones(4, 4),))
    splitter = Splitter(work, "inference", CPU)
    assert "an output that is pooled over the batch" in splitter.coupling
    with pytest.raises(pt.PartitionerError, match=r"output\[1\] has no one axis"):
        splitter.join([work.model(torch.randn(2, 4)) for _ in range(2)])


def test_an_argument_may_be_passed_by_name_or_by_position():
    work = pt.Workload(nn.Bilinear(4, 4, 2), (torch.randn(2, 4), torch.randn(2, 4)))
    assert_infers_alike(work, torch.randn(5, 4), input2=torch.randn(5, 4))


def test_only_a_few_samples_of_a_large_example_are_run(monkeypatch):
    sizes, linear = [], F.linear
    monkeypatch.setattr(F, "linear", lambda x, *rest: sizes.append(len(x)) or linear(x, *rest))
    work = pt.Workload(nn.Linear(4, CLASSES), (torch.ones(64, 4),), {}, classes(64), F.nll_loss)
    assert Splitter(work, "training", CPU).coupling is None
    assert max(sizes) == 3


def test_what_cannot_be_divided_is_refused():
    def refused(work, message):
        with pytest.raises(pt.PartitionerError, match=message):
            Splitter(work, "inference", CPU)

    refused(pt.Workload(nn.Linear(4, 4), (torch.ones(4),), batched=False), "which axis")
    refused(pt.Workload(Net(lambda m, x: m.fc(x.view(8, 4))), (torch.ones(8, 4),)), "example's 8")
    model = hugging_face("gpt2", "CausalLM").eval()
    ids = text(2, 4, padded=False)["input_ids"]
    with torch.no_grad():
        cached = {"past_key_values": model(ids).past_key_values}
    refused(pt.Workload(model, (ids,), cached), "past_key_values")
    with pytest.raises(pt.PartitionerError, match="is a DynamicCache"):
        Splitter(pt.Workload(model, (ids,)), "inference", CPU).split((ids,), cached, None, 2)
