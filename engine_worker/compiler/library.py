"""Finds the shared library for a shard's slice of the model, or compiles it."""

import ctypes
import gc
import logging
import mmap
import platform
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import psutil
from tvm_ffi import Device, Module

from engine_worker.checkpoints.manifest import CompiledFolder
from engine_worker.compiler.cache import CacheEntry, CacheKey, cached_file
from engine_worker.compiler.code_digest import code_digest
from engine_worker.compiler.cubins import cuda_as_cubins
from engine_worker.errors import FixableError, NoCompilerError
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.target import CompileTarget
from engine_worker.models.architectures.base import ARCHITECTURES
from engine_worker.models.shard_model import ShardModel
from engine_worker.runtime import TVM_VERSION, load_module, virtual_machine

logger = logging.getLogger(__name__)

LINKERS = ("g++", "clang++", "gcc", "clang", "c++", "cc")
# These import TVM's compiler, so they are imported only to build a library.
COMPILER_MODULES = ("engine_worker.compiler.graph", "engine_worker.compiler.passes")
SELF_CHECK_MODULE = "engine_worker.compiler.self_check.checks"


@dataclass(frozen=True)
class LibrarySpec:
    """How to make one library."""

    purpose: str
    target: CompileTarget
    model: ShardModel  # that needs it
    inputs: object  # what its content depends on, besides the target and the quantization
    module: str  # the module that `export` depends on, besides the compiler and the kernels
    export: Callable[[], Any]  # gives TVM's `IRModule`

    @classmethod
    def of_model(cls, target: CompileTarget, model: ShardModel) -> Self:
        def export() -> Any:
            from engine_worker.compiler.graph import export_model

            return export_model(target, model)

        inputs = model.config, model.coord, model.lora
        return cls(str(model.coord), target, model, inputs, type(model.config).__module__, export)

    @property
    def name(self) -> str:
        return f"{self.target.name}-{self.model.formats.name}"

    @cached_property
    def key(self) -> CacheKey:
        return self._key_on(self.target.name, self.target.machine)

    @property
    def results_key(self) -> CacheKey:
        """The same for libraries that give the same bits."""
        return self._key_on(self.target.arithmetic)

    def _key_on(self, *hardware: str) -> CacheKey:
        inputs = self.purpose, self.model.formats.name, self.inputs, TVM_VERSION, hardware
        return CacheKey(inputs, (*COMPILER_MODULES, self.target.ops_module, self.module))

    @property
    def file(self) -> str:
        """Its path in a compiled folder. The digest keeps a library from other code from being mistaken for it."""
        return f"libraries/{self.name}-{self.purpose.replace(' ', '-')}-{self.key.digest}.so"


@dataclass(frozen=True)
class Library:
    vm: Module  # has the library's functions
    path: Path


@dataclass(frozen=True)
class Libraries:
    """Finds libraries in a compiled folder, or else in the cache, which compiles them on a miss."""

    cache_root: Path
    compiled: CompiledFolder | None
    _in_use: list[CacheEntry] = field(default_factory=list)

    def is_precompiled(self, spec: LibrarySpec) -> bool:
        return self.compiled is not None and spec.file in self.compiled.manifest.libraries

    def find(self, spec: LibrarySpec) -> Path:
        if self.compiled and self.is_precompiled(spec):
            return self.compiled.verified(spec.file)
        self._in_use.append(cached_file(self.cache_root, "library.so", spec.key, partial(self._build, spec)))
        return self._in_use[-1].path

    def load(self, spec: LibrarySpec, device: Device) -> Library:
        path = self.find(spec)
        _release_compiler_memory()
        with cuda_as_cubins():
            return Library(virtual_machine(load_module(path), device), path)

    def _build(self, spec: LibrarySpec, path: Path) -> None:
        if self.compiled is None:
            _compile(spec, path)
            return
        mismatch = _why_not_in(self.compiled, spec)
        logger.info("%s", mismatch)
        try:
            _compile(spec, path)
        except NoCompilerError as error:
            again = "or make a new folder from this one with `shardserve compile --target` where there is a compiler"
            raise FixableError(f"{mismatch}, and {error.cause}", f"{error.remedy}, {again}") from error


def build_digest() -> str:
    """A digest of all the code behind libraries, which tells one build's compiled folders from another's."""
    architectures = [each.__module__ for each in ARCHITECTURES.values()]
    return code_digest(*COMPILER_MODULES, SELF_CHECK_MODULE, Processor.ops_module, Gpu.ops_module, *architectures)


def _why_not_in(compiled: CompiledFolder, spec: LibrarySpec) -> str:
    made = compiled.manifest
    if made.build != build_digest():
        return f"{compiled.path} has libraries from another build of shardserve (release {made.release})"
    layout = f"{made.pipeline_parallel_stages} stage(s) of {made.tensor_parallel_shards} shard(s)"
    held = f"{made.quantization} on {', '.join(made.targets)} with {layout} and kv_cache_dtype {made.kv_cache_dtype}"
    wanted = f"{spec.name} library for {spec.purpose} with this model config and TVM {TVM_VERSION}"
    return f"{compiled.path} was compiled for {held}, and has no {wanted}"


def _compile(spec: LibrarySpec, path: Path) -> None:
    machine = spec.target.machine
    linkers = LINKERS if machine == platform.machine() else (f"{machine}-linux-gnu-g++",)
    if (linker := next(filter(shutil.which, linkers), None)) is None:
        raise NoCompilerError(f"linking for {machine} needs a C++ compiler", f"install {' or '.join(linkers[:2])}")
    logger.info("Compiling %s for %s", spec.purpose, spec.name)
    began = time.monotonic()
    from engine_worker.compiler.passes import write_library

    write_library(spec.export(), spec.target, linker, path)
    logger.info("Compiled %s in %.1f s", spec.purpose, time.monotonic() - began)


def _release_compiler_memory() -> None:
    """Otherwise the compiler's freed heap and its code stay resident, and the weights come on top of them."""
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    for mapping in psutil.Process().memory_maps(grouped=False):
        # Code is never written to, so it comes back from its file if it is needed again.
        if mapping.perms == "r-xp" and Path(mapping.path).name == "libtvm_compiler.so":
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
