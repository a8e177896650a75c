"""Downloads from object storage, into our cache.

A bucket has no commits, so a version is a digest of the names, sizes and tags of a folder's objects. In the cache,
VERSION.json lists those, and the folder VERSION has links into `blobs`, so versions share their unchanged files.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from engine_worker.checkpoints.bucket_clients import (
    CONNECTIONS,
    CREDENTIALS,
    Client,
    connect,
    endpoint,
    list_files,
    read_pieces,
    size_and_tag,
)
from engine_worker.checkpoints.progress import ProgressLog
from engine_worker.checkpoints.settings_files import SETTINGS_FILES
from engine_worker.checkpoints.snapshot import Snapshot, remember
from engine_worker.errors import FixableError

logger = logging.getLogger(__name__)

# Only these make a version, so that a training run may go on writing logs and checkpoints beside a model.
SUBFOLDERS = sorted({"weights", *map(os.path.dirname, SETTINGS_FILES)} - {""})
SUFFIXES = (".json", ".jinja", ".safetensors", ".bin", ".gguf")
START_AGAIN = "start again to serve the new files, and upload each version under a prefix of its own"

Objects = dict[str, tuple[int, str]]  # sizes and tags, by name


class BucketError(FixableError):
    """The store did not give what was asked for."""


@dataclass(frozen=True)
class BucketSnapshot(Snapshot):
    names: Objects

    @cached_property
    def _client(self) -> Client:
        return _connect(self.address)

    def _download(self, name: str) -> None:
        if name not in self.names:
            raise FileNotFoundError(f"{self.address} has no {name}")
        blob = self.folder.parent / "blobs" / _digest([name, self.names[name]])
        link = self.folder / name
        for folder in (blob.parent, link.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(blob.with_suffix(".lock")):  # a node's shards all ask at once, and one downloads
            if not blob.exists():
                partial = blob.with_suffix(".partial")
                try:
                    self._copy(name, partial)
                    partial.replace(blob)
                finally:
                    partial.unlink(missing_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(os.path.relpath(blob, link.parent))

    def _copy(self, name: str, target: Path) -> None:
        size, _ = self.names[name]
        progress = ProgressLog(f"Downloading {name} of {self.address}")
        if not name.endswith((".json", ".jinja")):
            logger.info("%s", progress.activity)
        self._check_unchanged(name)
        with target.open("wb") as file:
            for piece in self._pieces(name):
                file.write(piece)
                progress.report(file.tell(), size)
            file.flush()
            os.fsync(file)
        self._check_unchanged(name)  # had it been replaced meanwhile, the pieces would be of two versions
        if (got := target.stat().st_size) != size:
            raise BucketError(f"{self.address} gave {got} of the {size} bytes of {name}", "try again")

    def _pieces(self, name: str) -> Iterator[bytes]:
        with _asking_store(self.address, name):
            yield from read_pieces(self._client, self._path(name))

    def _check_unchanged(self, name: str) -> None:
        with _asking_store(self.address, name), suppress(FileNotFoundError):
            if size_and_tag(self._client, self._path(name)) == self.names[name]:
                return
        raise FixableError(f"{name} of {self.address} has changed since version {self.version}", START_AGAIN)

    def _path(self, name: str) -> str:
        return f"{self.address.partition('://')[2]}/{name}"


def is_bucket(address: str) -> bool:
    return address.lower().startswith(("s3://", "gs://"))


def open_bucket(address: str, version: str | None, wanted: Collection[str], cache_root: Path) -> Snapshot:
    """Fetches the files that match `wanted`. Without a version, it is the bucket's, or failing that the last used."""
    address = _normalized(address)
    if version and not re.fullmatch("[0-9a-f]{32}", version):
        raise FixableError(f"{address} has no revision {version!r}", "leave revision out; a bucket has no branches")
    home = cache_root / "buckets" / _digest([address, endpoint(address[:2])])
    if version and (pinned := _cached(address, version, home)):
        pinned.fetch(pinned.matching(wanted))
        return pinned
    try:
        current = _current(address, home)
        if version and current.version != version:
            raise FixableError(f"the files of {address} have changed since version {version}", START_AGAIN)
        current.fetch(current.matching(wanted))
    except BucketError as error:
        if version or not (home / "last").exists() or not (last := _cached(address, (home / "last").read_text(), home)):
            raise
        last.fetch(last.matching(wanted))
        logger.warning("%s is used as downloaded, at version %s, since %s", address, last.version, error.cause)
        return replace(last, outage=error)
    remember(home / "last", str(current.version))
    return current


def subfolders_with(address: str, name: str) -> list[str]:
    """Those that have a file of this name. It lists all objects, as Arrow shows no bare prefix in Google's store."""
    root = (address := _normalized(address)).partition("://")[2]
    with _asking_store(address, "the list of files"):
        paths = list_files(_connect(address), root, recursive=True)
    parts = (path.removeprefix(f"{root}/").partition("/") for path in paths)
    return [folder for folder, _, rest in parts if rest == name]


def _normalized(address: str) -> str:
    scheme, _, path = address.partition("://")
    bucket, *folders = path.rstrip("/").split("/")
    if not re.fullmatch(r"[\w.-]+", bucket) or "?" in path or {"", ".", ".."} & {bucket, *folders}:
        # The address is not quoted, since it may hold a secret.
        remedy = "write it as s3://bucket/folder or gs://bucket/folder, and put credentials in the environment"
        raise FixableError("the address of the bucket is not valid", remedy)
    if folders and folders[-1].endswith(".json"):
        folders.pop()
    return "/".join([f"{scheme.lower()}://{bucket}", *folders])


def _current(address: str, home: Path) -> BucketSnapshot:
    root = address.partition("://")[2]

    def describe(path: str) -> tuple[str, tuple[int, str]]:
        return path.removeprefix(f"{root}/"), size_and_tag(client, path)

    with _asking_store(address, "the list of files"), ThreadPoolExecutor(CONNECTIONS) as pool:
        client = _connect(address)
        paths = [
            path for folder in (root, *(f"{root}/{each}" for each in SUBFOLDERS)) for path in list_files(client, folder)
        ]
        objects = dict(pool.map(describe, sorted(path for path in paths if path.endswith(SUFFIXES))))
    if not objects:
        remedy = "name the folder that has config.json itself, in a bucket that exists"
        raise BucketError(f"{address} holds no model's files", remedy)
    version = _digest(objects)
    remember(home / f"{version}.json", json.dumps(objects))
    return BucketSnapshot(address, version, home / version, objects)


def _cached(address: str, version: str, home: Path) -> BucketSnapshot | None:
    if not (listing := home / f"{version}.json").exists():
        return None
    objects = {name: (size, tag) for name, (size, tag) in json.loads(listing.read_bytes()).items()}
    return BucketSnapshot(address, version, home / version, objects)


def _connect(address: str) -> Client:
    scheme, _, path = address.partition("://")
    return connect(scheme, path.partition("/")[0])


@contextmanager
def _asking_store(address: str, subject: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        credentials = CREDENTIALS[address[:2]]
        remedy = f"check the address, the connection, and that this machine may list and read it, by {credentials}"
        said = str(error).partition(" error_info=")[0]  # Google's client goes on with its own source lines
        raise BucketError(f"{subject} of {address} could not be read: {said}", remedy) from error


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
