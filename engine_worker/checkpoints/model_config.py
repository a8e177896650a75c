"""Reads which model a folder holds, and refuses one that cannot be run."""

import re
from pathlib import Path

from engine_worker.checkpoints.json_files import read_object, validate_settings
from engine_worker.checkpoints.mlc_config import MLC_CONFIG, read_mlc_config
from engine_worker.checkpoints.quantization_config import quantization_config
from engine_worker.checkpoints.sentence_transformers import may_pool, pooling_types, read_pooling
from engine_worker.errors import FixableError
from engine_worker.models.architectures.base import ARCHITECTURES, Architecture
from engine_worker.models.architectures.config_fields import NULLABLE, Fields
from engine_worker.models.architectures.multimodal import MULTIMODAL

HF_CONFIG = "config.json"
PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json")


def read_model_config(folder: Path) -> Architecture:
    if (path := folder / MLC_CONFIG).exists():
        fields = read_mlc_config(folder).in_transformers_terms()
    elif (path := folder / HF_CONFIG).exists():
        fields = read_object(path, NULLABLE)
    else:
        raise FileNotFoundError(f"{folder} has no {HF_CONFIG} or {MLC_CONFIG}")
    quantized = quantization_config(fields, path)
    supported = [*ARCHITECTURES, *MULTIMODAL]
    if fields.get("model_type") not in supported and may_pool(folder, ""):
        supported = pooling_types()  # the others would be no help
    kind = _model_type(fields, supported, "model_type")
    classes = fields.get("architectures")
    if classes and not may_pool(folder, kind) and not re.search("ForCausalLM|ForConditionalGeneration", str(classes)):
        cause = f"the model does not generate text: architectures is {classes}"
        raise FixableError(cause, "use a causal language model, or an embedding model with its modules.json")
    if kind in MULTIMODAL:
        fields = MULTIMODAL[kind](fields, read_image_processor(folder))
        kind = _model_type(fields, [*ARCHITECTURES], "text_config.model_type")
    model = validate_settings(fields | {"stored_types": (), "pooling": None}, ARCHITECTURES[kind], path)
    model = model.model_copy(update={"pooling": read_pooling(folder, model, fields)})
    return model.model_copy(update={"stored_types": quantized.stored_types}) if quantized else model


def read_image_processor(folder: Path) -> Fields:
    """Transformers 5 nests the image processor's settings in the processor's. Earlier versions use a separate file."""
    processor, preprocessor = (folder / name for name in PROCESSOR_CONFIGS)
    if processor.exists() and isinstance(nested := read_object(processor).get("image_processor"), dict):
        return nested
    if not preprocessor.exists():
        cause = f"{folder} has a model for images, but no {preprocessor.name}"
        raise FixableError(cause, "copy that file from the original model")
    return read_object(preprocessor)


def _model_type(fields: Fields, supported: list[str], name: str) -> str:
    if (kind := fields.get("model_type")) not in supported:
        cause = f"the architecture is not supported: {name} is {kind!r}"
        raise FixableError(cause, f"use a model of one of the types {', '.join(supported)}")
    return str(kind)
