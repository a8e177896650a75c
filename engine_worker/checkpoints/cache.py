"""Keeps built files on disk, for any number of processes at once."""

import hashlib
import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import xxhash
from filelock import FileLock

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
DAY_S = 24 * 3600
# How long an unused entry is kept. One that other code made is of use only to another installation.
KEPT_S, KEPT_FOR_OTHER_CODE_S = 30 * DAY_S, DAY_S


@dataclass(frozen=True)
class Entry:
    path: Path
    checksum: str


def cached_file(root: Path, name: str, key: object, build: Callable[[Path], None]) -> Entry:
    """The file that `build(path)` writes. It is built only if no sound copy exists for `repr(key)`."""
    folder = root / f"v{FORMAT_VERSION}" / f"{Path(name).stem}-{key_digest(key)}"
    path, receipt, scratch = folder / name, folder / "checksum", folder / "building"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        (folder / "used").write_text(source_digest())
        if path.exists():
            checksum = file_checksum(path)
            if receipt.exists() and receipt.read_bytes() == checksum.encode():
                return Entry(path, checksum)
            logger.warning("%s is damaged, and will be rebuilt", path)
        _evict(folder.parent)
        # A rename leaves the old file whole for any process that has it open.
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            build(scratch / name)
            checksum = file_checksum(scratch / name)
            receipt.write_text(checksum)
            (scratch / name).replace(path)
        finally:
            shutil.rmtree(scratch)
    return Entry(path, checksum)


def key_digest(key: object) -> str:
    """Of the key, and of the code."""
    return hashlib.sha256(repr((key, source_digest())).encode()).hexdigest()[:32]


@cache
def source_digest() -> str:
    """Covers the code that decides what a library or a weights file holds."""
    package = Path(__file__).parent.parent
    patterns = "checkpoints/*.py devices/self_check.py kernels/**/*.py models/**/*.py sampling/*.py scheduling/step.py"
    files = sorted(path for pattern in patterns.split() for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _evict(entries: Path) -> None:
    """Empties the entries that have long been unused. Their locks stay, because a process may be about to take one."""
    for folder in entries.glob(f"*-{'[0-9a-f]' * 32}"):
        # An entry that is locked, or that belongs to another user, is left alone.
        with suppress(OSError):
            if _is_stale(folder):
                with FileLock(folder / "lock", blocking=False):
                    if _is_stale(folder):
                        shutil.rmtree(folder / "building", ignore_errors=True)
                        for path in _content(folder):
                            path.unlink()


def _content(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name != "lock"]


def _is_stale(folder: Path) -> bool:
    if not (content := _content(folder)):
        return False
    is_ours = (used := folder / "used").exists() and used.read_bytes() == source_digest().encode()
    return time.time() - max(path.stat().st_mtime for path in content) > (KEPT_S if is_ours else KEPT_FOR_OTHER_CODE_S)
