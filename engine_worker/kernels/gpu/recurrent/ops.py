"""The operations of recurrent layers on a GPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine_worker.kernels.recurrent import RecurrentOps

if TYPE_CHECKING:
    from engine_worker.kernels.gpu.ops import GpuOps


@dataclass(frozen=True)
class GpuRecurrentOps(RecurrentOps):
    ops: "GpuOps"
