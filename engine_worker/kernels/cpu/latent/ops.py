"""Latent attention on a CPU."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tvm.relax.frontend import nn

from engine_worker.constants import GROUP, TILE
from engine_worker.kernels import ir
from engine_worker.kernels.cpu.attention.attend import paged_attention
from engine_worker.kernels.cpu.latent.kernels import matmul_by_head, store_latent
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.latent import LatentOps, Rotation
from engine_worker.kernels.operations import Norm, Paging
from engine_worker.kernels.parameters import Matrix

if TYPE_CHECKING:
    from engine_worker.kernels.cpu.ops import CpuOps

HEADS_PER_TASK = 16  # which bounds a task's stack, and gives one decoding stream several tasks


@dataclass(frozen=True)
class CpuLatentOps(LatentOps):
    ops: "CpuOps"

    def attend(
        self,
        queries: nn.Tensor,
        projected: nn.Tensor,
        heads: Heads,
        cache: nn.Tensor,
        paging: Paging,
        *,
        norm: Norm,
        is_interleaved: bool,
        key_up: Matrix,
        value_up: Matrix,
    ) -> nn.Tensor:
        ops, rows, count = self.ops, queries.shape[0], heads.queries
        query_size = key_up.shape[1] * GROUP + heads.rotated
        tables = paging.runs, paging.page_table
        cache, absorbed = ir.call_for_several(
            store_latent,
            (heads, Rotation(heads.rotated // 2, is_interleaved), query_size, norm.epsilon),
            ops.tensors(queries, projected, norm.weight, ops.rope_table(queries, heads.rope, paging), *tables, cache),
            [((rows, count * heads.size), "float32")],
            updates=True,
        )
        options = ops.target, ops.format(key_up), count
        absorbed = ir.update(matmul_by_head, (*options, query_size), ops.tensors(queries, key_up, absorbed))

        shares = tuple(min(HEADS_PER_TASK, count - first) for first in range(0, count, HEADS_PER_TASK))
        in_tasks = replace(heads, rope=None, queries_per_kv=shares)
        latents = paged_attention(ops.target, in_tasks, [absorbed, *tables, cache])
        shape = rows, value_up.shape[0] * TILE
        return ir.call(matmul_by_head, (*options, heads.value_size), ops.tensors(latents, value_up), shape)
