"""The few operations that models are written in. Each gives a row the same bits whatever other rows are in the step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np
from tvm.relax.frontend import nn

from engine_worker.coord import ShardCoord
from engine_worker.kernels import ir
from engine_worker.kernels.elementwise import ElementwiseOps
from engine_worker.kernels.experts import ExpertOps
from engine_worker.kernels.heads import Heads, Rope
from engine_worker.kernels.latent import LatentOps
from engine_worker.kernels.lora import Adapters, LowRankKernels
from engine_worker.kernels.packed import PackedOps
from engine_worker.kernels.parameters import Activation, Matrix, Parameter, Vector
from engine_worker.kernels.recurrent import RecurrentOps
from engine_worker.kernels.rope import table_width

Operand: TypeAlias = nn.Tensor | Parameter | list[nn.Tensor] | None
ONE_RANK = ShardCoord()


class Norm(Protocol):
    """An RMS norm over each `width` columns, for as many columns as it has weights."""

    weight: Vector
    width: int
    epsilon: float


class Paging(Protocol):
    """The step's tables that attention reads."""

    @property
    def runs(self) -> nn.Tensor: ...
    @property
    def page_table(self) -> nn.Tensor: ...


class RowKernels(Protocol):
    """A module with the kernels that take the same arguments on every device."""

    fill_rows: ir.Kernel
    layer_norm: ir.Kernel
    take_rows: ir.Kernel
    copy: ir.Kernel


