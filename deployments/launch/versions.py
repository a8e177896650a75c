"""Names what a model's groups run, so that deploying again restarts them only if that has changed."""

import hashlib
from importlib import metadata
from pathlib import Path

import deployments
from deployments.settings.api import ApiSettings
from deployments.settings.serve import ServeSettings
from engine_worker.compiler.code_digest import SOURCES, read_sources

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
    names = [settings.model, settings.model_lib, *",".join(settings.additional_models).split(",")]
    paths = sorted(path for name in names if name and Path(name).is_dir() for path in Path(name).glob("*"))
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]
