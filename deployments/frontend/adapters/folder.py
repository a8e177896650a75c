"""A folder or bucket prefix whose subfolders are LoRA adapters, each read when a request first names it."""

import asyncio
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from deployments.frontend.workers import Load, Workers
from engine_worker.checkpoints.bucket import is_bucket, subfolders_with
from engine_worker.checkpoints.peft_adapter import ADAPTER_WEIGHTS
from engine_worker.checkpoints.peft_config import ADAPTER_CONFIG
from engine_worker.checkpoints.served_adapter import Adapter, open_adapter, pin_adapter, refusing
from engine_worker.checkpoints.snapshot import Snapshot
from engine_worker.config import EngineConfig
from engine_worker.models.architectures.base import Architecture

logger = logging.getLogger(__name__)

# How long a listing, or an adapter's files, are taken to be unchanged.
FRESH_S, FRESH_IN_BUCKET_S = 1, 30

Value = TypeVar("Value")


class AdapterFolder:
    """A client's name is only ever looked up in the listing, so it cannot lead out of the folder."""

    def __init__(self, address: str, config: EngineConfig, model: Architecture) -> None:
        self._address, self._config, self._model = address, config, model
        fresh_s = FRESH_IN_BUCKET_S if is_bucket(address) else FRESH_S
        self._listing = _Fresh[set[str]](fresh_s)
        self._names: set[str] = set()
        self._adapters: dict[str, _Fresh[Adapter]] = defaultdict(lambda: _Fresh(fresh_s))
        self._pinned: dict[str, tuple[object, Adapter]] = {}  # with the version that was read
        self._downloads = Workers("adapters", small_threads=4, large_threads=1)

    async def names(self) -> set[str]:
        return await self._listing.get(self._list)

    async def find(self, name: str, tenant: str) -> Adapter | None:
        if name not in await self.names():
            return None
        return await self._adapters[name].get(partial(self._read, name, tenant))

    async def _list(self) -> set[str]:
        try:
            self._names = await asyncio.to_thread(_subfolders, self._address)
        except (OSError, ValueError) as error:
            logger.warning("The adapters that were listed last stay on offer, since %s", error)
        return self._names

    async def _read(self, name: str, tenant: str) -> Adapter:
        """Checking a known adapter does not wait behind downloads."""
        with refusing(name):
            snapshot = await asyncio.to_thread(open_adapter, f"{self._address}/{name}", self._config)
            version = await asyncio.to_thread(_version, snapshot)
            if name not in self._pinned or self._pinned[name][0] != version:
                pinning = self._downloads.run(Load(tenant), pin_adapter, name, snapshot, self._config, self._model)
                self._pinned[name] = version, await pinning
        return self._pinned[name][1]


def check_folder(given: str) -> str:
    """Returns an address that is valid in any process."""
    address = given.rstrip("/") if is_bucket(given) else str(Path(given).expanduser().absolute())
    _subfolders(address)
    return address


def _subfolders(address: str) -> set[str]:
    if is_bucket(address):
        names = subfolders_with(address, ADAPTER_CONFIG)
    else:
        # Unlike `Path.exists`, this passes over a subfolder that cannot be read, such as a volume's lost+found.
        names = [path.name for path in Path(address).iterdir() if os.access(path / ADAPTER_CONFIG, os.F_OK)]
    return {name for name in names if name.isprintable() and not name.startswith(".")}


def _version(snapshot: Snapshot) -> object:
    if snapshot.version:
        return snapshot.version
    files = [(snapshot.folder / name).stat() for name in snapshot.matching([ADAPTER_CONFIG, ADAPTER_WEIGHTS])]
    return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in files]


class _Fresh(Generic[Value]):
    """A result, or an error, that callers share until it is too old. It is computed on even if they all leave."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._expires = -math.inf

    async def get(self, compute: Callable[[], Awaitable[Value]]) -> Value:
        if time.monotonic() >= self._expires:
            self._expires = math.inf
            self._task = asyncio.ensure_future(compute())
            self._task.add_done_callback(self._on_done)
        return await asyncio.shield(self._task)

    def _on_done(self, _: object) -> None:
        self._expires = time.monotonic() + self._seconds
