"""Served splits whose tensors go through codecs, against the same done by hand to the model."""

import copy
from typing import Any

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner import execution
from partitioner.core.fits import Packed
from partitioner.wire import codec_named, fit_transform, gather
from tests.splitting import assert_same_training


class TopK(pt.Codec):
    name = "top-quarter"

    def encode(self, values):
        flat = values.ravel()
        places = np.argsort(np.abs(flat), kind="stable")[-(flat.size // 4) :]
        return {"places": places.astype(np.int32), "values": flat[places]}

    def decode(self, parts, shape):
        values = np.zeros(np.prod(shape), np.float32)
        values[parts["places"]] = parts["values"]
        return values


class Blank(pt.Codec):
    name = "blank"

    def encode(self, values):
        return {}

    def decode(self, parts, shape):
        return np.zeros(shape)


def by_hand(codec, tensor):
    codec = codec_named(codec) if isinstance(codec, str) else codec
    parts = codec.encode(tensor.detach().numpy())
    return torch.from_numpy(codec.decode(parts, tensor.shape)).view(tensor.shape)


def small(activation=nn.ReLU):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), activation(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(200, 40), nn.ReLU(), nn.Linear(40, 5)),
    )
    x, y = torch.randn(6, 3, 16, 16), torch.randint(5, (6,))
    return pt.Workload(model, (x,), {}, y, F.cross_entropy)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pt.Server(small(), codecs=[TopK()], save_to=tmp_path_factory.mktemp("tails")) as running:
        yield running


@pytest.mark.parametrize("codec", ["lossless", "step:0.5", "signs:1", TopK()])
def test_inference_gives_what_the_tail_makes_of_the_decoded_tensor(server, codec):
    work = small()
    (x,) = work.args
    with pt.connect(server.address, small(), at="2", mode="inference", codec=codec) as remote:
        found = remote(x)
        assert remote.last_call.up_bytes < 0.95 * work.model[:3](x).nbytes
    assert_close(found, work.model[3:](by_hand(codec, work.model[:3](x))))
    assert torch.equal(found, work.model(x)) == (codec == "lossless")


def train(address, work, at, **codecs):
    with pt.connect(address, work, at=at, mode="training", **codecs) as remote:
        for _ in range(3):
            remote.step(*work.args, labels=work.labels, lr=0.05)
        return copy.deepcopy(remote.state_dict()), remote.last_call


