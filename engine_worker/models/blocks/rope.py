"""Rotary position embeddings: from their settings to their frequencies."""

import math
from typing import Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from engine_worker.kernels.heads import QueryScaling, Rope


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "longrope", "yarn", "proportional"] = "default"
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
    factor: PositiveFloat | None = Field(default=None, lt=2**31)
    original_max_position_embeddings: PositiveInt = 8192
    # For llama3.
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # For longrope.
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    # For longrope and yarn.
    max_position_embeddings: PositiveInt = 8192
    attention_factor: PositiveFloat | None = None
    # For yarn.
    beta_fast: NonNegativeFloat | None = None
    beta_slow: NonNegativeFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    truncate: bool = True
    llama_4_scaling_beta: NonNegativeFloat | None = None

    def dimensions(self, head_size: int) -> int:
        """How many of a head's dimensions are rotated. Proportional RoPE takes all, and turns some by nothing."""
        return head_size if self.rope_type == "proportional" else int(head_size * self.partial_rotary_factor)

    def for_heads(self, head_size: int) -> Rope:
        beta = self.llama_4_scaling_beta
        scaling = QueryScaling(beta, self.original_max_position_embeddings) if beta else None
        return Rope(tuple(self._frequencies(self.dimensions(head_size)).tolist()), self._amplitude(), scaling)

    def yarn_scale(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(1, self._stretch))

    @property
    def stretched_length(self) -> int:
        return round(self._stretch * self.original_max_position_embeddings)

    @property
    def _stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    def _frequencies(self, dimensions: int) -> np.ndarray:
        pairs = np.arange(dimensions // 2)
        frequencies = self.rope_theta ** -(2 * pairs / dimensions)
        factor = self.factor or 1
        if self.rope_type == "linear":
            return frequencies / factor
        if self.rope_type == "proportional":
            return frequencies / factor * (pairs < self.partial_rotary_factor * dimensions // 2)
        if self.rope_type == "longrope":
            return frequencies / np.array(self.long_factor)
        # In the next two, low frequencies are scaled down, high ones are kept, and those between are blended.
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * frequencies / math.tau
            kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
            return frequencies * (kept + (1 - kept) / factor)
        if self.rope_type == "yarn":
            first, last = self._blended_pairs(dimensions)
            kept = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
            return frequencies * (kept + (1 - kept) / self._stretch)
        return frequencies

    def _blended_pairs(self, dimensions: int) -> tuple[float, float]:
        """The pairs that turn `beta_fast` and `beta_slow` times within the length that the model was trained for."""
        first, last = (
            dimensions / 2 * math.log(self.original_max_position_embeddings / (turns * math.tau), self.rope_theta)
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        return max(first, 0), min(last, dimensions - 1)

    def _amplitude(self) -> float:
        if self.rope_type not in ("longrope", "yarn"):
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        if self.rope_type == "longrope":
            return math.sqrt(1 + math.log(max(1, self._stretch), self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return self.yarn_scale(self.mscale) / self.yarn_scale(self.mscale_all_dim)
        return self.yarn_scale(1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rope_type == "yarn" and self.rope_theta <= 1:
            raise ValueError("yarn needs a rope_theta above 1")
        if self.rope_type == "default" and self.factor not in (None, 1):
            raise ValueError("a factor needs a rope_type that scales, such as yarn")
        return self
