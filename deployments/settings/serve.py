"""The settings that `serve run` and `shardserve serve` both take."""

import json
import re
from collections import Counter
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import Field, PositiveInt, field_validator, model_validator
from pydantic.fields import FieldInfo

from deployments.frontend.adapters.catalog import AdapterCatalog
from deployments.frontend.adapters.folder import AdapterFolder
from deployments.frontend.adapters.loaded import LoadedAdapters
from deployments.settings.api import ApiSettings
from engine_worker.checkpoints.draft_config import pinned_drafts
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import DEVICE_PATTERN, QUANTIZATION_BY_DTYPE, EngineConfig
from engine_worker.errors import loading
from engine_worker.models.architectures.base import Architecture
from engine_worker.models.shard_model import assign_layers
from engine_worker.scheduling.limits import SEQUENCES_BY_MODE

# The settings that have another name in MLC-LLM's overrides.
_RENAMED = {"max_total_seq_length": "max_total_sequence_length", "context_window_size": "max_single_sequence_length"}
KEYS = [name for name, field in ApiSettings.model_fields.items() if not field.repr]
_CHECKPOINT_SETTINGS = {"model", "model_lib", "revision", "additional_models", "speculative_mode"}
_NAMES = {"served_model_name", "model_aliases", "lora_modules", "lora_folder"}
_OPERATORS_ROUTES = {"allow_runtime_lora_updating", "allow_weight_updates"}
_PER_MODEL_API_SETTINGS = {*_NAMES, "chat_template", "max_queued_requests", *_OPERATORS_ROUTES}
# Entries of `other_models` inherit every setting from the first model except these.
_NOT_INHERITED = {*_CHECKPOINT_SETTINGS, *_NAMES, "chat_template", "other_models", *KEYS}
# Entries of `other_models` may not set these.
APPLICATION_WIDE = {"other_models", "grace_period_s", *ApiSettings.model_fields} - _PER_MODEL_API_SETTINGS
# An embedding model or a reranker inherits none of these.
_FOR_GENERATION = {
    "max_single_sequence_length",
    "max_total_sequence_length",
    "max_num_sequence",
    "prefill_chunk_size",
    "kv_cache_dtype",
    "enable_lora",
    "allow_runtime_lora_updating",
}


