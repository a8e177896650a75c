"""The frontend's interface to a model's engines, whether they run in this process, a subprocess or Serve."""

import hashlib
from dataclasses import dataclass
from typing import Any, Protocol, Self

from engine_worker.checkpoints.weight_version import WeightVersion
from engine_worker.config import EngineConfig
from engine_worker.data import Request


class GenerationError(RuntimeError):
    """The request was valid, but could not be finished."""


class EngineLostError(GenerationError):
    """No engine was available to finish the request. Sending it again may work."""


class EngineBusyError(RuntimeError):
    """The engine is healthy, but is already running another quarantined request."""


class EngineCrashedError(RuntimeError):
    """The engine lost a shard while it ran this request. Its replica may live on."""


class EngineRestartingError(RuntimeError):
    """The replica is replacing a shard, and has not run this request."""


@dataclass(frozen=True)
class EngineProfile:
    model: str  # if two engines agree on this, they accept the same token ids
    weights: str  # if they agree on this, one can resume the other's requests
    fingerprint: str  # if they agree on this, their outputs are bit-identical
    context: int


@dataclass(frozen=True)
class EngineInfo:
    config: EngineConfig  # with every limit filled in
    fingerprint: str

    @classmethod
    def of(cls, config: EngineConfig, shard_fingerprints: list[str]) -> Self:
        return cls(config, f"fp_{hashlib.sha256(' '.join(shard_fingerprints).encode()).hexdigest()[:16]}")

    @property
    def profile(self) -> EngineProfile:
        config = self.config
        model = model_version(config)
        assert config.max_single_sequence_length is not None
        # A folder has no revision and may have been rewritten, so only the fingerprint identifies its weights.
        # An adapter's revision has a part for it and one for its base.
        is_pinned = all((config.revision or "").split(":"))
        weights = f"{model} {config.quantization}" if is_pinned else self.fingerprint
        return EngineProfile(model, weights, self.fingerprint, config.max_single_sequence_length)


def model_version(config: EngineConfig) -> str:
    return f"{config.model}@{config.revision}"


@dataclass(eq=False)
class Attempt:
    """One attempt at a request. The first fields constrain the routing, and the rest record where it went."""

    wait_s: float  # how long to wait for an engine to accept it
    begun_on: EngineProfile | None = None  # the engine that gave the request's first output
    lost: tuple[str, ...] = ()  # the replicas that this request has found without an engine, the latest last
    is_quarantined: bool = False  # engines keep crashing while they run this request
    version: WeightVersion | None = None  # the same for all of a request's attempts

    replica: str | None = None
    engine: EngineProfile | None = None
    engine_count: int = 1  # how many engines could have served it
    times_routed: int = 0
    is_accepted: bool = False  # by a replica
    is_over: bool = False


class EngineClient(Protocol):
    """One model's engines. Their outputs arrive separately, through `Dispatcher.deliver`."""

    @property
    def settings(self) -> EngineConfig: ...

    async def profile(self) -> EngineProfile: ...

    async def generate(self, request: Request, attempt: Attempt) -> None:
        """Returns when the request ends. Cancelling the call aborts the request."""

    async def metrics(self) -> dict[str, dict[str, Any]]:
        """Returns each engine's metrics, by engine name."""

    async def stage_weights(self, version: WeightVersion) -> None:
        """Has every engine fetch and check them, while it goes on serving. Raises `LoadError`."""

    async def switch_weights(self, version: WeightVersion) -> None:
        """Returns when every engine has finished its requests of earlier versions, and has loaded this one."""


def sum_metrics(reports: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Sums several engines' metrics. Rates and nested values cannot be summed, and appear only under `replicas`."""
    first, *others = reports.values()
    if not others:
        return first
    counts = [name for name, value in first.items() if not (isinstance(value, dict) or name.endswith("_per_s"))]
    return {name: sum(report[name] for report in reports.values()) for name in counts} | {"replicas": reports}
