"""Keeps built files on disk, for any number of processes at once."""

import hashlib
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import xxhash
from filelock import FileLock

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Entry:
    path: Path
    checksum: str


def cached_file(root: Path, name: str, key: object, build: Callable[[Path], None]) -> Entry:
    """The file that `build(path)` writes. It is built only if no sound copy exists for `repr(key)`."""
    digest = hashlib.sha256(repr((key, source_digest())).encode()).hexdigest()[:32]
    folder = root / f"v{FORMAT_VERSION}" / f"{Path(name).stem}-{digest}"
    path, receipt, scratch = folder / name, folder / "checksum", folder / "building"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if path.exists():
            checksum = _checksum(path)
            if receipt.exists() and receipt.read_bytes() == checksum.encode():
                return Entry(path, checksum)
            logger.warning("%s is damaged, and will be rebuilt", path)
        # A rename leaves the old file whole for any process that has it open.
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            build(scratch / name)
            checksum = _checksum(scratch / name)
            receipt.write_text(checksum)
            (scratch / name).replace(path)
        finally:
            shutil.rmtree(scratch)
    return Entry(path, checksum)


@cache
def source_digest() -> str:
    """Covers the code that decides what a library or a weights file holds."""
    package = Path(__file__).parent.parent
    patterns = ("checkpoints/*.py", "kernels/**/*.py", "models/*.py", "sampling/*.py", "scheduling/step.py")
    files = sorted(path for pattern in patterns for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
