"""Lowers a module of kernel calls to machine code."""

from pathlib import Path

import tvm
from tvm import relax
from tvm.relax import transform

from engine_worker.compiler.cubins import cuda_as_cubins, nvrtc_version
from engine_worker.kernels.target import CompileTarget


def compile_module(module: tvm.IRModule, target: CompileTarget) -> tvm.runtime.Executable:
    # TVM's default pipeline, without the passes that look for operators to lower: every call is already a kernel.
    passes = [
        transform.ToNonDataflow(),
        transform.RemovePurityChecking(),
        transform.CallTIRRewrite(),
        transform.StaticPlanBlockMemory(),
        transform.LowerAllocTensor(),
        transform.KillAfterLastUse(),
        transform.LowerRuntimeBuiltin(),
        transform.ComputePrimValue(),
        transform.VMShapeLower(),
        transform.AttachGlobalSymbol(),
    ]
    # Kernels are lowered as written. The default would move their local buffers to the heap, and add barriers.
    pipeline = tvm.transform.Sequential(passes)
    return tvm.compile(module, target=tvm.target.Target(target.options), relax_pipeline=pipeline, tir_pipeline="tirx")


def write_library(module: tvm.IRModule, target: CompileTarget, linker: str, path: Path) -> None:
    # Which NVRTC made the machine code is stored with it, since the machine that serves it may have another.
    toolchain = tvm.ir.StringImm(f"NVRTC {nvrtc_version()}" if target.options["kind"] == "cuda" else "LLVM")
    module["toolchain"] = relax.Function([], toolchain).with_attr("global_symbol", "toolchain")
    with cuda_as_cubins():
        compile_module(module, target).export_library(str(path), cc=linker)
