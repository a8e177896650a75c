"""Turns a GGUF file's header into a Transformers folder in the cache, whose index points at the file's tensors.

Reading a header takes seconds, so it is done once on each machine.
"""

import hashlib
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from engine_worker.checkpoints.gguf.config import model_fields, quantization_fields
from engine_worker.checkpoints.gguf.header import Header
from engine_worker.checkpoints.gguf.reader import GGUF_INDEX, GgufIndex
from engine_worker.checkpoints.gguf.tensors import renamed_tensors
from engine_worker.checkpoints.gguf.tokenizer import Vocabulary
from engine_worker.models.architectures.config_fields import Fields

_CODE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def gguf_folder(parts: list[Path], cache_root: Path) -> Path:
    versions = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in parts]
    digest = hashlib.sha256(repr(versions).encode() + _CODE).hexdigest()[:16]
    if (folder := cache_root / "gguf" / f"{parts[0].stem[:100]}-{digest}").exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), TemporaryDirectory(dir=folder.parent) as scratch:
        if not folder.exists():
            (partial := Path(scratch, "folder")).mkdir()
            for name, content in _settings_files(Header.read(parts)).items():
                (partial / name).write_text(json.dumps(content))
            partial.rename(folder)
    return folder


def _settings_files(header: Header) -> dict[str, Fields]:
    fields, vocabulary = model_fields(header), Vocabulary(header)
    tensors = renamed_tensors(header, fields["head_dim"])
    return {
        "config.json": fields | quantization_fields(tensors),
        "generation_config.json": vocabulary.generation_config(),
        "tokenizer.json": vocabulary.tokenizer_json(),
        "tokenizer_config.json": vocabulary.tokenizer_config(),
        GGUF_INDEX: GgufIndex(tensors=tensors).model_dump(mode="json"),
    }
