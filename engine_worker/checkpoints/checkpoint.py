"""A model's settings, and the way to its weights."""

import logging
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from engine_worker.checkpoints.dense_layers import with_dense_layers
from engine_worker.checkpoints.gguf.reader import GGUF_INDEX, GgufReader
from engine_worker.checkpoints.manifest import MANIFEST, CompiledFolder
from engine_worker.checkpoints.mlc_config import MLC_CONFIG, read_mlc_config
from engine_worker.checkpoints.portable_weights import PortableReader
from engine_worker.checkpoints.quantized.reader import safetensors_reader
from engine_worker.checkpoints.reader import Reader
from engine_worker.checkpoints.safetensors_files import WEIGHTS
from engine_worker.checkpoints.snapshot import Snapshot
from engine_worker.checkpoints.stage_files import files_of_other_layers
from engine_worker.checkpoints.tensor_cache import TensorCacheReader
from engine_worker.checkpoints.tied_head import TiedReader, embedding_and_head, head_differs
from engine_worker.checkpoints.unused_tensors import describe_unused, tensor_names
from engine_worker.config import EngineConfig, Quantization
from engine_worker.errors import FixableError, loading
from engine_worker.generation_config import GenerationConfig
from engine_worker.models.architectures.base import Architecture

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    model: Architecture
    default_generation: GenerationConfig
    snapshot: Snapshot  # of its weights
    compiled: CompiledFolder | None  # a folder that may have compiled libraries for it
    quantization: Quantization | None  # the one to use unless another is asked for

    @property
    def pinned(self) -> dict[str, str | None]:
        """The settings that name these same files in any process."""
        return {"model": self.snapshot.address, "revision": self.snapshot.version}

    @property
    def snapshots(self) -> list[Snapshot]:
        return [self.snapshot]

    def default_layout(self, config: EngineConfig) -> dict[str, object]:
        """A compiled folder's shard counts and type of KV cache, for those that the config leaves unset."""
        unset = {"pipeline_parallel_stages", "tensor_parallel_shards", "kv_cache_dtype"} - config.model_fields_set
        return self.compiled.manifest.model_dump(include=unset) if self.compiled else {}

    def as_stored(self, cache_root: Path) -> Self:
        """Unties a head that has been trained apart from the embedding. To tell, it may download the weights."""
        with loading("weights"):
            if not (self.model.tie_word_embeddings and head_differs(self.reader(), self.model, cache_root)):
                return self
        logger.info("The output head is not tied, whatever the config says, since it differs from the embedding")
        return replace(self, model=self.model.model_copy(update={"tie_word_embeddings": False}))

    def reader(self, tensors: Collection[str] = ()) -> Reader:
        """Downloads the weights that are not cached yet. If `tensors` are all that will be read, it may skip some."""
        reader = self._reader_for_folder()
        skipped = files_of_other_layers(self.folder, tensors) if tensors and self.snapshot.version else set()
        reader.files = [path for path in reader.files if path not in skipped]
        self._fetch(reader.files)
        if skipped and not all(map(reader.has, set(tensors) - set(embedding_and_head(self.model)))):
            return self.reader()  # the index is wrong
        return TiedReader(reader, self.model) if self.model.tie_word_embeddings else reader

    def report_weights(self, reader: Reader) -> None:
        """Logs what its user may not expect."""
        if unused := describe_unused(reader.unused(tensor_names(self.model)), self.model):
            logger.warning("The model's config has no place for these tensors, so they are not used: %s", unused)

    def _fetch(self, paths: list[Path]) -> None:
        names = [os.path.relpath(path, self.snapshot.folder) for path in paths]
        if names == [WEIGHTS] and WEIGHTS not in self.snapshot.names and self.snapshot.matching(["pytorch_model*.bin"]):
            cause = f"{self.snapshot.address} has no {WEIGHTS}, only pickled weights"
            raise FixableError(cause, "load it with Transformers, and save it again with save_pretrained()")
        self.snapshot.fetch(names)

    def _reader_for_folder(self) -> Reader:
        if (self.folder / MANIFEST).exists():
            return PortableReader(CompiledFolder.open(self.folder))
        if (self.folder / MLC_CONFIG).exists():
            return TensorCacheReader(self.folder, read_mlc_config(self.folder), self.model)
        if (self.folder / GGUF_INDEX).exists():
            return GgufReader(self.folder)
        return with_dense_layers(safetensors_reader(self.folder), self.folder, self.model)
