"""Opens a model's name, which may stand for a GGUF file in a folder, a repository or a bucket."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from engine_worker.checkpoints.bucket import is_bucket
from engine_worker.checkpoints.gguf.files import SUFFIX, choose_gguf, gguf_models, gguf_parts
from engine_worker.checkpoints.gguf.folder import gguf_folder
from engine_worker.checkpoints.locations import open_snapshot
from engine_worker.checkpoints.snapshot import Snapshot

OTHER_WEIGHTS = ["*.safetensors", "*-cache.json"]
QUANTIZATION = r"(?:\w+-)*(?:[IT]?Q|B?F|MXFP)\d\w*"


def open_model(name: str, version: str | None, wanted: Collection[str], cache_root: Path) -> tuple[Snapshot, Path]:
    """Its files, and the folder that has its settings. A GGUF file has its own settings, so it is fetched here."""
    place, tag = _place_and_tag(name)
    snapshot = open_snapshot(place, version, [] if tag else wanted, cache_root)
    if not tag and (snapshot.matching(OTHER_WEIGHTS) or not gguf_models(snapshot.names)):
        return snapshot, snapshot.folder
    parts = gguf_parts(choose_gguf(snapshot.names, tag, snapshot.address))
    snapshot.fetch(parts)
    folder = gguf_folder([snapshot.folder / part for part in parts], cache_root)
    return replace(snapshot, address=f"{snapshot.address}:{parts[0]}"), folder


def _place_and_tag(name: str) -> tuple[str, str | None]:
    """From `PLACE:TAG`, `PLACE:FILE.gguf` or `PLACE/FILE.gguf`."""
    path = Path(name).expanduser()
    if path.exists():
        return (str(path.parent), path.name) if path.is_file() and name.endswith(SUFFIX) else (name, None)
    # A bucket's folder may have a colon in its name, as in a time of day.
    file = r"[^:@/]+" if is_bucket(name) else r"(?!/)[^:@]+"
    if tagged := re.fullmatch(rf"(.+):({QUANTIZATION}|{file}\.gguf)", name, re.IGNORECASE):
        return tagged[1], tagged[2]
    if not name.endswith(SUFFIX):
        return name, None
    in_repository = re.fullmatch(r"((?:HF://)?\w[\w.-]*/[\w.-]+)/(.+)", name, re.IGNORECASE)
    if in_repository and not path.parent.exists():
        return in_repository[1], in_repository[2]
    place, _, file = name.rpartition("/")
    return place or ".", file
