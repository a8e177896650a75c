import base64
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi

from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.compiler import cubins
from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.compiler.targets import target_named
from engine_worker.compiler.weights import converted_weights
from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.devices.cpu import CpuDevice
from engine_worker.errors import LoadError
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.kernels.cpu.processors import usable_processors
from engine_worker.quantization.formats import WEIGHT_TYPES
from engine_worker.quantization.quantize import as_floats
from tests.support import engines, mlc, tiny, tiny_vision

FORMAT_1 = Path(__file__).parents[2] / "reference" / "compiled-format-1"
FASTEST, *_, SLOWEST = CpuDevice(1).targets * 2


def compile_folder(model, output, targets=(FASTEST,), **settings):
    write_compiled_folder(EngineConfig(model=str(model), **settings), list(targets), output)
    return output


def answer(model, **settings):
    return engines.generate_one(engines.create(model, **settings), [1, 2, 3], top_logprobs=3)


def edit_manifest(folder, **changes):
    tiny.write_json(folder / "shardserve.json", json.loads((folder / "shardserve.json").read_text()) | changes)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return compile_folder(tiny_model, tmp_path / "new" / "compiled model")


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """Call it to lose the compiler and the cache."""

    def strip():
        monkeypatch.setenv("PATH", "")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty cache"))

    return strip


@pytest.fixture
def without_libraries(monkeypatch):
    monkeypatch.setattr("engine_worker.compiler.library.Libraries.find", lambda self, spec: Path(__file__))


def test_a_moved_folder_gives_the_same_bits_without_a_compiler(tiny_model, folder, tmp_path, bare_machine):
    expected = answer(tiny_model)
    bare_machine()
    moved = folder.rename(tmp_path / "moved")
    assert answer(moved) == answer(tiny_model, model_lib=str(moved)) == expected
    assert {path.stat().st_mode for path in moved.rglob("*.*")} == {(tiny_model / "config.json").stat().st_mode}


@pytest.mark.parametrize("source", [*WEIGHT_TYPES, "q4f32_1"])
def test_stored_weights_convert_to_what_the_original_would(
    tiny_model, tmp_path, source, without_libraries, monkeypatch
):
    monkeypatch.setattr("engine_worker.compiler.compiled_folder.FILE_BYTES", 100_000)
    monkeypatch.setattr("engine_worker.compiler.weights.WEIGHTS_AT_ONCE", 64 * 96)
    is_ours = source in WEIGHT_TYPES
    original = tiny_model if is_ours else mlc.write_folder(tmp_path / "mlc", source)
    compile_folder(original, tmp_path / "once", quantization=source if is_ours else None)
    compile_folder(tmp_path / "once", tmp_path / "twice")
    checkpoints = [find_checkpoint(EngineConfig(model=str(each))) for each in (original, tmp_path / "twice")]
    config, quantization = checkpoints[1].model, checkpoints[1].quantization
    assert quantization == (source if is_ours else "q4") and len(checkpoints[1].reader().files) > 1
    for model in engines.shards(config, 2, 3, quantization):
        assert len({converted_weights(model.parameters, each.reader(), tmp_path).checksum for each in checkpoints}) == 1


@pytest.mark.parametrize(("name", "quantization"), [("idefics3", "q4"), ("llava", "q0f16"), ("llava-siglip", "q8")])
def test_a_vision_encoder_is_stored_too(name, quantization, tmp_path, without_libraries):
    original = tiny_vision.write_checkpoint(tmp_path / "original", name)
    compile_folder(original, tmp_path / "once", quantization=quantization)
    compile_folder(tmp_path / "once", tmp_path / "twice")
    checkpoints = [find_checkpoint(EngineConfig(model=str(each))) for each in (original, tmp_path / "twice")]
    assert checkpoints[0].model == checkpoints[1].model
    for model in engines.shards(checkpoints[0].model, 1, 2, quantization):
        assert len({converted_weights(model.parameters, each.reader(), tmp_path).checksum for each in checkpoints}) == 1