@dataclass(frozen=True)
class Ops(ABC):
    """Adds kernel calls to the Relax function that is being built. Each kind of device has a subclass.

    An operation that is done `over` several ranks computes this rank's term, and returns the sum of all of them. The
    sum is in rank order, so every rank gets the same bits whoever arrives first. It includes the residual once.
    """

    target: Any
    weights: Mapping[Parameter, nn.Tensor]
    communicator: nn.Object | None = None
    adapters: Adapters | None = None
    _rope_tables: dict[Rope, nn.Tensor] = field(default_factory=dict)

    rows: ClassVar[RowKernels]
    elementwise: ClassVar[ElementwiseOps]
    packed: ClassVar[PackedOps]
    low_rank: ClassVar[LowRankKernels]
    # Only for devices that are given a step before the host has the tokens of the one before.
    place_tokens: ClassVar[Callable[..., Any] | None] = None
    # Only for devices on which copying the logits to the host would be too slow.
    sample: ClassVar[Callable[..., Any] | None] = None

    @property
    @abstractmethod
    def experts(self) -> ExpertOps: ...

    @property
    @abstractmethod
    def recurrent(self) -> RecurrentOps: ...

    @property
    @abstractmethod
    def latent(self) -> LatentOps: ...

    @abstractmethod
    def embed(self, tokens: nn.Tensor, matrix: Matrix, first_token: int, scale: float, over: ShardCoord) -> nn.Tensor:
        """`scale` times row `token - first_token` of the matrix for each token, or zeros if it has no such row."""

    def fill_rows(self, x: nn.Tensor, tokens: nn.Tensor, table: nn.Tensor) -> nn.Tensor:
        """Replaces the row of each negative token with the table's row `-1 - token`."""
        return ir.update(self.rows.fill_rows, (), [tokens, table, x])

    def linear(
        self,
        x: nn.Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        scale: float = 1,
        bias: Vector | None = None,
        residual: Operand = None,
        over: ShardCoord = ONE_RANK,
    ) -> nn.Tensor:
        """`norm(x) @ matrix.T * scale + bias + residual`. Columns of `x` past the norm's weights are not read."""
        inputs = self.prepared(x, matrix, norm)
        return self._multiply(inputs, matrix, scale, self.adapted(inputs, matrix, bias, scale), residual, over)

    @abstractmethod
    def logits(self, x: nn.Tensor, matrix: Matrix, norm: Norm, scale: float, into: nn.Tensor) -> nn.Tensor:
        """A `linear` whose result is too large to keep a second copy of."""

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
        over: ShardCoord = ONE_RANK,
    ) -> nn.Tensor:
        """A `linear` with `up`, the activation, and a `linear` with `down`. An interleaved `up` makes it gated."""
        inputs = self.prepared(x, up, norm)
        hidden = self._activated(inputs, up, self.adapted(inputs, up, biases[0]), activation, down)
        return self._multiply(hidden, down, scale, self.adapted(hidden, down, biases[1], scale), residual, over)

    def adapted(self, inputs: nn.Tensor, matrix: Matrix, bias: Vector | None, scale: float = 1) -> Operand:
        """The bias of a matmul, together with what each row's adapter adds if the matrix takes adapters."""
        if self.adapters is None or matrix not in self.adapters.matrices:
            return bias
        return self.adapters.biases(self.low_rank, inputs, matrix, self.tensors(bias), scale)

    @abstractmethod
    def normalize(self, x: nn.Tensor, norm: Norm, residual: Operand = None) -> nn.Tensor:
        """`residual + norm(x)`."""

    def layer_norm(self, x: nn.Tensor, weight: Vector, bias: Vector, epsilon: float) -> nn.Tensor:
        return ir.call(self.rows.layer_norm, (epsilon,), self.tensors(x, weight, bias), x.shape)

    @abstractmethod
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
        """Projects to queries, keys and values, applies RoPE, fills the cache, and attends causally over what it holds.

        The result may be of a narrower type, so it is only for `take_rows`, and a `linear` in the format of `qkv`.
        """

    def rope_table(self, x: nn.Tensor, rope: Rope | None, paging: Paging) -> nn.Tensor | None:
        """Computed once in a step, for the rows of `x`."""
        if rope and rope not in self._rope_tables:
            frequencies = nn.Tensor.from_const(np.array(rope.frequencies, np.float32))
            kernel, positions = self._rope_kernel(x, paging)
            self._rope_tables[rope] = ir.call(
                kernel, (rope,), [frequencies, positions], (x.shape[0], table_width(rope))
            )
        return self._rope_tables[rope] if rope else None

    @abstractmethod
    def _rope_kernel(self, x: nn.Tensor, paging: Paging) -> tuple[ir.Kernel, nn.Tensor]:
        """The kernel that fills a RoPE table, and the tensor that tells it each row's position."""

    @abstractmethod
    def attend_to_all(self, qkv: nn.Tensor, head_size: int) -> nn.Tensor:
        """Attention with no mask, positions or cache, over a fixed number of rows."""

    @abstractmethod
    def attend_within(self, qkv: nn.Tensor, head_size: int, ends: nn.Tensor) -> nn.Tensor:
        """`attend_to_all` for each of some packed inputs. `ends` has the last row of each."""

    def take_rows(self, x: nn.Tensor, indices: nn.Tensor) -> nn.Tensor:
        return ir.call(self.rows.take_rows, (), [x, indices], (indices.shape[0], x.shape[1]), x.dtype)

    def join_rows(self, x: nn.Tensor, indices: np.ndarray) -> nn.Tensor:
        """Row i of the result is the rows `x[indices[i]]`, concatenated."""
        taken = self.take_rows(x, nn.Tensor.from_const(indices.astype(np.int32).ravel()))
        return nn.op.reshape(taken, (len(indices), indices.shape[1] * x.shape[1]))

    def copy(self, x: nn.Tensor, into: nn.Tensor) -> nn.Tensor:
        return ir.update(self.rows.copy, (), [x, into])

    @abstractmethod
    def prepared(self, x: nn.Tensor, matrix: Matrix, norm: Norm | None) -> nn.Tensor:
        """Activations in the form that a matmul with this matrix reads."""

    @abstractmethod
    def _multiply(
        self, inputs: nn.Tensor, matrix: Matrix, scale: float, bias: Operand, residual: Operand, over: ShardCoord
    ) -> nn.Tensor: ...

    @abstractmethod
    def _activated(
        self, inputs: nn.Tensor, up: Matrix, bias: Operand, activation: Activation, down: Matrix
    ) -> nn.Tensor:
        """An MLP's hidden rows, prepared for `down`."""

    def tensors(self, *operands: Operand) -> list[nn.Tensor]:
        flat = (each for operand in operands for each in (operand if isinstance(operand, list) else [operand]))
        return [self.weights[each] if isinstance(each, Parameter) else each for each in flat if each is not None]
