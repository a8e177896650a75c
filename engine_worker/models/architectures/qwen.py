"""Qwen2 and Qwen2.5 add biases to queries, keys and values. Qwen3 instead norms each query and key head."""

from typing import ClassVar

from pydantic import NonNegativeInt

from engine_worker.models.config import Fields, MixedWindows


class _Qwen(MixedWindows):
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and layer >= self.max_window_layers


class Qwen2(_Qwen):
    defaults: ClassVar[Fields] = {"max_position_embeddings": 32768}
    has_qkv_bias = True


class Qwen3(_Qwen):
    defaults: ClassVar[Fields] = {"max_position_embeddings": 32768, "head_dim": 128}
    has_head_norms = True
