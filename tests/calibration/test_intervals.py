"""Intervals and bounds, against simulations whose true change is known."""

import numpy as np
import pytest
from scipy import stats

from partitioner.calibration import intervals, ladders
from partitioner.calibration.gauges import MetricDrop, RelativeError
from partitioner.core.calibration import Basis, Change, Choice
from partitioner.core.errors import PartitionerError
from partitioner.wire import FAMILIES


def reaches(rng, count, noise):
    """Leads that are even from 0 to 10, which lose a normal amount. `noise / 25` of them change."""
    lost = noise * rng.standard_normal(count)
    return np.where(lost > 0, rng.uniform(0, 10, count) / np.abs(lost), np.inf)


def true_change(noise):
    return noise / np.sqrt(2 * np.pi) / 10


@pytest.mark.parametrize("changed", [0, 1, 7, 250])
def test_the_interval_of_single_answers_is_clopper_and_pearsons(changed):
    change = intervals.change_of_answers(list(np.where(np.arange(250) < changed, 0.5, 9)[:, None]))
    expected = stats.binomtest(changed, 250).proportion_ci()
    assert (change.measured, change.low, change.high) == pytest.approx((changed / 250, *expected))


def test_the_bound_holds_and_is_far_tighter_than_a_count():
    rng = np.random.default_rng(0)
    found = [intervals.change_of_answers(list(reaches(rng, 250, 0.2)[:, None])) for _ in range(300)]
    assert np.mean([change.bound >= true_change(0.2) for change in found]) > 0.92
    assert np.median([change.bound for change in found]) < 1.6 * true_change(0.2)
    assert np.median([change.high for change in found]) > 3 * true_change(0.2)


def test_the_luckiest_of_many_choices_is_rarely_far_over_the_budget():
    """Taking the coarsest whose count is within 1% would mostly take one of over 1.5%."""
    rng = np.random.default_rng(0)
    noises = np.geomspace(0.1, 0.8, 20)
    by_bound = []
    by_count = []
    for _ in range(60):
        changes = [intervals.change_of_answers(list(reaches(rng, 250, n)[:, None])) for n in noises]
        by_bound.append(max(n for n, c in zip(noises, changes, strict=True) if c.bound <= 0.01))
        by_count.append(max(n for n, c in zip(noises, changes, strict=True) if c.measured <= 0.01))
    assert true_change(np.mean(by_bound)) < 0.01 and true_change(max(by_bound)) < 0.015
    assert true_change(np.median(by_count)) > 0.015


def test_tokens_that_change_together_count_as_one():
    rng = np.random.default_rng(0)
    lone = reaches(rng, 250, 0.5)
    together = intervals.change_of_answers([np.full(50, reach) for reach in lone])
    apart = intervals.change_of_answers(list(lone[:, None]))
    assert (together.high, together.bound) == pytest.approx((apart.high, apart.bound), rel=0.02)


def test_answers_without_scores_are_bounded_by_their_count():
    unchanged = [np.array([np.inf])] * 230
    assert 0.0099 < intervals.change_of_answers(unchanged).bound < 0.01


def test_the_interval_of_a_mean_is_students():
    values = np.random.default_rng(0).normal(0.02, 0.01, 30)
    change = intervals.change_of_means(list(values[:, None]))
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (change.measured, change.low, change.high) == pytest.approx((values.mean(), *expected))
    assert change.bound > change.high


@pytest.mark.parametrize("lost", [0, 1, 3])
def test_a_metric_that_counts_is_bounded_no_lower_than_its_count(lost):
    drops = (np.arange(920) < lost).astype(float)
    change = MetricDrop(max).change(list(drops[:, None]))
    expected = stats.binomtest(lost, 920, alternative="less").proportion_ci(0.9).high
    assert 0.999 * expected <= change.bound < 1.2 * expected


def test_an_output_with_decisions_may_jump_although_it_has_not():
    errors = list(np.full((32, 1), 1e-4))
    assert RelativeError(jumps=False).change(errors).bound == pytest.approx(1e-4)
    assert RelativeError(jumps=True).change(errors).bound == pytest.approx(
        1e-4 + 1 - 0.1 ** (1 / 32)
    )


def test_a_loss_that_is_given_as_the_metric_does_not_pass_every_codec():
    drops = np.random.default_rng(0).normal(0.3, 0.05, (40, 1))
    assert MetricDrop(max).change(list(-drops)).bound == MetricDrop(max).change(list(drops)).bound


@pytest.mark.parametrize(
    ("basis", "budget", "needed"),
    [
        (("answers", 100, 100, 100), 0.01, 230),
        (("metric", 229, 229, 229), 0.01, 230),
        (("answers", 250, 250, 250), 0.001, 2302),
        (("answers", 4, 4, 4000), 0.01, 16),
        (("gradient", 256, 2, 256), 0.01, 2048),
    ],
)
def test_too_little_data_is_refused_with_the_number_needed(basis, budget, needed):
    with pytest.raises(PartitionerError, match=f"at least {needed}\\."):
        Basis(*basis, ()).check_enough_for(budget)
    measure, samples, *others = basis
    Basis(measure, needed, *(-(-n * needed // samples) for n in others), ()).check_enough_for(
        budget
    )


@pytest.mark.parametrize("power", [0.7, 1, 2])
@pytest.mark.parametrize("start", [0.016, 0.25, 2])
def test_a_few_trials_find_a_level_within_the_budget_and_not_far_below(start, power):
    levels = FAMILIES["step"].levels

    def change(level):
        return 0.01 * (level / 0.2) ** power

    start = ladders.rough_level(levels, start, 0.0065, change)
    found = ladders.climb(levels, start, 0.01, lambda s: Choice("", (), Change(0, 0, 0, change(s))))
    assert len(found) <= 3
    assert 0.12 <= max(level for level in found if change(level) <= 0.01) <= 0.2


def test_a_level_gets_no_lower_bound_than_a_finer_one():
    bounds = {99.0: 0.02, 95.0: 0.005, 100.0: 0.001}
    measured = {level: Choice("", (), Change(0, 0, 0, bound)) for level, bound in bounds.items()}
    guarded = ladders.guarded(FAMILIES["jpeg"].levels, measured)
    assert {q: c.change.bound for q, c in guarded.items()} == {100: 0.001, 99: 0.02, 95: 0.02}


def test_the_bound_mostly_holds_where_a_few_samples_have_a_far_larger_error():
    rng = np.random.default_rng(0)

    def draw(count):
        return reaches(rng, count, np.where(rng.random(count) < 0.03, 30, 0.1))

    change = (draw(10**6) <= 1).mean()
    bounds = [intervals.change_of_answers(list(draw(920)[:, None])).bound for _ in range(100)]
    assert np.mean(np.array(bounds) >= change) > 0.7
