"""Kernels for CPUs."""

from engine_worker.kernels.cpu import attention, formats, matmul, rows
from engine_worker.kernels.operations import Backend

CPU = Backend(
    format=formats.format_for,
    embed=rows.embed,
    prepare=rows.prepare,
    prepare_normed=rows.prepare_normed,
    normalize=rows.normalize,
    matmul=matmul.matmul,
    gate_prepares=True,
    store_kv=attention.store_kv,
    attend=attention.attend,
    take_rows=rows.take_rows,
    copy=rows.copy,
    sum_parts=rows.sum_parts,
    all_gather="shardserve.all_gather",
)
