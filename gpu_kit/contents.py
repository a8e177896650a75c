"""What is in a kit, and where."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpu_kit.plan import Plan

ROOT = Path(__file__).resolve().parent.parent  # once unpacked
INDEX = "contents.pickle"
PACKAGES = "packages"


class SweptTile(NamedTuple):
    name: str  # of its function in the library
    is_shipped: bool
    row_counts: list[int]
    picked_for: list[int]  # the row counts at which the engine uses it


@dataclass(frozen=True)
class Contents:
    plan: Plan
    commit: str
    python: str  # the version that its packages are for
    targets: tuple[str, ...]
    tiles: dict[str, list[SweptTile]]  # by library
    prompt: list[int]
    cpu_logprobs: dict[str, list[float]]  # of the prompt's tokens, by format
    tolerances: dict[str, float]  # on the mean difference from those

    def write(self, root: Path) -> None:
        (root / INDEX).write_bytes(pickle.dumps(self))

    @staticmethod
    def read() -> "Contents":
        return pickle.loads((ROOT / INDEX).read_bytes())


def checked_model(quantization: str, ranks: int) -> str:
    return f"models/checked-{quantization}-{ranks}"


def measured_model(quantization: str) -> str:
    return f"models/measured-{quantization}"


def matmul_library(target: str, quantization: str, matrix: str) -> str:
    return f"sweeps/{target}-{quantization}-{matrix}.so"


def attention_library(target: str) -> str:
    return f"sweeps/{target}-attention.so"
