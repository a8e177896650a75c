"""Names what a model's groups run, so that deploying again restarts them only if that has changed."""

import hashlib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import deployments
from deployments.settings.api import ApiSettings
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.draft_config import draft_config
from engine_worker.checkpoints.merged_checkpoint import MergedCheckpoint
from engine_worker.checkpoints.source import Checkpoint, find_checkpoint
from engine_worker.compiler.code_digest import SOURCES, read_sources
from engine_worker.errors import LoadError

_READ_BY_SHARDS = {"enable_tracing", "served_model_name"}  # their actors bear the name of the model
_NOT_READ_BY_GROUPS = {*ApiSettings.model_fields, "engine_wait_s", "autoscaling_config"} - _READ_BY_SHARDS


def group_version(settings: ServeSettings) -> str:
    """`settings` must be one of a pinned `each_model`."""
    code = sorted((SOURCES | read_sources(Path(deployments.__file__).parent)).items())
    packages = sorted(f"{each.name} {each.version}" for each in metadata.distributions())
    read = settings.model_dump_json(exclude=_NOT_READ_BY_GROUPS)
    parts = read, settings.most_groups, _files(settings), code, packages
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _files(settings: ServeSettings) -> list[tuple[str, int, int]]:
    """Those of its local folders, which may have been rewritten. A Hub model has its revision in the settings."""
    try:
        checkpoints = [target := find_checkpoint(settings)]
        checkpoints += [find_checkpoint(draft_config(settings, target))] if settings.additional_models else []
    except LoadError:  # they have changed since they were pinned, and the groups will say how
        return []
    paths = sorted(path for each in checkpoints for folder in _local_folders(each) for path in folder.glob("*"))
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]


def _local_folders(checkpoint: Checkpoint) -> Iterator[Path]:
    if checkpoint.compiled:
        yield checkpoint.compiled.path
    if isinstance(checkpoint, MergedCheckpoint):
        yield from _local_folders(checkpoint.base)
    if not checkpoint.snapshot.version:
        # A GGUF file's folder is in the cache, under a name that changes with the file and not with its neighbours.
        yield checkpoint.snapshot.folder if isinstance(checkpoint, MergedCheckpoint) else checkpoint.folder
