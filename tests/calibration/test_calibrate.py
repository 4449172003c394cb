"""Calibrations, against the served split that each choice describes and the unsplit model."""

import copy
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import partitioner as pt
from partitioner.calibration import survey
from partitioner.calibration.cuts import promising_cuts
from partitioner.wire import codec_named
from tests.runtime.test_coding import TopK

BUDGET = 0.05


def classifier(batch=4):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(288, 6)),
    )
    nn.init.zeros_(model[-1].bias)
    model[-1].weight.data -= model[-1].weight.data.mean(1, keepdim=True)
    labels = torch.zeros(batch, dtype=torch.int64)
    return pt.Workload(model.eval(), (torch.randn(batch, 3, 16, 16),), {}, labels, F.cross_entropy)


def images(count=96, seed=1):
    coarse = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return (
        (F.interpolate(coarse, size=16, mode="bilinear") * 300 - 20).round().clamp(0, 255) - 128
    ) / 16


def quick(work, batches, **options):
    options = {
        "max_change": BUDGET,
        "codecs": ["step:0.5"],
        "cuts": ["2"],
        "device": "cpu",
    } | options
    return pt.calibrate(work, batches, **options)


def plan_for(choice, calibration, profile):
    """A plan that has to take this choice."""
    only = replace(calibration, choices=(choice,))
    slow = pt.Link("1kbps")
    plan = pt.plan(profile, profile, slow, calibration=only, max_change="99%", at=choice.cut)
    assert plan.compression == choice
    return plan


@pytest.fixture(scope="module")
def calibration():
    return pt.calibrate(classifier(), [images()], max_change=BUDGET, device="cpu")


@pytest.fixture(scope="module")
def profile():
    return pt.profile(classifier(), mode="inference", repeats=2, warmup=0, device="cpu")


def test_every_choice_sends_and_changes_just_what_a_served_split_does(
    calibration, profile, tmp_path
):
    families = {choice.codec.partition(":")[0] for choice in calibration.choices}
    assert families >= {"lossless", "uint8", "jpeg", "step"}
    assert any(choice.change.measured > 0 for choice in calibration.choices)
    answers = classifier().model(images()).argmax(1)
    with pt.Server(classifier()) as server:
        for choice in calibration.choices:
            plan_for(choice, calibration, profile).save(tmp_path / "plan.json")
            plan = pt.load(tmp_path / "plan.json")
            # The last third is what a transform was fitted to.
            count = 64 if choice.codec.startswith("transform") else 96
            batches = images()[:count].split(4)
            with pt.connect(server.address, classifier(), at=plan) as remote:
                calls = [(remote(x).argmax(1), remote.last_call.up_bytes) for x in batches]
            found, sent_bytes = zip(*calls, strict=True)
            changed = torch.cat(found) != answers[:count]
            assert changed.double().mean() == pytest.approx(plan.change)
            assert choice.change.low <= plan.change <= min(choice.change.high, choice.change.bound)
            # The rest is the request's own header.
            assert 0 < np.mean(sent_bytes) - plan.up_bytes < 400


def test_each_lossy_family_has_a_level_within_the_budget(calibration):
    for (_, family), own in itertools.groupby(
        calibration.choices, lambda choice: (choice.cut, choice.codec.partition(":")[0])
    ):
        if family in ("step", "transform"):
            assert 0 < min(choice.change.bound for choice in own) <= BUDGET


def test_a_transform_is_fitted_saved_and_followed_by_a_server(profile, tmp_path):
    quick(classifier(), [images()], codecs=["transform"], save_to=tmp_path / "c.json")
    calibration = pt.load(tmp_path / "c.json")
    plan = plan_for(calibration.choices[0], calibration, profile)
    assert plan.codec.startswith("transform:") and "matrix" in plan.fits["2"]
    x = images(4, seed=2)
    with (
        pt.Server(classifier()) as server,
        pt.connect(server.address, classifier(), at=plan) as remote,
    ):
        found = remote(x)
    expected = classifier().model(x)
    assert 0 < (found - expected).norm() < 0.1 * expected.norm()


