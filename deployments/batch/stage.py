"""The model as a stage of a Ray Data pipeline. Each actor has one replica."""

import os
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset

from deployments.batch.resources import actor_resources
from deployments.cluster.ray_compat import split_blocks
from deployments.settings.logs import show_logs
from deployments.settings.serve import ServeSettings
from engine_worker.errors import LoadError

DEFAULT_URL = "/v1/chat/completions"
MAX_BLOCK_ROWS = 8  # a block's answers leave together, so a larger one holds more of them back
OFFERED = 4  # times as many rows as an engine runs, since much of a block has ended before its slowest row


def generate(dataset: Dataset, model: str | os.PathLike[str], **settings: Any) -> Dataset:
    """Answers each row's `body`, which is a request as JSON text, at its `url` or as a chat.

    It adds the columns `status_code` and `response`, which is JSON text. `settings` are those of `shardserve batch`.
    """
    return add_stage(dataset, ServeSettings(model=os.fspath(model), **settings).pinned())


def add_stage(dataset: Dataset, settings: ServeSettings) -> Dataset:
    settings, resources = actor_resources(settings)
    fewest, most = settings.replica_range
    rows = max(1, min(MAX_BLOCK_ROWS, settings.sequences // 16))
    calls = max(8, OFFERED * settings.sequences // rows)
    pool = ActorPoolStrategy(
        min_size=max(1, fewest),
        max_size=most,
        max_tasks_in_flight_per_actor=calls,
        max_concurrent_calls_per_actor=calls,
        enable_true_multi_threading=True,
    )
    return split_blocks(dataset, rows).map_batches(
        Generate, fn_constructor_args=[settings], batch_size=None, batch_format="pyarrow", compute=pool, **resources
    )


class Generate:
    """Many blocks are in it at once, each on a thread, so the engine never waits for the end of one."""

    def __init__(self, settings: ServeSettings) -> None:
        from deployments.batch.replica import Replica  # the driver does not need the engine

        show_logs()
        os.environ["RAYON_NUM_THREADS"] = str(max(1, int(settings.cpus_per_shard or 1)))  # the tokenizer's threads
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address  # for a replica of several shards
        try:
            self._replica: Replica | LoadError = Replica(settings)
        except LoadError as error:  # raised from here, it would be printed many times over
            self._replica = error

    def __call__(self, block: pa.Table) -> pa.Table:
        if isinstance(self._replica, LoadError):
            raise self._replica
        if taken := {"status_code", "response"} & set(block.column_names):
            raise ValueError(f"the dataset already has a column {min(taken)!r}; rename it")
        if "body" not in block.column_names:
            raise ValueError(f"the dataset needs a column 'body', and has {block.column_names}")
        bodies = [_json_bytes(body) for body in block["body"].to_pylist()]
        urls = block["url"].to_pylist() if "url" in block.column_names else [None] * len(block)
        futures = [self._replica.submit(url or DEFAULT_URL, body) for url, body in zip(urls, bodies, strict=True)]
        answers = [future.result() for future in futures]
        block = block.append_column("status_code", pa.array([each.status for each in answers], pa.int32()))
        return block.append_column("response", pa.array([each.body for each in answers], pa.string()))


def _json_bytes(body: object) -> bytes:
    """Arrow gives each row of a column of dicts the keys of all the others, which would change schemas and biases."""
    if not isinstance(body, str | bytes | None):
        raise ValueError("the column 'body' must hold JSON text; write each request with json.dumps")
    return body.encode() if isinstance(body, str) else body or b""
