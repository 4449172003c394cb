"""Library models whose code keeps hooks, caches or registries of its own."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.activations import ACT2FN

import partitioner as pt

TOKENS = torch.arange(3, 15).view(2, 6)
SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
pytestmark = pytest.mark.filterwarnings("ignore:The cut after")


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_hidden_states_come_from_both_halves_and_still_from_the_model(family, has_run):
    """The first call that asks for them adds the hooks that collect them."""
    config = getattr(transformers, f"{family}Config")(**SMALL, use_cache=False)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    config.pad_token_id, asked = 0, {"output_hidden_states": True}
    expected = (model if has_run else copy.deepcopy(model))(TOKENS, **asked).hidden_states
    points = pt.trace(model, (TOKENS,), asked).cut_points
    assert len(points) > 1
    head, tail = pt.split(model, (TOKENS,), asked, at=points[len(points) // 2].name)
    for _ in range(2):
        assert_close(tail(*head(TOKENS, **asked)).hidden_states, expected)
    assert_close(model(TOKENS, **asked).hidden_states, expected)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_a_registry_that_a_model_reads_is_left_as_it_was():
    config = transformers.DebertaV2Config(**SMALL, pooler_hidden_size=16)
    model = transformers.DebertaV2ForSequenceClassification(config).eval()
    before, expected = dict(dict.items(ACT2FN)), model(TOKENS).logits
    assert pt.trace(model, (TOKENS,)).cut_points
    assert dict(dict.items(ACT2FN)) == before
    assert_close(model(TOKENS).logits, expected)