def test_eight_bits_asked_for_as_four_are_rounded_rather_than_truncated(folder, tmp_path, without_libraries):
    smaller = find_checkpoint(EngineConfig(model=str(compile_folder(folder, tmp_path / "q4", quantization="q4"))))
    original = tiny.random_weights(tiny.CONFIG)[name := "model.layers.0.mlp.up_proj.weight"]
    stored = smaller.reader().read(name, (160, 96), range(160), range(96))
    assert smaller.compiled.manifest.format == 2  # a release that knows only format 1 would ignore the fifth bits
    assert stored.type.bits == 4 and np.abs(as_floats(stored) - original).max() < np.abs(original).max() / 7


def test_the_layout_is_the_folders_unless_one_is_given(tiny_model, tmp_path, without_libraries):
    folder = str(compile_folder(tiny_model, tmp_path / "split", tensor_parallel_shards=2, pipeline_parallel_stages=3))
    assert ServeSettings(model=folder).pinned().shards == 6
    assert ServeSettings(model=str(tiny_model), model_lib=folder).pinned().shards == 6
    assert ServeSettings(model=folder, tensor_parallel_shards=1).pinned().shards == 3


def test_a_slower_kind_of_processor_is_used_rather_than_a_compiler(tiny_model, tmp_path, without_libraries):
    def chosen(*targets):
        config = EngineConfig(model=str(compile_folder(tiny_model, tmp_path / str(len(targets)), targets)))
        return ModelRunner(config, ShardCoord(), CpuDevice(1)).library.name

    assert (chosen(SLOWEST), chosen(SLOWEST, FASTEST)) == (f"{SLOWEST.name}-q8", f"{FASTEST.name}-q8")


