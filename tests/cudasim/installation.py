"""Puts the simulator under this process, or under a child. The product has no hook for it."""

import json
import os
import sys
from dataclasses import replace
from functools import partial

from tests.cudasim import bindings, native
from tests.cudasim.build import HERE, build_runtime, cache_folder

# Once TVM's CUDA runtime has registered this, TVM compiles CUDA source as it builds a module, instead of storing it.
_MODULE_FACTORY = "ffi.Module.create.cuda"

_originals = []  # (owner, name, value), for all that is replaced
_on_install = []  # what puts back the things that `uninstall` took away


def install():
    """Idempotent. It imports nothing of CUDA or the engine, and changes their modules when they are imported."""
    native.library()
    if not is_installed():
        sys.meta_path.insert(0, _Importer)
        for name, patch in _PATCHES.items():
            if name in sys.modules:
                patch(sys.modules[name])
    while _on_install:
        _on_install.pop()()


def uninstall():
    """Brings back the real NVRTC and the usual cache. The libraries stay loaded, so no real GPU can be used."""
    if not is_installed():
        return
    sys.meta_path.remove(_Importer)
    while _originals:
        setattr(*_originals.pop())
    if (ffi := sys.modules.get("tvm_ffi")) and (factory := ffi.get_global_func(_MODULE_FACTORY, allow_missing=True)):
        ffi.remove_global_func(_MODULE_FACTORY)
        _on_install.append(partial(ffi.register_global_func, _MODULE_FACTORY, factory))


def is_installed():
    return _Importer in sys.meta_path


def open_device(config, **settings):
    """The real `CudaDevice`. For other settings in every process of a group, pass a `functools.partial` of this."""
    from engine_worker.devices import selection

    install()
    native.configure(**settings)
    return selection.open_device("cuda", config, threads=1)


def environment(**settings):
    """The variables that start any Python process on the simulator, and its children too."""
    if unknown := settings.keys() - native.DEFAULTS.keys():
        raise TypeError(f"the simulator has no setting {unknown.pop()}")
    build_runtime()  # the child may lack the headers
    paths = [str(HERE / "startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
    values = {f"CUDASIM_{name.upper()}": str(int(value)) for name, value in settings.items()}
    return values | {
        "PYTHONPATH": os.pathsep.join(paths),
        "CUDASIM_CACHE": str(cache_folder()),
        # Ray counts GPUs through NVML, which is not simulated.
        "RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": (native.DEFAULTS | settings)["devices"]}),
    }


def _replace(owner, replacements):
    for name, value in replacements.items():
        _originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)


def _keep_gpu_libraries_apart(module):
    """A simulated library has the same key as a real one, so it is kept in the simulator's own cache."""
    find = module.Libraries.find

    def find_apart(libraries, spec):
        is_gpu = spec.target.name.startswith("sm_")
        return find(replace(libraries, cache_root=cache_folder() / "libraries") if is_gpu else libraries, spec)

    _replace(module.Libraries, {"find": find_apart})


_PATCHES = {
    "cuda.bindings.runtime": lambda module: _replace(module, bindings.runtime_functions(module)),
    "cuda.bindings.nvrtc": lambda module: _replace(module, bindings.nvrtc_functions(module)),
    "engine_worker.compiler.library": _keep_gpu_libraries_apart,
}


class _Importer:
    """Finds a module as usual, and patches it once it has run."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name not in _PATCHES:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not cls)
        if spec := next(filter(None, others), None):
            run = spec.loader.exec_module

            def run_and_patch(module):
                run(module)
                _PATCHES[name](module)

            spec.loader.exec_module = run_and_patch
        return spec
