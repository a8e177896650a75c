"""Which of a folder's GGUF files make up one model."""

import re
from collections.abc import Iterable

from engine_worker.errors import FixableError

SUFFIX = ".gguf"
USUAL_TAG = "Q4_K_M"  # as in llama.cpp
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")


def gguf_parts(name: str) -> list[str]:
    """The file itself, or every part of a split file, whichever part is named."""
    if not (part := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{number:05}-of-{part[2]}", name) for number in range(1, max(1, int(part[2])) + 1)]


def gguf_models(names: Iterable[str]) -> list[str]:
    """The first part of each. Vision projectors and importance matrices are GGUF files too."""
    files = (name for name in names if name.endswith(SUFFIX))
    return sorted({gguf_parts(name)[0] for name in files if not re.search(r"mmproj|(^|[./])imatrix[^/-]*$", name)})


def choose_gguf(names: Iterable[str], tag: str | None, where: str) -> str:
    """`tag` is a file's name, or the quantization at its end."""
    models = gguf_models(names)
    if tag is None and len(models) == 1:
        return models[0]
    ending = rf"(^|[-./_]){re.escape(tag or USUAL_TAG)}\.gguf$"
    chosen = [name for name in models if tag and name == gguf_parts(tag)[0]]
    chosen = chosen or [name for name in models if re.search(ending, _PART.sub("", name), re.IGNORECASE)]
    if len(chosen) == 1:
        return chosen[0]
    cause = f"{where} has {'several GGUF files' if chosen or not tag else 'no GGUF file'}{f' for {tag}' if tag else ''}"
    raise FixableError(cause, f"name one of {', '.join(chosen or models)}" if models else "check the name")
