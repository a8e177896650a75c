"""The settings that say which LoRA adapters are served. The engine's own only make room for them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from deployments.frontend.adapters.catalog import MAX_NAME_LENGTH, is_adapter_name
from deployments.frontend.adapters.folder import check_folder
from engine_worker.checkpoints.peft_config import read_peft_config
from engine_worker.checkpoints.served_adapter import Adapter, open_adapter, pin_adapter
from engine_worker.config import MAX_LORA_RANK, EngineConfig
from engine_worker.models.architectures.base import Architecture


class LoraModule(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    name: str
    address: str = Field(min_length=1, validation_alias=AliasChoices("path", "address"))
    revision: str | None = None
    digest: str | None = None  # once it is pinned

    @model_validator(mode="before")
    @classmethod
    def _read_vllms_forms(cls, given: Any) -> Any:
        if isinstance(given, str) and given.lstrip().startswith("{"):
            given = json.loads(given)
        elif isinstance(given, str):
            if "=" not in given:
                raise ValueError("write each adapter as NAME=PATH")
            given = dict(zip(("name", "path"), given.split("=", 1), strict=True))
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if name != "base_model_name"}  # only a label in vLLM

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not is_adapter_name(name):
            raise ValueError(f"an adapter's name has 1 to {MAX_NAME_LENGTH} printable characters")
        return name

    @property
    def adapter(self) -> Adapter:
        assert self.digest, "it has not been pinned"
        return Adapter(self.name, self.address, self.revision, self.digest)


class LoraSettings(BaseModel):
    lora_modules: list[LoraModule] = Field(default=[], description="LoRA adapters to serve, each as NAME=PATH.")
    lora_folder: str | None = Field(
        default=None, min_length=1, description="A folder or bucket prefix whose subfolders are adapters."
    )
    allow_runtime_lora_updating: bool = Field(default=False, description="Let operators load and unload adapters.")

    @property
    def asks_for_adapters(self) -> bool:
        return bool(self.lora_modules or self.lora_folder or self.allow_runtime_lora_updating)

    def pinned_lora(self, config: EngineConfig, model: Architecture) -> dict[str, Any]:
        """Checks the adapters against the model, and returns the settings that name the same files in any process."""
        if not self.asks_for_adapters:
            return {}
        if "enable_lora" in config.model_fields_set and not config.enable_lora:
            raise ValueError("adapters are asked for, and enable_lora is off; leave one of them out")
        snapshots, ranks = {}, [config.max_lora_rank]
        for module in (each for each in self.lora_modules if not each.digest):
            with _naming(f"the adapter {module.name!r}"):
                snapshots[module] = open_adapter(module.address, config, module.revision)
                ranks.append(read_peft_config(snapshots[module].folder).largest_rank)
        rank = config.max_lora_rank if "max_lora_rank" in config.model_fields_set else min(max(ranks), MAX_LORA_RANK)
        room = {"enable_lora": True, "max_lora_rank": rank}
        pinned = {}
        for module, snapshot in snapshots.items():
            with _naming(f"the adapter {module.name!r}"):
                adapter = pin_adapter(module.name, snapshot, config.model_copy(update=room), model)
            pinned[module] = LoraModule(**asdict(adapter))
        with _naming("lora_folder"):
            folder = self.lora_folder and check_folder(self.lora_folder)
        return room | {"lora_modules": [pinned.get(each, each) for each in self.lora_modules], "lora_folder": folder}


@contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(f"{subject} cannot be served: {error}") from error
