"""The adapters that an operator has loaded while the server runs."""

from engine_worker.checkpoints.served_adapter import Adapter


class LoadedAdapters:
    """Keeps them in this process. Where several ingresses must agree, a subclass keeps them elsewhere."""

    def __init__(self) -> None:
        self._by_name: dict[str, Adapter] = {}

    async def names(self) -> list[str]:
        return list(self._by_name)

    async def get(self, name: str) -> Adapter | None:
        return self._by_name.get(name)

    async def put(self, adapter: Adapter, may_replace: bool) -> bool:
        """Returns whether it did."""
        if adapter.name in self._by_name and not may_replace:
            return False
        self._by_name[adapter.name] = adapter
        return True

    async def remove(self, name: str) -> bool:
        """Returns whether it was there."""
        return self._by_name.pop(name, None) is not None
