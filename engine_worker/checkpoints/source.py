"""Finds a checkpoint, in a folder, on the Hugging Face Hub or in a bucket, and reads its settings."""

from dataclasses import replace
from pathlib import Path

from engine_worker.checkpoints.checkpoint import Checkpoint
from engine_worker.checkpoints.generation_defaults import default_generation
from engine_worker.checkpoints.gguf.location import open_model
from engine_worker.checkpoints.hub import HubSnapshot
from engine_worker.checkpoints.json_files import read_object
from engine_worker.checkpoints.manifest import MANIFEST, CompiledFolder
from engine_worker.checkpoints.merged_checkpoint import MergedCheckpoint
from engine_worker.checkpoints.mlc_config import MLC_CONFIG, read_mlc_config
from engine_worker.checkpoints.model_config import HF_CONFIG, read_model_config
from engine_worker.checkpoints.peft_adapter import PeftAdapter
from engine_worker.checkpoints.peft_config import ADAPTER_CONFIG
from engine_worker.checkpoints.safetensors_files import WEIGHTS, WEIGHTS_INDEX
from engine_worker.checkpoints.settings_files import SETTINGS_FILES
from engine_worker.checkpoints.snapshot import Snapshot
from engine_worker.checkpoints.tensor_cache import TENSOR_INDEXES
from engine_worker.config import EngineConfig
from engine_worker.errors import FixableError, LoadError, loading
from engine_worker.models.architectures.base import Architecture

INDEXES = [MANIFEST, WEIGHTS_INDEX, *TENSOR_INDEXES]
FETCHED_FIRST = [*SETTINGS_FILES, *INDEXES, ADAPTER_CONFIG]


def find_checkpoint(config: EngineConfig) -> Checkpoint:
    """Fetches everything but the base model's weights."""
    with loading("model discovery"):
        own_version, _, base_version = (config.revision or "").partition(":")
        snapshot, folder = open_model(config.model, own_version or None, FETCHED_FIRST, config.cache_root)
        if (folder / ADAPTER_CONFIG).exists():
            adapter = PeftAdapter(snapshot)
            base = _find_base(adapter, base_version, config.cache_root)
            checkpoint: Checkpoint = MergedCheckpoint.of(base, adapter, config.cache_root)
        else:
            checkpoint = _read_settings(snapshot, folder)
    if snapshot.version and not (checkpoint.folder / "tokenizer.json").exists():  # before the weights are downloaded
        raise LoadError("tokenizer", f"{snapshot.address} has no tokenizer.json", "use a copy of the model that has")
    if config.model_lib:
        with loading("library"):
            compiled = _open_model_lib(config.model_lib, checkpoint.model)
        checkpoint = replace(checkpoint, compiled=compiled, quantization=compiled.manifest.quantization)
    return replace(checkpoint, model=checkpoint.model.for_context(config.max_single_sequence_length))


def _read_settings(snapshot: Snapshot, folder: Path) -> Checkpoint:
    if snapshot.version and not any((folder / name).exists() for name in (HF_CONFIG, MLC_CONFIG)):
        remedy = "name one that holds a model, an adapter or GGUF files"
        raise FixableError(f"{snapshot.address} has no {HF_CONFIG} or {MLC_CONFIG}", remedy)
    compiled = CompiledFolder.open(folder) if (folder / MANIFEST).exists() else None
    if not compiled and (folder / HF_CONFIG).exists():
        _refuse_other_weights(folder)
    model = read_model_config(folder)
    quantization = read_mlc_config(folder).our_quantization if (folder / MLC_CONFIG).exists() else None
    if model.stored_types:
        quantization = "stored"
    if compiled:
        quantization = compiled.manifest.quantization
    if snapshot.version:
        compiled = None  # a library is native code, which is never downloaded
    return Checkpoint(folder, model, default_generation(folder), snapshot, compiled, quantization)


def _refuse_other_weights(folder: Path) -> None:
    """Transformers would read the file that the config names, rather than any that has the usual name."""
    if (name := read_object(folder / HF_CONFIG).get("transformers_weights", WEIGHTS)) not in (WEIGHTS, WEIGHTS_INDEX):
        cause = f"{HF_CONFIG} names the weights {name!r} in transformers_weights, which is not supported"
        raise FixableError(cause, f"rename that file to {WEIGHTS} or {WEIGHTS_INDEX}, and remove the field")


def _find_base(adapter: PeftAdapter, version: str, cache_root: Path) -> Checkpoint:
    """As in Transformers, the weights beside an adapter are its base, except on the Hub, where they may be merged."""
    own, name = adapter.snapshot, adapter.config.base_model_name_or_path
    is_base_here = not isinstance(own, HubSnapshot) or name in ("", own.repository)
    if is_base_here and own.matching([WEIGHTS, *INDEXES]):
        return _read_settings(own, own.folder)
    remedy = f"correct base_model_name_or_path in its {ADAPTER_CONFIG}"
    if not name:
        raise FixableError(f"the adapter in {own.address} names no base model", remedy)
    try:
        snapshot, folder = open_model(name, version or adapter.config.revision, FETCHED_FIRST, cache_root)
    except FileNotFoundError as error:
        raise FixableError(f"the adapter's base was not found: {error}", remedy) from error
    if (folder / ADAPTER_CONFIG).exists():
        raise FixableError(f"the adapter's base, {name}, holds an adapter too", f"merge that one first, or {remedy}")
    return _read_settings(snapshot, folder)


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
