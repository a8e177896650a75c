"""The part of a checkpoint's `config.json` that shapes the computation."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default", "linear", "llama3"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10000.0
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192
    partial_rotary_factor: float = Field(default=1.0, ge=1, le=1)


class ModelConfig(BaseModel):
    """Defaults are those of Transformers. A `Literal` field lists the only values that are supported."""

    model_config = ConfigDict(frozen=True)

    model_type: Literal["llama"]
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
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _fill_derived_fields(cls, given: dict[str, Any]) -> dict[str, Any]:
        if "quantization_config" in given:
            raise ValueError("the checkpoint is already quantized; use one with float32, float16 or bfloat16 weights")
        heads, hidden = given.get("num_attention_heads"), given.get("hidden_size")
        derived: dict[str, Any] = {"num_key_value_heads": heads}
        if isinstance(heads, int) and isinstance(hidden, int) and heads > 0:
            derived["head_dim"] = hidden // heads
        # Transformers 5 keeps all of RoPE in `rope_parameters`. Earlier versions spread it over the top level.
        rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
        if isinstance(rope, dict):
            rope = {key: given[key] for key in ("rope_theta", "partial_rotary_factor") if key in given} | rope
        return derived | given | {"rope_parameters": rope}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        return self
