"""The operations of a mixture of experts on a GPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine_worker.kernels.experts import ExpertOps

if TYPE_CHECKING:
    from engine_worker.kernels.gpu.ops import GpuOps


@dataclass(frozen=True)
class GpuExpertOps(ExpertOps):
    ops: "GpuOps"
