"""The LoRA adapters that the leader keeps in host memory, packed for each shard."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from engine_worker.checkpoints.served_adapter import Adapter, read_factors, refusing
from engine_worker.config import EngineConfig
from engine_worker.executor.adapter_weights import pack
from engine_worker.models.shard_model import ShardModel


@dataclass(eq=False)
class PackedAdapter:
    by_shard: list[bytes]


class AdapterStore:
    """Thread-safe. It has an adapter while a request holds it, or while it is among the last `2 * max_loras` used."""

    def __init__(self, config: EngineConfig, shards: Sequence[ShardModel]) -> None:
        self._config = config
        self._shards = shards
        self._by_digest: WeakValueDictionary[str, PackedAdapter] = WeakValueDictionary()
        self._recent: OrderedDict[str, PackedAdapter] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, digest: str) -> PackedAdapter | None:
        return self._by_digest.get(digest)

    def get(self, adapter: Adapter) -> PackedAdapter:
        """Slow unless `find` has it, since it may have to download the files. Raises `RequestError`."""
        if (packed := self.find(adapter.digest)) is None:
            with refusing(adapter.name):
                factors = read_factors(adapter, self._config, self._shards)
            packed = PackedAdapter([pack(shard.lora_slots, factors) for shard in self._shards])
        with self._lock:
            self._recent[adapter.digest] = packed = self._by_digest.setdefault(adapter.digest, packed)
            self._recent.move_to_end(adapter.digest)
            if len(self._recent) > 2 * self._config.max_loras:
                self._recent.popitem(last=False)
        return packed
