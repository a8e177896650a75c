"""A config may say that the output head is the embedding while the weights say otherwise. The weights count."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from engine_worker.checkpoints.reader import Reader, Region, Shape
from engine_worker.checkpoints.snapshot import remember
from engine_worker.models.architectures.base import Architecture
from engine_worker.quantization.quantize import Weights, as_floats

ROWS_AT_ONCE = 1024


def embedding_and_head(model: Architecture) -> tuple[str, str]:
    body, head = model.tensor_names
    return f"{body}.embed_tokens.weight", f"{head}.weight"


class TiedReader(Reader):
    """Reads the embedding and the head from whichever of the two is stored."""

    def __init__(self, stored: Reader, model: Architecture) -> None:
        self.files, self.settings = stored.files, stored.settings
        self._stored = stored
        self._embedding, self._head = embedding_and_head(model)

    @property
    def modules(self) -> tuple[str, ...]:
        return (__name__, *self._stored.modules)

    def read(self, name: str, shape: Shape, rows: range, *columns: range) -> Weights:
        return self._stored.read(self._source(name), shape, rows, *columns)

    def has(self, name: str) -> bool:
        return self._stored.has(name)

    def unused(self, names: Iterable[str]) -> list[str]:
        return self._stored.unused([*names, self._head])

    def _source(self, name: str) -> str:
        if name not in (self._embedding, self._head) or self.has(name):
            return name
        return self._head if self.has(self._head) else self._embedding

    def _read(self, name: str, shape: Shape, region: Region) -> Weights:
        return self.read(name, shape, *(range(each.start, each.stop) for each in region))


def head_differs(reader: Reader, model: Architecture, cache_root: Path) -> bool:
    """Many checkpoints store a copy of the embedding as the head. Comparing them is slow, so the answer is kept."""
    files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in reader.files]
    note = cache_root / "heads" / hashlib.sha256(repr((files, reader.settings)).encode()).hexdigest()[:32]
    if note.exists():
        return note.read_text() == "own"
    differs = reader.has(embedding_and_head(model)[1]) and not _are_equal(reader, model)
    remember(note, "own" if differs else "tied")
    return differs


def _are_equal(reader: Reader, model: Architecture) -> bool:
    shape = model.vocab_size, model.hidden_size
    for start in range(0, model.vocab_size, ROWS_AT_ONCE):
        rows = range(model.vocab_size)[start : start + ROWS_AT_ONCE]
        embedding, head = (reader.read(name, shape, rows, range(shape[1])) for name in embedding_and_head(model))
        if not np.array_equal(as_floats(embedding), as_floats(head), equal_nan=True):
            return False
    return True
