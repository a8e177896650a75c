"""SmolLM2-360M's 15 query and 5 KV heads, which neither two ranks nor three can share evenly."""

import pytest

from tests.support import engines, tiny

ITS_HEADS = {"num_attention_heads": 15, "num_key_value_heads": 5, "head_dim": 64, "num_hidden_layers": 1}


def top_logprobs(model, ranks):
    with engines.group(model, ranks=ranks, quantization="q0f32", max_total_sequence_length=512) as make_engine:
        choice = engines.generate_one(make_engine(), tiny.random_tokens(150), max_tokens=16, top_logprobs=5)
    return {(at, token): value for at, entry in enumerate(choice.logprobs) for token, value in entry["top_logprobs"]}


@pytest.mark.large
@pytest.mark.parametrize("model", [None, "HuggingFaceTB/SmolLM2-360M-Instruct"])
def test_two_and_three_ranks_give_one_shards_logprobs(model, tmp_path):
    model = model or tiny.write_checkpoint(tmp_path, **ITS_HEADS)
    expected = top_logprobs(model, 1)
    for ranks in (2, 3):
        found = top_logprobs(model, ranks)
        assert found == pytest.approx(expected, abs=1e-3)
        print(f"{ranks} ranks: off by at most {max(abs(found[key] - expected[key]) for key in found):.1e}")
