"""Replaces one shard's weights in place, so that its library and any captured graphs stay valid."""

import threading
from functools import partial
from pathlib import Path

import numpy as np

from engine_worker.checkpoints.merged_checkpoint import MergedCheckpoint
from engine_worker.checkpoints.weight_version import FiniteReader, WeightVersion, find_weights, fitted, weights_digest
from engine_worker.compiler.cache import CacheEntry, CacheKey, cached_file
from engine_worker.compiler.weights import split_parameters, write_weights
from engine_worker.config import EngineConfig
from engine_worker.errors import loading
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.quantization.formats import STORED
from engine_worker.runtime import copy_into

SPARE_VERSIONS = 2  # on disk beside the loaded one: the next, and the one before for its last requests


class WeightSwapper:
    """Thread-safe. The runner must have loaded."""

    def __init__(self, config: EngineConfig, runner: ModelRunner) -> None:
        self._config = config
        self._runner = runner
        self._staged: dict[str, CacheEntry] = {}  # by digest, the last used last
        self._held: str | None = runner.weights_file.checksum
        self._lock = threading.Lock()

    def stage(self, version: WeightVersion | None) -> CacheEntry:
        """Fetches, checks and converts this shard's slice to a file. Steps may go on, and a failure changes nothing."""
        if version is None:
            return self._runner.weights_file
        if (entry := self._staged.get(version.digest)) is None:
            # By digest, so that a replacement shard finds the file even if the folder has been rewritten since.
            inputs = version.digest, self._runner.checkpoint.model, self._runner.model.parameters
            key = CacheKey(inputs, (__name__,))
            with loading("weights"):
                entry = cached_file(self._config.cache_root, "weights.bin", key, partial(self._convert, version))
        return self._keep(version.digest, entry)

    def swap(self, version: WeightVersion | None) -> None:
        """No request may be running, and what is cached of earlier ones is stale afterwards."""
        entry, runner = self.stage(version), self._runner
        with self._lock, loading("weights"), runner.device.in_use():
            if entry.checksum != self._held:
                self._held = None
                views = split_parameters(runner.model.parameters, np.memmap(entry.path, mode="r"))
                for tensor, view in zip(runner.weights, views, strict=True):
                    copy_into(tensor, view)
                runner.device.wait()
                self._held = entry.checksum

    @property
    def _keeps_few_bits(self) -> bool:
        """Whether the model runs in a quantized checkpoint's own types, and some have fewer than eight bits."""
        runner = self._runner
        kinds = [kind for _, kind in runner.checkpoint.model.stored_types if kind]
        return runner.quantization == STORED and any(kind.bits < 8 for kind in kinds)

    def _keep(self, digest: str, entry: CacheEntry) -> CacheEntry:
        """A training run makes thousands of versions, so their files cannot wait for the cache to evict them."""
        with self._lock:
            self._staged[digest] = entry = self._staged.pop(digest, entry)
            others = [key for key, each in self._staged.items() if each.checksum != self._held]
            for key in others[:-SPARE_VERSIONS]:
                self._staged.pop(key).discard()
        return entry

    def _convert(self, version: WeightVersion, path: Path) -> None:
        runner, parameters = self._runner, self._runner.model.parameters
        found = find_weights(self._config, version.address, version.revision)
        if isinstance(found, MergedCheckpoint) and self._keeps_few_bits:
            raise ValueError(
                "it is an adapter, and merging it would round the checkpoint's few bits a second time; "
                "load it with load_lora_adapter, or run the model in the quantization q8"
            )
        checkpoint = fitted(found, runner.checkpoint.model, self._config.cache_root)
        reader = checkpoint.reader({each.name for parameter in parameters for each in parameter.slices})
        if runner.coord.rank == 0:
            checkpoint.report_weights(reader)
        write_weights(parameters, FiniteReader(reader), f"{runner.coord} from {version.address}", path)
        if weights_digest(found) != version.digest:  # last, to catch a write during the reading too
            raise ValueError(f"the files in {version.address} are not those that the update found there")
