"""The LoRA adapters that requests to one model may name. Which of them the shards hold is up to each engine."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from deployments.frontend.adapters.folder import AdapterFolder
from deployments.frontend.adapters.loaded import LoadedAdapters
from engine_worker.checkpoints.served_adapter import Adapter, open_adapter, pin_adapter, refusing
from engine_worker.config import EngineConfig
from engine_worker.errors import RequestError
from engine_worker.models.architectures.base import Architecture

MAX_NAME_LENGTH = 256
MAX_NAMES_IN_ERROR = 20


class UnknownModelError(RequestError):
    @classmethod
    def among(cls, name: str, served: Sequence[str]) -> "UnknownModelError":
        listed = ", ".join(served[:MAX_NAMES_IN_ERROR]) + (" and more" if served[MAX_NAMES_IN_ERROR:] else "")
        return cls(f"The model {name[:100]!r} is not served here. These are: {listed}.", "model", "model_not_found")


@dataclass
class AdapterCatalog:
    """A name is looked for in the order of these fields."""

    config: EngineConfig
    model: Architecture
    base_names: Sequence[str]
    fixed: dict[str, Adapter]  # by the settings
    loaded: LoadedAdapters
    folder: AdapterFolder | None

    async def names(self) -> list[str]:
        in_folder = await self.folder.names() if self.folder else ()
        names = [*self.fixed, *sorted(await self.loaded.names()), *sorted(in_folder)]
        return [name for name in dict.fromkeys(names) if name not in self.base_names]

    async def has(self, name: str) -> bool:
        """Unlike `find`, it downloads nothing."""
        return bool(await self._named(name) or (self.folder and self._in_folder(name) in await self.folder.names()))

    async def find(self, name: str, tenant: str) -> Adapter | None:
        """None stands for the base. Raises `RequestError` for an unknown name, or an adapter that cannot be served."""
        if name in self.base_names:
            return None
        adapter = await self._named(name)
        if adapter is None and self.folder:
            adapter = await self.folder.find(self._in_folder(name), tenant)
        if adapter is None:
            raise UnknownModelError.among(name, [*self.base_names, *await self.names()])
        return adapter

    async def load(self, name: str, location: str, may_replace: bool) -> None:
        """Requests that have begun keep the adapter that they began with."""
        if not is_adapter_name(name):
            raise RequestError(f"An adapter's name has 1 to {MAX_NAME_LENGTH} printable characters.", "lora_name")
        self._check_may_change(name)
        with refusing(name, "lora_path"):
            snapshot = await asyncio.to_thread(open_adapter, location, self.config)
            snapshot.check_current()
            adapter = await asyncio.to_thread(pin_adapter, name, snapshot, self.config, self.model)
        if not await self.loaded.put(adapter, may_replace):
            raise RequestError(f"The adapter {name!r} is loaded already. Set load_inplace to replace it.", "lora_name")

    async def unload(self, name: str) -> None:
        self._check_may_change(name)
        if not (is_adapter_name(name) and await self.loaded.remove(name)):
            raise UnknownModelError(f"No adapter was loaded as {name[:100]!r}.", "lora_name", "model_not_found")

    async def _named(self, name: str) -> Adapter | None:
        return (self.fixed.get(name) or await self.loaded.get(name)) if is_adapter_name(name) else None

    def _in_folder(self, name: str) -> str:
        """Ray Serve LLM's clients write BASE:ADAPTER."""
        return name.removeprefix(f"{self.base_names[0]}:")

    def _check_may_change(self, name: str) -> None:
        if name in self.base_names or name in self.fixed:
            raise RequestError(
                f"The server's settings give the name {name!r}, so only they can change it.", "lora_name"
            )


def is_adapter_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()
