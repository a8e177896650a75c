"""The few operations that models are written in. Each gives a row the same bits whatever other rows are in the step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from tvm import relax
from tvm.relax.frontend import nn

from engine_worker.constants import GROUP, TILE
from engine_worker.kernels import ir
from engine_worker.kernels.activations import Nonlinearity
from engine_worker.kernels.backend import Backend
from engine_worker.kernels.parameters import Activation, Heads, Matrix, Parameter, Vector
from engine_worker.kernels.target import CompileTarget

Operand: TypeAlias = nn.Tensor | Parameter | None


class Norm(Protocol):
    """An RMS norm over each `width` columns, for as many columns as it has weights."""

    weight: Vector
    width: int
    epsilon: float


@dataclass(frozen=True)
class Ops:
    """Adds kernel calls to the Relax function that is being built."""

    backend: Backend
    hardware: CompileTarget
    weights: Mapping[Parameter, nn.Tensor]
    communicator: nn.Object | None = None

    def embed(self, tokens: nn.Tensor, matrix: Matrix, first_token: int, scale: float) -> nn.Tensor:
        """`scale` times row `token - first_token` of the matrix for each token, or zeros if it has no such row."""
        options = self._format(matrix), first_token, scale
        shape = tokens.shape[0], matrix.shape[1] * GROUP
        return ir.call(self.backend.rows.embed, options, self._tensors(tokens, matrix), shape)

    def fill_rows(self, x: nn.Tensor, tokens: nn.Tensor, table: nn.Tensor) -> nn.Tensor:
        """Replaces the row of each negative token with the table's row `-1 - token`."""
        return ir.update(self.backend.rows.fill_rows, (), [tokens, table, x])

    def linear(
        self,
        x: nn.Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        scale: float = 1,
        bias: Vector | None = None,
        residual: Operand = None,
    ) -> nn.Tensor:
        """`norm(x) @ matrix.T * scale + bias + residual`."""
        return self._multiply(self._prepared(x, matrix, norm), matrix, scale, bias, residual)

    def logits(self, x: nn.Tensor, matrix: Matrix, norm: Norm, scale: float, into: nn.Tensor) -> nn.Tensor:
        """A `linear` whose result is too large to keep a second copy of."""
        options = self.hardware, self._format(matrix), None, scale
        return ir.update(self.backend.matmul, options, self._tensors(self._prepared(x, matrix, norm), matrix, into))

    def mlp(
        self,
        x: nn.Tensor,
        up: Matrix,
        down: Matrix,
        activation: Activation,
        *,
        norm: Norm | None = None,
        scale: float = 1,
        biases: tuple[Vector | None, Vector | None] = (None, None),
        residual: Operand = None,
    ) -> nn.Tensor:
        """A `linear` with `up`, the activation, and a `linear` with `down`. An interleaved `up` makes it gated."""
        prepares_for = self._format(down) if self.backend.matmul_prepares else None
        options = self.hardware, self._format(up), Nonlinearity(activation, up.is_interleaved, prepares_for), 1
        tensors = self._tensors(self._prepared(x, up, norm), up, biases[0])
        if prepares_for:
            inputs = ir.call(self.backend.matmul, options, tensors, *self._inputs_type(x, down))
        else:
            hidden = ir.call(self.backend.matmul, options, tensors, (x.shape[0], down.shape[1] * GROUP))
            inputs = self._prepared(hidden, down, None)
        return self._multiply(inputs, down, scale, biases[1], residual)

    def normalize(self, x: nn.Tensor, norm: Norm, residual: Operand = None) -> nn.Tensor:
        """`residual + norm(x)`. Columns past the norm's weights stay as they are."""
        tensors = self._tensors(x, norm.weight, residual)
        return ir.call(self.backend.rows.normalize, (norm.width, norm.epsilon), tensors, x.shape)

    def layer_norm(self, x: nn.Tensor, weight: Vector, bias: Vector, epsilon: float) -> nn.Tensor:
        return ir.call(self.backend.rows.layer_norm, (epsilon,), self._tensors(x, weight, bias), x.shape)

    def attend(self, qkv: nn.Tensor, heads: Heads, cache: nn.Tensor, *tables: nn.Tensor) -> nn.Tensor:
        """Applies RoPE, writes keys and values into the cache, and attends causally over what the cache holds.

        `qkv` is [rows, (query heads + 2 * KV heads) * head size]. `tables` are the RoPE table, runs and page table.
        """
        cache = ir.update(self.backend.store_kv, (heads,), [qkv, *tables, cache])
        shape = qkv.shape[0], heads.queries * heads.size
        return ir.call(self.backend.attend, (self.hardware, heads), [qkv, *tables, cache], shape)

    def attend_to_all(self, qkv: nn.Tensor, head_size: int) -> nn.Tensor:
        """Attention with no mask, positions or cache, over a fixed number of rows."""
        return self.backend.attend_to_all(self.hardware, qkv, head_size)

    def take_rows(self, x: nn.Tensor, indices: nn.Tensor) -> nn.Tensor:
        return ir.call(self.backend.rows.take_rows, (), [x, indices], (indices.shape[0], x.shape[1]))

    def join_rows(self, x: nn.Tensor, indices: np.ndarray) -> nn.Tensor:
        """Row i of the result is the rows `x[indices[i]]`, concatenated."""
        taken = self.take_rows(x, nn.Tensor.from_const(indices.astype(np.int32).ravel()))
        return nn.op.reshape(taken, (len(indices), indices.shape[1] * x.shape[1]))

    def copy(self, x: nn.Tensor, into: nn.Tensor) -> nn.Tensor:
        return ir.update(self.backend.rows.copy, (), [x, into])

    def all_reduce(self, part: nn.Tensor, ranks: int) -> nn.Tensor:
        """Sums in rank order, so every rank gets the same bits whoever arrives first."""
        if ranks == 1:
            return part
        arguments = [ir.relax_expr(self.communicator), ir.relax_expr(part)]
        result_type = ir.relax_expr(nn.Tensor.placeholder((ranks, *part.shape), "float32")).ty
        parts = relax.call_dps_packed(self.backend.all_gather, arguments, result_type)
        return ir.call(self.backend.rows.sum_parts, (), [nn.op.wrap_nested(parts, "parts")], part.shape)

    def _multiply(self, inputs: nn.Tensor, matrix: Matrix, scale: float, *addends: Operand) -> nn.Tensor:
        options = self.hardware, self._format(matrix), None, scale
        shape = inputs.shape[0], matrix.shape[0] * TILE
        return ir.call(self.backend.matmul, options, self._tensors(inputs, matrix, *addends), shape)

    def _prepared(self, x: nn.Tensor, matrix: Matrix, norm: Norm | None) -> nn.Tensor:
        """Activations in the form that a matmul with this matrix reads."""
        kernel = self.backend.rows.prepare_normed if norm else self.backend.rows.prepare
        options = (self._format(matrix), norm.epsilon) if norm else (self._format(matrix),)
        return ir.call(kernel, options, self._tensors(x, norm and norm.weight), *self._inputs_type(x, matrix))

    def _inputs_type(self, x: nn.Tensor, matrix: Matrix) -> tuple[ir.Shape, str]:
        size, dtype = self._format(matrix).input_block
        return (x.shape[0], matrix.shape[1], size), dtype

    def _format(self, matrix: Matrix) -> Any:
        return self.backend.format(self.hardware, matrix.format.type)

    def _tensors(self, *operands: Operand) -> list[nn.Tensor]:
        return [self.weights[each] if isinstance(each, Parameter) else each for each in operands if each is not None]
