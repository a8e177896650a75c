"""Finds a checkpoint, in a folder, on the Hugging Face Hub or in a bucket, and reads its settings."""

import os
from dataclasses import dataclass
from pathlib import Path

from engine_worker.checkpoints.generation_defaults import default_generation
from engine_worker.checkpoints.gguf.location import open_model
from engine_worker.checkpoints.gguf.reader import GGUF_INDEX, GgufReader
from engine_worker.checkpoints.manifest import MANIFEST, CompiledFolder
from engine_worker.checkpoints.mlc_config import MLC_CONFIG, read_mlc_config
from engine_worker.checkpoints.model_config import HF_CONFIG, PROCESSOR_CONFIGS, read_model_config
from engine_worker.checkpoints.portable_weights import PortableReader
from engine_worker.checkpoints.quantized.reader import safetensors_reader
from engine_worker.checkpoints.reader import Reader
from engine_worker.checkpoints.safetensors_files import WEIGHTS_INDEX
from engine_worker.checkpoints.snapshot import Snapshot
from engine_worker.checkpoints.tensor_cache import TENSOR_INDEXES, TensorCacheReader
from engine_worker.config import EngineConfig, Quantization
from engine_worker.errors import FixableError, LoadError, loading
from engine_worker.generation_config import GenerationConfig
from engine_worker.models.architectures.base import Architecture

CONFIG_FILES = [HF_CONFIG, MLC_CONFIG, "generation_config.json"]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
SETTINGS_FILES = [*CONFIG_FILES, *TOKENIZER_FILES, "chat_template.jinja", "chat_template.json", *PROCESSOR_CONFIGS]
INDEXES = [MANIFEST, WEIGHTS_INDEX, *TENSOR_INDEXES]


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

    def default_layout(self, config: EngineConfig) -> dict[str, int]:
        """A compiled folder's shard counts, for those that the config leaves unset."""
        unset = {"pipeline_parallel_stages", "tensor_parallel_shards"} - config.model_fields_set
        return self.compiled.manifest.model_dump(include=unset) if self.compiled else {}

    def reader(self) -> Reader:
        """Downloads the weights that are not cached yet."""
        reader = self._reader_for_folder()
        self.snapshot.fetch(os.path.relpath(path, self.snapshot.folder) for path in reader.files)
        return reader

    def _reader_for_folder(self) -> Reader:
        if (self.folder / MANIFEST).exists():
            return PortableReader(CompiledFolder.open(self.folder))
        if (self.folder / MLC_CONFIG).exists():
            return TensorCacheReader(self.folder, read_mlc_config(self.folder), self.model)
        return GgufReader(self.folder) if (self.folder / GGUF_INDEX).exists() else safetensors_reader(self.folder)


def find_checkpoint(config: EngineConfig) -> Checkpoint:
    """Fetches everything but the weights."""
    with loading("model discovery"):
        snapshot, folder = _locate(config)
        compiled = CompiledFolder.open(folder) if (folder / MANIFEST).exists() else None
        model = read_model_config(folder)
        generation = default_generation(folder)
        quantization = read_mlc_config(folder).our_quantization if (folder / MLC_CONFIG).exists() else None
    if snapshot.version and not (folder / "tokenizer.json").exists():  # fail before the weights are downloaded
        raise LoadError("tokenizer", f"{snapshot.address} has no tokenizer.json", "use a copy of the model that has")
    if config.model_lib:
        with loading("library"):
            compiled = _open_model_lib(config.model_lib, model)
    if model.stored_types:
        quantization = "stored"
    if compiled:
        quantization = compiled.manifest.quantization
    if snapshot.version and not config.model_lib:
        compiled = None  # a library is native code, which is never downloaded
    model = model.for_context(config.max_single_sequence_length)
    return Checkpoint(folder, model, generation, snapshot, compiled, quantization)


def _locate(config: EngineConfig) -> tuple[Snapshot, Path]:
    snapshot, folder = open_model(config.model, config.revision, SETTINGS_FILES + INDEXES, config.cache_root)
    if snapshot.version and not any((folder / name).exists() for name in (HF_CONFIG, MLC_CONFIG)):
        remedy = "if it holds an adapter, which is not supported, use the original model"
        raise FixableError(f"{snapshot.address} has no {HF_CONFIG} or {MLC_CONFIG}", remedy)
    return snapshot, folder


def _open_model_lib(model_lib: str, model: Architecture) -> CompiledFolder:
    path = Path(model_lib).expanduser().absolute()
    remedy = "leave model_lib out to compile at start-up, or name a folder from `shardserve compile MODEL -o FOLDER`"
    if not path.exists():
        raise FixableError(f"model_lib {path} does not exist", remedy)
    if not (path / MANIFEST).exists():
        raise FixableError(f"model_lib {path} is not a compiled folder, and MLC-LLM's libraries cannot be used", remedy)
    compiled = CompiledFolder.open(path)
    theirs = dict(read_model_config(path))
    if differences := [f"{name} {theirs.get(name)}, not {value}" for name, value in model if theirs.get(name) != value]:
        cause = f"model_lib {path} was compiled for another model, with {'; '.join(differences[:3])}"
        raise FixableError(cause, remedy)
    return compiled
