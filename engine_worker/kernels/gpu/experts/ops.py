"""The operations of a mixture of experts on a GPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm.relax.frontend import nn

from engine_worker.constants import GROUP, MAX_STEP_TOKENS
from engine_worker.coord import ShardCoord
from engine_worker.kernels import ir
from engine_worker.kernels.experts import ExpertOps, route_types, work_types
from engine_worker.kernels.gpu.all_reduce import all_reduce
from engine_worker.kernels.gpu.experts.matmuls import Bands, grouped_matmul
from engine_worker.kernels.gpu.experts.routing import list_members, route, sum_experts
from engine_worker.kernels.gpu.floats import FLOAT32
from engine_worker.kernels.gpu.formats import format_for
from engine_worker.kernels.gpu.matmul.epilogues import Gate, Linear
from engine_worker.kernels.mixture import Mixture
from engine_worker.kernels.operations import Norm, Paging

if TYPE_CHECKING:
    from engine_worker.kernels.gpu.ops import GpuOps


@dataclass(frozen=True)
class GpuExpertOps(ExpertOps):
    ops: "GpuOps"

    def mix(
        self,
        x: nn.Tensor,
        logits: nn.Tensor,
        mixture: Mixture,
        paging: Paging,
        counters: nn.Tensor,
        *,
        norm: Norm,
        shared: nn.Tensor | None,
        scale: float,
        residual: nn.Tensor | None,
        over: ShardCoord,
    ) -> nn.Tensor:
        ops, routing, (rows, width) = self.ops, mixture.routing, x.shape
        up, down = format_for(mixture.gate_up.format.type), format_for(mixture.down.format.type)
        bands = Bands(ops.target, up, routing, len(mixture.own))
        inputs = ops.tensors(logits, mixture.by_expert)
        experts, weights = ir.call_for_several(route, (routing,), inputs, route_types(mixture, rows))
        inputs, types = [ops.places(x, paging), experts, counters], work_types(mixture, bands.most_items)
        _, *lists = ir.call_for_several(list_members, (mixture.own, bands), inputs, types, updates=True)

        floats, choices = down.floats, MAX_STEP_TOKENS * routing.top_k
        normed = ops.prepared(x, mixture.gate_up, norm)
        hidden = ir.call(
            grouped_matmul,
            (bands, up, Gate(floats, mixture.activation, mixture.limit), routing.top_k),
            ops.tensors(experts, *lists, normed, mixture.gate_up, mixture.gate_up_bias),
            (choices, mixture.down.shape[1] * GROUP // floats.per_word),
            floats.dtype,
        )
        inputs = ops.tensors(experts, *lists, hidden, mixture.down, mixture.down_bias)
        shape = choices, width // floats.per_word
        terms = ir.call(grouped_matmul, (bands, down, Linear(floats), 1), inputs, shape, floats.dtype)

        # Ranks exchange their terms in 16 bits, and add the residual afterwards.
        result, addend = (FLOAT32, residual) if over.ranks == 1 else (floats, None)
        options = mixture.own, floats, result, scale, shared is not None
        inputs = ops.tensors(experts, weights, terms, shared, addend)
        term = ir.call(sum_experts, options, inputs, (rows, width // result.per_word), result.dtype)
        return term if over.ranks == 1 else all_reduce(ops.communicator, over, floats, term, ops.tensors(residual))
