"""Compiles and runs a few operations by themselves."""

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend import nn

from engine_worker.compiler.graph import RelaxFunction, export
from engine_worker.compiler.passes import compile_module
from engine_worker.kernels.parameters import Matrix, WeightSlice


def matrix(values, format, **options):
    """A parameter, and its tensor's content."""
    whole = WeightSlice.of_rows(str(id(values)), values.shape, range(len(values)))
    return Matrix((whole,), format, **options), format.pack(values)


def build(processor, body, shapes, weights=()):
    """`body` takes `Ops` and inputs of these shapes, by name. `weights` has each parameter with its content."""
    inputs = {name: nn.spec.Tensor(shape, "float32") for name, shape in shapes.items()}
    module = export(processor, {"run": RelaxFunction(body, inputs, [each for each, _ in weights])})
    function = relax.VirtualMachine(compile_module(module, processor), tvm.cpu())["run"]
    loaded = [[tvm.runtime.tensor(content) for _, content in weights]] if weights else []
    return lambda *arrays: function(*(tvm.runtime.tensor(np.ascontiguousarray(each)) for each in arrays), *loaded)
