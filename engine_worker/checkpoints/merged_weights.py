"""A base model's weights, with an adapter merged into them as they are read."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from engine_worker.checkpoints.peft_adapter import PeftAdapter
from engine_worker.checkpoints.reader import Reader, Region, Shape, check_shape
from engine_worker.checkpoints.tied_head import embedding_and_head
from engine_worker.models.architectures.base import Architecture
from engine_worker.quantization.quantize import Weights, as_floats


class MergedReader(Reader):
    def __init__(self, base: Reader, adapter: PeftAdapter, model: Architecture) -> None:
        """`model` is the base, as it is stored."""
        self.files, self.settings = [*base.files, *adapter.files], (base.settings, adapter.settings)
        self._base, self._adapter = base, adapter
        self._low_rank = lru_cache(maxsize=2)(adapter.low_rank)  # a matrix is read in pieces, two at most by turns
        self._tied = embedding_and_head(model) if model.tie_word_embeddings else ()

    @property
    def modules(self) -> tuple[str, ...]:
        return (__name__, *self._base.modules)

    def read(self, name: str, shape: Shape, rows: range, *columns: range) -> Weights:
        if self._adapter.adapts(name) or self._replacement(name):
            return super().read(name, shape, rows, *columns)
        return self._base.read(name, shape, rows, *columns)

    def has(self, name: str) -> bool:
        """Once either of a tied pair is changed, each is a tensor of its own."""
        names = self._tied if name in self._tied else [name]
        return self._base.has(name) or any(self._adapter.adapts(each) or self._adapter.has(each) for each in names)

    def unused(self, names: Iterable[str]) -> list[str]:
        return self._base.unused(names)

    def _read(self, name: str, shape: Shape, region: Region) -> Weights:
        ranges = [range(each.start, max(each.start, each.stop)) for each in region]
        reader, stored = (self._adapter, own) if (own := self._replacement(name)) else (self._base, name)
        values = as_floats(reader.read(stored, shape, *ranges))[..., : len(ranges[-1])]
        return values + self._change(name, shape, region) if self._adapter.adapts(name) else values

    def _change(self, name: str, shape: Shape, region: Region) -> np.ndarray:
        """In float64, so that the rounded sum does not depend on how the matrix is cut."""
        factors = self._low_rank(name)
        a, b = factors.a, factors.b
        if len(shape) == 1:  # a small matrix that is kept as floats
            check_shape(f"the adapter's {name}", (len(b) * a.shape[1],), shape)
            return factors.scale * (b.astype(np.float64) @ a).reshape(-1)[region]
        check_shape(f"the adapter's {name}", (len(b), a.shape[1]), shape)
        rows, columns = region
        return factors.scale * (b[rows].astype(np.float64) @ a[:, columns])

    def _replacement(self, name: str) -> str | None:
        """The adapter's tensor that takes this one's place. PEFT loads into a tied pair, unless it has made a copy."""
        if self._adapter.has(name):
            return name
        shared = [each for each in self._tied if self._adapter.has(each) and not self._is_copy(each)]
        return shared[0] if shared and name in self._tied else None

    def _is_copy(self, name: str) -> bool:
        return name.removesuffix(".weight").endswith(self._adapter.config.modules_to_save)
