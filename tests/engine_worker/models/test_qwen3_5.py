"""What test_families.py leaves open about Qwen3.5: its real shape, its split, and configs that it must refuse."""

import pytest

from engine_worker.checkpoints.model_config import read_model_config
from engine_worker.compiler import cubins
from engine_worker.compiler.graph import export_model
from engine_worker.compiler.passes import compile_module
from engine_worker.compiler.targets import target_named
from engine_worker.models.architectures.qwen3_5 import Qwen35Moe
from engine_worker.models.blocks.gated_delta import GatedDeltaNet
from engine_worker.scheduling.cache_cost import CacheCost
from tests.engine_worker.kernels.test_gpu_machine_code import NO_SPILLS
from tests.support import engines
from tests.support.families.qwen3_5 import FAMILIES


def qwen_35b_a3b(layers=40):
    """The other fields have Transformers' defaults, which are this model's."""
    text = {"hidden_size": 2048, "num_hidden_layers": layers, "num_experts": 256}
    return Qwen35Moe(model_type="qwen3_5_moe", text_config=text)


def test_the_size_of_a_real_model():
    (model,) = engines.shards(qwen_35b_a3b(), quantization="q0bf16", target="sm_90")
    assert model.cache_cost == CacheCost(token=10 * 2 * 2 * 256 * 2, state=30 * 4 * (32 * 128 * 128 + 3 * 8192))
    assert 69e9 < model.weight_bytes < 70e9


@pytest.mark.parametrize("ranks", [3, 5, 16])
def test_each_value_head_is_on_one_rank_beside_its_key_head(ranks):
    values = []
    for shard in engines.shards(qwen_35b_a3b(layers=1), ranks=ranks):
        (block,) = (each for each in shard.all_blocks if isinstance(each, GatedDeltaNet))
        queries, keys, own, *_ = (each.rows[::128] for each in block.projection.slices)
        for number, row in enumerate(own):
            values.append(head := (row - 4096) // 128)
            partner = (number + block.shape.skipped) // block.shape.group
            assert queries[partner] == keys[partner] - 2048 == head // 2 * 128
    assert values == list(range(32))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"layer_types": ["linear_attention"]}, "one entry for each"),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, "layer_types"),
        ({"linear_num_key_heads": 3}, "multiple of linear_num_key_heads"),
        ({"linear_key_head_dim": 48}, "linear_key_head_dim"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_by_name(fields, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        read_model_config(FAMILIES["qwen3_5_text"].write(tmp_path, **fields))


@pytest.mark.nvcc
@pytest.mark.large
def test_a_real_model_compiles_without_spills_and_its_layers_share_kernels(monkeypatch):
    target, compile_to_cubin = target_named("sm_90"), cubins.compile_to_cubin
    few, whole = (
        export_model(target, engines.shards(qwen_35b_a3b(layers), 1, 2, "q0bf16", target.name)[0]) for layers in (8, 40)
    )
    assert len(few.functions) == len(whole.functions)

    def compile_strictly(source, arch):
        made.append(compile_to_cubin(source, arch, *NO_SPILLS))
        return made[-1]

    made = []
    monkeypatch.setattr(cubins, "compile_to_cubin", compile_strictly)
    with cubins.cuda_as_cubins():
        compile_module(whole, target)
    assert [cubin[:4] for cubin in made] == [b"\x7fELF"]
