"""An architecture is the fields of its `config.json`, and the blocks that it makes from them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import ClassVar, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from engine_worker.kernels.parameters import Activation
from engine_worker.models.architectures.config_fields import Fields, one_rope
from engine_worker.models.blocks import Embedding, OutputHead, RmsNorm, RopeConfig, Scope
from engine_worker.models.blocks.attention import HeadShape
from engine_worker.models.blocks.block import DecoderBlock
from engine_worker.models.blocks.boundary import Boundary
from engine_worker.models.blocks.pooling import PooledHead, PoolingConfig
from engine_worker.models.vision.config import VisionConfig
from engine_worker.quantization.stored_types import StoredTypes

# What a checkpoint calls a text model's body and its output head, by the kind of model that it is part of.
TENSOR_NAMES = {
    "text": ("model", "lm_head"),
    "llava": ("language_model.model", "language_model.lm_head"),
    "bert": ("", ""),
    "idefics3": ("model.text_model", "lm_head"),
}


ARCHITECTURES: dict[str, type["Architecture"]] = {}  # by `model_type`
Subclass = TypeVar("Subclass", bound=type["Architecture"])


def register(model_type: str) -> Callable[[Subclass], Subclass]:
    def add(architecture: Subclass) -> Subclass:
        ARCHITECTURES[model_type] = architecture
        return architecture

    return add


class Architecture(BaseModel):
    """Defaults are those of Transformers. A `Literal` field lists the only values that are supported."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    defaults: ClassVar[Fields] = {}
    named_like: ClassVar[str] = "text"
    part_names: ClassVar[tuple[str, str]] = ("embed_tokens", "layers")  # within the body

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt = Field(multiple_of=32)
    intermediate_size: PositiveInt = Field(multiple_of=32)
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt = Field(default_factory=lambda got: got.get("num_attention_heads", 1))
    head_dim: PositiveInt = Field(
        default_factory=lambda got: got.get("hidden_size", 0) // got.get("num_attention_heads", 1), multiple_of=32
    )
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: RopeConfig = RopeConfig()
    dtype: str = Field(default="float32", validation_alias=AliasChoices("dtype", "torch_dtype"))
    hidden_act: Activation = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    vision: VisionConfig | None = None  # if the model takes images
    pooling: PoolingConfig | None = None  # if it gives vectors or scores, and no text
    stored_types: StoredTypes = ()  # if the checkpoint is quantized

    @abstractmethod
    def layer(self, at: Scope) -> Sequence[DecoderBlock]: ...

    def embedding(self, at: Scope, scale: float = 1) -> Embedding:
        return Embedding(at, self.vocab_size, scale, takes_images=self.vision is not None)

    def head(self, at: Scope, norm_at: Scope, scale: float = 1) -> OutputHead:
        return OutputHead(at, self.vocab_size, self.norm(norm_at), scale)

    def pooled_head(self, root: Scope, norm_at: Scope, pooling: PoolingConfig) -> PooledHead:
        """A decoder's last layer leaves only the last row of each input."""
        return PooledHead(root, pooling, self.norm(norm_at), is_pooled=True)

    def boundary(self) -> Boundary:
        return Boundary(self.hidden_size)

    def norm(self, *at: Scope, width: int | None = None) -> RmsNorm:
        return RmsNorm(*at, epsilon=self.rms_norm_eps, width=width)

    @property
    def positions(self) -> int:
        """The most tokens that a sequence can have."""
        return self.max_position_embeddings

    @property
    def segments(self) -> int:
        """How many parts of an input it tells apart, as BERT does the two texts of a pair."""
        return 1

    @property
    def heads(self) -> HeadShape:
        return HeadShape(self.num_attention_heads, self.num_key_value_heads, self.head_dim)

    @property
    def biases(self) -> Fields:
        """The options of `Attention` for a family whose `attention_bias` covers all four projections."""
        return {"qkv_bias": self.attention_bias, "out_bias": self.attention_bias}

    @property
    def tensor_names(self) -> tuple[str, str]:
        return TENSOR_NAMES[self.vision.family if self.vision else self.named_like]

    @classmethod
    def normalized(cls, given: Fields) -> Fields:
        """Fills in the fields that `config.json` may leave out."""
        fields = cls.defaults | given
        if given.get("rope_scaling"):  # it replaces a family's default scaling, and adds only to the file's own
            fields["rope_parameters"] = given.get("rope_parameters")
        return fields | {"rope_parameters": cls.with_lengths(one_rope(fields), fields)}

    @classmethod
    def with_lengths(cls, rope: Fields, given: Fields) -> Fields:
        """Gives the kinds of RoPE that stretch the context the model's lengths, as Transformers does."""
        if rope.get("rope_type") not in ("yarn", "longrope", "su"):
            return rope
        trained, longest = "original_max_position_embeddings", "max_position_embeddings"
        length = given.get(longest, cls.model_fields[longest].default)
        return rope | {longest: length, trained: given.get(trained, rope.get(trained, length))}

    def for_context(self, context: int | None) -> Self:
        """LongRoPE takes its long factors, unless no sequence can pass the length that the model was trained for.

        Switching by each sequence's length would invalidate its cached keys.
        """
        rope = self.rope_parameters
        if (context or self.max_position_embeddings) > rope.original_max_position_embeddings:
            return self
        return self.model_copy(update={"rope_parameters": rope.model_copy(update={"long_factor": rope.short_factor})})

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, given: Fields) -> Fields:
        """YaRN lengthens the context. Qwen's instructions turn it on and leave `max_position_embeddings` alone."""
        fields = cls.normalized(given)
        with suppress(ValidationError):  # the field itself reports that
            rope = RopeConfig.model_validate(fields.get("rope_parameters"))
            if rope.rope_type == "yarn" and rope.stretched_length > rope.max_position_embeddings:
                return fields | {"max_position_embeddings": rope.stretched_length}
        return fields

    @model_validator(mode="after")
    def _check(self) -> Self:
        rope = self.rope_parameters
        rotated = rope.dimensions(self.head_dim)
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 32 or not self.head_dim:
            derived = f"hidden_size / num_attention_heads, which is {self.head_dim}"
            raise ValueError(f"without head_dim, a head's size is {derived}, but it must be a multiple of 32")
        if self.vision and self.vision.image_token_id >= self.vocab_size:
            raise ValueError(f"the image token {self.vision.image_token_id} is outside the vocabulary")
        if rotated % 32 or not rotated:
            raise ValueError(f"partial_rotary_factor rotates {rotated} dimensions, which must be a multiple of 32")
        if rope.rope_type == "longrope" and not len(rope.short_factor) == len(rope.long_factor) == rotated // 2:
            raise ValueError(f"longrope needs {rotated // 2} values in each of short_factor and long_factor")
        return self


class MixedWindows(Architecture):
    """For architectures in which only some layers have a sliding window."""

    sliding_window: PositiveInt | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    @abstractmethod
    def slides_by_default(self, layer: int) -> bool: ...

    def slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides_by_default(layer)

    def window(self, layer: int) -> int | None:
        """How many keys a query sees, its own included. None means full attention."""
        return self.sliding_window if self.slides(layer) else None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each of num_hidden_layers")
        if not self.sliding_window and any(map(self.slides, range(self.num_hidden_layers))):
            raise ValueError("sliding_window must be a number, since some layers have sliding_attention")
        return self
