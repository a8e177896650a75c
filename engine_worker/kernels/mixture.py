"""Describes a mixture of experts to its kernels. It is plain data, so describing a model needs no compiler."""

from dataclasses import dataclass
from typing import Literal

from engine_worker.constants import whole_groups
from engine_worker.kernels.parameters import Activation, Matrix, Vector


@dataclass(frozen=True)
class Routing:
    """How a row's router logits choose its experts, and weigh them."""

    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    is_normalized: bool = True  # the chosen experts' weights sum to 1, before the scale
    scale: float = 1
    # A row chooses only within its `top_groups` best groups. A group is as good as its best two experts together.
    groups: int = 1
    top_groups: int = 1

    @property
    def shared_gate_column(self) -> int:
        """Where the logits have the gate of a shared expert, if they reach that far."""
        return whole_groups(self.experts)


@dataclass(frozen=True)
class Mixture:
    """One rank's experts, each a gated MLP. A matrix or a bias has those of all of them, one after another."""

    routing: Routing
    own: range
    gate_up: Matrix
    down: Matrix
    activation: Activation
    limit: float | None = None  # if set, an expert has gpt-oss's clamped gate
    gate_up_bias: Vector | None = None
    down_bias: Vector | None = None
    # A value for each expert. With sigmoid scores it is a bias, which chooses experts but does not weigh them. With
    # softmax scores it is a factor on the weight.
    by_expert: Vector | None = None
