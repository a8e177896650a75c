"""Checkpoints that other tools quantized, against those tools' own dequantized weights."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.compiler.weights import converted_weights
from engine_worker.config import EngineConfig
from engine_worker.errors import LoadError
from engine_worker.kernels.parameters import Matrix
from engine_worker.models.architectures.llama import Llama
from engine_worker.quantization.code_types import E2M1, INT4, INT4_OFFSET, INT8
from engine_worker.quantization.quantize import as_floats
from tests import cudasim
from tests.support import engines, gpu_checks, quantized, tiny
from tests.support.families import FAMILIES
from tests.support.held import as_held, relative_error
from tests.support.sizes import cases

CASES = quantized.cases()
PROMPT = tiny.random_tokens(quantized.PROMPT_LENGTH)
HELD_AS = dict.fromkeys(CASES, INT8) | {"gptq": INT4, "w4a16": INT4, "mxfp4": E2M1}
HELD_AS |= {"awq": INT4_OFFSET, "w4a16-asymmetric": INT4_OFFSET}
ROUNDED_AGAIN = ("fp8-block", "fp8-channel", "fp8-tensor", "gptq-act-order")


def write(folder, name, **changes):
    return quantized.write_checkpoint(folder, name, CASES[name]["quantization_config"] | changes)


def find(folder):
    return find_checkpoint(EngineConfig(model=str(folder)))


def slices(checkpoint, ranks=1, target="avx2"):
    """Each slice of a matrix that the tool has quantized, and the type that holds it."""
    part = ".experts." if checkpoint.model.model_type == "gpt_oss" else "_proj"
    for model in engines.shards(checkpoint.model, 1, ranks, checkpoint.quantization, target):
        for matrix in (each for each in model.parameters if isinstance(each, Matrix)):
            yield from ((each, matrix.format.type) for each in matrix.slices if part in each.name)


def read(reader, part):
    return reader.read(part.name, part.shape, part.rows, part.columns)


def whole_matrices(checkpoint):
    reader = checkpoint.reader()
    return {each.name: as_floats(read(reader, each)) for each, _ in slices(checkpoint)}


@pytest.mark.parametrize("name", CASES)
def test_every_rank_holds_the_tools_own_weights(name, tmp_path, caplog):
    checkpoint = find(write(tmp_path, name))
    reader, whole = checkpoint.reader(), whole_matrices(checkpoint)
    assert quantized.digest(whole) == CASES[name]["digest"]
    for part, kind in slices(checkpoint, ranks=2):
        expected, values = whole[part.name][np.ix_(part.rows, part.columns)], read(reader, part)
        np.testing.assert_array_equal(as_floats(values), expected)
        # That checkpoint has one v_proj as floats, which shares a matrix with the queries and keys.
        is_mixed = name == "w4a16" and re.search(r"1\.self_attn\.[qkv]", part.name)
        assert kind == (INT8 if is_mixed else HELD_AS[name])
        is_exact = name not in ROUNDED_AGAIN and not (is_mixed and "v_proj" in part.name)
        assert relative_error(as_held(values, kind), expected) <= (0 if is_exact else 0.007)
    (model,) = engines.shards(checkpoint.model)
    assert reader.unused(each.name for parameter in model.parameters for each in parameter.slices) == []
    assert not caplog.records


@pytest.mark.parametrize("name", ["awq", "fp8-block", "gptq-act-order", "w4a16-asymmetric", "w8a8", "mxfp4"])
def test_any_rectangle_can_be_read(name, tmp_path):
    checkpoint = find(write(tmp_path, name))
    tensor, whole = next(item for item in whole_matrices(checkpoint).items() if "down_proj" in item[0])
    columns = range(32, 96) if name == "mxfp4" else range(5, 75)
    values = checkpoint.reader().read(tensor, whole.shape, range(3, 45), columns)
    np.testing.assert_array_equal(as_floats(values), whole[3:45, columns])


@pytest.mark.parametrize(
    ("name", "layout"), cases([(name, (2, 2)) for name in CASES] + [("awq", (1, 1))], ("awq", (1, 1)))
)
def test_answers_agree_with_transformers_and_do_not_depend_on_the_batch(name, layout, tmp_path):
    with engines.group(write(tmp_path, name), *layout) as make_engine:
        engine = make_engine()
        assert engine.config.quantization == "stored"
        alone = engines.generate_one(engine, PROMPT, top_logprobs=20)
        crowd = (engines.request(PROMPT[:length], top_logprobs=20) for length in (len(PROMPT), 9, 33))
        assert engines.generate(make_engine(prefill_chunk_size=7), *crowd)[0] == [alone]
        case, errors = CASES[name], []
        for known, expected in enumerate(case["top_logprobs"]):
            prompt = PROMPT + case["tokens"][:known]
            (ours,) = engines.generate_one(make_engine(), prompt, max_tokens=1, top_logprobs=20).logprobs
            errors += [abs(dict(ours["top_logprobs"])[token] - value) for token, value in expected]
    assert np.mean(errors) < 0.15  # activations are rounded to eight bits, as under q8


@pytest.mark.large
@pytest.mark.parametrize("name", CASES)
def test_widened_to_float32_it_gives_the_logprobs_of_transformers(name, tmp_path):
    engine = engines.create(write(tmp_path, name), quantization="q0f32")
    engines.assert_matches_reference(engine, CASES[name] | {"prompt": PROMPT})


@pytest.mark.large
@pytest.mark.cudasim
@pytest.mark.parametrize(("name", "ranks"), [("awq", 2), ("w4a16", 1), ("fp8-block", 1), ("mxfp4", 2)])
def test_on_a_gpu(name, ranks, tmp_path):
    with engines.group(write(tmp_path, name), 1, ranks, cudasim.open_device, mode="local") as make_engine:
        alone = engines.generate_one(make_engine(), PROMPT, max_tokens=2, top_logprobs=20)
        crowd = (engines.request(PROMPT[:length], max_tokens=2, top_logprobs=20) for length in (len(PROMPT), 9))
        assert engines.generate(make_engine(prefill_chunk_size=17), *crowd)[0] == [alone]
    ours = dict(alone.logprobs[0]["top_logprobs"])
    errors = [abs(ours[token] - value) for token, value in CASES[name]["top_logprobs"][0]]
    assert np.mean(errors) < gpu_checks.TOLERANCES["q4"]


def test_a_gpu_keeps_unquantized_matrices_in_the_type_that_codes_are_widened_to(tmp_path):
    assert {kind for _, kind in slices(find(write(tmp_path, "w4a16")), target="sm_90")} == {INT4, "bfloat16"}


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "w8a8", "mxfp4"])
def test_a_compiled_folder_keeps_the_same_bits(name, tmp_path):
    original = write(tmp_path / "original", name)
    assert write_compiled_folder(EngineConfig(model=str(original)), [], tmp_path / "compiled").format == 2
    checkpoints = [find(original), find(tmp_path / "compiled")]
    assert checkpoints[0].model == checkpoints[1].model and checkpoints[1].quantization == "stored"
    for model in engines.shards(checkpoints[0].model, 2, 2, "stored", "sm_90"):
        assert len({converted_weights(model.parameters, each.reader(), tmp_path).checksum for each in checkpoints}) == 1


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3", "qwen3_5_moe"])
def test_experts_other_names_and_blocks_that_do_not_divide(name, tmp_path):
    """The blocks are DeepSeek's. Scaling by powers of two is exact, so a plain checkpoint has the same weights."""

    def is_linear(tensor, values):
        return values.ndim == 2 and re.search(r"layers\.\d.*(proj\w*|w\d)\.weight", tensor)

    def round_to_fp8(weights):
        for tensor in [tensor for tensor, values in weights.items() if is_linear(tensor, values)]:
            weights[tensor] = (weights[tensor] * 64).astype("float8_e4m3fn").astype(np.float32) / 64

    def store_as_fp8(weights):
        round_to_fp8(weights)
        for tensor, values in [each for each in weights.items() if is_linear(*each)]:
            scales = 2.0 ** -np.random.default_rng(0).integers(6, 9, [-(-size // 128) for size in values.shape])
            spread = scales.repeat(128, 0).repeat(128, 1)[: len(values), : values.shape[1]]
            weights[tensor], weights[f"{tensor}_scale_inv"] = (
                (values / spread).astype("float8_e4m3fn"),
                scales.astype("f4"),
            )

    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    plain = find(replace(FAMILIES[name], edit_weights=round_to_fp8).write(tmp_path / "plain"))
    fp8 = find(replace(FAMILIES[name], edit_weights=store_as_fp8).write(tmp_path / "fp8", quantization_config=config))
    for model in engines.shards(fp8.model, 1, 2, "stored"):
        assert (
            len({converted_weights(model.parameters, each.reader(), tmp_path).checksum for each in (plain, fp8)}) == 1
        )


def test_gptqs_second_format_has_its_zeros_as_they_are(tmp_path):
    folder = write(tmp_path / "second", "gptq-act-order", checkpoint_format="gptq_v2")
    tensors = load_file(folder / "layers.safetensors")
    tensors |= {name: words + np.int32(0x11111111) for name, words in tensors.items() if name.endswith("qzeros")}
    save_file(tensors, folder / "layers.safetensors")
    assert quantized.digest(whole_matrices(find(folder))) == CASES["gptq-act-order"]["digest"]


def test_weights_are_converted_again_when_the_config_reads_them_otherwise(tmp_path):
    checkpoint = find(folder := write(tmp_path / "model", "gptq"))
    (model,) = engines.shards(checkpoint.model)
    before = converted_weights(model.parameters, checkpoint.reader(), tmp_path).checksum
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    tiny.write_json(folder / "config.json", config)
    assert converted_weights(model.parameters, find(folder).reader(), tmp_path).checksum != before


@pytest.mark.parametrize(
    ("name", "changes", "wider"),
    [
        ("awq", {"modules_to_not_convert": ["gate", "visual"]}, ""),
        ("awq", {"modules_to_not_convert": ["model.language_model.layers.1.mlp"]}, r"1\.mlp"),
        ("gptq", {"dynamic": {r"-:.*\.0\.mlp\..*": {}, "+:.*o_proj": {"bits": 8}}}, r"0\.mlp|o_proj"),
        ("gptq", {"modules_in_block_to_quantize": [["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]]}, "attn"),
        ("w4a16-asymmetric", {"ignore": ["language_model.model.layers.1.mlp.down_proj", "re:.*gate$"]}, "1.mlp.down"),
    ],
)
def test_layers_that_the_config_leaves_out_keep_eight_bits(name, changes, wider, tmp_path):
    for part, kind in slices(find(write(tmp_path, name, **changes))):
        assert kind == (INT8 if wider and re.search(wider, part.name) else HELD_AS[name])


def test_a_layer_that_is_wider_than_the_config_says_is_reported(tmp_path, caplog):
    whole_matrices(find(write(tmp_path, "w4a16", ignore=[])))
    assert "model.layers.1.self_attn.v_proj.weight is int4, but it is stored otherwise" in caplog.text


def test_a_large_model_is_about_its_own_size(tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    stored = find(write(tmp_path, "awq")).model.stored_types
    model = Llama(model_type="llama", vocab_size=128256, num_hidden_layers=32, stored_types=stored, **shape)
    file_bytes = 32 * 4096 * (10240 + 3 * 14336) * (4 + 20 / 128) / 8 + 2 * 2 * 128256 * 4096
    for target in ("avx2", "sm_90"):
        assert 0.9 < engines.shards(model, quantization="stored", target=target)[0].weight_bytes / file_bytes < 1.15


NVFP4 = {"group_0": {"targets": ["Linear"], "format": "nvfp4-pack-quantized", "weights": {"num_bits": 4}}}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "with 'bitsandbytes', which is not supported"),
        ("awq", {"version": "GEMV"}, "awq is not supported: version.*gemv"),
        ("gptq", {"bits": 3}, "gptq is not supported: bits.*3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format.*marlin"),
        ("w4a16", {"config_groups": NVFP4}, "nvfp4-pack-quantized"),
        ("w4a16", {"transform_config": {"config_groups": {"v": {}}}}, "rotations"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("w4a16", {"ignore": ["re:(("]}, "bad pattern"),
    ],
)
def test_other_kinds_are_refused_by_name_from_the_config(name, changes, named, tmp_path):
    with pytest.raises(LoadError, match=named):
        find(write(tmp_path, name, **changes))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("awq", {"group_size": 128}, "down_proj has 3 scales along 192 weights"),
        ("awq", {"quant_method": "gptq"}, r"q_proj.qweight has the shape \[64, 8\]"),
        ("w8a8", {"quant_method": "fp8"}, "weight has the type int8"),
        ("awq", {"quant_method": "fp8"}, "no tensor model.layers.0.self_attn.q_proj.weight"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_named(name, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        whole_matrices(find(write(tmp_path, name, **changes)))


def test_missing_zero_points_are_not_taken_for_symmetric_ones(tmp_path):
    tensors = load_file(path := write(tmp_path, "w4a16-asymmetric") / "layers.safetensors")
    save_file({name: values for name, values in tensors.items() if "zero_point" not in name}, path)
    with pytest.raises(ValueError, match=r"no tensor .*q_proj\.weight_zero_point"):
        whole_matrices(find(tmp_path))
