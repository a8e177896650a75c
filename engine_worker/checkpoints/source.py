"""Finds a checkpoint, in a folder or on the Hugging Face Hub, and reads its settings."""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from engine_worker.checkpoints.hub import Snapshot, fetch_snapshot
from engine_worker.config import EngineConfig, GenerationConfig, Temperature, TopP
from engine_worker.errors import describe, loading
from engine_worker.models.config import ModelConfig

logger = logging.getLogger(__name__)

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    WEIGHTS_INDEX,
]

Settings = TypeVar("Settings", bound=BaseModel)


class _GenerationFile(BaseModel):
    eos_token_id: int | list[int] | None = None
    temperature: Temperature = 1.0
    top_p: TopP = 1.0


class _WeightsIndex(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    model: ModelConfig
    default_generation: GenerationConfig
    snapshot: Snapshot | None  # if it is from the Hub

    def weight_files(self) -> list[Path]:
        """Downloads those that are not here yet."""
        names = [WEIGHTS]
        if (self.folder / WEIGHTS_INDEX).exists():
            names = sorted(set(read_settings(self.folder / WEIGHTS_INDEX, _WeightsIndex).weight_map.values()))
        for name in names:
            if (self.folder / name).exists():
                continue
            if self.snapshot is None:
                raise FileNotFoundError(f"{self.folder} has no {name}; weights must be in safetensors files")
            logger.info("Downloading %s of %s", name, self.snapshot.repository)
            self.snapshot.download(name)
        return [self.folder / name for name in names]


def find_checkpoint(config: EngineConfig) -> Checkpoint:
    """Fetches everything but the weights."""
    with loading("model discovery"):
        path, snapshot = Path(config.model).expanduser().absolute(), None
        if path.exists():
            folder = path if path.is_dir() else path.parent
        else:
            snapshot = fetch_snapshot(_repository(config.model), config.revision, SMALL_FILES, config.cache_root)
            folder = snapshot.download("config.json").parent
        model = read_settings(folder / "config.json", ModelConfig)
        return Checkpoint(folder, model, _default_generation(folder), snapshot)


def read_settings(path: Path, kind: type[Settings]) -> Settings:
    """A JSON file as a pydantic model. A `null` counts as unset."""

    def without_nulls(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if value is not None}

    try:
        settings = json.loads(path.read_bytes(), object_pairs_hook=without_nulls)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object")
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise ValueError(f"{path}: {describe(error)}") from error


def _repository(model: str) -> str:
    name = re.fullmatch(r"(?:HF://)?(\w[\w.-]*/[\w.-]+)", model, re.IGNORECASE)
    if name is None:
        raise FileNotFoundError(f"{model!r} is neither a folder on this machine nor a Hub name like owner/name")
    return name[1]


def _default_generation(folder: Path) -> GenerationConfig:
    paths = [folder / name for name in ("generation_config.json", "config.json")]
    files = [read_settings(path, _GenerationFile) for path in paths if path.exists()]
    ends = next((file.eos_token_id for file in files if file.eos_token_id is not None), [])
    stop_token_ids = (ends,) if isinstance(ends, int) else tuple(ends)
    return GenerationConfig(temperature=files[0].temperature, top_p=files[0].top_p, stop_token_ids=stop_token_ids)
