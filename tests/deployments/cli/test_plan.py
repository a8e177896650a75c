import re

import pytest
from typer.testing import CliRunner

from deployments.cli import commands as cli
from engine_worker.checkpoints.model_config import read_model_config
from tests.support import engines, tiny
from tests.support.real_shapes import DEEPSEEK_V3, GPT_OSS_120B, QWEN_3_5_35B

LLAMA_3_8B = tiny.CONFIG | {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "dtype": "bfloat16"}
LLAMA_3_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
LLAMA_3_8B |= {"max_position_embeddings": 8192}


@pytest.fixture
def plan(tmp_path):
    def run(config, *options):
        tiny.write_json(tmp_path / "config.json", config)  # and no other file
        return CliRunner().invoke(cli.app, ["plan", str(tmp_path), *map(str, options)], catch_exceptions=False)

    return run


def shards(result):
    """The weights and the cache of each, in GiB."""
    return [(float(a), float(b)) for a, b in re.findall(r"^stage .* (\S+) +(\S+)$", result.stdout, re.MULTILINE)]


def tokens(result):
    return int(re.search(r"cache has ([\d,]+) tokens", result.stdout)[1].replace(",", ""))


def test_the_cache_takes_what_the_weights_leave(plan):
    result = plan(LLAMA_3_8B, "--memory", 24)
    weights = 2 * 8_030_261_248  # its published parameter count
    assert shards(result) == [pytest.approx((weights / 2**30, 0.85 * 24 - weights / 2**30), abs=0.01)]
    assert tokens(result) == pytest.approx((0.85 * 24 * 2**30 - weights) / (32 * 8 * 128 * 2 * 2), abs=32)


@pytest.mark.parametrize(("config", "billions"), [(GPT_OSS_120B, 116.8), (QWEN_3_5_35B, 34.7), (DEEPSEEK_V3, 671)])
def test_the_smallest_layout_holds_a_whole_context(plan, config, billions):
    result = plan(config)
    assert sum(weights for weights, _ in shards(result)) * 2**30 / 2e9 == pytest.approx(billions, rel=0.03)
    assert all(weights + cache < 68.02 for weights, cache in shards(result))
    assert tokens(result) >= config["max_position_embeddings"]


def test_one_shard_fewer_does_not_fit(plan):
    assert "--pipeline-parallel-stages 1 --tensor-parallel-shards 4" in plan(GPT_OSS_120B).stdout
    result = plan(GPT_OSS_120B, "--tensor-parallel-shards", 3)
    assert result.exit_code == 1 and re.search("has 73.2 GiB of weights, and may use 68.0", result.stderr)


def test_a_given_layout_has_the_weights_that_its_shards_load(plan, tmp_path):
    result = plan(LLAMA_3_8B, "--cpu", "--pipeline-parallel-stages", 2, "--tensor-parallel-shards", 3)
    loaded = engines.shards(read_model_config(tmp_path), 2, 3, "q8")
    assert [weights for weights, _ in shards(result)] == [round(each.weight_bytes / 2**30, 2) for each in loaded]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--memory", 0.01], "no layout of up to 128 shards"),
        (["--tensor-parallel-shards", 33], "can be split 1 to 32 ways"),
        (["--max-single-sequence-length", 9000], "the model's context is 8192"),
    ],
)
def test_what_cannot_be_planned_is_explained(plan, options, cause):
    result = plan(LLAMA_3_8B, *options)
    assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ([], None),
        (["--max-single-sequence-length", 4096], "4096"),
        (["--memory", 24, "--max-single-sequence-length", 32768], None),
    ],
)
def test_the_suggested_flags_give_the_planned_context(plan, options, length):
    first_line = plan(LLAMA_3_8B | {"max_position_embeddings": 32768}, *options).stdout.splitlines()[0]
    assert first_line.partition("--tensor-parallel-shards 1")[2] == (
        f" --max-single-sequence-length {length}" if length else ""
    )


def test_a_context_that_memory_cuts_is_pointed_out(plan):
    assert "8,192 tokens is cut" in plan(LLAMA_3_8B, "--memory", 18, "--tensor-parallel-shards", 1).stdout
    assert "is cut" not in plan(LLAMA_3_8B).stdout


def test_a_cache_of_int8_takes_about_half(plan):
    flags = LLAMA_3_8B, "--cpu", "--max-num-sequence", 16
    plain, narrow = plan(*flags), plan(*flags, "--kv-cache-dtype", "int8")
    ((weights, cache),) = shards(plain)
    assert shards(narrow) == [pytest.approx((weights, cache * (128 + 4) / (256 + 4)), abs=0.011)]
    assert "--kv-cache-dtype int8" in narrow.stdout and "dtype" not in plain.stdout


def test_slots_for_adapters_take_room_from_the_cache(plan):
    plain, slotted = plan(LLAMA_3_8B), plan(LLAMA_3_8B, "--max-lora-rank", 64)
    inputs_and_outputs = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336)
    slots = 8 * 32 * 64 * inputs_and_outputs * 2 / 2**30
    ((weights, cache),) = shards(plain)
    assert shards(slotted) == [pytest.approx((weights + slots, cache - slots), abs=0.011)]
    assert "--enable-lora --max-loras 8 --max-lora-rank 64" in slotted.stdout and "lora" not in plain.stdout
