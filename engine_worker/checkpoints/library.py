"""Compiles a shard's slice of the model into a shared library."""

import logging
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm.relax import transform

from engine_worker.checkpoints.cache import cached_file
from engine_worker.models.llama import Llama

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Library:
    module: tvm.runtime.Module
    path: Path


def compiled_library(model: Llama, cache_root: Path) -> Library:
    key = (model.config, model.part, model.kernels.name, tvm.__version__)
    entry = cached_file(cache_root, "library.so", key, lambda path: _compile(model, path))
    return Library(tvm.runtime.load_module(str(entry.path)), entry.path)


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
    # Kernels are lowered as written. The default would move their local buffers to the heap, and add barriers.
    return tvm.compile(module, target=target, relax_pipeline=pipeline, tir_pipeline="tirx")
