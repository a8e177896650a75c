"""A disk cache of built files, which any number of processes can share."""

import fcntl
import hashlib
import logging
import math
import os
import shutil
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from engine_worker.checkpoints.reader import file_checksum
from engine_worker.compiler.code_digest import code_digest

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
DAY_S = 24 * 3600
# How long an unused entry is kept. One that other code built is useful only to another installation.
KEPT_S = 30 * DAY_S
KEPT_FOR_OTHER_CODE_S = DAY_S


@dataclass(frozen=True)
class CacheKey:
    """Everything that determines a file's content."""

    inputs: object  # compared by `repr`
    modules: tuple[str, ...] = ()  # whose code builds the file

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.inputs, code_digest(*self.modules))).encode()).hexdigest()[:32]


class CacheEntry:
    """No process evicts the file while this object lives."""

    def __init__(self, path: Path, checksum: str) -> None:
        self.path = path
        self.checksum = checksum
        lease = path.with_name("used").open("rb")
        self._release = weakref.finalize(self, lease.close)
        fcntl.flock(lease, fcntl.LOCK_SH)

    def discard(self) -> None:
        """Removes the file now, unless another object holds it."""
        self._release()
        with suppress(OSError), FileLock(self.path.with_name("lock"), blocking=False):
            _empty(self.path.parent)


def cached_file(root: Path, name: str, key: CacheKey, build: Callable[[Path], None]) -> CacheEntry:
    """The file that `build(path)` writes. It is built only if no intact copy exists for the key."""
    folder = root / f"v{FORMAT_VERSION}" / f"{Path(name).stem}-{key.digest}"
    path = folder / name
    scratch = folder / "building"
    if not os.access(folder, os.W_OK) and (entry := _intact_entry(path)):
        return entry  # a read-only cache can take no lock, and needs none: a file gets its name only when whole
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        (folder / "used").write_text(" ".join([code_digest(*key.modules), *key.modules]))
        if entry := _intact_entry(path):
            return entry
        if path.exists():
            logger.warning("%s is damaged, and will be rebuilt", path)
        _evict(folder.parent)
        # A rename leaves the old file whole for any process that has it open.
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            build(scratch / name)
            checksum = file_checksum(scratch / name)
            (folder / "checksum").write_text(checksum)
            (scratch / name).replace(path)
        finally:
            shutil.rmtree(scratch)
        return CacheEntry(path, checksum)


def _intact_entry(path: Path) -> CacheEntry | None:
    with suppress(FileNotFoundError):
        if path.with_name("checksum").read_bytes() == (checksum := file_checksum(path)).encode():
            return CacheEntry(path, checksum)
    return None


def _evict(entries: Path) -> None:
    """Empties the entries that have long been unused. Their locks stay, because a process may be about to take one."""
    for folder in entries.glob(f"*-{'[0-9a-f]' * 32}"):
        # An entry that is locked or leased, or that belongs to another user, is left alone.
        with suppress(OSError):
            if _is_stale(folder):
                with FileLock(folder / "lock", blocking=False):
                    if _is_stale(folder):
                        _empty(folder)


def _empty(folder: Path) -> None:
    with (folder / "used").open("ab") as lease:
        os.utime(lease.fileno())  # if it is leased, this also keeps it while its shard restarts
        fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder / "building", ignore_errors=True)
        for path in _content(folder):
            path.unlink()


def _content(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name != "lock"]


def _is_stale(folder: Path) -> bool:
    content = _content(folder)
    unused_s = time.time() - max((path.stat().st_mtime for path in content), default=math.inf)
    if unused_s <= KEPT_FOR_OTHER_CODE_S:
        return False
    digest, *modules = (folder / "used").read_text(errors="replace").split(" ") if folder / "used" in content else [""]
    return unused_s > KEPT_S or digest != code_digest(*modules)
