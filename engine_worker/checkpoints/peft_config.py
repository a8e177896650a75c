"""Reads a PEFT adapter's config, and refuses what is more than LoRA."""

import re
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, PositiveInt, field_validator

from engine_worker.checkpoints.json_files import read_object, validate_settings
from engine_worker.errors import FixableError

ADAPTER_CONFIG = "adapter_config.json"
MERGE_IT = "merge it into its base with PEFT's merge_and_unload(), and serve the result"
# PEFT's options that change what an adapter computes. It names most new ones use_* or *_config.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias on LoRA's second matrix",
    "target_parameters": "LoRA on bare parameters, such as stacked experts",
    "trainable_token_indices": "trainable tokens",
}
_NEW_VARIANT = re.compile(r"use_(?!rslora$).*|(?!(eva|megatron|loftq|corda|lora_ga|velora)_config$).*_config")
# The others, such as PiSSA and LoftQ, also change the base's weights, and the adapter fits only those.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

Value = TypeVar("Value")


class PeftConfig(BaseModel):
    """Defaults are PEFT's."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    base_model_name_or_path: str = ""
    revision: str | None = None  # of the base
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    modules_to_save: tuple[str, ...] = ()

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _check_patterns(cls, given: dict[str, Value]) -> dict[str, Value]:
        for key in given:
            try:
                _pattern(key)
            except re.error as error:
                raise ValueError(f"{key!r} is not a regular expression: {error.msg}") from error
        return given

    @property
    def largest_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank)


def read_peft_config(folder: Path) -> PeftConfig:
    fields = read_object(folder / ADAPTER_CONFIG)
    found = [f"{what} ({name})" for name, what in _VARIANTS.items() if fields.get(name)]
    found += [
        name for name, value in fields.items() if value and name not in _VARIANTS and _NEW_VARIANT.fullmatch(name)
    ]
    if (start := fields.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        found.append(f"init_lora_weights {start!r}")
    if (kind := fields.get("peft_type")) != "LORA":
        found = [f"peft_type {kind!r}"]
    if found:
        raise FixableError(f"the adapter uses {' and '.join(found)}, and only plain LoRA is supported", MERGE_IT)
    if (task := fields.get("task_type", "CAUSAL_LM")) != "CAUSAL_LM":
        cause = f"the adapter does not generate text: task_type is {task!r}"
        raise FixableError(cause, "use an adapter of a causal language model")
    return validate_settings(fields, PeftConfig, folder / ADAPTER_CONFIG)


def _by_pattern(values: dict[str, Value], module: str, default: Value) -> Value:
    """The first pattern that matches the end of the module's name counts."""
    return next((value for key, value in values.items() if _pattern(key).fullmatch(module)), default)


def _pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})")
