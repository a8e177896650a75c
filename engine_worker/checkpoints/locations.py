"""Opens the files that a name stands for: a folder, a repository on the Hub, or a folder in a bucket."""

import re
from collections.abc import Collection
from pathlib import Path

from engine_worker.checkpoints.bucket import is_bucket, open_bucket
from engine_worker.checkpoints.hub import open_repository
from engine_worker.checkpoints.snapshot import LocalFolder, Snapshot
from engine_worker.errors import FixableError

_USUAL_WEIGHTS = r"(adapter_)?model(-\d+-of-\d+)?\.safetensors|params_shard_\d+\.bin"


def open_snapshot(name: str, version: str | None, wanted: Collection[str], cache_root: Path) -> Snapshot:
    """Fetches the files that match the `wanted` patterns. Others can be fetched later, from the same version."""
    if is_bucket(name):
        return open_bucket(name, version, wanted, cache_root)
    path = Path(name).expanduser().absolute()
    if name and path.exists():
        return LocalFolder.at(path if path.is_dir() else _folder_of(path, wanted))
    if repository := re.fullmatch(r"(?:HF://)?(\w[\w.-]*/[\w.-]+)", name, re.IGNORECASE):
        return open_repository(repository[1], version, wanted, cache_root)
    others = "a Hub name like owner/name, nor an s3:// or gs:// address"
    raise FileNotFoundError(f"{name!r} is neither a folder on this machine, nor {others}")


def _folder_of(file: Path, wanted: Collection[str]) -> Path:
    """Only a file that is read stands for its folder. Any other may be a different model than the folder's."""
    if file.name not in wanted and not re.fullmatch(_USUAL_WEIGHTS, file.name):
        remedy = "name its folder to use the files of the usual names, or give it such a name in a folder of its own"
        raise FixableError(f"{file} would not be read, because of its name", remedy)
    return file.parent
