"""Reads parts of a checkpoint's tensors, by their Hugging Face names, whatever files they are kept in."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from engine_worker.quantization.quantize import Quantized, Weights, as_floats

Shape = tuple[int, ...]
Region = tuple[slice, ...]


class Reader(ABC):
    """No file of weights is opened before the first read, so they may be downloaded after this is made."""

    files: list[Path]
    settings: object = None  # whatever else decides what is read, compared by `repr`

    @property
    def modules(self) -> tuple[str, ...]:
        """Those whose code decides what is read."""
        return (type(self).__module__,)

    def read(self, name: str, shape: Shape, rows: range, *columns: range) -> Weights:
        """Returns float32, or quantized values if stored so. Ranges past the tensor's end read as zeros."""
        wanted = (rows, *columns)
        region = tuple(slice(each.start, min(each.stop, size)) for each, size in zip(wanted, shape, strict=True))
        values = self._read(name, shape, region)
        if isinstance(values, Quantized):
            return values.map(lambda each: _padded(each, len(rows)))
        return _padded(values.astype(np.float32, order="C"), *map(len, wanted))

    def read_vector(self, name: str, size: int, items: range) -> np.ndarray:
        return as_floats(self.read(name, (size,), items))

    def has(self, name: str) -> bool:
        """Whether `read` finds this tensor. A reader need not know if its config is always right about a tied head."""
        return False

    def unused(self, names: Iterable[str]) -> list[str]:
        """The stored tensors that reading all of these would not touch, if the reader can tell."""
        return []

    @abstractmethod
    def _read(self, name: str, shape: Shape, region: Region) -> Weights: ...


def check_shape(name: str, stored: Shape, expected: Shape) -> None:
    if stored != expected:
        raise ValueError(f"{name} has the shape {list(stored)}, but the model's config implies {list(expected)}")


def narrowed(shape: Shape, region: Region, factor: int) -> tuple[Shape, Region]:
    """The same rectangle, in a matrix that has one item for every `factor` columns."""
    rows, columns = region
    return (shape[0], shape[1] // factor), (rows, slice(columns.start // factor, columns.stop // factor))


def unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """Splits the last axis into codes of this many bits, a byte each. Low bits come first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    codes = np.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], axis=-1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _padded(values: np.ndarray, *sizes: int) -> np.ndarray:
    """Pads the first axes with zeros, up to these sizes."""
    if (shape := sizes + values.shape[len(sizes) :]) == values.shape:
        return values
    return np.pad(values, [(0, wanted - size) for wanted, size in zip(shape, values.shape, strict=True)])


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
