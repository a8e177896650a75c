"""The ways in which a config.json may say the same thing, and those that cannot be told apart."""

import pytest

from engine_worker.checkpoints.generation_defaults import default_generation
from engine_worker.checkpoints.model_config import read_model_config
from tests.support import engines, tiny
from tests.support.families import FAMILIES
from tests.support.real_shapes import DEEPSEEK_V3, GPT_OSS_120B, QWEN_3_5_35B

SIZES = {name: value for name, value in tiny.CONFIG.items() if name not in ("rope_theta", "architectures")}
SIZES |= {"head_dim": 128, "max_position_embeddings": 8192}
SAVED = {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FULL, SLIDING = "full_attention", "sliding_attention"
GEMMA_4 = FAMILIES["gemma4"].config


@pytest.fixture
def read(tmp_path):
    def read(config):
        tiny.write_json(tmp_path / "config.json", config)
        tiny.write_json(tmp_path / "preprocessor_config.json", {})
        return read_model_config(tmp_path)

    return read


def assert_has_yarn_on_its_own_rope(config):
    rope = config.rope_parameters
    assert (rope.rope_type, rope.factor, rope.rope_theta, rope.partial_rotary_factor) == ("yarn", 4, 5e6, 0.5)
    assert config.max_position_embeddings == 32768


@pytest.mark.parametrize(
    "fields", [{"rope_parameters": SAVED, "rope_scaling": YARN}, {"rope_parameters": SAVED | YARN}]
)
def test_yarn_added_to_a_config_of_transformers_5(read, fields):
    assert_has_yarn_on_its_own_rope(read(SIZES | fields))


@pytest.mark.parametrize("place", ["rope_scaling", "rope_parameters", "text_config"])
@pytest.mark.parametrize(
    ("outer", "inner", "rope"),
    [
        ("qwen3_5", "qwen3_5_text", SAVED),
        ("mistral3", "mistral", SAVED),
        ("gemma3", "gemma3_text", {FULL: SAVED, SLIDING: {}}),
        ("gemma4", "gemma4_text", {FULL: SAVED, SLIDING: {}}),
        ("llava", "llama", SAVED),
    ],
)
def test_yarn_reaches_a_nested_text_model(read, outer, inner, rope, place):
    text = SIZES | {"model_type": inner, "rope_parameters": rope}
    added = {place: text | {"rope_scaling": YARN} if place == "text_config" else YARN}
    config = {"model_type": outer, "text_config": text, "vision_config": {}, "image_token_index": 299}
    assert_has_yarn_on_its_own_rope(read(config | added))


def test_a_larger_factor_keeps_the_rest_of_a_models_own_yarn(read):
    config = read(FAMILIES["mistral3-ministral3"].config | {"rope_scaling": {"rope_type": "yarn", "factor": 32}})
    assert (config.rope_parameters.llama_4_scaling_beta, config.max_position_embeddings) == (0.3, 32 * 128)


def test_rope_scaling_replaces_a_familys_default(read):
    rope = read(GPT_OSS_120B | {"rope_scaling": YARN}).rope_parameters
    assert (rope.truncate, rope.rope_theta) == (True, 150000)


def test_gemmas_sliding_layers_keep_their_own_rope(read):
    fields = {"rope_parameters": {FULL: SAVED, SLIDING: {}}, "rope_scaling": YARN, "rope_local_base_freq": 500}
    local = read(SIZES | {"model_type": "gemma3_text"} | fields).local_rope
    assert (local.rope_type, local.rope_theta) == ("default", 500)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GEMMA_4 | {"rope_scaling": YARN}, "'proportional' cannot also be scaled with 'yarn'"),
        (GEMMA_4 | {"rope_parameters": YARN}, "'proportional' cannot also be scaled with 'yarn'"),
        (SIZES | {"rope_parameters": {"rope_type": "llama3"}, "rope_scaling": YARN}, "'llama3' cannot also"),
        (SIZES | {"rope_parameters": {FULL: SAVED}}, "under full_attention"),
        (SIZES | {"rope_scaling": {"factor": 4}}, "a factor needs a rope_type"),
        (SIZES | {"rope_scaling": "yarn"}, "must be objects"),
        (QWEN_3_5_35B | {"text_config": []}, "text_config must be an object"),
        (SIZES | {"model_type": "gemma3_text", "sliding_window": None}, "sliding_window must be a number"),
        (SIZES | {"head_dim": None}, "without head_dim, .* hidden_size / num_attention_heads, which is 16"),
        (SIZES | {"head_dim": None, "num_attention_heads": None}, "json: num_attention_heads: Field required$"),
    ],
)
def test_an_error_names_the_cause(read, config, cause):
    with pytest.raises(ValueError, match=cause):
        read(config)


@pytest.mark.parametrize(
    ("kind", "fields", "windows"),
    [
        ("mistral", {}, [4096] * 3),
        ("mistral", {"sliding_window": None}, [None] * 3),
        ("mistral", {"sliding_window": 64, "layer_types": [FULL, SLIDING, FULL]}, [None, 64, None]),
        ("ministral3", {}, [None] * 3),
        ("phi3", {}, [None] * 3),
        ("mixtral", EXPERTS, [None] * 3),
        ("smollm3", {"use_sliding_window": True, "no_rope_layer_interval": 2}, [None] * 3),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": None}, [None] * 3),
        ("qwen3_moe", EXPERTS | {"use_sliding_window": True}, [4096] * 3),
        ("qwen3_moe", EXPERTS | {"use_sliding_window": True, "sliding_window": None}, [None] * 3),
    ],
)
def test_windows_are_those_of_transformers(read, kind, fields, windows):
    (shard,) = engines.shards(read(SIZES | {"model_type": kind} | fields))
    assert [block.window for block in shard.caches] == windows


def test_deepseek_tells_null_from_a_missing_key(read):
    names = "norm_topk_prob", "rope_interleave", "q_lora_rank"
    missing = {name: value for name, value in DEEPSEEK_V3.items() if name not in names}
    found = [read(config) for config in (missing, missing | dict.fromkeys(names))]
    values = [(each.routing.is_normalized, bool(each.rope_interleave), each.q_lora_rank) for each in found]
    assert values == [(True, True, 1536), (False, False, None)]


@pytest.mark.parametrize(("outer", "stops"), [({}, (5, 6)), ({"eos_token_id": 7}, (7,))])
def test_eos_may_be_in_the_text_config(tmp_path, outer, stops):
    tiny.write_json(tmp_path / "config.json", {"text_config": {"eos_token_id": [5, 6]}} | outer)
    assert default_generation(tmp_path).stop_token_ids == stops
