"""Phi-3, Phi-3.5 and Phi-4: Mistral, with fused matrices in the checkpoint and LongRoPE for long contexts."""

from typing import ClassVar

from engine_worker.models.architectures.mistral import Mistral
from engine_worker.models.config import Fields


class Phi3(Mistral):
    defaults: ClassVar[Fields] = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    has_fused_matrices = True

    @classmethod
    def normalized(cls, given: Fields) -> Fields:
        fields = super().normalized(given)
        if isinstance(rope := fields["rope_parameters"], dict):
            trained = given.get("original_max_position_embeddings", 4096)
            rope = rope | {"original_max_position_embeddings": trained}
            if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names
                rope["rope_type"] = "longrope"
        return fields | {"rope_parameters": rope}
