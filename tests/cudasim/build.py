"""Compiles the simulator and its kernels with g++, into a cache that is keyed by content."""

import fcntl
import hashlib
import os
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
LIBRARY = "libcudart.so.13"
# These hold nothing, and lead the dynamic linker to the library above.
ALIASES = ("libcuda.so.1", "libnccl.so.2")

_FLAGS = ("-std=c++20", "-shared", "-fPIC", "-pipe", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno")
_KERNEL_FLAGS = (
    *("-O1", "-w", "-fwrapv", "-fno-exceptions", "-fvisibility=hidden", "-fno-plt", "-fno-stack-protector"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-nodefaultlibs"),
)


def cache_folder():
    """Beside shardserve's cache, and never in it."""
    if named := os.environ.get("CUDASIM_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardserve-cudasim"


def build_runtime():
    """Returns the folder that has the libraries."""
    sources = sorted((HERE / "runtime").glob("*.cc"))
    # As one unit, the standard headers are parsed once, and instructions can inline the scheduler.
    unit = "".join(f'#include "{path.name}"\n' for path in sources)
    flags = [*_FLAGS, *_processor_flags(), "-O2", "-fno-semantic-interposition", "-fcf-protection=none", "-Wall"]

    def build(folder):
        # TVM asks for the runtime's symbols by this version.
        (folder / "versions").write_text(f"{LIBRARY} {{ global: *; }};")
        linking = f"-Wl,--version-script={folder / 'versions'},-soname,{LIBRARY},-Bsymbolic"
        includes = f"-I{HERE / 'runtime'}", "-isystem", _cuda_headers()
        _compile(unit, *flags, *includes, linking, "-pthread", "-ldl", "-o", folder / LIBRARY)
        for alias in ALIASES:
            linking = f"-Wl,--no-as-needed,-soname,{alias},-rpath,$ORIGIN"
            _compile("", "-shared", linking, folder / LIBRARY, "-o", folder / alias)

    return _cached("runtime", (flags, _digest_of("runtime"), _digest_of("device")), build)


def build_kernel(source, capability):
    """Returns the path of the shared object. `source` is from `kernel_as_cpp`."""
    flags = [*_FLAGS, *_processor_flags(), *_KERNEL_FLAGS, f"-D__CUDA_ARCH__={10 * capability}"]

    def build(folder):
        (folder / "kernel.cc").write_text(source)  # for whoever reads an error
        libraries = "-lm", "-lc", "-lgcc"
        _compile("", *flags, f"-I{HERE / 'device'}", folder / "kernel.cc", *libraries, "-o", folder / "kernel.so")

    return _cached("kernels", (flags, _digest_of("device"), source), build) / "kernel.so"


def _cached(kind, key, build):
    folder = cache_folder() / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    if not (folder / "built").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "built").exists():
                build(folder)
                (folder / "built").touch()
    return folder


def _compile(text, *arguments):
    command = ["g++", *(["-xc++", "-", "-xnone"] if text else []), *map(str, arguments)]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"g++ failed:\n{result.stderr[:4000]}")


@cache
def _digest_of(folder):
    paths = sorted(path for path in (HERE / folder).rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@cache
def _processor_flags():
    """They are part of each key, so machines can share a cache. They change the speed, and not the results."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    return ("-mavx2", "-mfma", "-mf16c") if {"avx2", "fma", "f16c"} <= features else ()


def _cuda_headers():
    packages = find_spec("nvidia")
    for root in packages.submodule_search_locations if packages else ():
        if (headers := Path(root) / "cu13" / "include").joinpath("cuda_runtime_api.h").exists():
            return headers
    raise RuntimeError('the simulator needs CUDA\'s headers; pip install ".[dev]"')
