"""The kernels that each kind of device must supply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tvm.relax.frontend import nn

from engine_worker.kernels import ir
from engine_worker.quantization.formats import WeightType


class RowKernels(Protocol):
    """A module with the kernels that work on one row at a time."""

    embed: ir.Kernel
    fill_rows: ir.Kernel
    prepare: ir.Kernel
    prepare_normed: ir.Kernel
    normalize: ir.Kernel
    layer_norm: ir.Kernel
    take_rows: ir.Kernel
    copy: ir.Kernel
    sum_parts: ir.Kernel


@dataclass(frozen=True)
class Backend:
    """The kernels of one kind of device. `Ops` shows the arguments that each is given."""

    format: Callable[[Any, WeightType], Any]  # its arithmetic for one type of weights
    rows: RowKernels
    matmul: ir.Kernel
    matmul_prepares: bool  # whether its matmul can store activations as the next one's inputs
    store_kv: ir.Kernel
    attend: ir.Kernel
    attend_to_all: Callable[[Any, nn.Tensor, int], nn.Tensor]
    all_gather: str  # the name of a global function of (communicator, this rank's part, output for all parts)
    # Only for devices that are given a step before the host has the tokens of the one before.
    place_tokens: Callable[[nn.Tensor, nn.Tensor], nn.Tensor] | None = None
    # Only for devices on which copying the logits to the host would be too slow.
    sample: Callable[[list[nn.Tensor], nn.Tensor, int], nn.Tensor] | None = None
