"""Runs a file's requests through the Ray Data stage. Only this node reads or writes the files."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext, ExecutionResources, TaskPoolStrategy
from ray.exceptions import RayError

from deployments.batch.format import Answer
from deployments.batch.spool import Spool
from deployments.batch.stage import MAX_BLOCK_ROWS, OFFERED, add_stage
from deployments.client.engine_client import EngineLostError
from deployments.launch.errors import root_cause
from deployments.settings.serve import ServeSettings

PART_LINES = 512
MIN_READ_AHEAD_BYTES = 2**24
START_TIMEOUT_S = 3600


def answer_on_ray(settings: ServeSettings, spool: Spool) -> Generator[tuple[int, Answer]]:
    """Yields line numbers and answers as they come."""
    offered = OFFERED * settings.sequences * settings.replica_range[1]
    _configure(DataContext.get_current(), max(MIN_READ_AHEAD_BYTES, 8 * offered * spool.mean_body_bytes))
    parts = spool.last_number // PART_LINES + 1
    requests = ray.data.range(parts, override_num_blocks=parts).map_batches(
        partial(_read_parts, spool.path),
        batch_size=None,
        compute=TaskPoolStrategy(size=1),
        num_cpus=0,
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    )
    answered = add_stage(requests, settings)
    blocks: Any = iter(answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
    try:
        for block in blocks:
            for row in block.select(["number", "status_code", "response"]).to_pylist():
                yield row["number"], Answer(row["status_code"], row["response"].encode())
    except RayError as error:
        raise EngineLostError(root_cause(error)) from error
    finally:
        blocks.close()  # stops the pipeline, which must not outlive the cluster


def _configure(context: DataContext, read_ahead_bytes: int) -> None:
    context.enable_progress_bars = False
    context.raise_original_map_exception = True
    context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=read_ahead_bytes)
    context.wait_for_min_actors_s = START_TIMEOUT_S  # or the first to start takes the whole of a short file
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # its errors are raised too


def _read_parts(path: Path, parts: Any) -> Iterator[pa.Table]:
    with closing(Spool(path)) as spool:
        for part in map(int, parts["id"]):
            requests = spool.unanswered(range(part * PART_LINES, (part + 1) * PART_LINES))
            while some := list(islice(requests, MAX_BLOCK_ROWS)):
                yield pa.Table.from_pylist([{"number": it.number, "url": it.url, "body": it.body} for it in some])
