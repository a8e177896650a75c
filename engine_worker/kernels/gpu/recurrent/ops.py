"""The operations of recurrent layers on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm.relax.frontend import nn

from engine_worker.kernels import ir
from engine_worker.kernels.delta_heads import DeltaHeads
from engine_worker.kernels.gpu.formats import format_for
from engine_worker.kernels.gpu.recurrent import gated_delta as kernels
from engine_worker.kernels.parameters import Matrix, Vector
from engine_worker.kernels.recurrent import RecurrentOps

if TYPE_CHECKING:
    from engine_worker.kernels.gpu.ops import GpuOps


@dataclass(frozen=True)
class GpuRecurrentOps(RecurrentOps):
    ops: "GpuOps"

    def gated_delta(
        self,
        projected: nn.Tensor,
        heads: DeltaHeads,
        states: nn.Tensor,
        tables: Sequence[nn.Tensor],
        *,
        convolution: Vector,
        rates: Vector,
        norm: Vector,
        epsilon: float,
        out: Matrix,
    ) -> nn.Tensor:
        scans, row_scans, segments = tables
        rows = projected.shape[0]
        inputs = self.ops.tensors(projected, convolution, rates, scans, row_scans, states)
        mixed = ir.call(kernels.convolve, (heads,), inputs, (rows, heads.mixed_width))
        states = ir.update(kernels.save_history, (heads,), [projected, scans, segments, states])
        inputs, result = [mixed, scans, segments, states], ((rows, heads.width), "float32")
        _, recalled = ir.call_for_several(kernels.delta_rule, (heads,), inputs, [result], updates=True)
        floats = format_for(out.format.type).floats
        inputs, shape = self.ops.tensors(recalled, projected, norm), (rows, heads.width // floats.per_word)
        return ir.call(kernels.gate_heads, (heads, epsilon, floats), inputs, shape, floats.dtype)
