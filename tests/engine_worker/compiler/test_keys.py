"""Which edits to the source change a library's key, a weights file's key and the fingerprint."""

import hashlib
import runpy
import shutil
from pathlib import Path

import pytest

from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.compiler import code_digest as digests
from engine_worker.compiler.library import LibrarySpec
from engine_worker.compiler.targets import target_named
from engine_worker.compiler.weights import converted_weights
from engine_worker.config import EngineConfig
from engine_worker.executor.model_runner import sampling_digest
from tests.support import engines

NATIVE = Path(__file__).parents[3] / "native"


@pytest.fixture
def source(tmp_path):
    """A copy of the package, which the keys are taken from."""
    return shutil.copytree(digests.PACKAGE_ROOT, tmp_path / "engine_worker", ignore=shutil.ignore_patterns("*.pyc"))


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.fixture
def keys(source, tiny_model, tmp_path, monkeypatch):
    checkpoint = find_checkpoint(EngineConfig(model=str(tiny_model)))
    (cpu,), (gpu,) = (engines.shards(checkpoint.model, target=name) for name in ("avx2", "sm_90"))

    def after_a_restart():
        monkeypatch.setattr(digests, "SOURCES", digests.read_sources(source))
        return {
            "cpu": LibrarySpec.of_model(target_named("avx2"), cpu).key.digest,
            "gpu": LibrarySpec.of_model(target_named("sm_90"), gpu).key.digest,
            "weights": converted_weights(cpu.parameters, checkpoint.reader(), tmp_path).path,
            "sampling": sampling_digest(),
        }

    return after_a_restart


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("checkpoints/hub.py", "HUB_TIMEOUT_S = 5", "HUB_TIMEOUT_S = 6", set()),
        ("quantization/quantize.py", '"""Turns', '# A comment.\n\n"""Converts', set()),
        ("quantization/quantize.py", "/ 127", "/ 126", {"cpu", "gpu", "weights"}),
        ("kernels/cpu/matmul.py", "BAND = 96", "BAND = 48", {"cpu"}),
        ("kernels/cpu/processors.py", "attention_height=12", "attention_height=8", {"cpu"}),
        ("models/blocks/rope.py", "np.clip", "np.where", {"cpu", "gpu"}),
        ("models/architectures/llama.py", "input_layernorm", "first_norm", {"cpu", "gpu"}),
        ("compiler/passes.py", "transform.CanonicalizeBindings(),", "", {"cpu", "gpu"}),
        ("compiler/passes.py", "cc=linker", "cc=linker, options=['-s']", {"cpu", "gpu"}),
        ("sampling/logits_processor.py", "-= presence", "+= presence", {"sampling"}),
        ("sampling/gpu_layout.py", "SEGMENT = 4096", "SEGMENT = 2048", {"gpu", "sampling"}),
        ("kernels/gpu/matmul/tiles.py", "MOST_STAGES = 8", "MOST_STAGES = 4", {"gpu"}),
        ("generation_config.py", "MAX_TOP_LOGPROBS = 20", "MAX_TOP_LOGPROBS = 21", {"gpu", "sampling"}),
        ("checkpoints/safetensors_files.py", '"F32", ', "", {"weights"}),
        ("models/architectures/gemma3.py", "**0.5", "**0.6", set()),
    ],
)
def test_an_edit_changes_the_keys_that_depend_on_it(source, keys, file, old, new, changed):
    before = keys()
    edit(source / file, old, new)
    assert {name for name, key in keys().items() if key != before[name]} == changed


def test_code_that_moves_to_a_new_folder_is_still_covered(source, keys):
    (source / "elsewhere").mkdir()
    moved = (source / "kernels/cpu/vectors.py").rename(source / "elsewhere/vectors.py")
    for path in source.glob("kernels/cpu/**/*.py"):
        path.write_text(path.read_text().replace("kernels.cpu.vectors", "elsewhere.vectors"))
    before = keys()["cpu"]
    edit(moved, "def fma(", "def fused(")
    assert keys()["cpu"] != before


def test_a_running_process_keeps_the_keys_of_the_code_that_it_imported(source):
    def start_process():
        return runpy.run_path(source / "compiler/code_digest.py")["code_digest"]

    module = "engine_worker.quantization.quantize"
    running = start_process()
    before = start_process()(module)
    edit(source / "quantization/quantize.py", "/ 127", "/ 126")
    assert running(module) == before != start_process()(module)


def test_the_fingerprint_covers_the_native_sampler(tiny_model):
    digest = hashlib.sha256((NATIVE / "sampler.cc").read_bytes()).hexdigest()
    assert digest in engines.create(tiny_model).shard_fingerprint


def test_weights_are_shared_by_what_needs_the_same_bytes(tiny_model, tmp_path):
    def file(target="avx2", quantization="q8", **fields):
        (model,) = engines.shards(checkpoint.model.model_copy(update=fields), 1, 1, quantization, target)
        return converted_weights(model.parameters, checkpoint.reader(), tmp_path).path

    checkpoint = find_checkpoint(EngineConfig(model=str(tiny_model)))
    assert file() == file("arm-dotprod") == file(rms_norm_eps=0.1)
    assert len({file(), file("sm_90"), file(quantization="q4"), file(tie_word_embeddings=True)}) == 4
