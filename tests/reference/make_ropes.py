"""Writes the frequencies and amplitudes that Transformers gives some kinds of RoPE."""

import copy

from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.reference.make_reference import write

MODEL = {"hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 131072, "rope_theta": 150000.0}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
FIELDS = [
    {"rope_scaling": YARN},
    {"rope_scaling": YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0}},
    {"rope_scaling": YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "truncate": False}},
    {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}},
    {"rope_scaling": YARN | {"mscale": 0.707}},
    {"rope_scaling": YARN | {"attention_factor": 1.2}, "partial_rotary_factor": 0.5},
    {"rope_scaling": YARN | {"factor": None}},
    {"rope_scaling": YARN, "original_max_position_embeddings": 1024},
    {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0}},
]


def case(fields):
    config = LlamaConfig(**copy.deepcopy(fields))
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
    return {"fields": fields, "frequencies": frequencies.tolist(), "amplitude": amplitude}


if __name__ == "__main__":
    write("ropes.jsonl", {}, [case(MODEL | fields) for fields in FIELDS])
