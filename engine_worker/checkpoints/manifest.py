"""Opens a folder that `shardserve compile` wrote. Every later release must open every earlier format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, PositiveInt

from engine_worker.checkpoints.json_files import read_settings
from engine_worker.checkpoints.reader import file_checksum
from engine_worker.config import KvCacheDtype, Quantization
from engine_worker.errors import FixableError

MANIFEST = "shardserve.json"
FORMAT = 2  # raise it for any change that an earlier release would misread
COPY_AGAIN = "copy the folder again, or compile it anew from the original model"


class _Version(BaseModel):
    format: PositiveInt


class Manifest(_Version):
    """File names are relative to the folder."""

    release: str
    build: str  # the digest of the code that compiled the libraries
    quantization: Quantization
    kv_cache_dtype: KvCacheDtype = "auto"
    tensor_parallel_shards: PositiveInt
    pipeline_parallel_stages: PositiveInt
    targets: list[str]
    settings: list[str]  # copies of the model's own files, which have no checksums so that they can be edited
    weights: dict[str, str]  # checksums, by file name
    libraries: dict[str, str]


@dataclass(frozen=True)
class CompiledFolder:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> Self:
        if (found := read_settings(path / MANIFEST, _Version).format) > FORMAT:
            cause = f"{path} has format {found}, and this release reads formats up to {FORMAT}"
            raise FixableError(cause, "upgrade shardserve, or compile the original model with this release")
        manifest = read_settings(path / MANIFEST, Manifest)
        if absent := [name for name in manifest.settings if not (path / name).exists()]:
            raise FixableError(f"{path} has lost {', '.join(absent)}", COPY_AGAIN)
        return cls(path, manifest)

    def verified(self, name: str) -> Path:
        """The path of a weights file or a library, after checking its checksum."""
        path = self.path / name
        if not path.exists() or file_checksum(path) != (self.manifest.weights | self.manifest.libraries)[name]:
            raise FixableError(f"{path} is missing or damaged: its checksum is not that in {MANIFEST}", COPY_AGAIN)
        return path
