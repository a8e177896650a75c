"""Reads parts of a checkpoint's tensors, by their Hugging Face names, whatever files they are kept in."""

import hashlib
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import xxhash

from engine_worker.constants import GROUP
from engine_worker.quantization.quantize import Quantized, Weights, as_floats

Shape = tuple[int, ...]
Region = tuple[slice, ...]


class Reader(ABC):
    """No file of weights is opened before the first read, so they may be downloaded after this is made."""

    files: list[Path]

    def read(self, name: str, shape: Shape, rows: range, *columns: range) -> Weights:
        """Returns float32, or quantized values if stored so. Ranges past the tensor's end read as zeros."""
        wanted = (rows, *columns)
        region = tuple(slice(each.start, min(each.stop, size)) for each, size in zip(wanted, shape, strict=True))
        values = self._read(name, shape, region)
        if isinstance(values, Quantized):
            return Quantized(_padded(values.levels, len(rows)), _padded(values.scales, len(rows)))
        return _padded(values.astype(np.float32, order="C"), *map(len, wanted))

    def read_vector(self, name: str, size: int, items: range) -> np.ndarray:
        return as_floats(self.read(name, (size,), items))

    def bits(self, name: str) -> int | None:
        """Bits per weight, or None if the matrix is not quantized."""
        return None

    @abstractmethod
    def _read(self, name: str, shape: Shape, region: Region) -> Weights: ...


def check_shape(name: str, stored: Shape, expected: Shape) -> None:
    if stored != expected:
        raise ValueError(f"{name} has the shape {list(stored)}, but the model's config implies {list(expected)}")


def narrowed(shape: Shape, region: Region, factor: int) -> tuple[Shape, Region]:
    """The same rectangle, in a matrix that has one item for every `factor` columns."""
    rows, columns = region
    return (shape[0], shape[1] // factor), (rows, slice(columns.start // factor, columns.stop // factor))


def levels_from_nibbles(pairs: np.ndarray, zero_point: int) -> np.ndarray:
    """Each byte holds two codes, the first in its low half."""
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1).view(np.int8)
    return codes.reshape(len(pairs), -1, GROUP) - np.int8(zero_point)


def _padded(values: np.ndarray, *sizes: int) -> np.ndarray:
    """Pads the first axes with zeros, up to these sizes."""
    if (shape := sizes + values.shape[len(sizes) :]) == values.shape:
        return values
    return np.pad(values, [(0, wanted - size) for wanted, size in zip(shape, values.shape, strict=True)])


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
