"""Every architecture against Hugging Face Transformers, on tiny random checkpoints."""

import pytest

from engine_worker.checkpoints.model_config import read_model_config
from engine_worker.errors import FixableError
from tests.support import engines, reference, tiny
from tests.support.sizes import cases


def write(folder, name, **overrides):
    return tiny.write_checkpoint(folder, **tiny.ARCHITECTURES[name] | overrides)


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_on_one_shard_however_it_is_scheduled(name, tmp_path):
    with engines.group(write(tmp_path, name), quantization="q0f32") as make_engine:
        engines.assert_matches_reference(make_engine(), reference.TINY_CASES[name])

        prompt = tiny.random_tokens(270)  # while it decodes, the longest window leaves the first block of keys
        alone = engines.generate_one(make_engine(), prompt, max_tokens=12)
        assert engines.generate_one(make_engine(prefill_chunk_size=7), prompt, max_tokens=12) == alone
        relatives = [engines.request(prompt[:length], max_tokens=12) for length in (140, 260, 265, 270)]
        assert engines.generate(make_engine(), *relatives)[-1] == [alone]


@pytest.mark.parametrize("name", cases(tiny.ARCHITECTURES, "gemma3"))
def test_on_two_stages_of_two_ranks(name, tmp_path):
    with engines.group(write(tmp_path, name), stages=2, ranks=2, quantization="q0f32") as make_engine:
        engines.assert_matches_reference(make_engine(), reference.TINY_CASES[name])


def test_longrope_takes_its_short_factors_when_the_context_is_within_the_trained_length(tmp_path):
    engine = engines.create(write(tmp_path, "phi3"), quantization="q0f32", max_single_sequence_length=256)
    engines.assert_matches_reference(engine, reference.TINY_CASES["phi3-short"])


def test_longrope_does_not_depend_on_the_size_of_the_cache(tmp_path):
    small, large = (
        engines.create(write(tmp_path, "phi3"), quantization="q0f32", max_total_sequence_length=n) for n in (128, 512)
    )
    assert engines.generate_one(small, tiny.random_tokens(99)) == engines.generate_one(large, tiny.random_tokens(99))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_beside_a_vision_encoder(prefix, tmp_path):
    def nest(weights):
        weights.update({name.replace("model.", prefix): weights.pop(name) for name in list(weights)})

    text = tiny.CONFIG | tiny.ARCHITECTURES["gemma3"]
    tiny.write_checkpoint(tmp_path, nest, **text)
    tiny.write_json(tmp_path / "config.json", {"model_type": "gemma3", "text_config": text, "vision_config": {}})
    engines.assert_matches_reference(engines.create(tmp_path, quantization="q0f32"), reference.TINY_CASES["gemma3"])


@pytest.mark.parametrize("name", ["llama3", "qwen3", "smollm3", "gemma3"])
def test_attention_bias_covers_every_projection_and_only_one_rank_adds_the_last(name, tmp_path):
    def biased(shard):
        names = {each.name for parameter in shard.parameters for each in parameter.slices}
        return {letter for letter in "qkvo" if f"model.layers.0.self_attn.{letter}_proj.bias" in names}

    shards = engines.shards(read_model_config(write(tmp_path, name, attention_bias=True)), ranks=2)
    assert [biased(shard) for shard in shards] == [set("qkvo"), set("qkv")]


def attention_of(config):
    return [block.heads for block in engines.shards(config)[0].caches]


def test_gemma_as_transformers_5_saves_it(tmp_path):
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1000.0},
    }
    newer = dict.fromkeys(["rope_theta", "rope_scaling", "rope_local_base_freq", "sliding_window_pattern"]) | {
        "rope_parameters": ropes,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    }
    old, new = (read_model_config(write(tmp_path, "gemma3", **fields)) for fields in ({}, newer))
    assert attention_of(new) == attention_of(old)


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("granite", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "does not generate text"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("phi3", {"partial_rotary_factor": 0.4}, "partial_rotary_factor"),
        ("phi3", {"partial_rotary_factor": 1}, "32 values"),
        ("granite", {"mlp_bias": True}, "mlp_bias"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_what_would_change_the_answer_and_is_not_supported_is_refused(name, fields, cause, tmp_path):
    with pytest.raises((ValueError, FixableError), match=cause):
        read_model_config(write(tmp_path, name, **fields))
