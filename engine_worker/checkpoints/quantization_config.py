"""Chooses the scheme that a config names, and refuses any other."""

import re
from pathlib import Path

from engine_worker.checkpoints.gguf.config import GgufTypes
from engine_worker.checkpoints.json_files import validate_settings
from engine_worker.checkpoints.quantized.awq import Awq
from engine_worker.checkpoints.quantized.compressed_tensors import CompressedTensors
from engine_worker.checkpoints.quantized.fp8 import Fp8
from engine_worker.checkpoints.quantized.gptq import Gptq
from engine_worker.checkpoints.quantized.mxfp4 import Mxfp4
from engine_worker.checkpoints.quantized.scheme import QuantizationConfig
from engine_worker.errors import FixableError
from engine_worker.models.architectures.config_fields import Fields

SCHEMES: dict[str, type[QuantizationConfig]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gguf": GgufTypes,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}
REMEDY = "use the original model and set quantization to q8 or q4, or a kind that docs/quantized.md lists"


def quantization_config(config: Fields, path: Path) -> QuantizationConfig | None:
    places = (each for each in (config, config.get("text_config")) if isinstance(each, dict))
    fields = next(filter(None, (each.get("quantization_config") for each in places)), None)
    if not isinstance(fields, dict):
        return None
    if (method := str(fields.get("quant_method", "a method"))).lower() not in SCHEMES:
        raise FixableError(f"the checkpoint is already quantized, with {method!r}, which is not supported", REMEDY)
    try:
        scheme = validate_settings(fields, SCHEMES[method.lower()], f"{path}: this kind of {method} is not supported")
        for pattern, _ in scheme.stored_types:
            re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{path}: quantization_config has the bad pattern {error.pattern!r}: {error}") from error
    except ValueError as error:
        raise FixableError(str(error), REMEDY) from error
    return scheme
