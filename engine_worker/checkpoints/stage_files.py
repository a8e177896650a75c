"""Which of a checkpoint's files a pipeline stage needs, going by their index."""

import re
from collections.abc import Collection
from pathlib import Path

from engine_worker.checkpoints.json_files import read_object
from engine_worker.checkpoints.safetensors_files import WEIGHTS_INDEX


def files_of_other_layers(folder: Path, tensors: Collection[str]) -> set[Path]:
    """Those that hold nothing but layers in which none of these tensors is."""
    if not (folder / WEIGHTS_INDEX).exists():
        return set()
    files = read_object(folder / WEIGHTS_INDEX).get("weight_map", {})
    kept = {None, *map(_layer, tensors)}
    needed = {file for name, file in files.items() if _layer(name) in kept}
    return {folder / file for file in set(files.values()) - needed}


def _layer(name: str) -> str | None:
    match = re.search(r"\blayers\.(\d+)\.", name)
    return match[1] if match else None
