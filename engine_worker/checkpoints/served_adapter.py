"""A LoRA adapter that is served beside its base: what names its files in any process, and its checked weights."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from engine_worker.checkpoints.locations import open_snapshot
from engine_worker.checkpoints.peft_adapter import PeftAdapter
from engine_worker.checkpoints.peft_config import ADAPTER_CONFIG
from engine_worker.checkpoints.reader import file_checksum
from engine_worker.checkpoints.snapshot import Snapshot
from engine_worker.config import EngineConfig
from engine_worker.errors import FixableError, RequestError
from engine_worker.kernels.lora_slots import Factors
from engine_worker.models.architectures.base import Architecture
from engine_worker.models.shard_model import ShardModel, split_model
from engine_worker.quantization.formats import Formats

AS_MODEL = "give its folder as MODEL, which merges it into its base"


@dataclass(frozen=True)
class Adapter:
    name: str
    address: str
    revision: str | None
    digest: str  # of its content. Slots and cached pages go by this, and never by the name.


def open_adapter(location: str, config: EngineConfig, revision: str | None = None) -> Snapshot:
    """Fetches only its config."""
    snapshot = open_snapshot(location, revision, [ADAPTER_CONFIG], config.cache_root)
    if ADAPTER_CONFIG not in snapshot.names:
        raise FileNotFoundError(f"{snapshot.address} has no {ADAPTER_CONFIG}")
    return snapshot


def pin_adapter(name: str, snapshot: Snapshot, config: EngineConfig, model: Architecture) -> Adapter:
    """Fetches its weights, and refuses whatever an engine would."""
    if model.pooling:
        raise FixableError("this model generates no text", "serve adapters beside one that does")
    peft = _open_weights(snapshot, config)
    digest = _digest(peft)
    for _ in _checked_factors(peft, split_model(model, 1, 1, Formats("q8"))):
        pass
    return Adapter(name, snapshot.address, snapshot.version, digest)


def read_factors(adapter: Adapter, config: EngineConfig, shards: Sequence[ShardModel]) -> dict[str, Factors]:
    """By the names of the checkpoint's matrices."""
    peft = _open_weights(open_adapter(adapter.address, config, adapter.revision), config)
    factors = dict(_checked_factors(peft, shards))
    if _digest(peft) != adapter.digest:
        raise FixableError("its files have changed since it was loaded", "load it again, or restart the server")
    return factors


@contextmanager
def refusing(name: str, param: str = "model") -> Iterator[None]:
    """A faulty adapter fails only the requests that name it."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise RequestError(f"The adapter {name!r} cannot be served: {error}.", param) from error


def _open_weights(snapshot: Snapshot, config: EngineConfig) -> PeftAdapter:
    if not config.enable_lora:
        raise FixableError("the engine has no room for adapters", "set enable_lora")
    peft = PeftAdapter(snapshot)
    if (rank := peft.config.largest_rank) > config.max_lora_rank:
        raise FixableError(f"its rank is {rank}, and max_lora_rank is {config.max_lora_rank}", "raise that setting")
    return peft


def _digest(peft: PeftAdapter) -> str:
    scaling = peft.config.model_dump_json(exclude={"base_model_name_or_path", "revision"})
    return hashlib.sha256(f"{scaling} {file_checksum(peft.files[0])}".encode()).hexdigest()[:32]


def _checked_factors(peft: PeftAdapter, shards: Sequence[ShardModel]) -> Iterator[tuple[str, Factors]]:
    matrices = (matrix for shard in shards for block in shard.all_blocks for matrix in block.adaptable)
    shapes = {each.name: each.shape for matrix in matrices for each in matrix.slices}
    if peft.whole_tensors:
        raise FixableError(f"it replaces {_some(peft.whole_tensors)}, which all adapters share", AS_MODEL)
    if others := peft.left_over(shapes):
        cause = f"it adapts {_some(others)}, which this model lacks or cannot adapt for one request"
        raise FixableError(cause, f"check that this is its base, or {AS_MODEL}")
    for name in filter(peft.adapts, shapes):
        update = peft.low_rank(name)
        if (shape := (len(update.b), update.a.shape[1])) != shapes[name]:
            cause = f"it is for a {name} of the shape {list(shape)}, and this model's is {list(shapes[name])}"
            raise FixableError(cause, "serve it on the base that it was trained on")
        factors = update.a, update.b * np.float32(update.scale)
        if not all(np.isfinite(each).all() for each in factors):
            raise FixableError(f"its weights for {name} are not finite", "use an earlier checkpoint of it")
        yield name, factors


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
