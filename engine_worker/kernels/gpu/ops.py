"""The operations on a GPU. The residual stream is float32, and what a matmul or attention reads has 16 bits."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

from tvm.relax.frontend import nn

from engine_worker.constants import GROUP, TILE
from engine_worker.coord import ShardCoord
from engine_worker.kernels import ir
from engine_worker.kernels.elementwise import ElementwiseOps
from engine_worker.kernels.gpu import full_attention, lanes, lora, pending_tokens, rows, sampling
from engine_worker.kernels.gpu.all_reduce import all_reduce
from engine_worker.kernels.gpu.attention.paged import attention
from engine_worker.kernels.gpu.attention.places import PLACE_FIELDS, place_rows
from engine_worker.kernels.gpu.attention.plain import plain_attention
from engine_worker.kernels.gpu.attention.results import partials_shape
from engine_worker.kernels.gpu.attention.store import QkvStore, fill_rope_table, store_qkv
from engine_worker.kernels.gpu.attention.work import Split, plan_attention
from engine_worker.kernels.gpu.experts.ops import GpuExpertOps
from engine_worker.kernels.gpu.floats import FLOAT32, Floats
from engine_worker.kernels.gpu.formats import format_for
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.gpu.latent.ops import GpuLatentOps
from engine_worker.kernels.gpu.matmul.epilogues import Epilogue, Gate, Linear
from engine_worker.kernels.gpu.matmul.pipelined import matmul
from engine_worker.kernels.gpu.matmul.plain import plain_matmul
from engine_worker.kernels.gpu.recurrent.ops import GpuRecurrentOps
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.lora import LowRankKernels
from engine_worker.kernels.operations import Norm, Operand, Ops, Paging, RowKernels
from engine_worker.kernels.packed import PackedOps
from engine_worker.kernels.parameters import Activation, Matrix, Vector


@dataclass(frozen=True)
class GpuOps(Ops):
    target: Gpu
    # Computed once in a step, for all its layers.
    _places: dict[int, nn.Tensor] = field(default_factory=dict)  # by the `id` of a page table
    _plans: dict[Split, tuple[nn.Tensor, ...]] = field(default_factory=dict)

    rows: ClassVar[RowKernels] = rows
    elementwise = ElementwiseOps(lanes)
    packed = PackedOps(lanes)
    low_rank: ClassVar[LowRankKernels] = lora
    place_tokens = staticmethod(pending_tokens.place_tokens)
    sample = staticmethod(sampling.functions)

    @property
    def experts(self) -> GpuExpertOps:
        return GpuExpertOps(self)

    @property
    def recurrent(self) -> GpuRecurrentOps:
        return GpuRecurrentOps(self)

    @property
    def latent(self) -> GpuLatentOps:
        return GpuLatentOps(self)

    def embed(self, tokens: nn.Tensor, matrix: Matrix, first_token: int, scale: float, over: ShardCoord) -> nn.Tensor:
        options = format_for(matrix.format.type), first_token, scale
        x = ir.call(rows.embed, options, self.tensors(tokens, matrix), (tokens.shape[0], matrix.shape[1] * GROUP))
        if over.ranks == 1:
            return x
        return all_reduce(self.communicator, over, floats_for(matrix), self.prepared(x, matrix, None), [])

    def logits(self, x: nn.Tensor, matrix: Matrix, norm: Norm, scale: float, into: nn.Tensor) -> nn.Tensor:
        tensors = self.tensors(self.prepared(x, matrix, norm), matrix, into)
        return ir.update(*self._matmul(matrix, Linear(FLOAT32, scale)), tensors)

    def normalize(self, x: nn.Tensor, norm: Norm, residual: Operand = None) -> nn.Tensor:
        return ir.call(rows.rms_norm, (FLOAT32, norm.epsilon), self.tensors(x, norm.weight, residual), x.shape)

    def attend(
        self,
        x: nn.Tensor,
        qkv: Matrix,
        heads: Heads,
        cache: nn.Tensor,
        paging: Paging,
        *,
        norm: Norm,
        bias: Vector | None,
        head_norm: Norm | None,
        sinks: Vector | None,
    ) -> nn.Tensor:
        tables = self.tensors(self.rope_table(x, heads.rope, paging), self.places(x, paging), cache)
        projected = None
        if not (head_norm or heads.is_gated) and (epilogue := QkvStore(heads)).can_pair:
            kernel, options = self._matmul(qkv, epilogue)
            prepared = self.prepared(x, qkv, norm)
            inputs = self.tensors(prepared, qkv, self.adapted(prepared, qkv, bias))
        else:
            kernel, options = store_qkv, (heads, head_norm and head_norm.epsilon)
            projected = self.linear(x, qkv, norm=norm, bias=bias)
            inputs = self.tensors(projected, head_norm and head_norm.weight)
        queries_type = rows_of(Floats(str(cache.dtype)), x, heads.queries * heads.size)
        cache, queries = ir.call_for_several(kernel, options, [*inputs, *tables], [queries_type], updates=True)
        extras = self.tensors(sinks, projected if heads.is_gated else None)
        return self.attend_to_cache(queries, heads, cache, paging, floats_for(qkv), *extras)

    def attend_to_cache(
        self, queries: nn.Tensor, heads: Heads, cache: nn.Tensor, paging: Paging, floats: Floats, *extras: nn.Tensor
    ) -> nn.Tensor:
        """The queries have the cache's type, and the result has that of `floats`. `extras` are for `Output`."""
        # Layers that differ only in how they fill the cache share a plan and a kernel.
        split = Split(self.target, replace(heads, rope=None, norms_values=False, stores_kv=True))
        places = self.places(queries, paging)
        out = rows_of(floats, queries, heads.queries * heads.value_size)
        reads = [paging.page_table, cache, *extras]
        if not (self.target.has_tensor_cores and cache.dtype == "float16" and split.fits):
            return ir.call(plain_attention, (split.heads, floats), [queries, places, *reads], *out)
        if split not in self._plans:
            plan = [(split.work_shape, "int32"), ((split.slots, len(split.columns)), "int32")]
            self._plans[split] = ir.call_for_several(plan_attention, (split,), [paging.runs, places], plan)
        inputs = [paging.runs, *self._plans[split], queries, *reads]
        return ir.call_for_several(attention, (split, floats), inputs, [out, (partials_shape(split), "float32")])[0]

    def places(self, x: nn.Tensor, paging: Paging) -> nn.Tensor:
        if (table := id(paging.page_table)) not in self._places:
            shape = x.shape[0], len(PLACE_FIELDS)
            self._places[table] = ir.call(place_rows, (), [paging.runs, paging.page_table], shape, "int32")
        return self._places[table]

    def _rope_kernel(self, x: nn.Tensor, paging: Paging) -> tuple[ir.Kernel, nn.Tensor]:
        return fill_rope_table, self.places(x, paging)

    def attend_to_all(self, qkv: nn.Tensor, head_size: int) -> nn.Tensor:
        return ir.call(full_attention.full_attention, (head_size,), [qkv], (qkv.shape[0], qkv.shape[1] // 3))

    def attend_within(self, qkv: nn.Tensor, head_size: int, ends: nn.Tensor) -> nn.Tensor:
        return ir.call(full_attention.packed_attention, (head_size,), [qkv, ends], (qkv.shape[0], qkv.shape[1] // 3))

    def prepared(self, x: nn.Tensor, matrix: Matrix, norm: Norm | None) -> nn.Tensor:
        floats = floats_for(matrix)
        out = rows_of(floats, x, matrix.shape[1] * GROUP)
        if norm:
            return ir.call(rows.rms_norm, (floats, norm.epsilon), self.tensors(x, norm.weight), *out)
        return x if x.dtype == floats.dtype else ir.call(rows.convert, (floats,), [x], *out)

    def _multiply(
        self, inputs: nn.Tensor, matrix: Matrix, scale: float, bias: Operand, residual: Operand, over: ShardCoord
    ) -> nn.Tensor:
        def multiply(floats: Floats, *addends: Operand) -> nn.Tensor:
            out = rows_of(floats, inputs, matrix.shape[0] * TILE)
            return ir.call(*self._matmul(matrix, Linear(floats, scale)), self.tensors(inputs, matrix, *addends), *out)

        if over.ranks == 1:
            return multiply(FLOAT32, bias, residual)
        # The terms travel in 16 bits, so the residual is added afterwards, to keep its precision.
        floats = floats_for(matrix)
        return all_reduce(self.communicator, over, floats, multiply(floats, bias), self.tensors(residual))

    def _activated(
        self, inputs: nn.Tensor, up: Matrix, bias: Operand, activation: Activation, down: Matrix
    ) -> nn.Tensor:
        floats = floats_for(down)
        epilogue = Gate(floats, activation) if up.is_interleaved else Linear(floats, activation=activation)
        out = rows_of(floats, inputs, down.shape[1] * GROUP)
        return ir.call(*self._matmul(up, epilogue), self.tensors(inputs, up, bias), *out)

    def _matmul(self, matrix: Matrix, epilogue: Epilogue) -> tuple[ir.Kernel, ir.Options]:
        format = format_for(matrix.format.type)
        if self.target.has_tensor_cores:
            return matmul, (self.target, format, epilogue)
        return plain_matmul, (format, epilogue)


def floats_for(matrix: Matrix) -> Floats:
    return format_for(matrix.format.type).floats


def rows_of(floats: Floats, x: nn.Tensor, width: int) -> tuple[ir.Shape, str]:
    """The type of a tensor with as many rows as `x`."""
    return (x.shape[0], width // floats.per_word), floats.dtype


OPS = GpuOps
