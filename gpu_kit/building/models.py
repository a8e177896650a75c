"""Compiles a kit's models, and computes the answers that its checks expect. Weights are made beside the GPU."""

import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from engine_worker.checkpoints.manifest import FORMAT, MANIFEST, Manifest
from engine_worker.checkpoints.model_config import HF_CONFIG, read_model_config
from engine_worker.checkpoints.reader import file_checksum
from engine_worker.compiler.library import Libraries, LibrarySpec, build_digest
from engine_worker.compiler.self_check.checks import self_checks
from engine_worker.config import EngineConfig
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.models.shard_model import split_model
from tests.support import engines, gpu_checks, tiny


def write_libraries(folder: Path, fields: dict[str, Any], quantization: Any, ranks: int, gpus: Sequence[Gpu]) -> None:
    """A compiled folder without weights."""
    (folder / "libraries").mkdir(parents=True)
    settings = {HF_CONFIG: tiny.CONFIG | fields, "tokenizer.json": tiny.byte_tokenizer()}
    for name, content in settings.items():
        tiny.write_json(folder / name, content)
    store, checksums = Libraries(EngineConfig().cache_root, None), {}
    for gpu in gpus:
        for shard in split_model(read_model_config(folder), 1, ranks, gpu.formats(quantization)):
            model = LibrarySpec.of_model(gpu, shard)
            for spec in (model, *(check.library(model) for check in self_checks(gpu, shard))):
                shutil.copy(store.find(spec), folder / spec.file)
                checksums[spec.file] = file_checksum(folder / spec.file)
    manifest = Manifest(
        format=FORMAT,
        release=version("shardserve"),
        build=build_digest(),
        quantization=quantization,
        tensor_parallel_shards=ranks,
        pipeline_parallel_stages=1,
        targets=[gpu.name for gpu in gpus],
        settings=list(settings),
        weights={},
        libraries=checksums,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2))


def cpu_logprobs(fields: dict[str, Any], quantization: str, prompt: list[int]) -> list[float]:
    with TemporaryDirectory() as folder:
        engine = gpu_checks.cpu_engine(tiny.write_checkpoint(Path(folder), **fields), quantization)
        choice = engines.generate_one(engine, prompt, max_tokens=1, prompt_logprobs=True)
    return [each["logprob"] for each in choice.prompt_logprobs]
