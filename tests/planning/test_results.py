"""Outputs and written-back state, which the device needs after a call."""

import pytest
from msgspec.structs import replace

import partitioner as pt
from partitioner.core.graph import Graph, Node, State
from tests.planning.graphs import floats, slow_and_fast


def recurrent(training):
    """`cell` turns `x` and the old `hidden` into the new one, which `fc` also reads."""
    tensors = (
        floats("x", 100, 100),
        floats("hidden", 100, 300),
        floats("cell", 100, 300, producer=0, gradient=training),
        floats("fc", 100, 700, producer=1, gradient=training),
    )
    nodes = (Node("cell", "GRUCell", "", (0, 1), (), 0, True), Node("fc", "", "", (2,), (), 0))
    state = State("hidden", "attribute", reads=(1,), writes=(2,))
    graph = Graph(nodes, tensors, (3,), states=(state,))
    return slow_and_fast(graph, "training" if training else "inference")


def test_state_comes_back_in_training_and_no_gradient_answers_it():
    plan = pt.plan(*recurrent(training=True), "wifi", at="input")
    assert (plan.up_bytes, plan.down_bytes) == (40_000 + 120_000, 120_000)
    assert [c.gradient_bytes for c in plan.crossing if c.source == "server"] == [0]
    assert "The raw input (x) leaves the device." in plan.notes


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_results_are_never_narrowed_whichever_way_they_cross(precision):
    pair = recurrent(training=False)
    whole = pt.plan(*pair, "wifi", at="input", precision=precision)
    # The input is features, which cross exactly. The old state is narrowed.
    assert 40_000 < whole.up_bytes < 40_000 + 0.6 * 120_000
    assert whole.down_bytes == 120_000 + 280_000
    assert pt.plan(*pair, "wifi", at="cell", precision=precision).up_bytes == 120_000


@pytest.mark.parametrize(("training", "returned_bytes"), [(False, 400_000), (True, 120_000)])
def test_the_device_needs_memory_for_what_comes_back(training, returned_bytes):
    pair = recurrent(training)
    assert pt.plan(*pair, "wifi", at="input").device_memory_bytes == 160_000 + returned_bytes
    with pytest.raises(pt.PartitionerError, match="--memory-limit is to blame"):
        pt.plan(*pair, "wifi", memory_limit=160_000 + returned_bytes - 1)


def test_profiles_that_write_back_other_state_are_of_other_models():
    device, server = recurrent(training=False)
    traced = replace(device.graph, nodes=tuple(replace(n, mixes=True) for n in device.graph.nodes))
    device = replace(device, graph=traced)
    with pytest.raises(pt.PartitionerError, match="state written back"):
        pt.plan(device, replace(server, graph=replace(traced, states=())), "wifi")
    stored = replace(server, graph=replace(server.graph, states=()))
    assert pt.plan(device, stored, "wifi", at="input").down_bytes == 400_000


def test_a_lone_input_size_is_not_for_kept_state():
    plan = pt.plan(*recurrent(training=False), "wifi", at="input", input_size=1000)
    assert plan.up_bytes == 1000 + 120_000
