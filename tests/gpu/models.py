"""Workloads with habits that matter only on a GPU. Each is built alike every time, on the CPU."""

import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import partitioner as pt
from tests.splitting import backward
from tests.tracing.awkward import MODELS

BUILT_IN = [
    *("alexnet", "residual-learning", "siamese", "mlp-resnet", "preact-resnet56"),
    *("preact-resnet56-masked", "preact-resnet56-multiply"),
]
MODES = ["training", "inference"]


class Tagger(nn.Module):
    """It takes its `lengths` on the CPU, as `pack_padded_sequence` does."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 6)
        self.lstm = nn.LSTM(6, 6, 2, batch_first=True)
        self.out = nn.Linear(6, 3)

    def forward(self, words, lengths):
        return self.read(pack_padded_sequence(self.embedding(words), lengths, True, False))

    def read(self, packed):
        padded, lengths = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.out(padded.sum(1) / lengths.to(padded.device)[:, None])


class CountingTagger(Tagger):
    """It finds the lengths itself, and brings them to the CPU."""

    def forward(self, words):
        return super().forward(words, (words > 0).sum(1).cpu())


class PackedTagger(Tagger):
    def forward(self, packed):
        return self.read(packed)


class FlatteningTagger(Tagger):
    """The call that silences cuDNN's warning under `DataParallel` does nothing on a CPU."""

    def forward(self, words):
        self.lstm.flatten_parameters()
        return self.out(self.lstm(self.embedding(words))[0][:, -1])


class Positions(nn.Module):
    """It makes tensors on the CPU and on its input's device, and keeps them apart."""

    def __init__(self):
        super().__init__()
        self.a = nn.Linear(6, 6)
        self.b = nn.Linear(6, 3)

    def forward(self, x):
        steps = torch.arange(6)
        h = self.a(x) + torch.ones(6, device=x.device)
        wave = (steps + torch.ones(6, device=steps.device)).sin()
        return self.b(h * wave.to(h.device))


def _words():
    lengths = torch.tensor([3, 5, 2, 4])
    return torch.randint(1, 9, (4, 5)) * (torch.arange(5) < lengths[:, None]), lengths


def _classifier(model, *args):
    return pt.Workload(model, args, labels=torch.randint(3, (4,)), loss=F.cross_entropy)


def convolutions():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3)]
    model = nn.Sequential(*layers, nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(128, 3))
    return _classifier(model, torch.randn(4, 3, 8, 8))


def given_lengths():
    return _classifier(Tagger(), *_words())


def counted_lengths():
    return _classifier(CountingTagger(), _words()[0])


def packed_input():
    packed = pack_padded_sequence(torch.randn(4, 5, 6), _words()[1], True, False)
    return _classifier(PackedTagger(), packed)


def flattens_its_weights():
    return _classifier(FlatteningTagger(), _words()[0])


def positions():
    return _classifier(Positions(), torch.randn(4, 6))


def shifted_labels():
    """Other labels are out of range, which ends all of a process's further work on a GPU."""

    def loss(output, labels):
        return F.cross_entropy(output, labels - 5)

    work = convolutions()
    return pt.Workload(work.model, work.args, labels=work.labels + 5, loss=loss)


def data_parallel():
    work = convolutions()
    return _classifier(nn.DataParallel(work.model).cpu(), *work.args)


HABITS = [
    *("convolutions", "given_lengths", "counted_lengths", "packed_input"),
    *("flattens_its_weights", "positions"),
]


def reference(name):
    """The MODEL that names one of these workloads."""
    return f"{Path(__file__)}:{name}"


def build(name, device="cpu"):
    """One of these workloads, placed as its author would place it."""
    work = pt.workload(reference(name))
    args = [value.to(device) for value in work.args]
    if name == "given_lengths":
        args[1] = work.args[1]
    return pt.Workload(work.model.to(device), tuple(args), {}, work.labels.to(device), work.loss)


def awkward(name, *, training):
    """One of the tracer's awkward models, on the CPU. Skips if it cannot run unsplit on a GPU."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            backward(MODELS[name]().train(training).cuda()(torch.randn(4, 6).cuda()))
    except (RuntimeError, TypeError) as error:
        pytest.skip(f"the model itself does not run on a GPU: {error}")
    torch.manual_seed(0)
    return MODELS[name]().train(training)


def node_names(model, args):
    return [node.name for node in pt.trace(model, args).nodes]
