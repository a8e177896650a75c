"""The operations on a CPU."""

from typing import ClassVar

from tvm.relax.frontend import nn

from engine_worker.constants import GROUP, TILE
from engine_worker.coord import ShardCoord
from engine_worker.kernels import ir
from engine_worker.kernels.cpu import full_attention, lanes, lora, packed_attention, rows
from engine_worker.kernels.cpu.attention.attend import paged_attention, store_kv
from engine_worker.kernels.cpu.attention.rotation import fill_rope_table
from engine_worker.kernels.cpu.experts.ops import CpuExpertOps
from engine_worker.kernels.cpu.formats import Format, format_for
from engine_worker.kernels.cpu.latent.ops import CpuLatentOps
from engine_worker.kernels.cpu.matmul import Nonlinearity, matmul
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.recurrent.ops import CpuRecurrentOps
from engine_worker.kernels.elementwise import ElementwiseOps
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.lora import LowRankKernels
from engine_worker.kernels.operations import Norm, Operand, Ops, Paging, RowKernels
from engine_worker.kernels.packed import PackedOps
from engine_worker.kernels.parameters import Activation, Matrix, Vector


class CpuOps(Ops):
    target: Processor
    rows: ClassVar[RowKernels] = rows
    elementwise = ElementwiseOps(lanes)
    packed = PackedOps(lanes)
    low_rank: ClassVar[LowRankKernels] = lora

    @property
    def experts(self) -> CpuExpertOps:
        return CpuExpertOps(self)

    @property
    def recurrent(self) -> CpuRecurrentOps:
        return CpuRecurrentOps(self)

    @property
    def latent(self) -> CpuLatentOps:
        return CpuLatentOps(self)

    def embed(self, tokens: nn.Tensor, matrix: Matrix, first_token: int, scale: float, over: ShardCoord) -> nn.Tensor:
        options = self.format(matrix), first_token, scale
        shape = tokens.shape[0], matrix.shape[1] * GROUP
        return self.all_reduce(ir.call(rows.embed, options, self.tensors(tokens, matrix), shape), over)

    def logits(self, x: nn.Tensor, matrix: Matrix, norm: Norm, scale: float, into: nn.Tensor) -> nn.Tensor:
        options = self.target, self.format(matrix), None, scale
        return ir.update(matmul, options, self.tensors(self.prepared(x, matrix, norm), matrix, into))

    def normalize(self, x: nn.Tensor, norm: Norm, residual: Operand = None) -> nn.Tensor:
        return ir.call(rows.normalize, (norm.width, norm.epsilon, 0), self.tensors(x, norm.weight, residual), x.shape)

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
        projected = self.linear(x, qkv, norm=norm, bias=bias)
        if head_norm:
            options = heads.size, head_norm.epsilon, heads.stored_kv if heads.norms_values else 0
            projected = ir.call(rows.normalize, options, self.tensors(projected, head_norm.weight), projected.shape)
        tables = self.tensors(self.rope_table(x, heads.rope, paging), paging.runs, paging.page_table)
        if heads.stores_kv:
            cache = ir.update(store_kv, (heads,), [projected, *tables, cache])
        return paged_attention(self.target, heads, self.tensors(projected, sinks, *tables, cache))

    def _rope_kernel(self, x: nn.Tensor, paging: Paging) -> tuple[ir.Kernel, nn.Tensor]:
        return fill_rope_table, paging.runs

    def attend_to_all(self, qkv: nn.Tensor, head_size: int) -> nn.Tensor:
        return full_attention.attend_to_all(self.target, qkv, head_size)

    def attend_within(self, qkv: nn.Tensor, head_size: int, ends: nn.Tensor) -> nn.Tensor:
        return packed_attention.attend_within(self.target, qkv, head_size, ends)

    def prepared(self, x: nn.Tensor, matrix: Matrix, norm: Norm | None) -> nn.Tensor:
        kernel: ir.Kernel = rows.prepare_normed if norm else rows.prepare
        options = (self.format(matrix), norm.epsilon) if norm else (self.format(matrix),)
        return ir.call(kernel, options, self.tensors(x, norm and norm.weight), *self.inputs_type(x, matrix))

    def _multiply(
        self, inputs: nn.Tensor, matrix: Matrix, scale: float, bias: Operand, residual: Operand, over: ShardCoord
    ) -> nn.Tensor:
        options = self.target, self.format(matrix), None, scale
        tensors = self.tensors(inputs, matrix, bias, residual if over.rank == 0 else None)
        return self.all_reduce(ir.call(matmul, options, tensors, (inputs.shape[0], matrix.shape[0] * TILE)), over)

    def _activated(
        self, inputs: nn.Tensor, up: Matrix, bias: Operand, activation: Activation, down: Matrix
    ) -> nn.Tensor:
        options = self.target, self.format(up), Nonlinearity(activation, up.is_interleaved, self.format(down)), 1
        return ir.call(matmul, options, self.tensors(inputs, up, bias), *self.inputs_type(inputs, down))

    def all_reduce(self, part: nn.Tensor, over: ShardCoord) -> nn.Tensor:
        if over.ranks == 1:
            return part
        parts = ir.call_global("shardserve.all_gather", [self.communicator, part], (over.ranks, *part.shape))
        return ir.call(rows.sum_parts, (), [parts], part.shape)

    def inputs_type(self, x: nn.Tensor, matrix: Matrix) -> tuple[ir.Shape, str]:
        size, dtype = self.format(matrix).input_block
        return (x.shape[0], matrix.shape[1], size), dtype

    def format(self, matrix: Matrix) -> Format:
        return format_for(self.target, matrix.format.type, matrix.is_rotated)


OPS = CpuOps
