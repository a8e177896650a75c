"""The settings of a model with an adapter merged into it: the base's, and any that were saved with the adapter."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from engine_worker.checkpoints.model_config import HF_CONFIG
from engine_worker.checkpoints.settings_files import SETTINGS_FILES, TEMPLATE_FILES, TOKENIZER_FILES


def merged_folder(base: Path, adapter: Path, vocab_size: int | None, cache_root: Path) -> Path:
    """An ordinary model folder without weights. `vocab_size` is given if the adapter has resized the vocabulary."""
    ours, theirs = ({name: at / name for name in SETTINGS_FILES if (at / name).exists()} for at in (base, adapter))
    theirs.pop(HF_CONFIG, None)  # trainers leave one, with the settings of their run
    if "tokenizer_config.json" in theirs:  # it has a tokenizer of its own, which the base's template must not override
        replaced = {*TOKENIZER_FILES, *TEMPLATE_FILES} - {"tokenizer.json"}
        ours = {name: path for name, path in ours.items() if name not in replaced}
    if not theirs and vocab_size is None:
        return base
    files = {name: path.read_bytes() for name, path in (ours | theirs).items()}
    if vocab_size:
        config = json.loads(files[HF_CONFIG])
        (config.get("text_config") or config)["vocab_size"] = vocab_size
        files[HF_CONFIG] = json.dumps(config).encode()
    digests = sorted((name, hashlib.sha256(content).digest()) for name, content in files.items())
    folder = cache_root / "merged" / hashlib.sha256(repr(digests).encode()).hexdigest()[:32]
    if not folder.exists():
        _write_whole(folder, files)
    return folder


def _write_whole(folder: Path, files: dict[str, bytes]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, "folder")
        for name, content in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(content)
        with suppress(OSError):  # another process was first
            partial.rename(folder)
