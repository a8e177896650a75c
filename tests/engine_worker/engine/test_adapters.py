"""LoRA adapters beside their base: against PEFT, and with the same bits whatever shares their steps."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from engine_worker.checkpoints.served_adapter import open_adapter, pin_adapter
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.engine import engine as engine_module
from engine_worker.errors import RequestError
from engine_worker.scheduling.adapter_slots import AdapterSlots
from tests import cudasim
from tests.support import engines, gguf_files, quantized, reference, served_adapters, tiny
from tests.support.adapters import LINEAR, write_adapter

LORA = served_adapters.SETTINGS
LAYOUTS = {
    "one shard": (1, 1),
    "2x2": (2, 2),
    "cudasim": (1, 1, cudasim.open_device),
    "cudasim 2x2": (2, 2, cudasim.open_device),
}
EXPECTED = {case["name"]: case for case in reference.read("served-adapters.jsonl")[1:]}
PROMPT = tiny.random_tokens(served_adapters.PROMPT_LENGTH)


def marks(layout, in_ci=True):
    return [pytest.mark.cudasim] * ("cudasim" in layout) + [pytest.mark.large] * (not in_ci)


def pin(write, folder, base):
    config = EngineConfig(model=str(base), **LORA)
    return pin_adapter(
        folder.name, open_adapter(str(write(folder, base)), config), config, find_checkpoint(config).model
    )


@pytest.fixture(scope="module")
def plain(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: pin(write, folder / name, tiny_model) for name, write in served_adapters.PLAIN.items()}


def asking(adapter, prompt=PROMPT, **options):
    return replace(engines.request(prompt, **{"max_tokens": 6, "top_logprobs": 20} | options), adapter=adapter)


def scores(engine, *adapters):
    requests = (asking(each, max_tokens=1, prompt_logprobs=True, top_logprobs=0) for each in adapters)
    answers = engines.generate(engine, *requests)
    return [np.array([each["logprob"] for each in one.prompt_logprobs]) for (one,) in answers]


def logprob_error(choice, name):
    pairs = zip(choice.logprobs, EXPECTED[name]["top_logprobs"], strict=True)
    return max(abs(dict(ours["top_logprobs"])[token] - value) for ours, expected in pairs for token, value in expected)


def assert_agrees_with_peft(choice, name):
    assert choice.tokens == EXPECTED[name]["tokens"]
    print(f"{name}: {(error := logprob_error(choice, name)):.5f}")
    assert error < 0.01


@pytest.mark.parametrize("layout", [pytest.param(each, marks=marks(each, "2x2" not in each)) for each in LAYOUTS])
def test_adapters_agree_with_peft_and_have_the_same_bits_together(tiny_model, plain, layout):
    chosen = [*plain.values(), None]
    with engines.group(tiny_model, *LAYOUTS[layout], **LORA) as make_engine:
        engine = make_engine()
        alone = [engines.generate(engine, asking(each))[0] for each in chosen]
        assert engine.metrics()["prefill_tokens_sum"] == 4 * len(PROMPT)  # none took another's pages
        for name, (choice,) in zip(plain, alone, strict=False):
            assert_agrees_with_peft(choice, name)
        # In other slots, in bands of many sizes, and with graphs that are padded.
        crowd = [
            asking(each, tiny.random_tokens(3 + n, seed=n), max_tokens=9) for n, each in enumerate(chosen[::-1] * 2)
        ]
        assert (
            engines.generate(make_engine(prefill_chunk_size=37, max_num_sequence=12), *crowd, *map(asking, chosen))[8:]
            == alone
        )


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=marks(layout, in_ci=False))
        for name in served_adapters.CASES
        for layout in ("one shard", "2x2", "cudasim")
        if name not in served_adapters.PLAIN
    ],
)
def test_each_kind_of_block_agrees_with_peft(name, layout, tmp_path):
    write_base, write = served_adapters.CASES[name]
    adapter = pin(write, tmp_path / "adapter", base := write_base(tmp_path / "base"))
    with engines.group(base, *LAYOUTS[layout], **LORA) as make_engine:
        assert_agrees_with_peft(engines.generate(make_engine(), asking(adapter))[0][0], name)


@pytest.mark.parametrize(
    ("quantization", "layout"),
    [
        pytest.param(quantization, layout, marks=marks(layout, (quantization, layout) == ("q8", "one shard")))
        for quantization in ("q8", "q4", "q0bf16")
        for layout in ("one shard", "2x2", "cudasim")
    ],
)
def test_on_a_narrower_base_an_adapter_adds_little_error_and_the_base_keeps_its_bits(
    tiny_model, plain, quantization, layout
):
    exact = scores(engines.create(tiny_model, **LORA), plain["all"], None)
    with engines.group(tiny_model, *LAYOUTS[layout], **LORA | {"quantization": quantization}) as make_engine:
        adapted, base, _ = scores(make_engine(), plain["all"], None, plain["mlp"])
        assert np.array_equal(scores(make_engine(prefill_chunk_size=13), plain["all"])[0], adapted)
    with engines.group(tiny_model, *LAYOUTS[layout], quantization=quantization, mode="local") as make_engine:
        assert np.array_equal(scores(make_engine(), None)[0], base)
    error, base_error, effect = (np.abs(a - b).mean() for a, b in ((adapted, exact[0]), (base, exact[1]), exact))
    print(f"{quantization} on {layout}: {error:.4f} with the adapter, {base_error:.4f} without; it moves {effect:.2f}")
    assert error < 1.5 * base_error < effect


def quantized_base(name, folder):
    """Also writes the floats that it was made from, which is what an adapter is trained on."""
    if name == "gguf":
        floats = gguf_files.SOURCES["llama"].write(folder / "floats")
        return gguf_files.write_mixed(folder / "mixed.gguf"), floats
    base = quantized.write_checkpoint(folder / "base", name, quantized.cases()[name]["quantization_config"])
    return base, tiny.write_checkpoint(folder / "floats", **quantized.CONFIG)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=marks(layout, in_ci=False))
        for name in ("gguf", "awq", "gptq-act-order", "fp8-block")
        for layout in ("one shard", "1x2", "cudasim")
    ],
)
def test_on_a_quantized_checkpoint_an_adapter_gives_what_merging_it_does(name, layout, tmp_path):
    """A GGUF file keeps queries and keys in another order than the adapter has."""
    base, floats = quantized_base(name, tmp_path)
    modules = LINEAR[:4] if name == "gguf" else LINEAR  # that file's MLP is wider than its source's
    folder = write_adapter(tmp_path / "lora", floats, target_modules=modules, base_model_name_or_path=str(base))
    adapter = pin(lambda *_: folder, folder, base)
    with engines.group(base, *LAYOUTS.get(layout, (1, 2)), **LORA | {"quantization": None}) as make_engine:
        adapted, unadapted = scores(engine := make_engine(), adapter, None)
        assert engine.config.quantization == "stored"
    merged, exact = (scores(engines.create(each, quantization="q0f32"), None)[0] for each in (folder, base))
    error, base_error, effect = (
        np.abs(a - b).mean() for a, b in ((adapted, merged), (unadapted, exact), (merged, exact))
    )
    print(f"{name} on {layout}: {error:.4f} with the adapter, {base_error:.4f} without; it moves {effect:.2f}")
    assert error < 2 * base_error < effect / 4


@pytest.mark.parametrize("layout", [pytest.param(each, marks=marks(each, "2x2" not in each)) for each in LAYOUTS])
def test_more_adapters_than_slots_take_turns_and_keep_their_answers(tiny_model, tmp_path, layout, monkeypatch):
    monkeypatch.setattr(engine_module, "AdapterSlots", partial(AdapterSlots, turn=3))
    many = [pin(partial(write_adapter, seed=n), tmp_path / str(n), tiny_model) for n in range(5)]
    with engines.group(tiny_model, *LAYOUTS[layout], **LORA) as make_engine:
        engine = make_engine()
        alone = [engines.generate(engine, asking(each, PROMPT[:20], max_tokens=10))[0] for each in many]
        assert engine.metrics()["lora_loads"] == 5
        engine = make_engine(max_num_sequence=8)
        assert engines.generate(engine, *(asking(each, PROMPT[:20], max_tokens=10) for each in many)) == alone
        assert engine.metrics()["lora_loads"] > 5


def test_resuming_and_speculation_give_the_same_bits(tiny_model, plain):
    options = {"temperature": 1.0, "seed": 7, "logit_bias": dict.fromkeys(b"ab", 30), "max_tokens": 24}
    request = partial(asking, plain["all"], list(b"abbaab" * 4), **options)
    with engines.group(tiny_model, **LORA) as make_engine:
        ((calm,),) = engines.generate(make_engine(), request())
        ((rest,),) = engines.generate(make_engine(), replace(request(), produced=[calm.tokens[:9]]))
        assert rest.logprobs == calm.logprobs[9:]
        for mode, drafts in (("ngram", ()), ("small_draft", (str(tiny_model),))):
            engine = make_engine(speculative_mode=mode, additional_models=drafts, spec_draft_length=4)
            assert engines.generate(engine, asking(plain["mlp"], max_tokens=2), request())[1] == [calm]
            assert engine.metrics()["last_finished_request"]["accepted_tokens"] > 0


def test_an_engine_without_slots_refuses_an_adapter(tiny_model, plain):
    with pytest.raises(RequestError, match="set enable_lora"):
        engines.create(tiny_model, mode="local").add_request(asking(plain["all"]))
