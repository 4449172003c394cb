"""What counts as a changed answer, against counts by hand, for each kind of output."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import partitioner as pt
from partitioner.calibration.answers import choose_gauge
from partitioner.workloads import Call


class Masked(nn.Module):
    def forward(self, x, attention_mask=None):
        return x


def gauge_for(output, labels=None, metric="answers", args=()):
    call = Call(args, {}, labels, len(output["logits"] if isinstance(output, dict) else output))
    return choose_gauge(pt.Workload(Masked(), torch.zeros(1)), metric, output, call), call


def reaches(before, after, labels=None, args=()):
    gauge, call = gauge_for(before, labels, args=args)
    return gauge.compare(gauge.reference(before, call), after, call)


def noisy(*shape, scale=1.0):
    generator = torch.Generator().manual_seed(0)
    scores = scale * torch.randn(shape, generator=generator)
    return scores, scores + 0.3 * torch.randn(shape, generator=generator)


def classes(*shape):
    return torch.zeros(shape, dtype=torch.int64)


@pytest.mark.parametrize("ending", [F.softmax, F.log_softmax])
def test_probabilities_have_the_reaches_of_their_logits(ending):
    before, after = noisy(200, 3, scale=2)
    assert reaches(ending(before, 1), ending(after, 1)) == pytest.approx(
        reaches(before, after), rel=0.01
    )


@pytest.mark.parametrize("ending", [torch.clone, torch.sigmoid])
@pytest.mark.parametrize(
    ("shape", "labels"),
    [
        ((90,), None),
        ((90, 1), None),
        ((4, 1, 5, 6), classes(4, 5, 6)),
        ((4, 5, 6), classes(4, 5, 6)),
        ((20, 7), torch.ones(20, 7)),
    ],
)
def test_each_score_of_a_binary_or_multi_label_head_says_yes_or_no(shape, labels, ending):
    before, after = noisy(*shape)
    changed = ((before > 0) != (after > 0)).flatten().numpy()
    assert changed.any()
    assert np.array_equal(reaches(ending(before), ending(after), labels) <= 1, changed)


def test_a_logit_that_looks_like_a_probability_in_one_call_is_still_a_logit():
    gauge, call = gauge_for(torch.tensor([[0.4]]))
    reference = gauge.reference(torch.tensor([[0.4]]), call)
    gauge.reference(torch.tensor([[-2.0]]), call)
    assert gauge.compare(reference, torch.tensor([[0.3]]), call) == pytest.approx([4])


@pytest.mark.parametrize(
    ("shape", "labels", "axis"),
    [
        ((4, 3, 5, 6), None, 1),
        ((4, 3, 5, 6), classes(4, 1, 5, 6), 1),
        ((4, 5, 6, 3), classes(4, 5, 6), 3),
        ((4, 3, 20), classes(4, 20), 1),
        ((4, 20, 3), classes(80), 2),
        ((90, 4), torch.full((90, 4), 0.25), 1),
    ],
)
def test_the_labels_show_which_axis_has_the_classes(shape, labels, axis):
    before, after = noisy(*shape)
    changed = (before.argmax(axis) != after.argmax(axis)).flatten().numpy()
    assert np.array_equal(reaches(before, after, labels) <= 1, changed)


@pytest.mark.parametrize(
    ("output", "labels", "measure"),
    [
        (torch.zeros(4, 6), classes(4), "answers"),
        (torch.zeros(4, 6), classes(4, 1), "answers"),
        (torch.zeros(4, 6), classes(4, 6), "error"),
        ({"logits": torch.zeros(4, 6)}, None, "answers"),
        ({"logits": torch.zeros(4, 6)}, torch.zeros(4, 6), "error"),
        (torch.zeros(4, 3, 8, 8), classes(4, 8, 8), "answers"),
        (torch.zeros(4, 3, 8, 8), classes(4), "error"),
        (torch.zeros(4, 6, dtype=torch.complex64), None, "error"),
    ],
)
def test_there_are_answers_only_where_the_scores_are_of_classes(output, labels, measure):
    assert gauge_for(output, labels, metric=None)[0].measure == measure


def test_padding_is_left_out_if_the_mask_is_passed_by_position():
    before, after = noisy(2, 10, 4)
    mask = torch.arange(20).view(2, 10) % 10 < 6
    found = reaches(before, after, args=(before, mask))
    assert np.array_equal(found, reaches(before[mask], after[mask]))


def test_answers_that_appear_from_none_have_changed():
    assert reaches(classes(0), classes(2)).tolist() == [0, 0]


def test_a_model_that_gives_nan_unsplit_is_refused():
    with pytest.raises(pt.PartitionerError, match="unsplit model gives NaN"):
        reaches(torch.full((2, 3), torch.nan), torch.zeros(2, 3))
