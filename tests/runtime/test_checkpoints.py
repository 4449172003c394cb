"""However a user takes weights or optimizer state from a client, they are the unsplit model's."""

import io

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner.runtime import stand_ins
from tests.runtime.test_agreement import X, Y, build, connected, sgd, step


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(remote, whole, optimizer, count=2):
    for _ in range(count):
        remote.step(X, labels=Y)
        step(whole, optimizer)


@pytest.mark.parametrize("at", ["a", "loss"])
def test_closing_brings_the_optimizer_however_the_weights_were_fetched(at):
    model, served, whole = build(), build(), build()
    own, plain = sgd(model), sgd(whole)
    with connected(model, served, {"optimizer": own}, {"optimizer": sgd(served)}, at) as remote:
        train(remote, whole, plain)
        model.state_dict()
    assert_close(own.state_dict()["state"], plain.state_dict()["state"])


def test_a_checkpoint_may_be_taken_in_inference_mode():
    model, served, whole = build(), build(), build()
    own, plain = sgd(model), sgd(whole)
    with connected(model, served, {"optimizer": own}, {"optimizer": sgd(served)}) as remote:
        for _ in range(2):
            train(remote, whole, plain)
            with torch.inference_mode():
                assert_close(remote.state_dict(), whole.state_dict())
                assert_close(own.state_dict()["state"], plain.state_dict()["state"])


def test_views_that_were_kept_from_before_follow_the_training():
    model, served, whole = build(), build(), build()
    plain = sgd(whole)
    before_connecting = model.state_dict()
    sides = {"optimizer": sgd(model)}, {"optimizer": sgd(served)}
    with connected(model, served, *sides) as remote:
        row = model.c.weight.data[1]
        train(remote, whole, plain)
        assert_close(row, whole.c.weight.data[1])
        train(remote, whole, plain)
        assert_close(before_connecting, whole.state_dict())
        train(remote, whole, plain)
    assert type(row) is torch.Tensor


def test_no_objects_are_searched_for_views_of_a_tensor_that_has_none(monkeypatch):
    weight = nn.Parameter(torch.ones(3))
    view = weight.detach()[1:]
    assert [id(found) for found in stand_ins.views_of([weight]) if found.shape == (2,)] == [
        id(view)
    ]
    del view
    monkeypatch.delattr("gc.get_objects")
    assert stand_ins.views_of([weight]) == []


def chain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


BY_FUNCTION = {"optimizer": plain_sgd}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_torchscript_exports_the_trained_tail():
    model, whole = chain(), chain()
    with connected(model, chain(), BY_FUNCTION, BY_FUNCTION, "0") as remote:
        train(remote, whole, plain_sgd(whole.parameters()))
        torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    file.seek(0)
    assert_close(torch.jit.load(file).state_dict(), whole.state_dict())


@pytest.mark.parametrize("wrapped_side", [0, 1])
def test_a_saved_tail_has_the_clients_keys(wrapped_side):
    models, whole = [chain(), chain()], chain()
    inner = models[0]
    models[wrapped_side] = nn.DataParallel(models[wrapped_side], device_ids=None).cpu()
    with connected(*models, BY_FUNCTION, BY_FUNCTION, "0") as remote:
        train(remote, whole, plain_sgd(whole.parameters()))
        path = remote.close()
    loaded = models[0].load_state_dict(safetensors.torch.load_file(path), strict=False)
    assert not loaded.unexpected_keys
    assert_close(inner.state_dict(), whole.state_dict())


@pytest.mark.parametrize("closes", [False, True])
def test_statistics_that_adapt_in_inference_reach_the_client(closes):
    model, served, whole = chain().eval(), chain().eval(), chain().eval()
    for own in (model, served, whole):
        own[2].train()
    with connected(model, served, at="0") as remote, torch.no_grad():
        for _ in range(2):
            assert_close(remote(X), whole(X))
        if closes:
            remote.close()
        assert_close(model.state_dict(), whole.state_dict())


def test_losses_that_agree_on_even_scores_are_told_apart_by_their_gradients():
    models = [chain(), chain()]
    for model in models:
        nn.init.zeros_(model[3].weight)
        nn.init.zeros_(model[3].bias)
    losses = [{"loss": lambda y, t: F.cross_entropy(y, t, label_smoothing=0.1)}]
    losses.append({"loss": lambda y, t: F.cross_entropy(y, t)})
    with (
        pytest.raises(pt.PartitionerError, match="loss's gradient"),
        connected(*models, *losses, "0"),
    ):
        pass
