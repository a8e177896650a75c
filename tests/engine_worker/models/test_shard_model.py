import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_worker.kernels.parameters import Matrix
from engine_worker.models.architectures.llama import Llama
from engine_worker.models.blocks.block import Block, parameters_of
from engine_worker.models.shard_model import assign_layers
from tests.support import engines, tiny

SMOLLM2 = Llama(
    model_type="llama",
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
)


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 40), st.data())
def test_the_slices_cover_the_model_once(kv_heads, sharing, layers, data):
    shape = {"num_attention_heads": kv_heads * sharing, "num_key_value_heads": kv_heads, "num_hidden_layers": layers}
    config = Llama(**tiny.CONFIG | shape | {"intermediate_size": 32 * 67, "vocab_size": 3001})
    stages, ranks = data.draw(st.integers(1, layers)), data.draw(st.integers(1, kv_heads * sharing))
    shards = engines.shards(config, stages, ranks)
    assert [shard.coord.index for shard in shards] == list(range(stages * ranks))
    assert [layer for shard in shards[::ranks] for layer in shard.layers] == list(range(layers))
    first_layers = [(shard.blocks[0], shard.blocks[1].branch, shard.blocks[2].branch) for shard in shards[:ranks]]
    shares = [
        (attention.qkv.slices[0].rows, mlp.down.slices[0].columns, embedding.tokens)
        for embedding, attention, mlp in first_layers
    ]
    for ranges, size in zip(zip(*shares, strict=True), (kv_heads * sharing * 32, 32 * 67, 3008), strict=True):
        assert all(ranges) and [item for each in ranges for item in each] == list(range(size))
    assert all(shard.layers for shard in shards)
    for _, attention, _ in first_layers:
        queries, keys, _ = (heads_of(each.rows, 32) for each in attention.qkv.slices)
        read = [head for head, count in zip(keys, attention.heads.queries_per_kv, strict=True) for _ in range(count)]
        assert read == [head // sharing for head in queries]


def heads_of(rows, size):
    return range(rows.start // size, rows.stop // size)


def test_two_ranks_share_the_middle_kv_head():
    halves = [shard.blocks[1].branch for shard in engines.shards(SMOLLM2, 1, 2)]
    assert [(heads_of(half.qkv.slices[1].rows, 64), half.heads.queries_per_kv) for half in halves] == [
        (range(2), (3, 1)),
        (range(1, 3), (2, 3)),
    ]


def test_the_last_stage_gets_fewer_layers_for_the_output_head():
    assert [len(part.layers) for part in engines.shards(SMOLLM2, 2, 1)] == [19, 11]


@pytest.mark.parametrize(("stages", "ranks", "message"), [(1, 10, "1 to 9"), (31, 1, "1 to 30")])
def test_an_impossible_split_names_the_possible_ones(stages, ranks, message):
    with pytest.raises(ValueError, match=message):
        engines.shards(SMOLLM2, stages, ranks)


def test_stages_are_balanced_by_what_their_blocks_cost():
    class WideAtFirst(Llama):
        def layer(self, at):
            return super().layer(at) * (4 if at.layer < 2 else 1)

    config = WideAtFirst(**tiny.CONFIG | {"num_hidden_layers": 10})
    assert assign_layers(config, 2, 1) == [range(2), range(2, 10)]


def test_the_cache_is_the_sum_of_what_the_blocks_keep():
    keys_and_values = 30 * 3 * 64 * 2
    assert engines.shards(SMOLLM2)[0].cache_bytes_per_token == 2 * keys_and_values + 4 * keys_and_values // 64  # scales
    assert engines.shards(SMOLLM2, quantization="q0f16")[0].cache_bytes_per_token == 2 * keys_and_values
    assert engines.shards(SMOLLM2, quantization="q0f32")[0].cache_bytes_per_token == 4 * keys_and_values


def test_a_tied_matrix_is_held_once():
    tied, untied = (engines.shards(SMOLLM2.model_copy(update={"tie_word_embeddings": t}))[0] for t in (True, False))
    assert len(tied.parameters) == len(untied.parameters) - 1


def test_a_block_may_hold_lists_of_blocks_and_parameters():
    (model,) = engines.shards(Llama.model_validate(tiny.CONFIG))
    holder = Block()
    holder.blocks = list(model.blocks[1:])
    holder.own = parameters_of(model.blocks[:1])
    assert set(parameters_of([holder])) == set(model.parameters)


def test_describing_a_model_needs_no_tvm():
    code = "import sys, engine_worker.models.shard_model, deployments.settings.serve; assert 'tvm' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_q4_spends_more_bits_on_the_sensitive_matrices():
    (model,) = engines.shards(SMOLLM2, quantization="q4")
    matrices = [each for each in model.parameters if isinstance(each, Matrix)]
    bits = {part.name: each.format.type.bits for each in matrices for part in each.slices}

    def in_layer(number):
        names = "self_attn.v", "self_attn.o", "mlp.up", "mlp.down"
        return [bits[f"model.layers.{number}.{name}_proj.weight"] for name in names]

    assert in_layer(0) == in_layer(2) == in_layer(29) == [5, 4, 5, 8]
    assert in_layer(3) == in_layer(28) == [5, 4, 4, 4]
    assert bits["model.embed_tokens.weight"] == 8
