"""The bodies of vLLM's routes that load and unload LoRA adapters."""

from typing import ClassVar

from pydantic import Field

from deployments.protocols.body import Body


class UnloadAdapterRequest(Body):
    ignored: ClassVar[set[str]] = {"lora_int_id"}

    lora_name: str


class LoadAdapterRequest(UnloadAdapterRequest):
    model: str | None = None  # the base, on a server with several
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False
