"""Lowers a module of kernel calls to machine code."""

from pathlib import Path

import tvm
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
    bindings = [binding for block in step.body.blocks for binding in block.bindings]
    allocations = [each for each in bindings if isinstance(each.value, relax.Call) and each.value.op == allocate]
    for each in allocations:
        if not isinstance(size := each.value.args[0].values[0], tvm.tirx.IntImm):
            raise ValueError(f"a buffer of `step` takes {size} bytes, which needs a bound in `tir_var_upper_bound`")

    buffers = relax.Var("buffers", relax.TupleType([each.var.ty for each in allocations]))
    given = {each: relax.VarBinding(each.var, relax.TupleGetItem(buffers, n)) for n, each in enumerate(allocations)}
    body = relax.SeqExpr([relax.BindingBlock([given.get(each, each) for each in bindings])], step.body.body)
    builder = relax.BlockBuilder(module)
    hoisted = relax.Function([*step.params, buffers], body, step.ret_ty, step.is_pure, step.attrs)
    builder.update_func(module.get_global_var("step"), builder.normalize(hoisted))
    with builder.function("step_buffers", [], {"relax.force_pure": True}):
        builder.emit_func_output([builder.emit(each.value) for each in allocations])
    return builder.get()


def compile_module(module: tvm.IRModule, target: CompileTarget) -> tvm.runtime.Executable:
    # TVM's default pipeline, without the passes that look for operators to lower: every call is already a kernel.
    passes = [
        transform.ToNonDataflow(),
        transform.RemovePurityChecking(),
        transform.CallTIRRewrite(),
        transform.StaticPlanBlockMemory(),
        transform.LowerAllocTensor(),
        hoist_step_buffers,
        transform.KillAfterLastUse(),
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
