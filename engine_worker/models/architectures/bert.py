"""BERT and XLM-RoBERTa, which are served only for embeddings and reranking."""

from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from engine_worker.constants import SECOND_SEGMENT
from engine_worker.models.architectures.base import Architecture, register
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.models.blocks.block import DecoderBlock, Scope
from engine_worker.models.blocks.encoder import EncoderAttention, EncoderMlp, PlacedEmbedding
from engine_worker.models.blocks.pooling import PooledHead, PoolingConfig


@register("bert")
class Bert(Architecture):
    defaults: ClassVar[Fields] = {"max_position_embeddings": 512, "hidden_act": "gelu"}
    named_like = "bert"
    part_names = ("embeddings", "encoder.layer")
    classifier_names: ClassVar[tuple[str, str]] = ("pooler.dense", "classifier")

    vocab_size: PositiveInt = Field(le=SECOND_SEGMENT)
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @property
    def skipped_token(self) -> int | None:
        """The padding token, if positions are counted from its number."""
        return None

    @property
    def segments(self) -> int:
        return self.type_vocab_size

    def embedding(self, at: Scope, scale: float = 1) -> PlacedEmbedding:
        sizes = self.vocab_size, self.max_position_embeddings, self.type_vocab_size
        return PlacedEmbedding(at, *sizes, self.layer_norm_eps, self.skipped_token)

    def layer(self, at: Scope) -> list[DecoderBlock]:
        keeps_first = at.layer == at.layers - 1 and self._needs_only_first_rows
        return [
            EncoderAttention(at / "attention", self.head_dim, self.layer_norm_eps, keeps_first),
            EncoderMlp(at, self.intermediate_size, self.hidden_act, self.layer_norm_eps),
        ]

    def pooled_head(self, root: Scope, norm_at: Scope, pooling: PoolingConfig) -> PooledHead:
        return PooledHead(root, pooling, None, is_pooled=self._needs_only_first_rows)

    @property
    def _needs_only_first_rows(self) -> bool:
        return self.pooling is not None and self.pooling.modes == ("cls",)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.head_dim * self.num_attention_heads != self.hidden_size:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self


@register("roberta")
@register("xlm-roberta")
class XlmRoberta(Bert):
    classifier_names = ("classifier.dense", "classifier.out_proj")

    pad_token_id: NonNegativeInt = 1

    @property
    def skipped_token(self) -> int:
        return self.pad_token_id

    @property
    def positions(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1
