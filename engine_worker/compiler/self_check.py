"""Tensor cores cannot be tested without a GPU, so they are compared with the plain kernels at each start."""

from dataclasses import replace
from typing import Any

import numpy as np
from tvm_ffi import Device, Module

from engine_worker.compiler.library import LibrarySpec
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.parameters import Matrix, WeightSlice
from engine_worker.kernels.target import CompileTarget
from engine_worker.quantization.formats import Formats
from engine_worker.runtime import tensor_of, to_numpy

# Every warp gets a group, some get two, and the last band of rows is only partly filled.
ROWS, OUTPUTS, INPUTS = 43, 64, 352
TOLERANCE = 1e-3  # on sums of about 20; only the order of float additions may differ


def self_check_spec(target: CompileTarget, formats: Formats) -> LibrarySpec | None:
    """None for a target without tensor cores."""
    if not isinstance(target, Gpu) or not target.has_tensor_cores:
        return None

    def export() -> Any:
        from tvm.relax.frontend import nn

        from engine_worker.compiler import graph

        def multiply(ops: Any, x: nn.Tensor) -> list[nn.Tensor]:
            plain = replace(ops, hardware=replace(target, has_tensor_cores=False))
            return [way.linear(x, matrix) for matrix in _matrices(formats) for way in (ops, plain)]

        inputs = {"x": nn.spec.Tensor(["rows", INPUTS], "float32")}
        return graph.export(target, {"multiply": graph.RelaxFunction(multiply, inputs, _matrices(formats))})

    return LibrarySpec("self-check", target, formats, None, __name__, export)


def check_tensor_cores(formats: Formats, vm: Module, device: Device) -> None:
    """`vm` runs the library of `self_check_spec`."""
    random = np.random.default_rng(0)
    x, weights = (random.standard_normal((rows, INPUTS), np.float32) for rows in (ROWS, OUTPUTS))
    x, *packed = (tensor_of(a, device) for a in (x, *(m.format.pack(weights) for m in _matrices(formats))))
    results = [to_numpy(result) for result in vm["multiply"](x, packed)]
    if not np.allclose(results[::2], results[1::2], rtol=0, atol=TOLERANCE):
        raise RuntimeError("the tensor-core kernels disagree with the plain ones on this GPU; turn tensor_cores off")


def _matrices(formats: Formats) -> list[Matrix]:
    whole = WeightSlice.of_rows("self-check", (OUTPUTS, INPUTS), range(OUTPUTS))
    return list(dict.fromkeys(Matrix((whole,), formats.weights(is_sensitive)) for is_sensitive in (False, True)))
