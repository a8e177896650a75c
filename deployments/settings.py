"""The settings that `serve run` and `shardserve serve` both take."""

from typing import Self

from pydantic import Field

from deployments.api_settings import ApiSettings
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import DEVICE_PATTERN, EngineConfig
from engine_worker.models.layout import split_model


class ServeSettings(ApiSettings, EngineConfig):
    device: str = Field(
        default="auto", pattern=DEVICE_PATTERN, description="auto, cpu, cuda or cuda:N. auto is cuda if Ray has GPUs."
    )
    accelerator_type: str | None = Field(default=None, description="The kind of GPU to ask Ray for, such as H100.")
    cpus_per_shard: float | None = Field(
        default=None,
        ge=0.01,
        allow_inf_nan=False,
        description="CPUs that each shard reserves and uses. Unset, the shards share the largest node's.",
    )

    def pinned(self) -> Self:
        """Checks these settings against the model, and makes them mean the same in every process at any time."""
        checkpoint = find_checkpoint(self)
        snapshot = checkpoint.snapshot
        split_model(checkpoint.model, self.pipeline_parallel_stages, self.tensor_parallel_shards)
        return self.model_copy(
            update={
                "model": f"HF://{snapshot.repository}" if snapshot else str(checkpoint.folder),
                "revision": snapshot and snapshot.commit,
                "served_model_name": self.served_model_name or self.model,
                "cache_dir": self.cache_dir and self.cache_dir.expanduser().absolute(),
            }
        )

    def engine_config(self) -> EngineConfig:
        return EngineConfig(**self.model_dump(include=set(EngineConfig.model_fields)))
