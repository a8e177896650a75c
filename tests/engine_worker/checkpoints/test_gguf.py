"""GGUF files, against the checkpoints that llama.cpp converted them from and the gguf package's dequantized weights."""

import json
import re
import shutil
from dataclasses import fields, is_dataclass
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
from gguf import GGMLQuantizationType as Type

from deployments.frontend.chat_template import ChatTemplate
from engine_worker.checkpoints.gguf.blocks import TYPES, read_rows
from engine_worker.checkpoints.gguf.files import choose_gguf
from engine_worker.checkpoints.gguf.header import Header, Tensor
from engine_worker.checkpoints.gguf.tokenizer import Vocabulary
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.errors import FixableError, LoadError
from engine_worker.kernels.parameters import Matrix
from engine_worker.models.blocks.block import Block, Scope
from engine_worker.quantization.code_types import CODE_TYPES
from engine_worker.quantization.quantize import as_floats
from engine_worker.text.tokenizer import Tokenizer
from tests import cudasim
from tests.support import engines, gpu_checks, reference, tiny
from tests.support.buckets import S3, serving_store
from tests.support.gguf_files import KEPT, SOURCES, rewrite, write_mixed, write_source
from tests.support.held import as_held, relative_error
from tests.support.hub import COMMIT, serving_hub
from tests.support.sizes import cases

LLAMA = KEPT / "llama.gguf"
FORMAT_2 = KEPT.parent / "compiled-format-2"
# The most that holding a type may change its weights. The others are held exactly.
ERRORS = {"Q2_K": 0.08, "Q3_K": 0.05} | dict.fromkeys(["Q6_K", "IQ4_NL", "IQ4_XS"], 0.007)
ERRORS |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], 0.0005)  # from a scale or an offset in float16


def find(model):
    return find_checkpoint(EngineConfig(model=str(model)))


def all_weights(checkpoint, ranks=1):
    reader, found = checkpoint.reader(), []
    for parameter in (each for model in engines.shards(checkpoint.model, 1, ranks) for each in model.parameters):
        for part in parameter.slices:
            where = (
                (part.shape, part.rows, part.columns) if isinstance(parameter, Matrix) else ((part.size,), part.items)
            )
            found.append(as_floats(reader.read(part.name, *where)).ravel())
    return np.concatenate(found)


def flattened(value):
    """Every plain value that describes what a block computes."""
    if isinstance(value, Block):
        value = list(vars(value).values())
    elif isinstance(value, range):
        value = [value.start, value.stop]
    elif is_dataclass(value):
        value = [] if isinstance(value, Scope) else [getattr(value, each.name) for each in fields(value)]
    return [leaf for each in value for leaf in flattened(each)] if isinstance(value, list | tuple) else [value]


@pytest.mark.parametrize("name", SOURCES)
def test_it_is_the_model_that_was_converted(name, tmp_path):
    original, converted = find(write_source(tmp_path, name)), find(KEPT / f"{name}.gguf")
    np.testing.assert_array_equal(all_weights(converted, ranks=1), all_weights(original, ranks=1))
    # With more layers, so that each kind of layer is among them.
    deeper = (each.model.model_copy(update={"num_hidden_layers": 6}) for each in (original, converted))
    expected, found = (flattened(engines.shards(each)[0].blocks) for each in deeper)
    assert found == [pytest.approx(each, rel=1e-5) if isinstance(each, float) else each for each in expected]
    assert converted.model.max_position_embeddings == original.model.max_position_embeddings
    assert (converted.quantization, converted.model.dtype) == (None, "float16")
    (model,) = engines.shards(converted.model)
    assert converted.reader().unused(each.name for parameter in model.parameters for each in parameter.slices) == []


