"""The part of a checkpoint's `config.json` that shapes the computation."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal, Self, TypeAlias

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from engine_worker.models.vision_config import Activation, VisionConfig

Fields: TypeAlias = dict[str, Any]

# What a checkpoint calls a text model's body and its output head, by the kind of model that it is part of.
TENSOR_NAMES = {
    "text": ("model", "lm_head"),
    "llava": ("language_model.model", "language_model.lm_head"),
    "idefics3": ("model.text_model", "lm_head"),
}


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "longrope"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt = 8192
    # For llama3.
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # For longrope.
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    attention_factor: PositiveFloat | None = None

    def dimensions(self, head_size: int) -> int:
        """How many of a head's are rotated."""
        return int(head_size * self.partial_rotary_factor)


class ModelConfig(BaseModel):
    """Llama's. Defaults are those of Transformers. A `Literal` field lists the only values that are supported."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    # Other architectures override these, and the methods below.
    defaults: ClassVar[Fields] = {}
    named_like: ClassVar[str] = "text"
    has_fused_matrices: ClassVar[bool] = False  # the checkpoint has qkv_proj and gate_up_proj
    has_qkv_bias: ClassVar[bool] = False
    has_head_norms: ClassVar[bool] = False  # of each query and key head, before RoPE
    has_output_norms: ClassVar[bool] = False  # of what attention and the MLP add to the residual
    norm_offset: ClassVar[float] = 0.0  # added to the weights of every norm

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt = Field(multiple_of=32)
    intermediate_size: PositiveInt = Field(multiple_of=32)
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt = Field(multiple_of=32)
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: RopeConfig = RopeConfig()
    dtype: str = Field(default="float32", validation_alias=AliasChoices("dtype", "torch_dtype"))
    hidden_act: Activation = "silu"
    attention_bias: bool = False
    mlp_bias: Literal[False] = False
    vision: VisionConfig | None = None  # if the model takes images

    @classmethod
    def normalized(cls, given: Fields) -> Fields:
        """Fills in what the file leaves to be derived."""
        given = cls.defaults | given
        heads, hidden = given.get("num_attention_heads"), given.get("hidden_size")
        derived: Fields = {"num_key_value_heads": heads}
        if isinstance(heads, int) and isinstance(hidden, int) and heads > 0:
            derived["head_dim"] = hidden // heads
        # Transformers 5 keeps all of RoPE in `rope_parameters`. Earlier versions spread it over the top level.
        rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
        if isinstance(rope, dict):
            rope = {key: given[key] for key in ("rope_theta", "partial_rotary_factor") if key in given} | rope
        return derived | given | {"rope_parameters": rope}

    @property
    def body_name(self) -> str:
        return TENSOR_NAMES[self.vision.family if self.vision else self.named_like][0]

    @property
    def head_name(self) -> str:
        return TENSOR_NAMES[self.vision.family if self.vision else self.named_like][1]

    @property
    def embedding_scale(self) -> float:
        return 1.0

    @property
    def score_scale(self) -> float:
        return self.head_dim**-0.5

    def window(self, layer: int) -> int | None:
        """How many keys a query sees, its own included, if not all."""
        return None

    def rope(self, layer: int) -> RopeConfig:
        return self.rope_parameters

    def for_context(self, context: int | None) -> Self:
        """LongRoPE takes its long factors, unless no sequence can pass the length that the model was trained for.

        A choice by each sequence's length would make its cached keys stale.
        """
        rope = self.rope_parameters
        if (context or self.max_position_embeddings) > rope.original_max_position_embeddings:
            return self
        return self.model_copy(update={"rope_parameters": rope.model_copy(update={"long_factor": rope.short_factor})})

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, given: Fields) -> Fields:
        return cls.normalized(given)

    @model_validator(mode="after")
    def _check(self) -> Self:
        rope = self.rope_parameters
        rotated = rope.dimensions(self.head_dim)
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.attention_bias and not self.has_qkv_bias:
            raise ValueError(f"attention_bias is not supported for {self.model_type}")
        if self.vision and self.vision.image_token_id >= self.vocab_size:
            raise ValueError(f"the image token {self.vision.image_token_id} is outside the vocabulary")
        if rotated % 32 or not rotated:
            raise ValueError(f"partial_rotary_factor rotates {rotated} dimensions, which must be a multiple of 32")
        if rope.rope_type == "longrope" and not len(rope.short_factor) == len(rope.long_factor) == rotated // 2:
            raise ValueError(f"longrope needs {rotated // 2} values in each of short_factor and long_factor")
        return self


class MixedWindows(ModelConfig):
    """For architectures in which only some layers have a sliding window."""

    sliding_window: PositiveInt = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    @abstractmethod
    def slides_by_default(self, layer: int) -> bool: ...

    def window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides_by_default(layer)
        return self.sliding_window if slides else None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each of num_hidden_layers")
        return self
