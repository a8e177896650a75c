"""The Python packages that a kit carries. It relies on the machine only for PyTorch and CUDA's own libraries."""

import platform
import shutil
import subprocess
import sys
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# What the engine imports to run a text model on GPUs.
IMPORTED = (
    *("apache-tvm-ffi", "cuda-bindings", "filelock", "httpx2", "huggingface-hub", "llguidance", "ml-dtypes", "msgspec"),
    *("nccl4py", "numpy", "platformdirs", "psutil", "pydantic", "pyzmq", "safetensors", "tokenizers", "tqdm", "xxhash"),
)
ONLY_FOR_DOWNLOADS = {"hf-xet"}
NEWEST_GLIBC = 34  # 2.34, which the native library needs anyway if it is built with that or a later one
LIBRARIES = {"apache-tvm": ("libtvm_runtime.so", "libtvm_runtime_cuda.so"), "shardserve": ("libshardserve_native.so",)}
TEST_HELPERS = ("__init__.py", "support/__init__.py", "support/engines.py", "support/tiny.py")
NO_TORCH = """# tvm-ffi imports PyTorch if it can. That takes seconds, and starts CUDA in a process that then forks.
raise ModuleNotFoundError("the engine runs without PyTorch", name="torch")
"""


def dependencies() -> list[Distribution]:
    """As they are installed here, so a kit has the versions that were tested."""
    found: dict[str, Distribution] = {}
    pending = list(IMPORTED)
    while pending:
        if (name := canonicalize_name(pending.pop())) not in found and name not in ONLY_FOR_DOWNLOADS:
            found[name] = distribution(name)
            needs = map(Requirement, found[name].requires or ())
            pending += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    return list(found.values())


def install_wheels(folder: Path, python: str) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, NEWEST_GLIBC + 1))]
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", f"--python-version={python}"]
    options += [f"--platform={tag}_{platform.machine()}" for tag in tags]
    pins = [f"{each.name}=={each.version}" for each in dependencies()]
    subprocess.run([sys.executable, "-m", "pip", "install", f"--target={folder}", *options, *pins], check=True)
    for unused in (folder / "bin", folder / "cuda" / "core" / "cu12", *(folder / "numpy").rglob("tests")):
        shutil.rmtree(unused, ignore_errors=True)


def copy_own_packages(checkout: Path, folder: Path) -> None:
    """The engine, and TVM without its compiler. Libraries are named by a digest of that source and of TVM's version."""
    shutil.copytree(checkout / "engine_worker", folder / "engine_worker", ignore=shutil.ignore_patterns("__pycache__"))
    for name in TEST_HELPERS:
        _copy(checkout / "tests" / name, folder / "tests" / name)
    for name, libraries in LIBRARIES.items():
        for file in distribution(name).files or ():
            is_metadata = file.parts[0].endswith(".dist-info") and file.name != "direct_url.json"  # that has a path
            if is_metadata or file.name in libraries:
                _copy(Path(file.locate()), folder / file)
    (folder / "torch.py").write_text(NO_TORCH)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)
