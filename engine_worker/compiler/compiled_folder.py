"""Writes a compiled folder atomically."""

import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save

from engine_worker.checkpoints.manifest import FORMAT, MANIFEST, Manifest
from engine_worker.checkpoints.portable_weights import stored_form
from engine_worker.checkpoints.progress import ProgressLog
from engine_worker.checkpoints.reader import Reader, file_checksum
from engine_worker.checkpoints.settings_files import SETTINGS_FILES
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.compiler.library import Libraries, LibrarySpec, build_digest
from engine_worker.compiler.self_check.checks import self_checks
from engine_worker.compiler.targets import default_quantization
from engine_worker.compiler.weights import read_in_pieces
from engine_worker.config import EngineConfig
from engine_worker.constants import whole_groups
from engine_worker.errors import FixableError, loading
from engine_worker.kernels.lora_slots import LoraLimits
from engine_worker.kernels.parameters import Vector, WeightSlice
from engine_worker.kernels.target import CompileTarget
from engine_worker.models.shard_model import ShardModel, split_model
from engine_worker.quantization.formats import STORED, Formats
from engine_worker.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

FILE_BYTES = 2**27  # a file of weights ends with the tensor that takes it past this


def write_compiled_folder(config: EngineConfig, targets: Sequence[CompileTarget], output: Path) -> Manifest:
    with _new_folder(output) as folder:
        checkpoint = find_checkpoint(config)
        Tokenizer(checkpoint.folder)  # fail early: a folder without a working tokenizer could never serve
        checkpoint = checkpoint.as_stored(config.cache_root)
        model = checkpoint.model
        quantization = config.quantization or checkpoint.quantization or default_quantization(targets[0], model)

        with loading("library"):
            store = Libraries(config.cache_root, checkpoint.compiled)
            libraries = {}
            for target in targets:
                formats = target.formats(quantization, config.kv_cache_dtype)
                layout = config.pipeline_parallel_stages, config.tensor_parallel_shards
                shards = split_model(model, *layout, formats, LoraLimits.of(config))
                specs = [LibrarySpec.of_model(target, shard) for shard in shards]
                specs += [check.library(spec) for spec in specs for check in self_checks(target, spec.model)]
                for spec in specs:
                    libraries[spec.file] = _write(folder / spec.file, store.find(spec).read_bytes())
        with loading("weights"):
            (whole,) = split_model(model, 1, 1, targets[0].formats(quantization) if targets else Formats(quantization))
            weights = {}
            checkpoint.report_weights(reader := checkpoint.reader())
            for number, tensors in enumerate(_files_of_weights(whole, reader), 1):
                name = f"weights/{number:05}.safetensors"
                weights[name] = _write(folder / name, save(tensors))

        settings = [name for name in SETTINGS_FILES if (checkpoint.folder / name).exists()]
        for name in settings:
            _write(folder / name, (checkpoint.folder / name).read_bytes())
        manifest = Manifest(
            format=FORMAT if quantization in ("q4", STORED) else 1,  # the earliest that can hold it
            release=version("shardserve"),
            build=build_digest(),
            quantization=quantization,
            kv_cache_dtype=config.kv_cache_dtype,
            tensor_parallel_shards=config.tensor_parallel_shards,
            pipeline_parallel_stages=config.pipeline_parallel_stages,
            targets=[target.name for target in targets],
            settings=settings,
            weights=weights,
            libraries=libraries,
        )
        _write(folder / MANIFEST, f"{manifest.model_dump_json(indent=2)}\n".encode())
    return manifest


@contextmanager
def _new_folder(output: Path) -> Iterator[Path]:
    """Yields a temporary folder beside `output`, then renames it. A rename never replaces a non-empty folder."""
    output = output.expanduser().resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        remedy = "name a new one; nothing is ever overwritten"
        raise FixableError(f"{output} exists, and is not an empty folder", remedy)
    if output == Path.cwd() or output.is_mount():
        raise FixableError(f"{output} is the current folder or a mount point", "name a new folder inside it")
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{output.name}-partial-", dir=output.parent) as scratch:
        folder = Path(scratch, "folder")  # with the usual permissions, which a temporary folder does not have
        folder.mkdir()
        yield folder
        if output.exists():
            shutil.copymode(output, folder)
        folder.rename(output)


def _write(path: Path, content: bytes) -> str:
    """Writes and syncs a file, and returns its checksum."""
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file)
    return file_checksum(path)


def _files_of_weights(model: ShardModel, reader: Reader) -> Iterator[dict[str, np.ndarray]]:
    progress = ProgressLog(f"Writing the weights in {model.formats.quantization}")
    logger.info("%s", progress.activity)
    done = 0
    tensors: dict[str, np.ndarray] = {}
    for name, tensor in _stored_tensors(model, reader):
        if sum(each.nbytes for each in tensors.values()) > FILE_BYTES:
            yield tensors
            tensors = {}
        tensors[name] = tensor
        done = done + tensor.nbytes
        progress.report(done, model.weight_bytes)
    yield tensors


def _stored_tensors(model: ShardModel, reader: Reader) -> Iterator[tuple[str, np.ndarray]]:
    """Every tensor that the model reads, unsharded and in the form that a compiled folder stores."""
    vectors, matrices = {}, {}
    for parameter in model.parameters:
        if isinstance(parameter, Vector):
            vectors.update({each.name: each.size for each in parameter.slices})
        else:
            # Weights that are to be rotated stay floats, or they would be rounded twice.
            kind = "float32" if parameter.is_rotated else parameter.format.type
            matrices.update({each.name: (each.shape, kind) for each in parameter.slices})
    yield from ((name, reader.read_vector(name, size, range(size))) for name, size in vectors.items())
    for name, (shape, kind) in matrices.items():
        pieces = defaultdict(list)
        for values in read_in_pieces(reader, WeightSlice.of_columns(name, shape, range(whole_groups(shape[1])))):
            for stored_name, piece in stored_form(name, values, kind):
                pieces[stored_name].append(piece)
        yield from ((stored_name, np.concatenate(parts)) for stored_name, parts in pieces.items())
