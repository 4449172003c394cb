import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

import partitioner as pt

QUICK = {"device": "cpu", "repeats": 1, "warmup": 0}


class Fed(nn.Module):
    def __init__(self, layer, feed=lambda layer, x: layer(x)[0]):
        super().__init__()
        self.layer, self.feed, self.fc = layer, feed, nn.Linear(8, 3)

    def forward(self, x):
        return self.fc(self.feed(self.layer, x))


def transposed(layer, x):
    return layer(x.transpose(0, 1))[0]


def packed(layer, x):
    return layer(pack_padded_sequence(x, [10] * 4))[1][0]


def any_loss(output, labels):
    return output.mean() + labels.mean()


@pytest.mark.parametrize(
    ("model", "shape", "labels", "size"),
    [
        (Fed(nn.LSTM(8, 8)), (10, 4, 8), None, 4),
        (Fed(nn.LSTM(8, 8)), (10, 4, 8), (4,), 4),
        (Fed(nn.LSTM(8, 8)), (10, 4, 8), (10, 4), 4),
        (Fed(nn.LSTM(8, 8)), (10, 4, 8), (10,), None),
        (Fed(nn.LSTM(8, 8), transposed), (4, 10, 8), None, 4),
        (Fed(nn.GRU(8, 8, batch_first=True)), (4, 10, 8), None, 4),
        (Fed(nn.GRU(8, 8, batch_first=True), transposed), (10, 4, 8), None, 4),
        (Fed(nn.GRUCell(8, 8), lambda cell, x: cell(x[0])), (10, 4, 8), None, 4),
        (Fed(nn.MultiheadAttention(8, 2), lambda own, x: own(x, x, x)[0]), (10, 4, 8), None, 4),
        (Fed(nn.TransformerEncoderLayer(8, 2, 8)), (10, 4, 8), None, 4),
        (Fed(nn.LSTM(8, 8), packed), (10, 4, 8), None, None),
        (Fed(nn.LSTM(8, 8), packed), (10, 4, 8), (4,), 4),
        (Fed(nn.Identity()), (10, 4, 8), (4,), 4),
        (Fed(nn.Identity()), (1, 10, 8), (10,), 1),
        (Fed(nn.Identity()), (2, 3, 8, 8), (3, 4), 2),
    ],
)
def test_a_profiles_batch_is_right_or_unknown(model, shape, labels, size):
    options = {"labels": torch.ones(labels), "loss": any_loss} if labels else {}
    assert pt.profile(model, torch.randn(shape), **options, **QUICK).method.batch_size == size


def test_a_packed_input_has_the_batch_of_its_sequences():
    model = Fed(nn.LSTM(8, 8), lambda layer, x: layer(x)[1][0])
    sequences = pack_sequence([torch.randn(5, 8), torch.randn(3, 8)])
    assert pt.profile(model, (sequences,), **QUICK).method.batch_size == 2


def classifier():
    model = Fed(nn.LSTM(8, 8), lambda layer, x: layer(x)[0][-1])
    return pt.Workload(model, torch.randn(10, 4, 8), {}, torch.randint(3, (4,)), F.cross_entropy)


def test_another_batch_leaves_a_sequence_its_length():
    work = pt.workload(f"{__name__}:classifier", batch=5)
    assert (work.args[0].shape, work.labels.shape) == ((10, 5, 8), (5,))
    profile = pt.profile(work, **QUICK)
    plan = pt.plan(profile, profile, "wifi", samples=1000, batch_size=5)
    assert plan.epoch_s == pytest.approx(200 * plan.total_s)


def test_another_batch_is_refused_if_either_axis_could_be_it():
    with pytest.raises(pt.PartitionerError, match="which axis"):
        pt.workload(f"{__name__}:classifier", inputs="4x4x8", batch=5)