def train_by_hand(work, cuts, forward=lambda t: t.detach(), backward=lambda g: g):
    optimizer = torch.optim.SGD(work.model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(3):
        (x,) = work.args
        passed = []
        for start, end in zip((0, *cuts), cuts, strict=False):
            sent = work.model[start:end](x)
            passed.append((sent, x := forward(sent).requires_grad_()))
        work.loss(work.model[cuts[-1] :](x), work.labels).backward()
        for sent, arrived in reversed(passed):
            sent.backward(backward(arrived.grad))
        optimizer.step()
        optimizer.zero_grad()
    return work.model.state_dict()


@pytest.mark.parametrize(("at", "cuts"), [("2", [3]), (["2", "4"], [3, 5])])
def test_the_gradient_passes_straight_through_a_users_codec_in_either_direction(server, at, cuts):
    found, _ = train(server.address, small(), at, codec=(own := TopK()), gradient_codec=own)
    expected = train_by_hand(small(), cuts, *[lambda t: by_hand(own, t)] * 2)
    assert_same_training(found, expected, small().model.state_dict())


@pytest.mark.parametrize("at", ["1", "2", "5", ["4", "7"]])
def test_leaving_out_what_a_relu_discards_changes_nothing(server, at):
    found, record = train(server.address, small(), at, codec="lossless", gradient_codec="lossless")
    assert_same_training(found, train_by_hand(small(), [2]), small().model.state_dict())
    # The gradient is then as sparse as the tensor. Whole, it would be about twice the size.
    assert record.down_bytes < 1.2 * record.up_bytes + 600


def test_a_zero_from_anything_else_keeps_its_gradient():
    class Rounded(nn.Module):
        def forward(self, x):
            return x + (x.round() - x).detach()

    with pt.Server(small(Rounded)) as server:
        found, _ = train(
            server.address, small(Rounded), "2", codec="lossless", gradient_codec="lossless"
        )
    expected = train_by_hand(small(Rounded), [3])
    assert_same_training(found, expected, small().model.state_dict())


def test_a_zero_that_autograd_did_not_see_being_made_keeps_its_gradient():
    class RoundedPool(nn.Module):
        def forward(self, x):
            x = F.max_pool2d(x, 2)
            x.data.round_()
            return x

    def build():
        work = small()
        work.model[2] = RoundedPool()
        return work

    with pt.Server(build()) as server:
        found, _ = train(server.address, build(), "2", codec="lossless", gradient_codec="lossless")
    assert_same_training(found, train_by_hand(build(), [3]), build().model.state_dict())


def through(codecs, **tensors):
    message = gather(execution.encode(None, tensors, codecs))
    known = {codec.key: codec for codec in codecs.values()}
    return execution.decode(message, Any, "cpu", lambda _: known)[1]


def test_a_users_codec_may_use_unsigned_parts_and_fill_the_same_arrays_again():
    class Thrifty(pt.Codec):
        name = "thrifty"
        sent = torch.zeros(4, dtype=torch.uint16).numpy()
        made = torch.zeros(4).numpy()

        def encode(self, values):
            self.sent[:] = values
            return {"values": self.sent}

        def decode(self, parts, shape):
            self.made[:] = parts["values"]
            return self.made

    tensors = {"a": torch.arange(4.0), "b": torch.full((4,), 60000.0)}
    assert_close(through(dict.fromkeys(tensors, Thrifty()), **tensors), tensors)


def test_a_users_codec_that_cannot_decode_is_named():
    class Short(Blank):
        def decode(self, parts, shape):
            return np.zeros(3)

    with pytest.raises(pt.PartitionerError, match="blank failed to decode 2x2 values"):
        through({"a": Short()}, a=torch.zeros(2, 2))


def test_a_half_near_its_limit_is_not_rounded_up_to_infinity():
    tensor = torch.full((1, 512), 65000.0, dtype=torch.float16)
    assert through({"a": codec_named("signs:4")}, a=tensor)["a"].eq(65504).all()
    tensor[0, 0] = torch.inf
    assert torch.equal(through({"a": codec_named("signs:4")}, a=tensor)["a"], tensor)


def test_transforms_that_differ_only_in_their_mean_are_told_apart():
    a = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
    fit = fit_transform(a.numpy().T, None, 1)
    moved = fit | {"mean": Packed.of(fit["mean"].array() + 5)}
    codecs = {"a": codec_named("transform:0.01", fit), "b": codec_named("transform:0.01", moved)}
    assert_close(through(codecs, a=a, b=a + 5), {"a": a, "b": a + 5}, atol=0.05, rtol=0)


def test_rounded_training_stays_near_in_far_fewer_bytes(server):
    plain, plain_record = train(server.address, small(), "1")
    found, record = train(
        server.address, small(), "1", codec="signs:0.1", gradient_codec="unbiased:0.5"
    )
    assert_same_training(found, plain, small().model.state_dict(), tolerance=0.3)
    assert record.up_bytes < plain_record.up_bytes / 6
    assert record.down_bytes < plain_record.down_bytes / 10


def test_a_server_runs_only_the_codecs_that_it_was_started_with():
    with pt.Server(small()) as server, pytest.raises(pt.PartitionerError, match="Start the server"):
        pt.connect(server.address, small(), at="2", codec=TopK())


def test_a_users_codec_is_not_passed_over_for_a_small_or_raw_tensor():
    model = nn.Linear(3, 2).eval()
    x = torch.ones(1, 3)
    with (
        pt.Server(copy.deepcopy(model), x, codecs=[Blank()]) as server,
        pt.connect(server.address, model, x, at="input", codec=Blank()) as remote,
    ):
        assert_close(remote(x)[0], model.bias)


def test_a_codec_that_fails_or_writes_to_its_input_is_named(server):
    class InPlace(TopK):
        def encode(self, values):
            values += 1

    with pytest.raises(pt.PartitionerError, match=r"top-quarter failed.*read-only"):
        pt.connect(server.address, small(), at="2", mode="inference", codec=InPlace())


@pytest.mark.parametrize(
    ("codecs", "message"),
    [([TopK], "not a codec"), ([TopK(), TopK()], "Another codec"), (["step:1"], "not a codec")],
)
def test_what_is_no_codec_is_refused(codecs, message):
    with pytest.raises(pt.PartitionerError, match=message):
        pt.Server(small(), codecs=codecs)


def test_a_tensor_over_the_limit_is_refused_however_small_it_crosses():
    work = small()
    with (
        pt.Server(small(), max_message="100kB") as server,
        pt.connect(server.address, work, at="input", mode="inference", codec="lossless") as remote,
    ):
        with pytest.raises(pt.PartitionerError, match="would expand to 307 kB"):
            remote(torch.zeros(100, 3, 16, 16))
        assert_close(remote(*work.args), small().model(*work.args))


def test_an_emulated_link_adds_what_the_recorded_bytes_would_take(server):
    """A busy machine can only make the link slower, so only that side is bounded."""
    work = small()
    link = pt.Link("800kbps", "1.6Mbps", "30ms")
    with pt.connect(server.address, work, at="2", mode="inference", emulate=link) as remote:
        assert remote.last_call is None
        remote(*work.args)
        record = remote.last_call
        assert record.transfer_s > record.up_bytes / 1e5 + record.down_bytes / 2e5 + 0.03
    assert 0 < record.up_bytes - 6 * 8 * 7 * 7 * 4 < 600 and 0 < record.down_bytes - 6 * 5 * 4 < 600
    assert min(record.device_s, record.server_s, record.packing_s) > 0
    assert record.packing_s < record.transfer_s < record.total_s