def test_a_plan_is_refused_for_other_weights_or_another_mode(calibration, profile):
    plan = plan_for(max(calibration.choices, key=lambda c: c.change.bound), calibration, profile)
    with pt.Server(classifier()) as server:
        with pytest.raises(pt.PartitionerError, match="calibrated for inference"):
            pt.connect(server.address, classifier(), at=plan, mode="training")
        with pt.connect(server.address, classifier(), at=plan, precision="fp32") as remote:
            assert torch.equal(remote(images()), classifier().model(images()))
    tuned = classifier()
    tuned.model[3].weight.data *= 1 + 0.02 * torch.randn_like(tuned.model[3].weight)
    with (
        pt.Server(copy.deepcopy(tuned)) as server,
        pytest.raises(pt.PartitionerError, match="other weights"),
    ):
        pt.connect(server.address, tuned, at=plan)


def test_the_model_the_data_and_the_generators_are_left_as_they_were():
    work = classifier()
    work.model.insert(0, nn.ReLU(inplace=True)).insert(2, nn.BatchNorm2d(8)).train()
    state = copy.deepcopy(work.model.state_dict())
    data = [(images(), torch.arange(96) % 6)]
    random_state = torch.get_rng_state()
    for mode in ("inference", "training"):
        quick(work, data, mode=mode, cuts=["4"])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(work.model.state_dict(), state, rtol=0, atol=0)
    assert work.model.training and all(p.grad is None for p in work.model.parameters())
    assert torch.equal(data[0][0], images())


def test_every_form_of_the_data_gives_the_same():
    x, y = images(), torch.arange(96) % 6
    shuffled = DataLoader(TensorDataset(x, y), batch_size=8, shuffle=True)
    forms = [[x], x.split(4), ((own, None) for own in x.split(32)), shuffled, [{"input": x}]]
    changes = [quick(classifier(), form, codecs=["step:2"]).choices[0].change for form in forms]
    assert changes[0].measured > 0
    assert [change.measured for change in changes] == [changes[0].measured] * len(forms)


def test_a_regressor_gets_its_relative_error_and_a_metric_its_drop():
    work = pt.Workload(classifier().model, classifier().args)
    head, tail = work.model[:3], work.model[3:]

    def rounded(x):
        with (
            pt.Server(copy.deepcopy(work)) as server,
            pt.connect(server.address, work, at="2", codec="step:0.5") as remote,
        ):
            return [remote(own) for own in x.split(4)]

    found = rounded(images())
    expected = tail(head(images())).detach().split(4)
    pairs = list(zip(found, expected, strict=True))
    calibration = quick(work, [images()])
    assert calibration.basis.measure == "error"
    errors = [((one - other).norm() / other.norm()).item() for one, other in pairs]
    assert calibration.choices[0].change.measured == pytest.approx(np.mean(errors), rel=1e-3)

    calibration = quick(work, [images()], metric=lambda output, truth: -F.l1_loss(output, truth))
    drops = [F.l1_loss(one, other).item() for one, other in pairs]
    assert calibration.choices[0].change.measured == pytest.approx(np.mean(drops), rel=1e-3)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 64)
        self.mix = nn.Linear(64, 64)
        self.out = nn.Linear(64, 7)

    def forward(self, ids, attention_mask):
        return {"logits": self.out(self.mix(self.embed(ids)).relu())}


def test_each_token_is_an_answer_at_any_length_and_padding_is_none():
    torch.manual_seed(0)
    batches = []
    for length in range(8, 28):
        mask = (torch.arange(length) < length - 3).long()[None]
        batches.append({"ids": torch.randint(50, (1, length)), "attention_mask": mask})
    calibration = quick(pt.Workload(Tagger().eval(), (), batches[0]), batches, cuts=["mix"])
    assert (calibration.basis.samples, calibration.basis.answers) == (20, sum(range(5, 25)))
    assert 0 < calibration.choices[0].change.measured < 0.3


