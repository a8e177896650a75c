"""The few operations that models are written in. Each kind of device implements them once.

Every operation gives a row the same bits whatever other rows are in the step.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from tvm.relax.frontend import nn
from tvm.target import Target

# For each quantization, the layers' weights and the vocabulary's: a float type, or the bits of a code.
# Errors in the vocabulary go straight into the logits, so it never has fewer than eight bits.
WEIGHT_TYPES: dict[str, tuple[str | int, str | int]] = {
    "q0f32": ("float32", "float32"),
    "q0f16": ("float16", "float16"),
    "q0bf16": ("bfloat16", "bfloat16"),
    "q8": (8, 8),
    "q4": (4, 8),
}


@dataclass(frozen=True)
class Heads:
    """The attention heads of one shard."""

    size: int
    queries_per_kv: tuple[int, ...]  # uneven where a KV head is shared with another shard

    @property
    def queries(self) -> int:
        return sum(self.queries_per_kv)

    @property
    def kv(self) -> int:
        return len(self.queries_per_kv)


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: nn.Tensor
    epsilon: float


@dataclass(frozen=True)
class Paging:
    """Where a step's rows lie in their sequences and in the KV cache. See `runtime/step_inputs.py`."""

    runs: nn.Tensor
    page_table: nn.Tensor


class Kernels(Protocol):
    """Matrices have the shape [outputs, inputs], both multiples of GROUP, and a layout that is private."""

    @property
    def name(self) -> str:
        """Tells apart implementations whose code or results differ."""

    @property
    def target(self) -> Target: ...

    @property
    def cache_dtype(self) -> str: ...

    def matrix(self, outputs: int, inputs: int, *, is_vocabulary: bool = False) -> nn.Parameter:
        """A parameter for a packed matrix. Its first axis counts groups of outputs."""

    def pack(self, matrix: nn.Parameter, values: np.ndarray) -> np.ndarray:
        """Quantizes and lays out float32 values for the matrix, or for any run of its groups of outputs."""

    def embed(self, tokens: nn.Tensor, matrix: nn.Tensor, first_token: int) -> nn.Tensor:
        """Row `token - first_token` of the matrix for each token, or zeros if it has no such row."""

    def linear(
        self,
        x: nn.Tensor,
        matrix: nn.Tensor,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: nn.Tensor | None = None,
    ) -> nn.Tensor:
        """`residual + norm(x) @ matrix.T`. Gated, groups of outputs alternate a and b, and give `silu(a) * b`."""

    def attend(self, qkv: nn.Tensor, cache: nn.Tensor, rotations: nn.Tensor, paging: Paging, heads: Heads) -> nn.Tensor:
        """Applies RoPE, writes keys and values into the cache, and attends causally over what the cache holds."""

    def take_rows(self, x: nn.Tensor, picks: nn.Tensor) -> nn.Tensor: ...
