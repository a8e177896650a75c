"""Kernels for CPUs."""

from engine_worker.kernels.backend import Backend
from engine_worker.kernels.cpu import attention, formats, full_attention, matmul, rows

OPS = Backend(
    format=formats.format_for,
    rows=rows,
    matmul=matmul.matmul,
    matmul_prepares=True,
    store_kv=attention.store_kv,
    attend=attention.attend,
    attend_to_all=full_attention.attend_to_all,
    all_gather="shardserve.all_gather",
)
