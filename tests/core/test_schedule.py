import random

import pytest

from partitioner.core.schedule import finish_s, turns


@pytest.mark.parametrize("calls", [0, 1, 2])
def test_one_micro_batch_takes_the_sum_of_its_legs(calls):
    legs_s = [random.Random(leg).random() for leg in range(1 + 4 * calls)]
    assert finish_s([legs_s], 0.25) == pytest.approx(sum(legs_s) + 0.25 * calls)


@pytest.mark.parametrize("seed", range(50))
def test_like_micro_batches_follow_the_slowest_leg_or_the_device(seed):
    draw = random.Random(seed)
    legs_s = [draw.random() ** 3 for _ in range(5)]
    count = draw.randint(1, 9)
    rtt_s = draw.random()
    flow_shop_s = sum(legs_s) + rtt_s + (count - 1) * max(legs_s)
    device_s = count * (legs_s[0] + legs_s[4])
    assert finish_s([legs_s] * count, rtt_s) == pytest.approx(max(flow_shop_s, device_s))


def test_in_the_u_shape_gradients_go_up_after_all_activations():
    uplink = [(t.leg, t.micro_batch) for t in turns(2, calls=2) if t.resource == "uplink"]
    assert uplink == [(1, 0), (1, 1), (5, 0), (5, 1)]
    assert finish_s([[0, 1, 0, 0, 0, 1, 0, 0, 0]] * 2, 0.0) == 4
