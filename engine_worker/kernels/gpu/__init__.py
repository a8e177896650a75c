"""Kernels for GPUs."""

from engine_worker.kernels.gpu import attention, formats, matmul, rows, sampling
from engine_worker.kernels.operations import Backend

GPU = Backend(
    format=formats.format_for,
    embed=rows.embed,
    prepare=rows.prepare,
    prepare_normed=rows.prepare_normed,
    normalize=rows.normalize,
    matmul=matmul.matmul,
    gate_prepares=False,
    store_kv=attention.store_kv,
    attend=attention.attend,
    take_rows=rows.take_rows,
    copy=rows.copy,
    sum_parts=rows.sum_parts,
    all_gather="shardserve.gpu_all_gather",
    sample=sampling.sample,
)
