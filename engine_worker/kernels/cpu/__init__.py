"""The model operations, for CPUs."""

import numpy as np
from tvm.relax.frontend import nn

from engine_worker.kernels import ir
from engine_worker.kernels.cpu import attention, rows
from engine_worker.kernels.cpu.formats import TILE, Codes, Floats, Format
from engine_worker.kernels.cpu.matmul import matmul
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.operations import WEIGHT_TYPES, Heads, Norm, Paging
from engine_worker.models.layout import GROUP


class CpuKernels:
    """Implements `operations.Kernels`."""

    def __init__(self, processor: Processor, quantization: str) -> None:
        self.name = f"{processor.name}-{quantization}"
        self.target = processor.target
        self.cache_dtype = "float32" if quantization == "q0f32" else "float16"
        self._processor = processor
        self._layer_format, self._vocabulary_format = (
            Codes(processor, kind) if isinstance(kind, int) else Floats(processor, kind)
            for kind in WEIGHT_TYPES[quantization]
        )

    def matrix(self, outputs: int, inputs: int, *, is_vocabulary: bool = False) -> nn.Parameter:
        size, dtype = (self._vocabulary_format if is_vocabulary else self._layer_format).block
        return nn.Parameter((outputs // TILE, inputs // GROUP, size), dtype)

    def pack(self, matrix: nn.Parameter, values: np.ndarray) -> np.ndarray:
        return self._format_of(matrix).pack(values)

    def embed(self, tokens: nn.Tensor, matrix: nn.Tensor, first_token: int) -> nn.Tensor:
        shape = (tokens.shape[0], matrix.shape[1] * GROUP)
        return ir.call(rows.embed, (self._format_of(matrix), first_token), [tokens, matrix], shape)

    def linear(
        self,
        x: nn.Tensor,
        matrix: nn.Tensor,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: nn.Tensor | None = None,
    ) -> nn.Tensor:
        format = self._format_of(matrix)
        size, dtype = format.input_block
        shape = (x.shape[0], matrix.shape[1], size)
        if norm is None:
            inputs = ir.call(rows.prepare, (format,), [x], shape, dtype)
        else:
            inputs = ir.call(rows.prepare_normed, (format, norm.epsilon), [x, norm.weight], shape, dtype)
        operands = [inputs, matrix] if residual is None else [inputs, matrix, residual]
        outputs = matrix.shape[0] * TILE // (2 if gated else 1)
        return ir.call(matmul, (self._processor, format, gated), operands, (x.shape[0], outputs))

    def attend(self, qkv: nn.Tensor, cache: nn.Tensor, rotations: nn.Tensor, paging: Paging, heads: Heads) -> nn.Tensor:
        inputs = [qkv, rotations, paging.runs, paging.page_table]
        cache = ir.update(attention.store_kv, (heads,), [*inputs, cache])
        shape = (qkv.shape[0], heads.queries * heads.size)
        return ir.call(attention.attend, (self._processor, heads), [*inputs, cache], shape)

    def take_rows(self, x: nn.Tensor, picks: nn.Tensor) -> nn.Tensor:
        return ir.call(rows.take_rows, (), [x, picks], (picks.shape[0], x.shape[1]))

    def _format_of(self, matrix: nn.Tensor) -> Format:
        return self._layer_format if matrix.shape[2] == self._layer_format.block[0] else self._vocabulary_format
