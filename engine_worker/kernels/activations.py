"""The activation that is fused into the first matmul of an MLP."""

import math
from functools import reduce

from tvm.tirx.script import builder as T

from engine_worker.kernels.ir import Expr, let
from engine_worker.kernels.parameters import Activation

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
# Every activation is x times the sigmoid of an odd polynomial in x. These are its coefficients, highest power first.
_SERIES: dict[Activation, tuple[float, ...]] = {
    "silu": (1.0,),
    "quick_gelu": (1.702,),
    "gelu_pytorch_tanh": (0.044715 * _GELU_SLOPE, _GELU_SLOPE),
    # A minimax fit, which is within 1e-7 of the form with erf.
    "gelu": (3.61123656e-9, -2.66892989e-7, 7.93822172e-6, -1.10480338e-4, -6.62599182e-5, 7.26685669e-2, 1.59576843),
}


def sigmoid_argument(activation: Activation, x: Expr) -> Expr:
    square = let(x * x)
    return x * reduce(lambda series, coefficient: square * series + coefficient, _SERIES[activation])


def clamped(gate: Expr, up: Expr, limit: float | None) -> tuple[Expr, Expr]:
    """The two inputs of a gate. With a limit they are gpt-oss's, whose `up` is also raised by 1."""
    if limit is None:
        return gate, up
    return let(T.min(gate, T.float32(limit))), let(T.max(T.min(up, T.float32(limit)), T.float32(-limit)) + T.float32(1))
