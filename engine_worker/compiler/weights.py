"""Slices, quantizes and caches one shard's weights.

A weights file holds the parameters in the model's order, each padded to a multiple of 64 bytes, with no header.
"""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from engine_worker.checkpoints.progress import ProgressLog
from engine_worker.checkpoints.reader import Reader
from engine_worker.compiler.cache import CacheEntry, CacheKey, cached_file
from engine_worker.constants import GROUP
from engine_worker.kernels.parameters import Parameter, Vector, WeightSlice, size_in_bytes
from engine_worker.quantization.quantize import Weights, as_floats
from engine_worker.quantization.rotation import rotated

logger = logging.getLogger(__name__)

ALIGNMENT = 64
WEIGHTS_AT_ONCE = 2**19  # bounds the memory that converting takes


def converted_weights(parameters: list[Parameter], reader: Reader, cache_root: Path, label: str = "") -> CacheEntry:
    files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in reader.files]
    key = CacheKey((files, reader.settings, parameters), (__name__, *reader.modules))
    return cached_file(cache_root, "weights.bin", key, partial(write_weights, parameters, reader, label))


def split_parameters(parameters: list[Parameter], content: np.ndarray) -> list[np.ndarray]:
    """Views of a weights file's bytes, one for each parameter."""
    views = []
    offset = 0
    for parameter in parameters:
        view = content[offset : offset + size_in_bytes(parameter)].view(parameter.dtype)
        views.append(view.reshape(parameter.shape))
        offset += view.nbytes + -view.nbytes % ALIGNMENT
    return views


def read_in_pieces(reader: Reader, source: WeightSlice) -> Iterator[Weights]:
    """Yields whole groups of rows. Quantized weights stay quantized."""
    if source.is_transposed:
        yield np.ascontiguousarray(as_floats(reader.read(source.name, source.shape, source.rows, source.columns)).T)
        return
    rows = GROUP * max(1, WEIGHTS_AT_ONCE // GROUP // len(source.columns))
    for start in range(0, len(source.rows), rows):
        yield reader.read(source.name, source.shape, source.rows[start : start + rows], source.columns)


def write_weights(parameters: list[Parameter], reader: Reader, label: str, path: Path) -> None:
    progress = ProgressLog(f"Converting the weights of {label}")
    logger.info("%s", progress.activity)
    total = sum(map(size_in_bytes, parameters))
    with path.open("wb") as file:
        for parameter in parameters:
            for piece in _pieces(parameter, reader):
                file.write(piece.tobytes())
                progress.report(file.tell(), total)
            file.write(bytes(-file.tell() % ALIGNMENT))


def _pieces(parameter: Parameter, reader: Reader) -> Iterable[np.ndarray]:
    """The first axis of a piece is its groups of outputs."""
    packed: list[Iterable[np.ndarray]]
    if isinstance(parameter, Vector):
        offset, shape = np.float32(parameter.offset), (-1, GROUP if parameter.is_interleaved else 1)
        values = (reader.read_vector(each.name, each.size, each.items) + offset for each in parameter.slices)
        packed = [[each.reshape(shape)] for each in values]
    elif parameter.is_rotated:
        turned = (map(rotated, map(as_floats, read_in_pieces(reader, each))) for each in parameter.slices)
        packed = [map(parameter.format.pack, each) for each in turned]
    else:
        packed = [map(parameter.format.pack, read_in_pieces(reader, each)) for each in parameter.slices]
    if not parameter.is_interleaved:
        return chain(*packed)
    pairs = zip(packed[::2], packed[1::2], strict=True)
    return (np.stack(pieces, axis=1) for pair in pairs for pieces in zip(*pair, strict=True))
