"""The sampling values and stop tokens that a model folder asks for."""

from pathlib import Path

from pydantic import BaseModel

from engine_worker.checkpoints.json_files import read_settings
from engine_worker.generation_config import GenerationConfig, Temperature, TopP


class _GenerationFile(BaseModel):
    eos_token_id: int | list[int] | None = None
    temperature: Temperature = 1.0
    top_p: TopP = 1.0


def default_generation(folder: Path) -> GenerationConfig:
    paths = [folder / name for name in ("generation_config.json", "config.json")]
    files = [read_settings(path, _GenerationFile) for path in paths if path.exists()]
    ends = next((file.eos_token_id for file in files if file.eos_token_id is not None), [])
    stop_token_ids = (ends,) if isinstance(ends, int) else tuple(ends)
    return GenerationConfig(temperature=files[0].temperature, top_p=files[0].top_p, stop_token_ids=stop_token_ids)
