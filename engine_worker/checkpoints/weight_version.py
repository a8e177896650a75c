"""Weights that replace a running model's, and the checks that they fit it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from engine_worker.checkpoints.checkpoint import Checkpoint
from engine_worker.checkpoints.reader import Reader, Region, Shape, file_checksum
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.models.architectures.base import Architecture
from engine_worker.quantization.quantize import Weights, as_floats

LARGEST_WEIGHT = float(np.finfo(np.float16).max)
MAY_DIFFER = {"dtype", "tie_word_embeddings"}  # any float is converted, and the weights say whether a head is tied


@dataclass(frozen=True)
class WeightVersion:
    """One update. Where a version is optional, None stands for the weights that the model was started with."""

    name: str
    address: str
    revision: str | None
    digest: str
    serial: int  # a later update has a greater one


def find_weights(config: EngineConfig, address: str, revision: str | None) -> Checkpoint:
    return find_checkpoint(config.model_copy(update={"model": address, "revision": revision, "model_lib": None}))


def weights_digest(checkpoint: Checkpoint) -> str:
    """It is the same on every node. A folder has no revision and may be rewritten, so its files are read."""
    identity: object = checkpoint.pinned
    if not all(each.version for each in checkpoint.snapshots):
        reader = checkpoint.reader()
        identity = sorted((path.name, file_checksum(path)) for path in reader.files), reader.settings
    return hashlib.sha256(repr((identity, checkpoint.model)).encode()).hexdigest()[:32]


def fitted(checkpoint: Checkpoint, running: Architecture, cache_root: Path) -> Checkpoint:
    """Raises unless the running model's library computes this checkpoint's model too."""
    ours, theirs = dict(running), dict(checkpoint.model)
    if names := [name for name in ours | theirs if name not in MAY_DIFFER and ours.get(name) != theirs.get(name)]:
        listed = "; ".join(f"{name} {theirs.get(name)!s:.80}, not {ours.get(name)!s:.80}" for name in names[:3])
        raise ValueError(f"its config is another model's, with {listed}")
    stored = checkpoint.as_stored(cache_root)
    if running.tie_word_embeddings and not stored.model.tie_word_embeddings:
        raise ValueError("it has an output head of its own, and the running model's is tied to the embedding")
    return stored


class FiniteReader(Reader):
    """Refuses weights that are not finite, or that would not be as float16."""

    def __init__(self, stored: Reader) -> None:
        self.files, self.settings = stored.files, stored.settings
        self._stored = stored

    def read(self, name: str, shape: Shape, rows: range, *columns: range) -> Weights:
        weights = self._stored.read(name, shape, rows, *columns)
        with np.errstate(all="ignore"):
            largest = np.abs(as_floats(weights)).max(initial=0)
        if not np.isfinite(largest):
            raise ValueError(f"{name} has values that are not finite")
        if columns and largest > LARGEST_WEIGHT:  # vectors stay float32
            raise ValueError(f"{name} has values as large as {largest:g}, which is beyond float16")
        return weights

    def _read(self, name: str, shape: Shape, region: Region) -> Weights:
        return self.read(name, shape, *(range(each.start, each.stop) for each in region))
