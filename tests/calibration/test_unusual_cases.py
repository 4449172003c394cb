"""Calibrations of models, data and codecs that are unlike an image classifier's."""

import copy
import functools
import itertools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn

import partitioner as pt
from partitioner.calibration import drafts, survey
from partitioner.wire import codec_named
from tests.calibration.test_calibrate import classifier, images, plan_for, quick
from tests.runtime.test_coding import Blank


def mlp(*widths):
    torch.manual_seed(0)
    pairs = itertools.pairwise(widths)
    layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1]).eval()


def profile_of(work):
    return pt.profile(work, mode="inference", repeats=1, warmup=0, device="cpu")


def test_a_transform_is_not_judged_on_the_few_calls_that_it_was_fitted_to():
    work = pt.Workload(mlp(64, 64, 64, 4), torch.randn(1, 128, 64))
    data = (torch.randn(56, 1, 64) + 0.1 * torch.randn(56, 128, 64)).split(1)
    calibration = quick(work, data[:16], cuts=["1"], codecs=["transform:0.25"])
    plan = plan_for(choice := calibration.choices[0], calibration, profile_of(work))
    errors = []
    sent_bytes = []
    with (
        pt.Server(copy.deepcopy(work)) as server,
        pt.connect(server.address, work, at=plan) as remote,
    ):
        for x in (*data[:8], *data[16:]):
            expected = work.model(x).detach()
            errors.append((remote(x) - expected).norm() / expected.norm())
            sent_bytes.append(remote.last_call.up_bytes)
    assert choice.change.measured == pytest.approx(np.mean(errors[:8]), rel=1e-3)
    # On new data, the rest is the request's own header.
    assert 100 < np.mean(sent_bytes[8:]) - plan.up_bytes < 350


def test_a_codec_with_its_level_is_measured_at_every_cut_that_could_win():
    work = pt.Workload(mlp(64, 4000, 2000, 1000, 500, 4), torch.randn(1, 64))
    data = [torch.randn(16, 64)]
    named = quick(work, data, cuts=(), codecs=["int8"])
    sizes = {tensor.name: tensor.size_bytes for tensor in named.graph.tensors}
    assert min(sizes[choice.cut] for choice in named.choices) <= 4000
    assert len(named.choices) > 1


def test_the_examples_labels_say_where_the_classes_are_if_the_data_has_none():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 16, 1), nn.ReLU(), nn.Conv1d(16, 3, 1)).eval()
    labels = torch.zeros(1, 20, dtype=torch.int64)
    work = pt.Workload(model, torch.randn(1, 2, 20), labels=labels, loss=F.cross_entropy)
    assert quick(work, [torch.randn(16, 2, 20)], cuts=["1"]).basis.answers == 16 * 20


@pytest.mark.parametrize("batch", [1, 3])
def test_a_batch_of_sequences_is_no_image(batch):
    work = pt.Workload(nn.Sequential(nn.Conv1d(10, 2, 3)).eval(), torch.randn(batch, 10, 32))
    found = quick(work, [torch.randn(50, 10, 32)], cuts=["input"], codecs=["jpeg:90", "step:1"])
    assert [choice.codec for choice in found.choices] == ["step:1"]


def test_an_inputs_gradient_is_not_rounded_since_the_change_would_not_show_it():
    work = classifier()
    work.args[0].requires_grad_()
    data = [(images(), torch.arange(96) % 6)]
    (choice,) = quick(work, data, mode="training", cuts=["input"]).choices
    assert choice.codec == "step:0.5 + lossless"


def test_a_codec_that_draws_random_numbers_leaves_the_dropout_as_it_was():
    class Drawing(pt.Codec):
        name = "drawing"

        def encode(self, values):
            return {"values": values + 0 * torch.randn(values.shape).numpy()}

        def decode(self, parts, shape):
            return parts["values"]

    work = classifier()
    work.model.insert(6, nn.Dropout())
    data = [(images(), torch.arange(96) % 6)]
    found = quick(work, data, mode="training", codecs=[Drawing(), "lossless"])
    assert [abs(choice.change.measured) < 1e-9 for choice in found.choices] == [True, True]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.text = nn.Linear(200, 3)

    def forward(self, words, age):
        return self.text(words) + age


def test_a_users_codec_in_a_plan_gets_the_smallest_tensors_too():
    work = pt.Workload(TwoInputs().eval(), (torch.randn(1, 200), torch.ones(1, 3)))
    nn.init.constant_(work.model.text.bias, 10)
    data = [(torch.randn(16, 200), torch.ones(16, 3))]
    calibration = quick(work, data, cuts=["input"], codecs=[Blank(), "lossless"])
    choice = calibration.choices[0]
    assert {t.tensor: t.value.codec for t in choice.tensors} == {"words": "blank", "age": "blank"}
    plan = plan_for(choice, calibration, profile_of(work))
    # A tensor that the plan does not name, as on another path, is not passed over either.
    unnamed = replace(plan, compression=replace(choice, tensors=choice.tensors[:1]))
    with pt.Server(copy.deepcopy(work), codecs=[Blank()]) as server:
        for own in (plan, unnamed):
            with pt.connect(server.address, work, at=own, codec=Blank()) as remote:
                assert torch.equal(remote(*work.args)[0], work.model.text.bias)


