"""Mistral: Llama, in some releases with a sliding window in every layer."""

from typing import ClassVar

from pydantic import PositiveInt

from engine_worker.models.config import Fields, ModelConfig


class Mistral(ModelConfig):
    defaults: ClassVar[Fields] = {"num_key_value_heads": 8, "max_position_embeddings": 131072}

    sliding_window: PositiveInt | None = None

    def window(self, layer: int) -> int | None:
        # Phi-3 states one that is longer than its context, which would only keep rows from sharing keys.
        return self.sliding_window if (self.sliding_window or 0) < self.max_position_embeddings else None
