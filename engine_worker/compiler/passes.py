"""Lowers a module of kernel calls to machine code."""

from collections.abc import Sequence
from pathlib import Path

import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import transform

from engine_worker.compiler.cubins import cuda_as_cubins, nvrtc_version
from engine_worker.compiler.rounding import fix_rounding
from engine_worker.kernels.target import CompileTarget


@tvm.transform.module_pass(opt_level=0)
def hoist_step_buffers(module: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
    """Moves the allocations of `step` to a new function, `step_buffers`, whose result becomes its last argument.

    A captured graph keeps their addresses, so they must not return to TVM's pool, which may free them.
    """
    if "step" not in module:
        return module
    step = module["step"]
    allocate = tvm.ir.Op.get("relax.memory.alloc_storage")
    bindings = _bindings(step)
    allocations = [each for each in bindings if isinstance(each.value, relax.Call) and each.value.op == allocate]
    for each in allocations:
        if not isinstance(size := each.value.args[0].values[0], tvm.tirx.IntImm):
            raise ValueError(f"a buffer of `step` takes {size} bytes, which needs a bound in `tir_var_upper_bound`")

    buffers = relax.Var("buffers", relax.TupleType([each.var.ty for each in allocations]))
    given = {each: relax.VarBinding(each.var, relax.TupleGetItem(buffers, n)) for n, each in enumerate(allocations)}
    builder = _with_step(module, [*step.params, buffers], [given.get(each, each) for each in bindings])
    with builder.function("step_buffers", [], {"relax.force_pure": True}):
        builder.emit_func_output([builder.emit(each.value) for each in allocations])
    return builder.get()


@tvm.transform.module_pass(opt_level=0)
def share_views(module: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
    """Makes each view of a buffer once in `step`, where every layer would make the same ones again.

    The weights sweep the virtual machine out of the caches, so each of its instructions is slow.
    """
    if "step" not in module:
        return module
    step, view = module["step"], tvm.ir.Op.get("relax.memory.alloc_tensor")
    made: list[relax.VarBinding] = []

    def shared(binding: relax.Binding) -> relax.Binding:
        if isinstance(binding.value, relax.Call) and binding.value.op == view:
            for earlier in made:
                if tvm_ffi.structural_equal(earlier.value, binding.value):
                    return relax.VarBinding(binding.var, earlier.var)
            made.append(binding)
        return binding

    return _with_step(module, step.params, [shared(each) for each in _bindings(step)]).get()


def _bindings(function: relax.Function) -> list[relax.Binding]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def _with_step(
    module: tvm.IRModule, parameters: Sequence[relax.Var], bindings: list[relax.Binding]
) -> relax.BlockBuilder:
    step, builder = module["step"], relax.BlockBuilder(module)
    body = relax.SeqExpr([relax.BindingBlock(bindings)], step.body.body)
    function = relax.Function(parameters, body, step.ret_ty, step.is_pure, step.attrs)
    builder.update_func(module.get_global_var("step"), builder.normalize(function))
    return builder


def compile_module(module: tvm.IRModule, target: CompileTarget) -> tvm.runtime.Executable:
    # TVM's default pipeline, without the passes that look for operators to lower: every call is already a kernel.
    # Nor does it clear registers after their last use, since the planned buffers are reused without that.
    passes = [
        transform.ToNonDataflow(),
        transform.RemovePurityChecking(),
        transform.CallTIRRewrite(),
        transform.StaticPlanBlockMemory(),
        transform.LowerAllocTensor(),
        hoist_step_buffers,
        share_views,
        transform.CanonicalizeBindings(),
        transform.LowerRuntimeBuiltin(),
        transform.ComputePrimValue(),
        transform.VMShapeLower(),
        transform.AttachGlobalSymbol(),
    ]
    if target.options["kind"] == "llvm":
        passes.insert(0, fix_rounding)
    # Kernels are lowered as written. The default would move their local buffers to the heap, and add barriers.
    pipeline = tvm.transform.Sequential(passes)
    return tvm.compile(module, target=tvm.target.Target(target.options), relax_pipeline=pipeline, tir_pipeline="tirx")


def write_library(module: tvm.IRModule, target: CompileTarget, linker: str, path: Path) -> None:
    # Which NVRTC made the machine code is stored with it, since the machine that serves it may have another.
    toolchain = tvm.ir.StringImm(f"NVRTC {nvrtc_version()}" if target.options["kind"] == "cuda" else "LLVM")
    module["toolchain"] = relax.Function([], toolchain).with_attr("global_symbol", "toolchain")
    with cuda_as_cubins():
        compile_module(module, target).export_library(str(path), cc=linker)
