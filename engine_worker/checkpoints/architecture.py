"""Reads which model a folder holds, and refuses one that cannot be run."""

import re
from pathlib import Path

from pydantic import ValidationError

from engine_worker.checkpoints.json_files import read_object
from engine_worker.checkpoints.mlc_config import MLC_CONFIG, read_mlc_config
from engine_worker.errors import Fixable, describe
from engine_worker.models.architectures import ARCHITECTURES
from engine_worker.models.config import ModelConfig

HF_CONFIG = "config.json"


def read_model_config(folder: Path) -> ModelConfig:
    if (path := folder / MLC_CONFIG).exists():
        fields = read_mlc_config(folder).in_transformers_terms()
    elif (path := folder / HF_CONFIG).exists():
        fields = read_object(path)
    else:
        raise FileNotFoundError(f"{folder} has no {HF_CONFIG} or {MLC_CONFIG}")
    if isinstance(scheme := fields.get("quantization_config"), dict):
        cause = f"the checkpoint is already quantized, with {scheme.get('quant_method', 'a method')!r}"
        raise Fixable(f"{cause}, which is not supported", "use the original model, and set quantization to q8 or q4")
    if not isinstance(kind := fields.get("model_type"), str) or kind not in ARCHITECTURES:
        cause = f"the architecture is not supported: model_type is {kind!r}"
        raise Fixable(cause, f"use a model of one of the types {', '.join(ARCHITECTURES)}")
    if (classes := fields.get("architectures")) and not re.search("ForCausalLM|ForConditionalGeneration", str(classes)):
        raise Fixable(f"the model does not generate text: architectures is {classes}", "use a causal language model")
    try:
        return ARCHITECTURES[kind].model_validate(fields)
    except ValidationError as error:
        raise ValueError(f"{path}: {describe(error)}") from error
