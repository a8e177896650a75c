"""Reading PEFT's folders."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from engine_worker.checkpoints.peft_adapter import ADAPTER_WEIGHTS, PeftAdapter
from engine_worker.checkpoints.snapshot import LocalFolder
from engine_worker.errors import FixableError
from tests.support.adapters import write_adapter

QUERY = "model.layers.0.self_attn.q_proj"
STORED = f"base_model.model.{QUERY}"


def read(folder):
    return PeftAdapter(LocalFolder.at(folder))


def test_factors_in_bfloat16_and_tensors_that_are_held_whole(tiny_model, tmp_path):
    def halve(weights):
        weights |= {name: values.astype(ml_dtypes.bfloat16) for name, values in weights.items()}

    adapter = read(write_adapter(tmp_path, tiny_model, edit_weights=halve, modules_to_save=["lm_head"]))
    factors, stored = adapter.low_rank(f"{QUERY}.weight"), load_file(tmp_path / ADAPTER_WEIGHTS)
    assert (factors.a.dtype, factors.scale) == (np.float32, 2)
    assert (factors.a == stored[f"{STORED}.lora_A.weight"]).all() and factors.b.shape == (192, 4)
    assert adapter.whole_tensors == ["lm_head.weight"] and not adapter.adapts("lm_head.weight")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, r"uses DoRA \(use_dora\).*merge_and_unload"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights 'pissa_niter_4'"),
        ({"alora_invocation_tokens": [1, 2]}, "activated LoRA"),
        ({"trainable_token_indices": [299]}, "trainable tokens"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "stacked experts"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "replicated layers"),
        ({"arrow_config": {"top_k": 2}}, "uses arrow_config"),
        ({"use_something_new": True}, "uses use_something_new"),
        ({"task_type": "SEQ_CLS"}, "does not generate text"),
        ({"edit_weights": lambda w: w.clear()}, "holds no tensors"),
        ({"edit_weights": lambda w: w.pop(f"{STORED}.lora_B.weight")}, "has no .*q_proj.lora_B"),
        ({"edit_weights": lambda w: w.update({f"{STORED}.lora_A.weight": np.ones((8, 96))})}, "not matrices of rank 4"),
        ({"edit_weights": lambda w: w.update({f"{STORED}.lora_magnitude_vector": np.ones(9)})}, "no part of plain"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tiny_model, tmp_path, options, message):
    with pytest.raises(FixableError, match=message):
        read(write_adapter(tmp_path, tiny_model, **options)).low_rank(f"{QUERY}.weight")


def test_a_pickled_or_damaged_adapter(tiny_model, tmp_path):
    (write_adapter(tmp_path, tiny_model) / ADAPTER_WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FixableError, match="only a pickled adapter"):
        read(tmp_path)
    (tmp_path / ADAPTER_WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(FixableError, match="git lfs pull"):
        read(tmp_path)
