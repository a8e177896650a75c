"""The plan of `make gpu-kit`."""

from dataclasses import astuple

from deployments.cli.bench import WORKLOADS
from engine_worker.constants import MAX_STEP_SEQUENCES
from gpu_kit.plan import AttentionCase, MatrixShape, Plan, Workload

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 500000.0,
    "max_position_embeddings": 16384,  # twice its own, so that an answer can follow 8,192 tokens
}
# It has Llama 3's heads, and an MLP that is wide enough for every tile.
SMALL_LLAMA = {
    "hidden_size": 128,
    "intermediate_size": 3104,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
ROWS = (1, 8, 16, 32, 64, 128, 256, 512, 2048)

FULL_PLAN = Plan(
    checked_model=SMALL_LLAMA,
    checked_formats=("q0bf16", "q4", "q8", "q0f16", "q0f32"),
    two_rank_formats=("q0bf16",),
    sanitized_formats=("q0bf16", "q4"),  # q4 has eight-bit matrices too
    prompt_tokens=700,
    measured_model=LLAMA_3_8B,
    measured_formats=("q0bf16", "q4", "q8"),
    workloads={name: Workload(*astuple(workload)) for name, workload in WORKLOADS.items()}
    | {
        "1 stream at 2k": Workload(1, 0, 1984, 128),
        "1 stream at 2k, top-p": Workload(1, 0, 1984, 128, top_p=0.9),
        "8k prefill": Workload(1, 0, 8192, 1),
        "64 streams at 2k": Workload(64, 0, 1952, 160),
    },
    matrices={
        "qkv": MatrixShape(6144, 4096, ROWS),
        "out": MatrixShape(4096, 4096, ROWS),
        "gate_up": MatrixShape(28672, 4096, ROWS),
        "down": MatrixShape(4096, 14336, ROWS),
        "head": MatrixShape(128256, 4096, tuple(rows for rows in ROWS if rows <= MAX_STEP_SEQUENCES)),
    },
    # Outputs, rows, depth, warps and shared KiB.
    other_tiles=(
        (32, 16, 128, (2, 2), 200),
        (32, 8, 128, (2, 1), 56),
        (64, 16, 64, (4, 1), 72),
        (32, 32, 128, (2, 4), 200),
        (64, 32, 64, (4, 2), 104),
        (32, 64, 64, (2, 4), 200),
        (64, 64, 64, (2, 2), 200),
        (128, 128, 32, (4, 2), 104),
        (128, 128, 32, (2, 2), 104),
        (128, 256, 32, (2, 4), 227),
    ),
    attention_cases=(
        *(AttentionCase(1, 1, keys) for keys in (256, 2048, 16384)),
        *(AttentionCase(64, 1, keys) for keys in (256, 2048, 8192)),
        AttentionCase(1, 512, 512),
        AttentionCase(1, 2048, 2048),
        AttentionCase(1, 2048, 8192),
    ),
    rotated_bytes=512 << 20,
    least_calls=8,
    repeats=5,
    total_s=520,
)
