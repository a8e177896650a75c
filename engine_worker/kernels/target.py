"""A kind of hardware to compile for, which this machine need not have. Describing one needs no compiler."""

import platform
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from engine_worker.quantization.formats import Formats, WeightFormat


class CompileTarget(ABC):
    name: str  # differs between any two kinds of hardware whose code differs
    ops_module: ClassVar[str]  # has its kernels as `OPS`. It is named rather than imported, since it imports TVM.
    layout: ClassVar[type[WeightFormat]]

    @property
    @abstractmethod
    def options(self) -> dict[str, Any]:
        """What TVM's `Target` is made from."""

    @property
    def machine(self) -> str:
        """The CPU architecture, such as x86_64. A GPU's host is assumed to be like this machine."""
        return self.options.get("mtriple", platform.machine()).partition("-")[0]

    @property
    def arithmetic(self) -> str:
        """The same for kinds of hardware that give the same bits."""
        return self.name

    def formats(self, quantization: str, kv_cache_dtype: str = "auto") -> Formats:
        return Formats(quantization, self.layout, kv_cache_dtype=kv_cache_dtype)
