"""The client's model stands for the whole one: what is read from it is current, and what is done
to it reaches the server or is refused."""

import copy
import math
from collections import Counter, deque

import numpy as np
import pytest
import timm.optim
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import partitioner as pt
from tests.runtime.test_state import TRAINING, X, Y, seeded, served, step, streaming
from tests.tracing.awkward import with_forward

pytestmark = pytest.mark.filterwarnings("ignore:The cut after")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def around(middle=nn.Tanh, training=False):
    return lambda: nn.Sequential(nn.Linear(6, 6), middle(), nn.Linear(6, 6)).train(training)


def sent_by(remote):
    """Gains the name and the bytes of each request."""
    line, sent = remote._client._line, []
    call = line.call

    def noting(name, message, **options):
        sent.append((name, b"".join(map(bytes, message))))
        return call(name, message, **options)

    line.call = noting
    return sent


def test_the_tails_parameters_are_the_trained_ones_wherever_they_are_read():
    with served(around(training=True), at="0", **TRAINING) as (remote, model, whole):
        average, expected = AveragedModel(model), AveragedModel(whole)
        for _ in range(3):
            remote.step(X, labels=Y), step(whole, X, labels=Y)
            average.update_parameters(remote), expected.update_parameters(whole)
        assert_close(average.state_dict(), expected.state_dict())


def test_a_restored_checkpoint_is_not_overwritten_by_the_servers_tail():
    with served(around(training=True), at="0", **TRAINING) as (remote, model, _):
        remote.step(X, labels=Y)
        best = copy.deepcopy(remote.state_dict())
        remote.step(X, labels=Y)
        model.load_state_dict(best)
        assert_close(remote.state_dict(), best)


@pytest.mark.parametrize(
    "write",
    [lambda weight: weight.data.clamp_(0, 1), lambda weight: setattr(weight, "data", weight * 2)],
)
def test_a_write_through_data_to_a_weight_of_the_tail_is_refused(write):
    with served(around(), at="0") as (remote, model, _):
        write(model[2].weight)
        with pytest.raises(pt.PartitionerError, match=r"2\.weight was written to"):
            remote(X)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reset", [torch.zero_, lambda hidden: hidden.data.zero_()])
def test_state_may_be_reset_in_place(mode, reset):
    with served(streaming, at="0") as (remote, model, whole), mode():
        remote(X), whole(X)
        reset(model[1].hidden), reset(whole[1].hidden)
        assert_close(remote(X), whole(X))


def test_an_attribute_of_the_remote_model_is_the_models():
    def forward(self, x):
        self.hidden = self.cell(self.a(x), self.hidden).detach()
        return self.hidden

    def build():
        return with_forward(forward, cell=nn.GRUCell(6, 6), hidden=None).eval()

    with served(build, at="a") as (remote, _, whole):
        remote(X), whole(X)
        assert_close(remote.hidden + 0, whole.hidden)
        remote.hidden = whole.hidden = None
        assert_close(remote(X), whole(X))


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.recent, self.wins, self.scores = deque(maxlen=2), Counter(), None

    def forward(self, x):
        self.wins[int(x.argmax())] += 1
        self.recent.append(x.detach())
        self.scores = x.detach().softmax(-1).numpy()
        return x + sum(self.recent)


def test_state_in_any_container_is_current_and_can_be_copied():
    with served(around(Keeper), at="0") as (remote, model, whole):
        for x in (X, -X, X + 1):
            assert_close(remote(x), whole(x))
        kept = copy.deepcopy(model)[1]
        assert kept.wins == whole[1].wins
        assert_close(kept.scores, whole[1].scores)
        assert_close(list(kept.recent), list(whole[1].recent))


def test_a_buffer_that_a_container_reads_may_be_replaced():
    def build():
        model = with_forward(lambda self, x: self.b(self.a(x)) @ self.prototypes.T)
        model.register_buffer("prototypes", torch.randn(3, 6))
        return model.eval()

    with served(build, at="a") as (remote, model, whole):
        model.prototypes = whole.prototypes = X
        assert_close(remote(X), whole(X))


def rebinding(self, mean):
    self.centre = 0.9 * self.centre + mean


@pytest.mark.parametrize("is_buffer", [True, False])
@pytest.mark.parametrize("update", [rebinding, lambda self, mean: self.centre.add_(mean)])
def test_evaluation_reads_what_only_training_updates(update, is_buffer):
    def forward(self, x):
        y = self.b(self.a(x))
        if self.training:
            update(self, y.detach().mean(0))
        return y - self.centre

    def build():
        model = with_forward(forward)
        (model.register_buffer if is_buffer else model.__setattr__)("centre", torch.zeros(6))
        return model

    with served(build, at="a", **TRAINING) as (remote, _, whole):
        sent = sent_by(remote)
        for _ in range(2):
            sent.clear()
            for _ in range(2):
                remote.train().step(X, labels=Y), step(whole.train(), X, labels=Y)
            assert [name for name, _ in sent] == ["Run"] * 2
            with torch.no_grad():
                assert_close(remote.eval()(X), whole.eval()(X))


