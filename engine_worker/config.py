"""Settings of an engine."""

from pathlib import Path
from typing import Any, Literal, Self

import platformdirs
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator

from engine_worker.constants import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS, PAGE

DEVICE_PATTERN = r"^(auto|cpu|cuda(:[0-9]+)?)$"
MAX_DRAFT_LENGTH = 15
MAX_LORA_RANK = 512

Quantization = Literal["q0f32", "q0f16", "q0bf16", "q8", "q4", "stored"]
KvCacheDtype = Literal["auto", "int8"]

QUANTIZATION_BY_DTYPE: dict[str, Quantization] = {"float32": "q0f32", "float16": "q0f16", "bfloat16": "q0bf16"}


class MlcSettings(BaseModel):
    """MLC-LLM's settings for features that this engine lacks. Any value but the default is refused."""

    spec_tree_width: int = 1
    embedding_model: str | None = None
    embedding_model_lib: str | None = None
    prefill_mode: str = "hybrid"
    prefix_cache_max_num_recycling_seqs: int = -1
    kv_cache_page_size: int = 16
    kv_state_kind: str = "kv_cache"
    max_history_size: int = 0
    sliding_window_size: int = -1
    attention_sink_size: int = -1
    opt: str = "O2"

    @model_validator(mode="after")
    def _refuse_non_defaults(self) -> Self:
        for name, field in MlcSettings.model_fields.items():
            if (value := getattr(self, name)) != field.default:
                raise ValueError(f"{name}: {value!r} is not supported; leave this setting out")
        return self


class EngineConfig(MlcSettings):
    """`mode` fills in the limits that are left unset. None means unset, for any field."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = ""  # may be left for `MLCEngine` to fill in
    model_lib: str | None = Field(default=None, description="A folder from `shardserve compile`, for its libraries.")
    revision: str | None = Field(default=None, description="Branch, tag or commit on the Hub, or a bucket's version.")
    quantization: Quantization | None = Field(
        default=None,
        description="Format of the weights. Unset, it is the checkpoint's own, but q8 for floats on a CPU.",
    )
    kv_cache_dtype: KvCacheDtype = Field(
        default="auto", description="int8 halves the KV cache of a quantized model on a CPU, at some cost in quality."
    )
    tensor_parallel_shards: PositiveInt = Field(default=1, description="Shards that split each layer.")
    pipeline_parallel_stages: PositiveInt = Field(default=1, description="Stages that split the layers.")
    mode: Literal["interactive", "local", "server"] = Field(
        default="server", description="Size the engine for one user, a few or many."
    )
    max_num_sequence: int | None = Field(
        default=None, ge=1, le=MAX_STEP_SEQUENCES, description="Sequences that run at once."
    )
    max_total_sequence_length: int | None = Field(default=None, ge=PAGE, description="Tokens that the KV cache holds.")
    max_single_sequence_length: int | None = Field(
        default=None, ge=2, description="Tokens of one prompt and its answer."
    )
    prefill_chunk_size: int | None = Field(default=None, ge=1, le=MAX_STEP_TOKENS, description="Tokens in one step.")
    prefix_cache_mode: Literal["radix", "disable"] = Field(
        default="radix", description="Whether prompts that begin alike share KV pages."
    )
    speculative_mode: Literal["disable", "ngram", "small_draft"] = Field(
        default="disable", description="Draft tokens ahead, from the request's own text or with a small model."
    )
    additional_models: tuple[str, ...] = Field(
        default=(), max_length=1, description="The draft model for small_draft, as MODEL or MODEL,MODEL_LIB."
    )
    spec_draft_length: int = Field(
        default=0, ge=0, le=MAX_DRAFT_LENGTH, description="Draft tokens in a step. 0 adapts to acceptance and load."
    )
    enable_lora: bool = Field(default=False, description="Make room for LoRA adapters beside the base model.")
    max_loras: int = Field(default=8, ge=1, le=MAX_STEP_SEQUENCES, description="Adapters that share a step.")
    max_lora_rank: int = Field(default=16, ge=1, le=MAX_LORA_RANK, description="The largest rank of an adapter.")
    gpu_memory_utilization: float = Field(
        default=0.85, gt=0, le=1, description="Share of each GPU's memory to fill with weights and KV pages."
    )
    tensor_cores: bool = Field(default=True, description="Use a GPU's tensor cores.")
    cuda_graphs: bool = Field(default=True, description="Replay decode steps as CUDA graphs.")
    cpu_kind: str | None = Field(
        default=None, description="Instructions for CPU kernels, such as avx2. Unset, it is each node's fastest."
    )
    cache_dir: Path | None = Field(default=None, description="Where compiled libraries and quantized weights are kept.")
    verbose: bool = True  # whether `MLCEngine` shows the log

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None or name not in cls.model_fields}

    @field_validator("additional_models", mode="before")
    @classmethod
    def _join_pairs(cls, given: Any) -> Any:
        """MLC-LLM's Python callers give a model and its library as a pair."""
        if not isinstance(given, list | tuple):
            return given
        return [",".join(map(str, filter(None, each))) if isinstance(each, list | tuple) else each for each in given]

    @model_validator(mode="after")
    def _check_speculation(self) -> Self:
        if self.speculative_mode == "small_draft" and not self.additional_models:
            raise ValueError("speculative_mode small_draft needs a draft model in additional_models")
        if self.speculative_mode != "small_draft" and self.additional_models:
            raise ValueError("additional_models is only for small_draft; to serve more models, use other_models")
        return self

    @property
    def shards(self) -> int:
        return self.pipeline_parallel_stages * self.tensor_parallel_shards

    @property
    def cache_root(self) -> Path:
        return self.cache_dir.expanduser() if self.cache_dir else platformdirs.user_cache_path("shardserve")
