"""The config, the weights and the cache of a model with latent attention."""

import pytest

from engine_worker.checkpoints.model_config import read_model_config
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.compiler.weights import converted_weights
from engine_worker.config import EngineConfig
from tests.support import engines
from tests.support.families import FAMILIES


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return FAMILIES["deepseek_v3"].write(tmp_path_factory.mktemp("latent"))


@pytest.mark.parametrize("quantization", ["q8", "q4"])
def test_a_compiled_folder_gives_each_rank_the_same_weights(model, quantization, tmp_path):
    def weights(folder):
        checkpoint = find_checkpoint(EngineConfig(model=str(folder)))
        shards = engines.shards(checkpoint.model, 1, 2, quantization)
        return [converted_weights(shard.parameters, checkpoint.reader(), tmp_path).checksum for shard in shards]

    write_compiled_folder(EngineConfig(model=str(model), quantization=quantization), [], tmp_path / "compiled")
    assert weights(tmp_path / "compiled") == weights(model)


def test_kimi_k2_is_the_same_architecture(model, tmp_path):
    kimi = read_model_config(FAMILIES["deepseek_v3"].write(tmp_path, model_type="kimi_k2"))
    assert kimi.model_copy(update={"model_type": "deepseek_v3"}) == read_model_config(model)


@pytest.mark.parametrize(
    "field",
    [{"attention_bias": True}, {"kv_lora_rank": 48}, {"num_key_value_heads": 1}, {"partial_rotary_factor": 0.5}],
)
def test_what_cannot_be_run_is_refused_by_name(field, tmp_path):
    with pytest.raises(ValueError, match=next(iter(field))):
        read_model_config(FAMILIES["deepseek_v3"].write(tmp_path, qk_rope_head_dim=64, **field))


def test_the_cache_has_one_latent_and_one_rotated_key_for_each_token(model):
    (shard,) = engines.shards(read_model_config(model))
    assert [cache.bytes_per_token for cache in shard.caches.values()] == [2 * (192 + 32)] * 2