def test_lossless_replaces_a_plans_codec_even_if_the_plan_has_some_of_it():
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = mlp(200, 200, 200)
            self.tail = mlp(400, 200, 3)

        def forward(self, x):
            return self.tail(torch.cat([self.head(x), x], 1))

    work = pt.Workload(Joined().eval(), x := torch.randn(1, 200))
    calibration = quick(work, [torch.randn(16, 200)], cuts=["head.2"])
    plan = plan_for(calibration.choices[0], calibration, profile_of(work))
    assert set(plan.codec.split(" + ")) == {"step:0.5", "lossless"}
    with (
        pt.Server(copy.deepcopy(work)) as server,
        pt.connect(server.address, work, at=plan, codec="lossless") as remote,
    ):
        assert torch.equal(remote(x), work.model(x))


def test_a_plan_is_refused_for_weights_that_were_only_scaled_or_if_it_lost_its_basis():
    calibration = quick(classifier(), [images()])
    plan = plan_for(calibration.choices[0], calibration, profile_of(classifier()))
    scaled = classifier()
    scaled.model[3].weight.data *= 1.1
    with pt.Server(copy.deepcopy(scaled)) as server:
        with pytest.raises(pt.PartitionerError, match="other weights"):
            pt.connect(server.address, scaled, at=plan)
        with pytest.raises(pt.PartitionerError, match="Plan again"):
            pt.connect(server.address, scaled, at=replace(plan, calibrated_on=None))


def test_a_run_does_not_go_on_from_one_with_another_metric_or_layer(tmp_path, monkeypatch):
    real = survey.Survey.choices
    surveyed = []

    def first_cut(slope, metric):
        def choices(self, *args):
            surveyed.append(self._cut)
            if self._cut == "4":
                raise KeyboardInterrupt
            return real(self, *args)

        surveyed.clear()
        work = classifier()
        work.model[4] = nn.LeakyReLU(slope)
        monkeypatch.setattr(survey.Survey, "choices", choices)
        with pytest.raises(KeyboardInterrupt):
            quick(work, [images()], cuts=["2", "4"], metric=metric, save_to=tmp_path / "c.json")
        return surveyed[0]

    mean, norm = lambda y, _: y.mean(), lambda y, _: y.norm()
    runs = [(0.1, mean), (0.1, mean), (0.1, norm), (0.2, norm)]
    assert [first_cut(*run) for run in runs] == ["2", "4", "2", "2"]


def test_functions_differ_by_their_code_and_by_the_numbers_that_they_hold():
    def within(limit):
        return lambda output, labels: (output - labels).abs().lt(limit).float().mean()

    functions = [
        *(within(0.1), within(0.2), lambda y, _: y.sum(), lambda y, _: y.mean()),
        *(functools.partial(F.smooth_l1_loss, beta=beta) for beta in (1, 2)),
        *(nn.HuberLoss(delta=1), nn.HuberLoss(delta=2).forward, torch.dist),
    ]
    assert len({repr(drafts.source_of(own)) for own in functions}) == len(functions)
    assert drafts.source_of(within(0.1)) == drafts.source_of(functions[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": images().split(2)}, "batches of at most 2, and the example has 4"),
        ({"batches": [F.interpolate(images(), 17)]}, "no sample is about that size"),
        ({"batches": [(images() / 0, torch.arange(96) % 6)], "mode": "training"}, "not finite"),
        ({"codecs": [("step", "unbiased")]}, "only for training"),
    ],
)
def test_what_would_measure_something_else_is_refused(options, message):
    with pytest.raises(pt.PartitionerError, match=message):
        quick(classifier(), **{"batches": [images()]} | options)


def test_an_autocast_around_it_is_refused():
    with torch.autocast("cpu"), pytest.raises(pt.PartitionerError, match="autocast"):
        quick(classifier(), [images()])


def test_an_input_with_the_name_of_a_node_is_told_apart_from_its_result(tmp_path):
    class Clashing(nn.Module):
        def __init__(self):
            super().__init__()
            self.text = nn.Linear(200, 150)
            self.fc = nn.Linear(150, 3)

        def forward(self, text):
            return self.fc(self.text(text) + text[:, :150])

    work = pt.Workload(Clashing().eval(), torch.zeros(4, 200))
    calibration = quick(work, [torch.randn(96, 200)], cuts=["text"], codecs=["step:0.01"])
    sizes_bytes = {own.tensor: own.value.size_bytes for own in calibration.choices[0].tensors}
    assert sizes_bytes["text"] > sizes_bytes["text[0]"]

    # The first release stored both as `text`.
    profile = pt.profile(work, mode="inference", device="cpu")
    (tmp_path / "old.json").write_bytes(profile.to_json().replace(b"text[0]", b"text"))
    old = pt.load(tmp_path / "old.json")
    assert old.graph == profile.graph
    plan = pt.plan(
        old, profile, pt.Link("1kbps"), calibration=calibration, max_change=0.05, at="text"
    )
    assert plan.compression


def test_a_damaged_bound_or_transform_is_refused(tmp_path):
    calibration = quick(classifier(), [images()], codecs=["transform:1"])
    fit = calibration.fits["2"]
    with pytest.raises(pt.PartitionerError, match="damaged"):
        codec_named("transform:1", fit | {"unit": replace(fit["unit"], data=bytes(4))})
    content = json.loads(calibration.to_json())
    content["choices"][0]["change"] |= {"measured": 0.5, "bound": 0.001}
    (tmp_path / "c.json").write_text(json.dumps(content))
    with pytest.raises(pt.PartitionerError, match="below what was measured"):
        pt.load(tmp_path / "c.json")
