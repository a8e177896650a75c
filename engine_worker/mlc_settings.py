"""MLC-LLM's settings for what this engine does not do. Programs written for it may still name them."""

from typing import Self

from pydantic import BaseModel, model_validator


class MlcSettings(BaseModel):
    """Each default is the value that asks for nothing, and any other is refused."""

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
    def _refuse_what_is_asked_for(self) -> Self:
        for name, field in MlcSettings.model_fields.items():
            if (value := getattr(self, name)) != field.default:
                raise ValueError(f"{name}: {value!r} is not supported; leave this setting out")
        return self
