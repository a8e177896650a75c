"""The metadata and the list of tensors at the start of a GGUF file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from engine_worker.errors import FixableError

ORIGINAL = "use the model's original checkpoint"
COPY_AGAIN = "download or copy it again; a Git clone needs `git lfs pull`"


class Tensor(BaseModel):
    name: str
    file: Path
    offset: int
    type: str
    shape: tuple[int, ...]  # outermost first
    head_size: int | None = None  # if the rows of each head are reordered, so that RoPE turns neighbours
    added: float = 0  # to each value, by the converter


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, parts: list[Path]) -> Self:
        first, *rest = map(cls._read_part, parts)
        if (count := first.metadata.get("split.count") or 1) != len(parts):
            remedy = "keep them in one folder, under the names that `llama-gguf-split` gave them"
            raise FixableError(f"{first.path} is one of {count} parts, and its name gives {len(parts)}", remedy)
        return cls(
            first.path, first.metadata, {name: each for part in (first, *rest) for name, each in part.tensors.items()}
        )

    @classmethod
    def _read_part(cls, path: Path) -> Self:
        from gguf import GGUFReader  # few starts need it

        try:
            file = GGUFReader(path)
            metadata = {name: field.contents() for name, field in file.fields.items()}
        except (ValueError, IndexError, KeyError) as error:
            cause = f"{path} is cut short, is not a GGUF file, or has a type of tensor that is not known: {error}"
            raise FixableError(cause, COPY_AGAIN) from error
        if file.byte_order != "I":
            raise FixableError(f"{path} is big-endian, which is not supported", "use a little-endian file")
        tensors = [
            Tensor(name=t.name, file=path, offset=t.data_offset, type=t.tensor_type.name, shape=t.shape[::-1].tolist())
            for t in file.tensors
        ]
        return cls(path, metadata, {each.name: each for each in tensors})

    def __getitem__(self, key: str) -> Any:
        if key not in self.metadata:
            raise FixableError(f"{self.path} has no {key}", f"convert the model again, or {ORIGINAL}")
        return self.metadata[key]

    def under(self, prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): value for key, value in self.metadata.items() if key.startswith(prefix)}

    def unsupported(self, what: str, remedy: str = ORIGINAL) -> FixableError:
        return FixableError(f"{self.path} has {what}, which is not supported", remedy)
