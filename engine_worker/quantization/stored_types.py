"""Which type holds each matrix of a quantized checkpoint. The config tells this, so it is known before a download."""

import re
from functools import lru_cache
from typing import TypeAlias

from engine_worker.quantization.code_types import CodeType

# The first pattern that matches the start of a module's name decides. None stands for a matrix of floats.
StoredTypes: TypeAlias = tuple[tuple[str, CodeType | None], ...]

# What Transformers calls a text model's layers, by its version and by the kind of model that they are part of.
LAYER_LISTS = (
    "model.layers.",
    "model.language_model.layers.",
    "language_model.model.layers.",
    "model.text_model.layers.",
)
IN_A_LAYER = re.escape(LAYER_LISTS[0])


@lru_cache(maxsize=2**17)  # a model is described once for each shard, and may have many thousands of experts
def stored_type(rules: StoredTypes, tensor: str) -> CodeType | None:
    names = [module := tensor.removesuffix(".weight")]
    for layers in filter(module.startswith, LAYER_LISTS):
        names = [other + module.removeprefix(layers) for other in LAYER_LISTS]
    return next((kind for pattern, kind in rules if any(re.match(pattern, name) for name in names)), None)
