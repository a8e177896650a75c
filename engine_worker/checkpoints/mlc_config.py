"""Reads the model that an `mlc-chat-config.json` describes."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from engine_worker.checkpoints.json_files import read_settings
from engine_worker.config import Quantization
from engine_worker.errors import FixableError

MLC_CONFIG = "mlc-chat-config.json"
# MLC-LLM's other architectures name or rearrange their tensors in ways of their own.
MLC_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
# Our format for each of MLC-LLM's, and the float type that it computes in.
QUANTIZATIONS: dict[str, tuple[Quantization, str]] = {
    "q0f16": ("q0f16", "float16"),
    "q0bf16": ("q0bf16", "bfloat16"),
    "q0f32": ("q0f32", "float32"),
    "q4f16_1": ("q4", "float16"),
    "q4f32_1": ("q4", "float32"),
}
MISTRAL_CONTEXT = 32768  # MLC-LLM records none for a model with a sliding window


class _Dimensions(BaseModel):
    """The fields that have other names in Transformers. A size of 0 or -1 means none."""

    model_config = ConfigDict(extra="allow")

    vocab_size: PositiveInt
    context_window_size: int = -1
    sliding_window_size: int = -1
    position_embedding_base: float = 0


class MlcConfig(BaseModel):
    model_type: str
    quantization: str
    dimensions: _Dimensions = Field(alias="model_config")
    # As in MLC-LLM, these two override their copies in `model_config`.
    context_window_size: int | None = None
    sliding_window_size: int | None = None
    active_vocab_size: PositiveInt | None = None

    @property
    def our_quantization(self) -> Quantization:
        return QUANTIZATIONS[self.quantization][0]

    def in_transformers_terms(self) -> dict[str, Any]:
        """The rows past `active_vocab_size` are never sampled, so the model is taken to end there."""
        inner = self.dimensions
        context = self.context_window_size or inner.context_window_size
        window = self.sliding_window_size or inner.sliding_window_size
        fields = {name: value for name, value in (inner.model_extra or {}).items() if value != 0} | {
            "model_type": self.model_type,
            "dtype": QUANTIZATIONS[self.quantization][1],
            "vocab_size": min(inner.vocab_size, self.active_vocab_size or inner.vocab_size),
            "max_position_embeddings": context if context > 0 else MISTRAL_CONTEXT,
        }
        if inner.position_embedding_base:
            fields["rope_theta"] = inner.position_embedding_base
        if self.model_type == "mistral":
            fields["sliding_window"] = window if window > 0 else None
        return fields


def read_mlc_config(folder: Path) -> MlcConfig:
    config = read_settings(folder / MLC_CONFIG, MlcConfig)
    for what, value, known in (
        ("architecture", config.model_type, MLC_ARCHITECTURES),
        ("quantization", config.quantization, QUANTIZATIONS),
    ):
        if value not in known:
            cause = f"the {what} {value!r} is not supported in an MLC-LLM folder"
            remedy = f"use a folder with one of {', '.join(known)}, or the model's original checkpoint"
            raise FixableError(cause, remedy)
    return config
