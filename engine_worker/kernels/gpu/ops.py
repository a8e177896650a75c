"""Kernels for GPUs."""

from engine_worker.constants import GPU_ALL_GATHER
from engine_worker.kernels.backend import Backend
from engine_worker.kernels.gpu import attention, formats, full_attention, matmul, pending_tokens, rows, sampling

OPS = Backend(
    format=formats.format_for,
    rows=rows,
    matmul=matmul.matmul,
    matmul_prepares=False,
    store_kv=attention.store_kv,
    attend=attention.attend,
    attend_to_all=full_attention.attend_to_all,
    all_gather=GPU_ALL_GATHER,
    place_tokens=pending_tokens.place_tokens,
    sample=sampling.sample,
)