@pytest.mark.parametrize("name", [name for name, kind in TYPES.items() if kind.held_as])
def test_each_type_of_block(name, tmp_path):
    """The package cannot write the K types, but any bytes are a block once its float16s are in range."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[Type[name]]
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (9, 768 // size, block_bytes), np.uint8)
    if name == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 16 + 112
    else:
        first = {"Q2_K": -4, "Q3_K": -2, "Q6_K": -2}.get(name, 0) % block_bytes
        halves = blocks[..., first : first + 4].view(np.float16)
        halves[:] = random.uniform(0.001, 0.002, halves.shape) * [1, 4][: halves.shape[-1]]
        halves[2, 0, 0] = 0  # a block of nothing but its minimums
    (tmp_path / "blocks").write_bytes(b"head" + blocks.tobytes())
    tensor = Tensor(name=name, file=tmp_path / "blocks", offset=4, type=name, shape=(9, 768))
    expected = gguf.dequantize(blocks.reshape(9, -1), Type[name])
    for rows, columns in [(np.arange(9), slice(0, 768)), (np.array([7, 2]), slice(224, 544)), ([1], slice(5, 300))]:
        assert relative_error(as_floats(read_rows(tensor, rows, columns)), expected[rows, columns]) < 1e-6
    held = as_held(read_rows(tensor, np.arange(9), slice(0, 768)), TYPES[name].held_as)
    assert relative_error(held, expected) <= ERRORS.get(name, 0)


def test_bfloat16_is_read_exactly(tmp_path):
    def narrow(tensors):
        values = tensors["output.weight"][0].astype("bfloat16")
        tensors["output.weight"], found[:] = (values.view(np.uint8), Type.BF16), [values]

    found = []
    checkpoint = find(rewrite(LLAMA, tmp_path / "model.gguf", edit_tensors=narrow))
    head = checkpoint.reader().read("lm_head.weight", (260, 64), range(260), range(64))
    assert np.array_equal(head, found[0]) and checkpoint.model.dtype == "bfloat16"


def assert_agrees_with_its_floats(tmp_path, tolerance, *layout):
    prompt, options = tiny.random_tokens(40), {"max_tokens": 2, "top_logprobs": 20}
    with engines.group(write_mixed(tmp_path / "mixed.gguf"), *layout, mode="local") as make_engine:
        ours = engines.generate_one(make_engine(), prompt, **options)
        assert engines.generate_one(make_engine(prefill_chunk_size=17), prompt, **options) == ours
    floats = engines.create(write_mixed(tmp_path / "floats.gguf", as_floats=True), quantization="q0f32")
    expected = engines.generate_one(floats, prompt, **options).logprobs[0]["top_logprobs"][:5]
    assert (
        np.mean([abs(dict(ours.logprobs[0]["top_logprobs"])[token] - value) for token, value in expected]) < tolerance
    )


@pytest.mark.parametrize("ranks", cases([1, 2], 1))
def test_a_file_of_every_type_of_code(ranks, tmp_path):
    assert_agrees_with_its_floats(tmp_path, 0.15, 1, ranks)


@pytest.mark.large
@pytest.mark.cudasim
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_file_of_every_type_of_code_on_a_gpu(ranks, tmp_path):
    assert_agrees_with_its_floats(tmp_path, gpu_checks.TOLERANCES["q4"], 1, ranks, cudasim.open_device)


def test_a_folder_of_format_2_opens_whole(tmp_path):
    """That folder is never written again. It was compiled from this file, for no target."""
    kept, source = find(FORMAT_2), find(write_mixed(tmp_path / "mixed.gguf"))
    (model,) = engines.shards(kept.model, quantization=kept.quantization)
    assert {each.format.type for each in model.parameters if isinstance(each, Matrix)} == set(CODE_TYPES)
    assert kept.model == source.model and relative_error(all_weights(kept, 2), all_weights(source, 2)) < ERRORS["Q4_1"]


def test_a_split_file_opens_by_any_part_or_by_its_folder(tmp_path):
    rewrite(LLAMA, tmp_path / "tiny.gguf", split_max_tensors=6)
    first, second, third = sorted(tmp_path.iterdir())
    for name in (first, third, tmp_path):
        np.testing.assert_array_equal(all_weights(find(name)), all_weights(find(LLAMA)))
    second.unlink()
    with pytest.raises(LoadError, match=f"has no {second.name}"):
        find(first)
    with pytest.raises(LoadError, match="is one of 3 parts"):
        find(first.rename(tmp_path / "renamed.gguf"))


def test_a_replaced_file_is_read_anew(tmp_path):
    assert find(shutil.copy(LLAMA, tmp_path / "model.gguf")).model.model_type == "llama"
    assert find(shutil.copy(KEPT / "qwen3.gguf", tmp_path / "model.gguf")).model.model_type == "qwen3"


def test_a_file_with_another_ending_does_not_stand_for_its_neighbour(tmp_path):
    shutil.copy(LLAMA, tmp_path / "model.gguf")
    with pytest.raises(LoadError, match=r"model\.gguf\.1 would not be read"):
        find(shutil.copy(KEPT / "qwen3.gguf", tmp_path / "model.gguf.1"))


def test_the_hub_gives_only_the_file_for_a_tag(tmp_path, monkeypatch):
    (repository := tmp_path / "repository" / "Q8_0").mkdir(parents=True)
    rewrite(LLAMA, repository / "tiny-Q8_0.gguf", split_max_tensors=9)
    shutil.copy(KEPT / "qwen3.gguf", repository.parent / "tiny-Q4_K_M.gguf")
    tiny.write_json(repository.parent / "config.json", tiny.CONFIG)
    with serving_hub(repository.parent, tmp_path, monkeypatch) as hub:
        pinned = find("owner/tiny:q8_0").pinned
        assert pinned == {"model": "HF://owner/tiny:Q8_0/tiny-Q8_0-00001-of-00002.gguf", "revision": COMMIT}
        assert not any("Q4_K_M" in each.path for each in hub.requests)
        assert find("owner/tiny").model == find("owner/tiny/tiny-Q4_K_M.gguf").model == find(KEPT / "qwen3.gguf").model
        with pytest.raises(LoadError, match=r"no GGUF file for Q6_K; name one of Q8_0/.*, tiny-Q4_K_M\.gguf"):
            find("owner/tiny:Q6_K")

        (repository.parent / "config.json").unlink()
        hub.commit = "d" * 40
        pinned = find("owner/tiny:Q8_0").pinned
        hub.requests.clear()
        np.testing.assert_array_equal(all_weights(find_checkpoint(EngineConfig(**pinned))), all_weights(find(LLAMA)))
        assert not hub.requests
        hub.outage = lambda request: (503, {}, b"")
        assert find("owner/tiny:Q8_0").pinned == pinned


def test_a_bucket_with_a_colon_in_a_name(tiny_model, tmp_path, monkeypatch):
    with serving_store(S3, tmp_path, monkeypatch) as store:
        store.put("12:30/tiny-Q8_0.gguf", LLAMA.read_bytes())
        store.upload(tiny_model, "run-12:45")
        assert find(f"s3://{store.bucket}/run-12:45").model == find(tiny_model).model
        for ending in ("", ":Q8_0", "/tiny-Q8_0.gguf"):
            settings = EngineConfig(model=f"s3://{store.bucket}/12:30{ending}", cache_dir=tmp_path / "head")
            on_another_node = find_checkpoint(
                EngineConfig(**find_checkpoint(settings).pinned, cache_dir=tmp_path / "other")
            )
            np.testing.assert_array_equal(all_weights(on_another_node), all_weights(find(LLAMA)))


def test_a_tag_is_a_whole_ending():
    names = ["m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf", "m-Q4_K_S.gguf", "m-UD-Q4_K_S.gguf", "README.md"]
    assert [choose_gguf(names, tag, "it") for tag in ("F16", "UD-Q4_K_S", "m-Q4_K_S.gguf")] == [
        names[n] for n in (1, 4, 3)
    ]
    assert choose_gguf([*names[1:3], "imatrix.gguf"], None, "it") == names[1]
    for tag in ("Q4_K_S", None):
        with pytest.raises(FixableError, match=r"several GGUF files.*name one of .*m-UD-Q4_K_S\.gguf"):
            choose_gguf(names, tag, "it")


def test_its_template_stops_and_sampling_are_the_files(tmp_path):
    tokens = gguf.GGUFReader(LLAMA).fields["tokenizer.ggml.tokens"].contents()
    changes = {
        "tokenizer.ggml.tokens": [*tokens[:258], "<|eot_id|>", "[PAD259]"],
        "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 3, 5],
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template.tool_use": "tools{{ eos_token }}",
        "general.sampling.temp": 0.5,
    }
    checkpoint = find(rewrite(LLAMA, tmp_path / "model.gguf", changes))
    template, tokenizer = ChatTemplate(checkpoint.folder), Tokenizer(checkpoint.folder)
    assert template.render([{"role": "user", "content": "é"}], [], {}) == "<s>user: é\nassistant:"
    assert template.render([], [{"type": "function"}], {}) == "tools</s>"
    assert tokenizer.encode("é<|eot_id|>", add_special_tokens=True) == [256, *"é".encode(), 258]
    assert tokenizer.decode([*"é".encode(), 258, 259]) == "é"
    assert (checkpoint.default_generation.stop_token_ids, checkpoint.default_generation.temperature) == (
        (257, 258),
        0.5,
    )


def tokenizer_from(architecture="llama", **settings):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    header = Header(Path("model.gguf"), metadata | {"general.architecture": architecture}, {})
    return tokenizers.Tokenizer.from_str(json.dumps(Vocabulary(header).tokenizer_json()))


def test_scored_pieces_give_the_tokens_of_sentencepiece():
    kept = json.loads((KEPT / "sentencepiece.json").read_text())
    tokenizer = tokenizer_from(model="llama", bos_token_id=1, unknown_token_id=0, **kept["vocabulary"])
    for text, expected in kept["encoded"].items():
        assert tokenizer.encode(text).ids == [1, *expected] and tokenizer.decode(expected) == text


def test_only_phi_3s_special_tokens_swallow_the_space_after_them():
    vocabulary = {"tokens": ["<unk>", "<s>", "<|user|>", "▁", "\n", "a", "▁a"], "token_type": [2, 3, 3, 1, 1, 1, 1]}
    phi, llama = (tokenizer_from(name, model="llama", scores=[0] * 7, **vocabulary) for name in ("phi3", "llama"))
    assert phi.encode("<|user|>\na<s>\na").ids == [2, 6, 1, 3, 4, 5]
    assert llama.encode("<|user|>\na<s>\na").ids == [2, 3, 4, 5, 1, 3, 4, 5]


@pytest.mark.real_model
def test_merges_give_the_tokens_of_the_original_tokenizer():
    path = find_checkpoint(EngineConfig(model=reference.MODEL, revision=reference.REVISION)).folder / "tokenizer.json"
    original, model = tokenizers.Tokenizer.from_file(str(path)), json.loads(path.read_text())["model"]
    tokens, added = sorted(model["vocab"], key=model["vocab"].get), original.get_added_tokens_decoder()
    types = [3 if number in added else 1 for number in range(len(tokens))]
    ours = tokenizer_from(model="gpt2", pre="smollm", tokens=tokens, token_type=types, merges=model["merges"])
    text = Path(__file__).read_text() + "<|im_start|>It's 12,345.6 ☕\r\n\r\n   नमस्ते  \t"
    assert ours.encode(text).ids == original.encode(text).ids


def with_tensor(name, content, kind):
    return {"edit_tensors": lambda tensors: tensors.update({name: (content, kind)})}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "the architecture 'mamba', which is not supported"),
        ({"metadata": {"general.type": "adapter"}}, "the general.type 'adapter'"),
        ({"metadata": {"llama.pooling_type": 1}}, "a model for embeddings"),
        ({"metadata": {"llama.block_count": None}}, "has no llama.block_count"),
        ({"metadata": {"llama.rope.dimension_count": 16}}, "RoPE on 16 of a head's 32 dimensions"),
        ({"metadata": {"tokenizer.ggml.pre": "viking"}}, "the pre-tokenizer 'viking'"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, "a tokenizer of the kind 'rwkv'"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "merges that do not fit its tokens"),
        (with_tensor("blk.0.ffn_up.weight", np.zeros((32, 66), np.uint8), Type.IQ2_XXS), "ffn_up.weight as IQ2_XXS"),
        (with_tensor("blk.0.ssm_a.weight", np.zeros(32, np.float32), Type.F32), "the tensor blk.0.ssm_a.weight"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(changes, named, tmp_path):
    with pytest.raises(LoadError, match=re.escape(named)):
        find(rewrite(LLAMA, tmp_path / "model.gguf", **changes))


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs", *(LLAMA.read_bytes()[:n] for n in (9, 900, -99))], ids=len
)
def test_a_file_that_is_cut_short_is_named(content, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(LoadError, match=r"model\.gguf is cut short.*git lfs pull"):
        find(path)