@pytest.mark.parametrize("kind", ["state", "noise", "branch"])
def test_a_model_that_remembers_draws_or_branches_changes_only_by_its_codec(kind):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Linear(8, 300), nn.Linear(300, 300), nn.Linear(300, 4)
            self.hidden = torch.zeros(300)

        def forward(self, x):
            x = self.b(self.a(x).relu())
            if kind == "state":
                self.hidden = x = 0.5 * self.hidden + x
            elif kind == "noise":
                x = x + torch.randn_like(x)
            elif x[0, 0] > 0:
                x = -x
            return self.c(x)

    torch.manual_seed(0)
    work = pt.Workload(Odd().eval(), torch.randn(1, 8))
    work.model.hidden = torch.zeros(1, 300)
    data = DataLoader(torch.randn(40, 8), batch_size=1, shuffle=True)
    calibration = quick(work, data, cuts=["relu"], codecs=["step:0.002"])
    assert 0 < calibration.choices[0].change.measured < 0.002
    assert not work.model.hidden.any()


def test_a_training_choice_has_the_cosine_and_bytes_of_a_served_step():
    def build():
        work = classifier()
        sgd = torch.optim.SGD(work.model.train().parameters(), lr=1.0)
        return pt.Workload(work.model, work.args, {}, work.labels, work.loss, sgd)

    steps = list(zip(images(64).split(4), (torch.arange(64) % 6).split(4), strict=True))
    codecs = [("signs:1", "unbiased:2")]
    calibration = quick(build(), steps, mode="training", codecs=codecs, cuts=["1"])
    profile = pt.profile(build(), repeats=1, warmup=0, device="cpu")
    plan = plan_for(calibration.choices[0], calibration, profile)
    drops = []
    down_bytes = []
    with pt.Server(build()) as server:
        for x, y in steps:
            work = build()
            F.cross_entropy(work.model(x), y).backward()
            expected = torch.cat([p.grad.flatten() for p in work.model.parameters()])
            start = nn.utils.parameters_to_vector(work.model.parameters()).detach()
            with pt.connect(server.address, trained := build(), at=plan) as remote:
                remote.step(x, labels=y)
                remote.fetch()
                down_bytes.append(remote.last_call.down_bytes)
            moved = start - nn.utils.parameters_to_vector(trained.model.parameters()).detach()
            drops.append(1 - F.cosine_similarity(moved, expected, dim=0).item())
    assert calibration.basis.measure == "gradient"
    assert plan.change == pytest.approx(np.mean(drops), rel=0.02) and plan.change > 1e-3
    assert 0 < np.mean(down_bytes) - plan.down_bytes < 400


def test_a_users_codec_is_measured_beside_the_others_and_must_be_given_to_run(profile):
    calibration = quick(classifier(), [images()], codecs=[TopK()])
    assert {"top-quarter", "lossless"} < {choice.codec for choice in calibration.choices}
    choice = next(choice for choice in calibration.choices if choice.codec == "top-quarter")
    plan = plan_for(choice, calibration, profile)
    with pt.Server(classifier(), codecs=[TopK()]) as server:
        with pytest.raises(pt.PartitionerError, match="pass it to connect"):
            pt.connect(server.address, classifier(), at=plan)
        with pt.connect(server.address, classifier(), at=plan, codec=TopK()) as remote:
            found = remote(images()).argmax(1)
    assert found.shape == (96,) and remote.last_call.up_bytes < 0.55 * 96 * 8 * 8 * 8 * 4


