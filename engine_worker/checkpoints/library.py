"""Compiles a shard's slice of the model into a shared library."""

import logging
import shutil
import time
from pathlib import Path

import tvm
from tvm.relax import transform

from engine_worker.checkpoints.cache import Entry, cached_file
from engine_worker.models.llama import Llama

logger = logging.getLogger(__name__)


def compiled_library(model: Llama, cache_root: Path) -> Entry:
    key = (model.config, model.part, model.kernels.name, tvm.__version__)
    return cached_file(cache_root, "library.so", key, lambda path: _compile(model, path))


def _compile(model: Llama, path: Path) -> None:
    if not any(map(shutil.which, ("g++", "gcc", "clang++", "clang", "c++", "cc"))):
        raise RuntimeError("linking the model needs a C++ compiler; install g++ or clang")
    logger.info("Compiling %s for %s", model.part.place, model.kernels.name)
    began = time.monotonic()
    compile_module(model.export(), model.kernels.target).export_library(str(path))
    logger.info("Compiled %s in %.1f s", model.part.place, time.monotonic() - began)


def compile_module(module: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Executable:
    # TVM's default pipeline, without the passes that look for operators to lower: every call is already a kernel.
    pipeline = tvm.transform.Sequential(
        [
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
    )
    # Storage rewriting would move the kernels' local buffers from the stack to the heap.
    with tvm.transform.PassContext(config={"tirx.disable_storage_rewrite": True}):
        return tvm.compile(module, target=target, relax_pipeline=pipeline)
