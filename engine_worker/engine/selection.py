"""Starts the kind of engine that a model needs."""

from engine_worker.config import EngineConfig
from engine_worker.engine.engine import Engine
from engine_worker.engine.pooling import PoolingEngine
from engine_worker.executor.executor import Executor
from engine_worker.trace import EventTraceRecorder


def start_engine(
    config: EngineConfig, executor: Executor, recorder: EventTraceRecorder | None = None
) -> Engine | PoolingEngine:
    return (PoolingEngine if executor.runner.checkpoint.model.pooling else Engine)(config, executor, recorder)
