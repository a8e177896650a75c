"""The operations of a mixture of experts on a CPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine_worker.kernels.experts import ExpertOps

if TYPE_CHECKING:
    from engine_worker.kernels.cpu.ops import CpuOps


@dataclass(frozen=True)
class CpuExpertOps(ExpertOps):
    ops: "CpuOps"
