"""The model operations, for CPUs."""

import numpy as np
from tvm.relax.frontend import nn

from engine_worker.kernels import ir
from engine_worker.kernels.cpu import attention, rows
from engine_worker.kernels.cpu.formats import Q8, TILE, Float32, Format
from engine_worker.kernels.cpu.matmul import matmul
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.operations import Heads, Norm, Paging
from engine_worker.models.layout import GROUP


class CpuKernels:
    """Implements `operations.Kernels`."""

    def __init__(self, processor: Processor, quantization: str) -> None:
        self.name = f"{processor.name}-{quantization}"
        self.target = processor.target
        self.cache_dtype = "float32" if quantization == "q0f32" else "float16"
        self._processor = processor
        self._format: Format = Float32(processor) if quantization == "q0f32" else Q8(processor)

    def matrix(self, outputs: int, inputs: int) -> nn.Parameter:
        size, dtype = self._format.block
        return nn.Parameter((outputs // TILE, inputs // GROUP, size), dtype)

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        return self._format.pack(matrix)

    def embed(self, tokens: nn.Tensor, matrix: nn.Tensor, first_token: int) -> nn.Tensor:
        shape = (tokens.shape[0], matrix.shape[1] * GROUP)
        return ir.call(rows.embed, (self._format, first_token), [tokens, matrix], shape)

    def linear(
        self,
        x: nn.Tensor,
        matrix: nn.Tensor,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: nn.Tensor | None = None,
    ) -> nn.Tensor:
        size, dtype = self._format.input_block
        shape = (x.shape[0], matrix.shape[1], size)
        if norm is None:
            inputs = ir.call(rows.prepare, (self._format,), [x], shape, dtype)
        else:
            inputs = ir.call(rows.prepare_normed, (self._format, norm.epsilon), [x, norm.weight], shape, dtype)
        operands = [inputs, matrix] if residual is None else [inputs, matrix, residual]
        outputs = matrix.shape[0] * TILE // (2 if gated else 1)
        return ir.call(matmul, (self._processor, self._format, gated), operands, (x.shape[0], outputs))

    def attend(self, qkv: nn.Tensor, cache: nn.Tensor, rotations: nn.Tensor, paging: Paging, heads: Heads) -> nn.Tensor:
        inputs = [qkv, rotations, paging.runs, paging.page_table]
        cache = ir.update(attention.store_kv, (heads,), [*inputs, cache])
        shape = (qkv.shape[0], heads.queries * heads.size)
        return ir.call(attention.attend, (self._processor, heads), [*inputs, cache], shape)

    def take_rows(self, x: nn.Tensor, picks: nn.Tensor) -> nn.Tensor:
        return ir.call(rows.take_rows, (), [x, picks], (picks.shape[0], x.shape[1]))
