"""Latent attention on a GPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm.relax.frontend import nn

from engine_worker.constants import GROUP, TILE
from engine_worker.kernels import ir
from engine_worker.kernels.gpu.floats import Floats
from engine_worker.kernels.gpu.formats import format_for
from engine_worker.kernels.gpu.latent.kernels import matmul_by_head, store_latent
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.latent import LatentOps, Rotation
from engine_worker.kernels.operations import Norm, Paging
from engine_worker.kernels.parameters import Matrix

if TYPE_CHECKING:
    from engine_worker.kernels.gpu.ops import GpuOps


@dataclass(frozen=True)
class GpuLatentOps(LatentOps):
    ops: "GpuOps"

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
        def rows_of(floats: Floats, width: int) -> tuple[ir.Shape, str]:
            return (queries.shape[0], width // floats.per_word), floats.dtype

        ops, count = self.ops, heads.queries
        format, cached = format_for(key_up.format.type), Floats(str(cache.dtype))
        tables = ops.rope_table(queries, heads.rope, paging), ops.places(queries, paging)
        cache, plain, absorbed = ir.call_for_several(
            store_latent,
            (heads, Rotation(heads.rotated // 2, is_interleaved), format.floats, norm.epsilon),
            ops.tensors(queries, projected, norm.weight, *tables, cache),
            [rows_of(format.floats, count * key_up.shape[1] * GROUP), rows_of(cached, count * heads.size)],
            updates=True,
        )
        options = ops.target, format, count
        absorbed = ir.update(matmul_by_head, (*options, cached), ops.tensors(plain, key_up, absorbed))
        latents = ops.attend_to_cache(absorbed, heads, cache, paging, format.floats)
        out = rows_of(format.floats, value_up.shape[0] * TILE)
        return ir.call(matmul_by_head, (*options, format.floats), ops.tensors(latents, value_up), *out)