def test_an_interrupted_run_goes_on_where_it_stopped(tmp_path, monkeypatch, profile):
    path = tmp_path / "c.json"
    options = {"cuts": ["input", "2", "4"], "save_to": path}
    surveyed = []
    real = survey.Survey.choices

    def choices(self, *args):
        surveyed.append(self._cut)
        if len(surveyed) in (2, 6):
            raise KeyboardInterrupt
        return real(self, *args)

    monkeypatch.setattr(survey.Survey, "choices", choices)
    with pytest.raises(KeyboardInterrupt):
        quick(classifier(), [images()], **options)
    with pytest.raises(pt.PartitionerError, match="interrupted"):
        pt.plan(profile, profile, "4g", calibration=pt.load(f"{path}.unfinished"))
    resumed = quick(classifier(), images().split(4)[::-1], **options)
    assert [choice.cut for choice in resumed.choices] == ["input", "2", "4"]
    assert pt.load(path) == resumed and list(tmp_path.iterdir()) == [path]
    with pytest.raises(KeyboardInterrupt):
        quick(classifier(), [images()], **options)
    # The file that was whole stays so, and other data starts again.
    assert pt.load(path) == resumed
    quick(classifier(), [images(seed=5)], **options)
    assert surveyed == ["input", "2", "2", "4", "input", "2", "input", "2", "4"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_change": 0.01}, "96 samples are too few.*at least 230"),
        ({"samples": 20}, "20 samples are too few"),
        ({"max_change": 5}, "like 1% or 0.01"),
        ({"cuts": ["layer9"]}, "No node or module"),
        ({"codecs": ["zip"]}, "unknown"),
        ({"codecs": ["jpeg"], "cuts": ["2"]}, "No codec suits"),
        ({"metric": "accuracy"}, "answers, error or a function"),
        ({"metric": lambda output, labels: output}, "one number"),
        ({"mode": "training"}, "no labels"),
        ({"batches": []}, "no samples"),
        ({"batches": [torch.zeros(96, 3, 5, 5)]}, "failed on the data"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(pt.PartitionerError, match=message):
        quick(classifier(), **{"batches": [images()]} | options)


def test_the_cuts_that_could_win_in_a_resnet():
    from torchvision.models import resnet18

    graph = pt.trace(resnet18().eval(), torch.zeros(1, 3, 224, 224))
    times_s = [1.0 if node.kind == "Conv2d" else 0.01 for node in graph.nodes]
    cuts = promising_cuts(graph, times_s)
    assert cuts[:2] == ["input", "maxpool"] and "layer3.1.relu#2" in cuts and len(cuts) <= 10


def test_the_commands_go_from_a_folder_of_images_to_a_verified_plan(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        "import dataclasses, torchvision.transforms.functional as T\n"
        "from tests.calibration.test_calibrate import TopK, classifier\n"
        "def build():\n"
        "    return dataclasses.replace(classifier(), preprocess=lambda i: 9 * T.to_tensor(i))\n"
    )
    (tmp_path / "photos").mkdir()
    for number, image in enumerate((images() * 16 + 128).byte().permute(0, 2, 3, 1).numpy()):
        Image.fromarray(image).save(tmp_path / f"photos/{number}.png")
    model = ["net.py:build", "--device=cpu"]
    own = "--codec=net.py:TopK"
    done = cli("calibrate", *model, "--data=photos", "--max-change=5%", own, "-o", "c.json")
    assert done.status == 0 and "top-quarter" in done.out and "96 samples" in done.out
    assert done.out.startswith(cli("show", "c.json").out)
    assert cli("profile", *model, "--mode=inference", "--repeats=2", "-o", "p.json").status == 0
    question = ["p.json", "p.json", "--uplink=20Mbps", "--calibration=c.json", "--max-change=5%"]
    question += ["--pin=6=server"]
    plan = cli("plan", *question, "-o", "plan.json")
    assert "best uncompressed" in plan.out and pt.load("plan.json").codec in plan.out
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    verify = ["--model=net.py:build", own, "--cuts=0", "--repeats=1", "-o", "v.json"]
    assert "Give --data" in cli("verify", *question, *verify).err
    assert cli("verify", *question, *verify, "--data=photos").status == 0
    (chosen,) = (cut for cut in pt.load("v.json").cuts if cut.chosen)
    assert chosen.name == pt.load("plan.json").label and pt.load("plan.json").compression


def test_a_stored_calibration_opens_whole_and_its_transform_still_means_the_same():
    path = Path(__file__).parents[1] / "stored/calibration-1.json"
    stored = pt.load(path)
    assert json.loads(stored.to_json()) == json.loads(path.read_text())
    choice = next(c for c in stored.choices if (c.cut, c.codec) == ("input", "transform:0.05"))
    (coded,) = choice.tensors
    codec = codec_named(choice.codec, stored.fits[coded.tensor])
    sizes_bytes = [codec.encode(x.numpy())["steps"].nbytes for x in images().split(4)]
    assert np.mean(sizes_bytes) == pytest.approx(coded.value.size_bytes - 128, rel=0.1)
