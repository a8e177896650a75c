"""gpt-oss, as its checkpoints are once their experts are widened from MXFP4."""

from tests.support.families.experts import EXPERTS, HIDDEN, family

WIDTH = HIDDEN  # as in the real ones, so that no shape shows whether a matrix is transposed
CONFIG = {
    "model_type": "gpt_oss",
    "head_dim": 64,
    "intermediate_size": WIDTH,
    "num_local_experts": EXPERTS,
    "attention_bias": True,
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention"],
    "swiglu_limit": 1.5,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 16.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 128,
        "truncate": False,
    },
}
SHAPES = {
    "self_attn.q_proj.bias": (6 * 64,),
    "self_attn.k_proj.bias": (2 * 64,),
    "self_attn.v_proj.bias": (2 * 64,),
    "self_attn.o_proj.bias": (HIDDEN,),
    "self_attn.sinks": (6,),
    "mlp.router.weight": (EXPERTS, HIDDEN),
    "mlp.router.bias": (EXPERTS,),
    "mlp.experts.gate_up_proj": (EXPERTS, HIDDEN, 2 * WIDTH),
    "mlp.experts.gate_up_proj_bias": (EXPERTS, 2 * WIDTH),
    "mlp.experts.down_proj": (EXPERTS, WIDTH, HIDDEN),
    "mlp.experts.down_proj_bias": (EXPERTS, HIDDEN),
}


def raise_sinks(weights):
    """So that they weigh something beside hundreds of keys."""
    for name in weights:
        weights[name] += 6 * name.endswith("sinks")


FAMILIES = {"gpt_oss": family(CONFIG, lambda n: SHAPES, edit_weights=raise_sinks)}
