"""Random models, each a chain of habits that keep state, write arguments or change their path.

A habit is a function of the module that it lives in, a batch of 6 features, and the caller's
`notes`. It may be part of the model's own `forward`, of a leaf, or of a block with its own layer.
"""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn

HABITS = {}


@dataclass
class Habit:
    use: object
    attributes: object
    buffers: object
    # What a user may do to the module between two calls.
    meddle: object


def habit(attributes=dict, buffers=dict, meddle=None):
    def register(use):
        HABITS[use.__name__] = Habit(use, attributes, buffers, meddle)

    return register


@habit(lambda: {"hidden": None}, meddle=lambda self: setattr(self, "hidden", None))
def hidden_state(self, h, notes):
    h = h if self.hidden is None else h + self.hidden[0]
    self.hidden = (h.detach().mean(0).tanh(),)
    return h


@habit(lambda: {"calls": 0}, meddle=lambda self: setattr(self, "calls", 0))
def counter(self, h, notes):
    self.calls += 1
    return h * (1 + 0.1 * self.calls)


@habit(lambda: {"tally": {"n": 0.0}}, meddle=lambda self: self.tally.update(n=0.5))
def counter_in_a_dict(self, h, notes):
    self.tally["n"] += 0.25
    return h + self.tally["n"]


@habit(lambda: {"ramp": None})
def cache_filled_once(self, h, notes):
    if self.ramp is None:
        self.ramp = torch.linspace(0, 1, h.shape[1])
    return h + self.ramp


@habit(lambda: {"past": None}, meddle=lambda self: setattr(self, "past", None))
def growing_cache(self, h, notes):
    new = h.detach()[:1]
    self.past = new if self.past is None else torch.cat([self.past, new])
    return h - self.past.mean(0)


@habit(lambda: {"log": []}, meddle=lambda self: self.log.clear())
def log(self, h, notes):
    self.log.append(h.detach().mean())
    return h.sin()


@habit()
def result_left_behind(self, h, notes):
    self.penalty = h.square().mean()
    return h.tanh()


@habit(buffers=lambda: {"mean": torch.zeros(6)}, meddle=lambda s: setattr(s, "mean", torch.ones(6)))
def rebound_buffer(self, h, notes):
    self.mean = 0.5 * self.mean + 0.5 * h.detach().mean(0)
    return h - self.mean


@habit(buffers=lambda: {"total": torch.zeros(6)}, meddle=lambda self: self.total[:3].zero_())
def buffer_written_in_place(self, h, notes):
    self.total.add_(h.detach().mean(0))
    return h + 0.1 * self.total


@habit(lambda: {"loose": torch.zeros(6)}, meddle=lambda self: self.loose.mul_(0.5))
def tensor_written_in_place(self, h, notes):
    self.loose.add_(h.detach().mean(0))
    return h + 0.1 * self.loose


@habit(
    lambda: {"config": SimpleNamespace(scale=1.5, flip=False)},
    meddle=lambda self: vars(self.config).update(scale=0.5, flip=not self.config.flip),
)
def configured(self, h, notes):
    return (h.flip(1) if self.config.flip else h) * self.config.scale


@habit(lambda: {"shift": torch.ones(6)}, meddle=lambda s: setattr(s, "shift", s.shift + 1))
def plain_tensor(self, h, notes):
    return h + self.shift


@habit()
def writes_an_argument(self, h, notes):
    notes["cache"][0] += h.detach().mean(0)
    return h + 0.1 * notes["cache"].sum(0)


@habit()
def replaces_an_argument(self, h, notes):
    notes["seen"] = torch.cat([notes["seen"], h.detach()[:1]])
    notes["count"] += 1
    return h + notes["seen"].mean(0) / notes["count"]


@habit()
def number_read_into_python(self, h, notes):
    return h / (1 + h.abs().max().item())


@habit()
def branch_on_a_shape(self, h, notes):
    return h.cos() if h.shape[0] % 2 else h * 2


@habit()
def branch_on_a_value(self, h, notes):
    return h + 1 if notes["sign"].sum() > 0 else h * 0.5


class Part(nn.Module):
    def __init__(self, name, has_layer):
        super().__init__()
        self.name = name
        self.layer = nn.Linear(6, 6) if has_layer else None
        equip(self, name)

    def forward(self, h, notes):
        return HABITS[self.name].use(self, self.layer(h) if self.layer else h, notes)


class Chain(nn.Module):
    """`links` are the names of habits, each with where it lives: model, leaf or block."""

    def __init__(self, links):
        super().__init__()
        self.links = tuple(links)
        self.first = nn.Linear(6, 6)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)) for _ in links
        )
        self.parts = nn.ModuleDict(
            {name: Part(name, home == "block") for name, home in links if home != "model"}
        )
        for name, home in links:
            if home == "model":
                equip(self, name)

    def forward(self, x, notes):
        h = self.first(x)
        for (name, home), layer in zip(self.links, self.layers, strict=True):
            h = HABITS[name].use(self, h, notes) if home == "model" else self.parts[name](h, notes)
            h = layer(h) + 0.5 * h
        return h

    def home_of(self, name):
        return self.parts[name] if name in self.parts else self  # noqa: SIM401


def equip(module, name):
    for key, value in HABITS[name].attributes().items():
        setattr(module, key, value)
    for key, value in HABITS[name].buffers().items():
        module.register_buffer(key, value)


def random_links(seed):
    rng = random.Random(seed)
    names = rng.sample(sorted(HABITS), rng.randint(1, 4))
    return [(name, rng.choice(["model", "model", "leaf", "block"])) for name in names]


def build(links):
    torch.manual_seed(0)
    return Chain(links)


def new_notes():
    return {"cache": torch.zeros(2, 6), "seen": torch.ones(1, 6), "count": 0, "sign": torch.ones(1)}


def visible_state(model):
    """All that the habits have left on the model, as tensors."""
    found = {}
    for name, _ in model.links:
        home = model.home_of(name)
        for key in (*HABITS[name].attributes(), *HABITS[name].buffers(), "penalty"):
            value = getattr(home, key, None)
            value = value.get("n") if isinstance(value, dict) else value
            if value is not None and not isinstance(value, SimpleNamespace):
                parts = value if isinstance(value, tuple | list) else [value]
                found[name, key] = [torch.tensor(0.0) + part for part in parts]
    return found