def test_connecting_leaves_the_losss_state_alone_and_training_updates_it():
    class Balanced(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(6))

        def forward(self, output, labels):
            self.seen += torch.bincount(labels, minlength=6)
            return F.cross_entropy(output + self.seen.log1p(), labels)

    model, other, whole = (seeded(around(training=True)) for _ in range(3))
    own, plain = Balanced(), Balanced()
    with (
        pt.Server(other, X, device="cpu", **TRAINING | {"loss": Balanced()}) as server,
        pt.connect(server.address, model, X, at="0", **TRAINING | {"loss": own}) as remote,
    ):
        for _ in range(3):
            expected = step(whole, X, labels=Y, loss=plain)
            assert remote.step(X, labels=Y) == pytest.approx(expected)
    assert_close(own.seen, plain.seen)


def test_state_may_be_detached_in_place():
    class Leaky(nn.Module):
        potential = 0.0

        def forward(self, x):
            self.potential = self.potential / 2 + x
            return self.potential.tanh()

    with served(around(Leaky, True), at="0", **TRAINING) as (remote, model, whole):
        for _ in range(3):
            assert remote.step(X, labels=Y) == pytest.approx(step(whole, X, labels=Y))
            model[1].potential.detach_(), whole[1].potential.detach_()


def test_an_rnn_may_have_parametrized_weights():
    def build():
        rnn = nn.utils.parametrizations.weight_norm(nn.LSTM(6, 6), "weight_hh_l0")
        return with_forward(lambda self, x: self.rnn(self.a(x))[0], rnn=rnn)

    with served(build, at="a", **TRAINING) as (remote, _, whole):
        for _ in range(3):
            assert remote.step(X, labels=Y) == pytest.approx(step(whole, X, labels=Y))


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_a_server_refuses_a_lazy_model():
    with pytest.raises(pt.PartitionerError, match="has no weights yet"):
        pt.Server(nn.Sequential(nn.LazyLinear(6), nn.ReLU()), X, device="cpu")


def test_a_model_whose_cache_has_grown_connects_again():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.zeros(0, 1), persistent=False)

        def forward(self, x):
            if len(x) > len(self.table):
                self.table = torch.arange(len(x))[:, None].float()
            return x + self.table[: len(x)]

    model, whole, long = seeded(around(Positions)), seeded(around(Positions)), X.repeat(3, 1)
    with pt.Server(seeded(around(Positions)), X, device="cpu") as server:
        for _ in range(2):
            with pt.connect(server.address, model, X, at="0") as remote:
                assert_close(remote(long), whole(long))


def test_a_layer_left_in_training_mode_stays_so_and_a_later_switch_is_refused():
    def with_dropout_on():
        (model := around(nn.Dropout)())[1].train()
        return model

    with served(with_dropout_on, at="0") as (remote, _, _):
        assert not torch.equal(remote(X), remote(X))
    with served(around(nn.Dropout), at="0") as (remote, model, _):
        model[1].train()
        with pytest.raises(pt.PartitionerError, match="another mode"):
            remote(X)


class CachedInEvaluation(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.cache = nn.Parameter(torch.randn(6)), {}

    def train(self, mode=True):
        if mode:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        if self.training:
            return x * self.weight.exp()
        if "scale" not in self.cache:
            self.cache["scale"] = self.weight.exp()
        return x * self.cache["scale"]


@pytest.mark.parametrize("at", ["0", "1"])
def test_a_modules_own_train_runs_on_either_side(at):
    with served(around(CachedInEvaluation, True), at=at, **TRAINING) as (remote, _, whole):
        for _ in range(3):
            remote.train().step(X, labels=Y), step(whole.train(), X, labels=Y)
            with torch.no_grad():
                assert_close(remote.eval()(X), whole.eval()(X))


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (np.random.default_rng, lambda own: own.normal()),
        (torch.Generator, lambda own: torch.randn(6, generator=own)),
    ],
)
def test_a_layer_of_the_tail_may_have_its_own_generator(generator, draw):
    if generator is torch.Generator and "__reduce__" not in vars(generator):
        pytest.skip("this torch cannot copy a generator")

    class Noise(nn.Module):
        def __init__(self):
            super().__init__()
            self.own = generator()

        def forward(self, x):
            return x + draw(self.own)

    with served(around(Noise), at="0") as (remote, _, _):
        assert not torch.equal(remote(X), remote(X))


def test_memory_that_is_not_yet_filled_is_not_compared():
    def forward(self, x):
        result = torch.empty_like(y := self.a(x))
        result[:2], result[2:] = self.b(y[:2]), self.c(y[2:])
        return result

    with served(lambda: with_forward(forward).eval(), at="a") as (remote, _, whole):
        assert_close(remote(X), whole(X))


