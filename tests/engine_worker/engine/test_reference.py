"""Every layout against Hugging Face Transformers."""

import numpy as np
import pytest

from tests.support import engines, reference, tiny
from tests.support.sizes import cases

SHARDED = {"tp2": (1, 2), "tp3": (1, 3), "pp2": (2, 1), "pp4": (4, 1), "2x2": (2, 2)}
LAYOUTS = {"one-shard": (1, 1), **SHARDED}


def real_group(layout, quantization):
    return engines.group(reference.MODEL, *LAYOUTS[layout], revision=reference.REVISION, quantization=quantization)


@pytest.mark.real_model
@pytest.mark.parametrize("layout", cases(LAYOUTS, "one-shard"))
def test_float32_gives_the_reference_text_and_logprobs(layout):
    with real_group(layout, "q0f32") as make_engine:
        engine = make_engine()
        for case in reference.CASES:
            engines.assert_matches_reference(engine, case)


def predictions(layout, quantization):
    """Our top logprobs beside the reference's at each position, with the reference's own tokens as context."""
    with real_group(layout, quantization) as make_engine:
        engine = make_engine()
        for case in reference.CASES:
            prompts = [case["prompt"] + case["tokens"][:known] for known in range(len(case["tokens"]))]
            answers = engines.generate(engine, *(engines.request(p, max_tokens=1, top_logprobs=20) for p in prompts))
            for (choice,), expected in zip(answers, case["top_logprobs"], strict=True):
                yield choice.logprobs[0]["top_logprobs"], expected


def logprob_error(layout, quantization="q8"):
    """The mean error in the logprobs of the reference's two likeliest tokens."""
    pairs = predictions(layout, quantization)
    error = np.mean([abs(dict(ours)[token] - value) for ours, expected in pairs for token, value in expected[:2]])
    print(f"{layout}: mean {quantization} logprob error {error:.4f}")
    return error


@pytest.fixture(scope="module")
def one_shard_q8_error():
    return logprob_error("one-shard")


@pytest.mark.real_model
def test_q8_is_close_to_the_reference(one_shard_q8_error):
    assert one_shard_q8_error < 0.15


@pytest.mark.real_model
@pytest.mark.parametrize("quantization", cases(["q0f16", "q0bf16"]))
def test_sixteen_bits_are_close_to_the_reference(quantization):
    # The checkpoint is in bfloat16, so the error is that of the float16 KV cache.
    assert logprob_error("one-shard", quantization) < 0.01


@pytest.mark.real_model
def test_q4_mostly_samples_the_reference_token():
    agreement = np.mean([ours[0][0] == expected[0][0] for ours, expected in predictions("one-shard", "q4")])
    print(f"q4 agreement {agreement:.3f}")
    assert agreement > 0.75


@pytest.mark.real_model
@pytest.mark.parametrize("layout", cases(SHARDED))
def test_sharding_takes_q8_no_further_from_the_reference(layout, one_shard_q8_error):
    # Another summing order rounds activations differently, so each layout gets its own sample of the same noise.
    assert logprob_error(layout) < 1.25 * one_shard_q8_error


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_other_shapes_and_rope_kinds(variant, tmp_path):
    folder = tiny.write_checkpoint(tmp_path, **tiny.VARIANTS[variant])
    engines.assert_matches_reference(engines.create(folder, quantization="q0f32"), reference.TINY_CASES[variant])


@pytest.mark.large
def test_more_ranks_than_kv_heads(tiny_model):
    with engines.group(tiny_model, stages=1, ranks=4, quantization="q0f32") as make_engine:
        engines.assert_matches_reference(make_engine(), reference.TINY_CASES["plain"])