class ServeSettings(ApiSettings, EngineConfig):
    model: str = Field(
        min_length=1, description="A folder, a config file in one, owner/name, or an s3:// or gs:// URL."
    )
    overrides: str | None = Field(default=None, exclude=True, description='Engine settings, as "key=value;key=value".')
    device: str = Field(
        default="auto", pattern=DEVICE_PATTERN, description="auto, cpu, cuda or cuda:N. auto is cuda if Ray has GPUs."
    )
    dtype: Literal["float32", "float16", "bfloat16"] | None = None  # vLLM's. `pinned` makes it a `quantization`.
    accelerator_type: str | None = Field(default=None, description="The kind of GPU to ask Ray for, such as H100.")
    cpus_per_shard: float | None = Field(
        default=None,
        ge=0.01,
        allow_inf_nan=False,
        description="CPUs that each shard reserves and uses. Unset, they get equal shares of the cluster's.",
    )

    replicas: str = Field(default="1", description="Groups of shards: a number, or a range to autoscale in, like 0-4.")
    target_ongoing_requests: PositiveInt = Field(default=16, description="Requests a replica that autoscaling aims at.")
    autoscaling_config: dict[str, Any] = Field(
        default={}, description="Serve's further options for a range of replicas, as a JSON object."
    )
    other_models: list[dict[str, Any]] = Field(
        default=[], description="A further MODEL, or a JSON object of one's settings. May be repeated."
    )
    embedding_model: str | None = Field(default=None, description="An embedding model to serve too, on one shard.")
    engine_wait_s: float = Field(
        default=60, ge=1, allow_inf_nan=False, description="How long a request waits when no engine is running."
    )
    grace_period_s: float = Field(
        default=20, ge=0, allow_inf_nan=False, description="How long a stopping replica or server keeps its requests."
    )
    _other_groups: int = 0  # the most groups that the application's other models may run

    @field_validator("replicas", mode="before")
    @classmethod
    def _check_range(cls, given: Any) -> str:
        found = re.fullmatch(r"(0|[1-9][0-9]{0,3})(?:-([0-9]{1,4}))?", str(given))
        if found is None or int(found[2] or found[1]) < max(1, int(found[1])):
            raise ValueError("must be a number from 1 up, or a range such as 1-4 or 0-4")
        return found[0]

    @field_validator("other_models", mode="before")
    @classmethod
    def _read_other_models(cls, given: list[Any]) -> list[Any]:
        def read(text: str) -> Any:
            return json.loads(text) if text.lstrip().startswith("{") else {"model": text}

        others = [read(each) if isinstance(each, str) else each for each in given]
        if shared := {name for each in others if isinstance(each, dict) for name in each} & APPLICATION_WIDE:
            raise ValueError(f"{min(shared)} is for the whole application, and cannot be set for one model")
        return others

    @field_validator("autoscaling_config", mode="before")
    @classmethod
    def _read_json(cls, given: Any) -> Any:
        return json.loads(given) if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_autoscaling(self) -> Self:
        if not (options := self.autoscaling_config):
            return self
        from ray.serve.config import AutoscalingConfig  # Ray is slow to import

        if unknown := options.keys() - AutoscalingConfig.model_fields.keys():
            raise ValueError(f"autoscaling_config: Ray Serve has no option {min(unknown)}")
        if ours := options.keys() & {"min_replicas", "max_replicas", "target_ongoing_requests"}:
            raise ValueError(f"autoscaling_config: set replicas and target_ongoing_requests, and not {min(ours)}")
        AutoscalingConfig(min_replicas=self.replica_range[0], max_replicas=self.replica_range[1], **options)
        return self

    @model_validator(mode="before")
    @classmethod
    def _read_command_line_forms(cls, given: dict[str, Any]) -> dict[str, Any]:
        settings = {name: value for name, value in given.items() if value is not None}
        for name, value in _overrides(str(settings.get("overrides", ""))):
            if str(settings.setdefault(name, value)) != value:
                raise ValueError(f"{name} is given twice, as {settings[name]} and in overrides as {value}")
        lists = [name for name, field in cls.model_fields.items() if is_list(field) and name in settings]
        lists = [name for name in lists if name not in KEYS]  # a key may begin with a bracket
        settings |= {name: _items(name, settings[name]) for name in lists}
        if model := settings.pop("embedding_model", None):
            # As in MLC-LLM, it has a format and a layout of its own.
            own = dict.fromkeys(("quantization", "dtype", "tensor_parallel_shards", "pipeline_parallel_stages"))
            own |= {"model": model, "model_lib": settings.pop("embedding_model_lib", None)}
            settings["other_models"] = [*settings.get("other_models", ()), own]
        return settings

    @property
    def replica_range(self) -> tuple[int, int]:
        fewest, _, most = self.replicas.partition("-")
        return int(fewest), int(most or fewest)

    @property
    def most_groups(self) -> int:
        """The most groups that the whole application may run at once. Valid only on a result of `each_model`."""
        return self.replica_range[1] + self._other_groups

    @property
    def sequences(self) -> int:
        return self.max_num_sequence or SEQUENCES_BY_MODE[self.mode]

    def each_model(self) -> list[Self]:
        """Returns separate settings for each served model, without the API keys."""
        inherited = self.model_dump(exclude_unset=True, exclude=_NOT_INHERITED)
        models = [self.model_copy(update={"other_models": [], **dict.fromkeys(KEYS)})]
        models += (type(self)(**inherited | own) for own in self.other_models)
        for each in models:
            each._other_groups = sum(other.replica_range[1] for other in models if other is not each)
        return models

    def beside(self, other_groups: int) -> Self:
        """For a group whose application also has other services' groups."""
        settings = self.model_copy()
        settings._other_groups = other_groups
        return settings

    def pinned(self) -> Self:
        """Checks the settings against the models, and resolves paths and revisions so that every process agrees."""
        given = [self.model_fields_set, *map(set, self.other_models)]
        first, *others = models = [*map(type(self)._pin_one, self.each_model(), given)]
        names = [name for each in models for name in {each.served_model_name, *each.model_aliases}]
        if len(set(names)) < len(names):
            raise ValueError("two models have the same name; give each a served_model_name of its own")
        names += [module.name for each in models for module in each.lora_modules]
        if taken := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"lora_modules: the name {taken[0]!r} is taken; give each adapter one of its own")
        dumps = [each.model_dump(exclude=APPLICATION_WIDE) for each in others]
        return first.model_copy(update={"other_models": dumps, **self.model_dump(include=set(KEYS))})

    def with_keys(self) -> Self:
        """Copies the keys in from this process's environment, which the ingress may not share."""
        return self.model_copy(update={"api_key": self.required_key(), "metrics_key": self.required_metrics_key()})

    def engine_config(self) -> EngineConfig:
        return EngineConfig(**self.model_dump(include=set(EngineConfig.model_fields)))

    def adapter_catalog(self, model: Architecture, loaded: LoadedAdapters) -> AdapterCatalog | None:
        """The adapters must have been pinned."""
        if not self.enable_lora:
            return None
        names = [self.served_model_name or self.model, *self.model_aliases]
        fixed = {each.name: each.adapter for each in self.lora_modules}
        folder = AdapterFolder(self.lora_folder, self, model) if self.lora_folder else None
        return AdapterCatalog(self, model, names, fixed, loaded, folder)

    def _pin_one(self, given: set[str]) -> Self:
        """`given` names the settings that this model has not inherited."""
        checkpoint = find_checkpoint(self)
        compiled = checkpoint.compiled
        resolved: dict[str, Any] = {
            **checkpoint.pinned,
            **self.pinned_lora(self, checkpoint.model),
            "model_lib": str(compiled.path) if compiled and self.model_lib else None,
            "additional_models": pinned_drafts(self, checkpoint),
            "served_model_name": self.served_model_name or self.model,
            "cache_dir": self.cache_dir and self.cache_dir.expanduser().absolute(),
            "keys_file": self.keys_file and self.keys_file.expanduser().absolute(),
        }
        if checkpoint.model.pooling:
            resolved |= {name: type(self).model_fields[name].default for name in _FOR_GENERATION - given}
        if self.dtype and not (self.quantization or checkpoint.quantization):  # as in vLLM, it unpacks nothing
            resolved["quantization"] = QUANTIZATION_BY_DTYPE[self.dtype]
        settings = self.model_copy(update=resolved | checkpoint.default_layout(self))
        with loading("model discovery"):
            assign_layers(checkpoint.model, settings.pipeline_parallel_stages, settings.tensor_parallel_shards)
        return settings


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
