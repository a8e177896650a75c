"""The operations of recurrent layers on a CPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine_worker.kernels.recurrent import RecurrentOps

if TYPE_CHECKING:
    from engine_worker.kernels.cpu.ops import CpuOps


@dataclass(frozen=True)
class CpuRecurrentOps(RecurrentOps):
    ops: "CpuOps"