def test_a_setting_may_differ_in_its_last_bit():
    slope = float(np.nextafter(np.float32(0.1), np.float32(1)))
    own, other = around(lambda: nn.LeakyReLU(0.1)), around(lambda: nn.LeakyReLU(slope))
    with served(own, at="0", on_server=other) as (remote, _, whole):
        assert_close(remote(X), whole(X))


def test_another_loss_is_refused_even_after_a_random_layer():
    class Sample(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    model, other = (seeded(around(Sample, True)) for _ in range(2))
    with (
        pt.Server(other, X, labels=Y, loss=lambda out, y: F.cross_entropy(out, y)) as server,
        pytest.raises(pt.PartitionerError, match="differ in the loss"),
    ):
        pt.connect(server.address, model, X, at="0", labels=Y, loss=lambda o, y: F.nll_loss(o, y))


def test_the_clients_list_gets_what_the_loss_logs_on_the_server():
    def logging_to(log):
        def loss(output, labels):
            log.append((value := F.cross_entropy(output, labels)).item())
            return value

        return {**TRAINING, "loss": loss}

    model, other = (seeded(around(training=True)) for _ in range(2))
    own, servers = [], []
    with (
        pt.Server(other, X, device="cpu", **logging_to(servers)) as server,
        pt.connect(server.address, model, X, at="0", **logging_to(own)) as remote,
    ):
        losses = [remote.step(X, labels=Y) for _ in range(3)]
    assert (own, servers) == (losses, [])


def test_a_number_that_changes_at_every_step_is_sent_and_not_traced_again():
    def build():
        return with_forward(lambda self, x, strength: self.b(self.a(x) * strength))

    with served(build, (X, 0.5), at="a", **TRAINING) as (remote, _, whole):
        sent = sent_by(remote)
        for strength in np.linspace(1, 2, 8).tolist():
            loss = remote.step(X, strength, labels=Y)
            assert loss == pytest.approx(step(whole, X, strength, labels=Y), rel=1e-5)
        assert [name for name, _ in sent].count("Trace") <= 2
        remote.state_dict()


def test_the_server_learns_only_the_outcome_of_a_comparison():
    def build():
        def forward(self, x):
            y = self.a(x)
            return self.b(y * 2 if y[0, 0].item() > 0 else y)

        return with_forward(forward).eval()

    with served(build, at="item") as (remote, _, whole):
        sent, values = sent_by(remote), []
        for x in (X * 3.21, -X * 3.21):
            assert_close(remote(x), whole(x))
            values.append(whole.a(x)[0, 0].item())
        assert math.prod(values) < 0
        traces = [message for name, message in sent if name == "Trace"]
        assert traces and not any(repr(v).encode() in m for v in values for m in traces)


def test_a_setting_changed_while_the_server_restarts_is_followed():
    build = around(nn.LeakyReLU)
    first, model = pt.Server(seeded(build), X, device="cpu"), seeded(build)
    with pt.connect(first.address, model, X, at="0") as remote:
        remote(X)
        first.stop()
        with pt.Server(seeded(build), X, device="cpu", listen=first.address):
            model[1].negative_slope = 0.5
            assert_close(remote(X), model(X))


def test_an_autocast_around_a_call_is_refused():
    with (
        served(around(), at="0") as (remote, _, _),
        torch.autocast("cpu"),
        pytest.raises(pt.PartitionerError, match="autocast around a call"),
    ):
        remote(X)


@pytest.mark.parametrize("number", [np.float32, np.float64])
def test_a_rate_may_be_a_numpy_number(number):
    with served(around(training=True), at="0", **TRAINING) as (remote, _, whole):
        remote.step(X, labels=Y, lr=number(0.25))
        F.cross_entropy(whole(X), Y).backward()
        torch.optim.SGD(whole.parameters(), lr=0.25).step()
        assert_close(remote.state_dict(), whole.state_dict())


def test_an_optimizer_that_couples_parameters_is_refused():
    options = {**TRAINING, "optimizer": timm.optim.Lamb}
    with (
        pytest.raises(pt.PartitionerError, match="depends on the others"),
        served(around(training=True), at="0", **options),
    ):
        pass


def test_the_optimizers_state_outlives_the_connection_with_the_weights():
    model, other, whole = (seeded(around(training=True)) for _ in range(3))
    own, plain = torch.optim.Adam(model.parameters()), torch.optim.Adam(whole.parameters())
    shared = {"labels": Y, "loss": F.cross_entropy}
    with (
        pt.Server(other, X, device="cpu", optimizer="adam", **shared) as server,
        pt.connect(server.address, model, X, at="0", optimizer=own, **shared) as remote,
    ):
        remote.step(X, labels=Y)
        remote.state_dict()
    F.cross_entropy(whole(X), Y).backward()
    plain.step()
    assert_close(own.state_dict()["state"], plain.state_dict()["state"])
