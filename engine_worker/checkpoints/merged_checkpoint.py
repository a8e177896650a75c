"""An adapter that is served as a model, by merging it into its base."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from engine_worker.checkpoints.checkpoint import Checkpoint
from engine_worker.checkpoints.generation_defaults import default_generation
from engine_worker.checkpoints.merged_settings import merged_folder
from engine_worker.checkpoints.merged_weights import MergedReader
from engine_worker.checkpoints.peft_adapter import PeftAdapter
from engine_worker.checkpoints.reader import Reader
from engine_worker.checkpoints.snapshot import Snapshot
from engine_worker.checkpoints.tied_head import embedding_and_head
from engine_worker.checkpoints.unused_tensors import describe_unused, tensor_names
from engine_worker.errors import FixableError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MergedCheckpoint(Checkpoint):
    base: Checkpoint
    adapter: PeftAdapter

    @classmethod
    def of(cls, base: Checkpoint, adapter: PeftAdapter, cache_root: Path) -> Self:
        model, (embedding, head) = base.model, embedding_and_head(base.model)
        if others := describe_unused(adapter.left_over({*tensor_names(model), head}), model):
            cause = f"the adapter changes tensors that {base.snapshot.address} does not have: {others}"
            raise FixableError(cause, "correct base_model_name_or_path in its adapter_config.json")
        rows = next((adapter.rows(name) for name in (embedding, head) if adapter.has(name)), model.vocab_size)
        resized = rows if rows != model.vocab_size else None
        folder = merged_folder(base.folder, adapter.snapshot.folder, resized, cache_root)
        model = model.model_copy(update={"vocab_size": rows})
        # Rounding the sum to a quantized base's few bits would lose much of the adapter, so the device's default holds.
        return cls(folder, model, default_generation(folder), adapter.snapshot, None, None, base, adapter)

    @property
    def pinned(self) -> dict[str, str | None]:
        versions = [each.version or "" for each in self.snapshots]
        return {"model": self.snapshot.address, "revision": ":".join(versions) if any(versions) else None}

    @property
    def snapshots(self) -> list[Snapshot]:
        return [self.snapshot] if self.base.snapshot is self.snapshot else [self.snapshot, self.base.snapshot]

    def reader(self, tensors: Collection[str] = ()) -> Reader:
        return MergedReader(self.base.reader(tensors), self.adapter, self.base.model)

    def report_weights(self, reader: Reader) -> None:
        logger.info("The adapter in %s is merged into %s", self.snapshot.address, self.base.snapshot.address)
        super().report_weights(reader)