def test_another_builds_libraries_are_recompiled_or_refused(tiny_model, tmp_path, bare_machine, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("engine_worker.compiler.code_digest.SOURCES", {})
        earlier.setattr("engine_worker.compiler.library.Libraries.find", lambda self, spec: Path(__file__))
        folder = compile_folder(tiny_model, tmp_path / "old")
    assert answer(folder) == answer(tiny_model)
    bare_machine()
    with pytest.raises(LoadError, match=r"library stage.*another build.*install g\+\+.*`shardserve compile --t"):
        answer(folder)


def test_without_a_compiler_another_format_is_refused_with_what_the_folder_has(folder, bare_machine):
    bare_machine()
    with pytest.raises(LoadError, match=f"compiled for q8 on {FASTEST.name} with 1 stage"):
        answer(folder, quantization="q0f16")


@pytest.mark.nvcc
def test_a_gpus_libraries_hold_its_machine_code(tiny_model, tmp_path, monkeypatch):
    def noting(source, arch, compile_to_cubin=cubins.compile_to_cubin):
        assert arch == "sm_90"
        made.append(compile_to_cubin(source, arch))
        return made[-1]

    made = []
    monkeypatch.setattr(cubins, "compile_to_cubin", noting)
    folder = compile_folder(tiny_model, tmp_path / "gpu", [target_named("sm_90")], cache_dir=tmp_path)
    assert json.loads((folder / "shardserve.json").read_text())["quantization"] == "q0f32"
    libraries = [path.read_bytes() for path in folder.glob("libraries/sm_90-q0f32-*.so")]
    assert len(libraries) == len(made) > 1
    assert not any(b"__global__" in library for library in libraries)
    for cubin in made:
        # TVM has decoded it already where there is a driver.
        assert any(cubin in library or base64.b64encode(cubin) in library for library in libraries)
        with cubins.cuda_as_cubins():
            assert tvm_ffi.get_global_func("tvm_callback_cuda_compile")(base64.b64encode(cubin).decode()) == cubin


SERVE_AND_LIST_IMPORTS = """
import sys
from pathlib import Path
import deployments.cluster.shard
from engine_worker.data import Request, TokenData
from engine_worker.engine import Engine
from engine_worker.generation_config import GenerationConfig
engine = Engine.create(sys.argv[1], "cpu", print).engine
engine.add_request(Request("id", [TokenData([1, 2])], GenerationConfig(max_tokens=3, ignore_eos=True)))
while not engine.empty():
    engine.step()
assert engine.metrics()["decode_tokens_sum"] == 2
assert "tvm" not in sys.modules and "libtvm_compiler" not in Path("/proc/self/maps").read_text()
"""


def test_serving_a_compiled_folder_does_not_import_the_compiler(tiny_model, tmp_path):
    folder = compile_folder(tiny_model, tmp_path / "compiled", usable_processors()[:1])
    config = json.dumps({"model": str(folder), "cache_dir": str(tmp_path / "empty cache")})
    subprocess.run([sys.executable, "-c", SERVE_AND_LIST_IMPORTS, config], check=True)


def append_a_byte(pattern):
    def damage(folder):
        with next(folder.glob(pattern)).open("ab") as file:
            file.write(b"\0")

    return damage


@pytest.mark.parametrize(
    ("damage", "stage", "cause"),
    [
        (lambda f: edit_manifest(f, format=3, weights=7), "model discovery", "format 3.*upgrade shardserve"),
        (lambda f: edit_manifest(f, weights=7), "model discovery", "shardserve.json: weights"),
        (lambda f: (f / "tokenizer_config.json").unlink(), "model discovery", "lost tokenizer_config.json"),
        (append_a_byte("libraries/*"), "library", r"\.so is missing or damaged"),
        (lambda f: shutil.rmtree(f / "libraries"), "library", r"\.so is missing or damaged"),
        (append_a_byte("weights/*"), "weights", "00001.safetensors is missing or damaged"),
        (lambda f: shutil.rmtree(f / "weights"), "weights", "no weights/00001.safetensors"),
    ],
)
def test_a_broken_folder_names_the_stage_and_the_cause(folder, damage, stage, cause):
    damage(folder)
    with pytest.raises(LoadError, match=cause) as raised:
        engines.create(folder)
    assert raised.value.stage == stage


def test_a_foreign_model_lib_is_refused_with_what_to_do(tiny_model, folder, tmp_path):
    (tmp_path / "Llama-q4f16_1-cuda.so").write_bytes(b"\x7fELF")
    for model, model_lib, cause in [
        (tiny_model, tmp_path / "Llama-q4f16_1-cuda.so", "MLC-LLM's libraries cannot be used"),
        (tiny_model, tmp_path / "absent", "does not exist"),
        (
            tiny.write_checkpoint(tmp_path / "other", hidden_size=64),
            folder,
            "another model, with hidden_size 96, not 64",
        ),
    ]:
        with pytest.raises(LoadError, match=f"library stage.*{re.escape(cause)}.*leave model_lib out"):
            engines.create(model, model_lib=str(model_lib))


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tiny_model, folder, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    broken = tiny.write_checkpoint(tmp_path / "broken", lambda weights: weights.pop("lm_head.weight"))
    (tmp_path / "empty").mkdir()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for output in (notes, folder, tmp_path):
        with pytest.raises(ValueError, match="not an empty folder"):
            compile_folder(tiny_model, output)
    with pytest.raises(LoadError, match="no tensor lm_head"):
        compile_folder(broken, tmp_path / "empty")
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before
    assert (compile_folder(tiny_model, tmp_path / "empty") / "shardserve.json").exists()


def test_a_folder_of_format_1_opens_whole(tmp_path, monkeypatch):
    """That folder is never written again: it stands for those that people have. Only its library was taken out.

    Its source had weights that q4 holds exactly, and the expected values are those of Transformers on that source.
    """
    checkpoint = find_checkpoint(EngineConfig(model=str(FORMAT_1)))
    assert (checkpoint.quantization, checkpoint.default_generation.stop_token_ids) == ("q4", (257,))
    expected = json.loads(FORMAT_1.with_suffix(".json").read_text())
    engines.assert_matches_reference(engines.create(FORMAT_1, quantization="q0f32"), expected)

    monkeypatch.setattr("engine_worker.quantization.quantize.as_floats", lambda _: pytest.fail("rounded again"))
    (model,) = engines.shards(checkpoint.model, quantization="q4")
    converted_weights(model.parameters, checkpoint.reader(), tmp_path)
