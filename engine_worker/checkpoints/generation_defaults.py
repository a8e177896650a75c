"""The sampling values and stops that a model folder asks for."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from engine_worker.checkpoints.json_files import read_settings
from engine_worker.checkpoints.mlc_config import MLC_CONFIG
from engine_worker.generation_config import GenerationConfig, Penalty, Probability, RepetitionPenalty, Temperature, TopK


class _Sampling(BaseModel):
    temperature: Temperature = 1.0
    top_k: TopK = 0
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    do_sample: bool = True

    def values(self) -> dict[str, Any]:
        values = self.model_dump(include=set(_Sampling.model_fields) - {"do_sample"}) | {"seed": None}
        return values if self.do_sample else values | {"temperature": 0}


class _Eos(BaseModel):
    eos_token_id: int | list[int] | None = None


class _GenerationFile(_Sampling, _Eos):
    text_config: _Eos = _Eos()  # a multimodal model's config.json may name its EOS only there


class _MlcStops(BaseModel):
    stop_token_ids: tuple[int, ...] = ()
    stop_str: tuple[str, ...] = ()


class _MlcFile(_Sampling):
    conv_template: _MlcStops


def default_generation(folder: Path) -> GenerationConfig:
    if (folder / MLC_CONFIG).exists():
        mlc = read_settings(folder / MLC_CONFIG, _MlcFile)
        stops = mlc.conv_template
        return GenerationConfig(**mlc.values(), stop_token_ids=stops.stop_token_ids, stop_strs=stops.stop_str)
    paths = [folder / name for name in ("generation_config.json", "config.json")]
    files = [read_settings(path, _GenerationFile) for path in paths if path.exists()]
    places = [place for file in files for place in (file, file.text_config)]
    eos = next((place.eos_token_id for place in places if place.eos_token_id is not None), [])
    return GenerationConfig(**files[0].values(), stop_token_ids=(eos,) if isinstance(eos, int) else tuple(eos))
