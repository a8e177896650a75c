"""The operations of a mixture of experts on a CPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm.relax.frontend import nn

from engine_worker.constants import MAX_STEP_TOKENS
from engine_worker.coord import ShardCoord
from engine_worker.kernels import ir
from engine_worker.kernels.cpu.experts.matmuls import experts_down, experts_up
from engine_worker.kernels.cpu.experts.routing import list_members, route
from engine_worker.kernels.cpu.matmul import Nonlinearity
from engine_worker.kernels.experts import ExpertOps, route_types, work_types
from engine_worker.kernels.mixture import Mixture
from engine_worker.kernels.operations import Norm, Paging

if TYPE_CHECKING:
    from engine_worker.kernels.cpu.ops import CpuOps


@dataclass(frozen=True)
class CpuExpertOps(ExpertOps):
    ops: "CpuOps"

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
        ops, routing = self.ops, mixture.routing
        inputs = ops.tensors(logits, mixture.by_expert)
        experts, weights = ir.call_for_several(route, (routing,), inputs, route_types(mixture, x.shape[0]))
        types = work_types(mixture, len(mixture.own))
        _, *lists = ir.call_for_several(list_members, (mixture.own,), [experts, counters], types, updates=True)

        up, down = ops.format(mixture.gate_up), ops.format(mixture.down)
        options = ops.target, up, Nonlinearity(mixture.activation, True, down), mixture.limit, routing.top_k
        inputs = ops.tensors(*lists, ops.prepared(x, mixture.gate_up, norm), mixture.gate_up, mixture.gate_up_bias)
        size, dtype = down.input_block
        shape = MAX_STEP_TOKENS * routing.top_k, mixture.down.shape[1], size
        hidden = ir.call(experts_up, options, inputs, shape, dtype)

        addends = shared, mixture.down_bias, residual if over.rank == 0 else None
        inputs = ops.tensors(*lists, weights, hidden, mixture.down, *addends)
        term = ir.call(experts_down, (ops.target, down, scale, shared is not None), inputs, x.shape)
        return ops.all_reduce(term, over)
