"""The settings that `serve run` and `shardserve serve` both take."""

import json
from typing import Any, Self, get_args, get_origin

from pydantic import Field, model_validator
from pydantic.fields import FieldInfo

from deployments.api_settings import ApiSettings
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import DEVICE_PATTERN, EngineConfig
from engine_worker.errors import loading
from engine_worker.models.layout import split_model

# The settings that have another name in MLC-LLM's overrides.
_RENAMED = {"max_total_seq_length": "max_total_sequence_length", "context_window_size": "max_single_sequence_length"}


class ServeSettings(ApiSettings, EngineConfig):
    model: str = Field(min_length=1, description="A folder, a config file in one, owner/name or HF://owner/name.")
    overrides: str | None = Field(default=None, exclude=True, description='Engine settings, as "key=value;key=value".')
    device: str = Field(
        default="auto", pattern=DEVICE_PATTERN, description="auto, cpu, cuda or cuda:N. auto is cuda if Ray has GPUs."
    )
    accelerator_type: str | None = Field(default=None, description="The kind of GPU to ask Ray for, such as H100.")
    cpus_per_shard: float | None = Field(
        default=None,
        ge=0.01,
        allow_inf_nan=False,
        description="CPUs that each shard reserves and uses. Unset, the shards share the largest node's.",
    )

    @model_validator(mode="before")
    @classmethod
    def _read_command_line_forms(cls, given: dict[str, Any]) -> dict[str, Any]:
        settings = {name: value for name, value in given.items() if value is not None}
        for name, value in _overrides(str(settings.get("overrides", ""))):
            if str(settings.setdefault(name, value)) != value:
                raise ValueError(f"{name} is given twice, as {settings[name]} and in overrides as {value}")
        lists = [name for name, field in cls.model_fields.items() if is_list(field) and name in settings]
        return settings | {name: _items(name, settings[name]) for name in lists}

    def pinned(self) -> Self:
        """Checks these settings against the model, and makes them mean the same in every process at any time."""
        checkpoint = find_checkpoint(self)
        snapshot, compiled = checkpoint.snapshot, checkpoint.compiled
        unset_layout = {"pipeline_parallel_stages", "tensor_parallel_shards"} - self.model_fields_set
        settings = self.model_copy(
            update={
                "model": f"HF://{snapshot.repository}" if snapshot else str(checkpoint.folder),
                "model_lib": str(compiled.path) if compiled and self.model_lib else None,
                "revision": snapshot and snapshot.commit,
                "served_model_name": self.served_model_name or self.model,
                "cache_dir": self.cache_dir and self.cache_dir.expanduser().absolute(),
                **(compiled.manifest.model_dump(include=unset_layout) if compiled else {}),
            }
        )
        with loading("model discovery"):
            split_model(checkpoint.model, settings.pipeline_parallel_stages, settings.tensor_parallel_shards)
        return settings

    def engine_config(self) -> EngineConfig:
        return EngineConfig(**self.model_dump(include=set(EngineConfig.model_fields)))


def is_list(field: FieldInfo) -> bool:
    return any(get_origin(kind) in (list, tuple) for kind in (field.annotation, *get_args(field.annotation)))


def _overrides(text: str) -> list[tuple[str, str]]:
    pairs = []
    for entry in filter(str.strip, text.split(";")):
        key, _, value = map(str.strip, entry.partition("="))
        name = _RENAMED.get(key, key)
        if name not in EngineConfig.model_fields or not value:
            raise ValueError(f"overrides: {entry!r} is not an engine setting written as key=value")
        if value != "None":  # how MLC-LLM prints one that is unset
            pairs.append((name, value))
    return pairs


def _items(name: str, given: Any) -> list[Any]:
    """A flag may be repeated, and each value is one item or a JSON list."""
    items: list[Any] = []
    for value in given if isinstance(given, list | tuple) else [given]:
        try:
            items += json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else [value]
        except ValueError:
            raise ValueError(f"""{name}: {value} is not a JSON list; quote it whole, as '["a", "b"]'""") from None
    return items
