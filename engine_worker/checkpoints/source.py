"""Finds a checkpoint, in a folder or on the Hugging Face Hub, and reads its settings."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from engine_worker.checkpoints.generation_defaults import default_generation
from engine_worker.checkpoints.hub import Snapshot, fetch_snapshot
from engine_worker.checkpoints.json_files import read_settings
from engine_worker.config import EngineConfig
from engine_worker.errors import loading
from engine_worker.generation_config import GenerationConfig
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
        if config.model and path.exists():
            folder = path if path.is_dir() else path.parent
        else:
            snapshot = fetch_snapshot(_repository(config.model), config.revision, SMALL_FILES, config.cache_root)
            folder = snapshot.download("config.json").parent
        model = read_settings(folder / "config.json", ModelConfig)
        return Checkpoint(folder, model, default_generation(folder), snapshot)


def _repository(model: str) -> str:
    name = re.fullmatch(r"(?:HF://)?(\w[\w.-]*/[\w.-]+)", model, re.IGNORECASE)
    if name is None:
        raise FileNotFoundError(f"{model!r} is neither a folder on this machine nor a Hub name like owner/name")
    return name[1]
