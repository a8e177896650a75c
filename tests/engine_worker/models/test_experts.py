"""Mixtures of experts: their bits, their quantized forms, and the layouts of their checkpoints."""

import re
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from engine_worker.checkpoints.model_config import read_model_config
from engine_worker.checkpoints.safetensors_files import SafetensorsReader
from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.config import EngineConfig
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.records import StepRecord
from engine_worker.trace.snapshot import TraceQuery
from tests import cudasim
from tests.support import engines, reference, tiny
from tests.support.families import FAMILIES
from tests.support.families.experts import EXPERTS, HIDDEN, WIDTH

PROMPT = tiny.random_tokens(300) + list(b"abbaab" * 4)  # an expert gets more rows than a band or a tile has
DEVICES = [
    pytest.param(engines.cpu, "q4", id="cpu"),
    pytest.param(cudasim.open_device, "q4", id="gpu", marks=[pytest.mark.cudasim, pytest.mark.large]),
    pytest.param(engines.cpu, "q8", id="cpu-q8", marks=pytest.mark.large),
    pytest.param(cudasim.open_device, "q0f16", id="gpu-q0f16", marks=[pytest.mark.cudasim, pytest.mark.large]),
]


def probe():
    options = {"temperature": 1.0, "top_p": 0.95, "seed": 7, "logit_bias": dict.fromkeys(b"ab", 30)}
    return engines.request(PROMPT, max_tokens=18, top_logprobs=3, **options)


@pytest.mark.parametrize(("open_device", "quantization"), DEVICES)
def test_the_same_answer_whatever_the_batch(open_device, quantization, tmp_path):
    model = replace(FAMILIES["granitemoe"], edit_weights=tiny.poison).write(tmp_path)
    with engines.group(model, 1, 1, open_device, quantization=quantization, mode="local") as make_engine:
        engine = make_engine()
        (alone,) = engines.generate(engine, probe())
        assert engines.generate(engine, probe()) == [alone]
        assert engine.metrics()["prefill_tokens_sum"] < 2 * len(PROMPT)

        for chunk in (13, 101):  # beside a request whose router logits are NaN
            others = [engines.request(prompt, max_tokens=30) for prompt in ([3], [tiny.POISON_TOKEN])]
            _, (failed,), in_a_crowd = engines.generate(make_engine(prefill_chunk_size=chunk), *others, probe())
            assert (in_a_crowd, failed.finish_reason) == (alone, "error")

        engine = make_engine(speculative_mode="ngram", spec_draft_length=5)
        assert engines.generate(engine, probe()) == [alone]
        assert engine.metrics()["accepted_tokens_sum"] > 0

        engine = make_engine(max_total_sequence_length=384)
        assert engines.generate(engine, engines.request([1] * 31, max_tokens=40), probe())[1] == alone
        assert engine.metrics()["preemptions"] > 0

    # The same weights as floats, on a CPU. What is left is the rounding of activations.
    write_compiled_folder(EngineConfig(model=str(model), quantization=quantization), [], tmp_path / "compiled")
    floats = engines.create(tmp_path / "compiled", quantization="q0f32", mode="local")
    (expected,) = engines.generate_one(
        floats, PROMPT, max_tokens=1, top_logprobs=2, logit_bias=dict.fromkeys(b"ab", 30)
    ).logprobs
    assert dict(alone[0].logprobs[0]["top_logprobs"][:2]) == pytest.approx(dict(expected["top_logprobs"]), abs=0.1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cudasim)])
def test_the_trace_has_the_load_of_each_step(device, tmp_path):
    recorder = EventTraceRecorder()
    engine = engines.create(FAMILIES["granitemoe"].write(tmp_path), recorder, device, quantization="q4", mode="local")
    engines.generate(engine, *(engines.request(tiny.random_tokens(50, seed), max_tokens=3) for seed in range(3)))
    loads = [msgspec.msgpack.decode(step, type=StepRecord).load for step in recorder.snapshot(TraceQuery()).steps][-3:]
    # Each row has 3 of 7 experts, in 2 layers. The last takes only rows that need logits, and no graph's padding.
    assert [rows for rows, _ in loads] == [3 * (150 + 3), 3 * (3 + 3), 3 * (3 + 3)]
    assert loads[0][1] >= 7 + 3 and all(2 * 3 <= read <= 2 * 7 for _, read in loads)


@pytest.mark.large
@pytest.mark.cudasim
def test_on_three_gpus_without_tensor_cores(tmp_path):
    model = FAMILIES["gpt_oss"].write(tmp_path)
    with engines.group(
        model, 1, 3, cudasim.open_device, quantization="q0f32", mode="local", tensor_cores=False
    ) as make:
        engines.assert_matches_reference(make(), reference.family_case("gpt_oss"))


def test_a_stack_of_experts_reads_as_the_separate_tensors_do(tmp_path):
    def stack(weights):
        def stacked(*parts):
            names = [[f"{layer}.experts.{n}.{part}.weight" for part in parts] for n in range(EXPERTS)]
            return np.stack([np.concatenate([weights.pop(name) for name in each]) for each in names])

        for layer in (f"model.layers.{n}.block_sparse_moe" for n in range(2)):
            name = layer.replace("block_sparse_moe", "mlp")
            weights |= {f"{name}.experts.gate_up_proj": stacked("w1", "w3"), f"{name}.experts.down_proj": stacked("w2")}

    separate, stacked = (
        SafetensorsReader.of_folder(replace(FAMILIES["mixtral"], edit_weights=edit).write(tmp_path / name))
        for name, edit in (("separate", None), ("stacked", stack))
    )
    for part, shape in {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}.items():
        wanted = f"model.layers.1.mlp.experts.4.{part}_proj.weight", shape, range(32, 64), range(64, 96)
        assert np.array_equal(stacked.read(*wanted), separate.read(*wanted))
    with pytest.raises(ValueError, match=re.escape("gate_up_proj has the shape [7, 192, 192]")):
        stacked.read("model.layers.1.mlp.experts.7.up_proj.weight", (WIDTH, HIDDEN), range(32), range(32))


def test_ranks_share_the_experts_evenly_whatever_their_count(tmp_path):
    shards = engines.shards(read_model_config(FAMILIES["mixtral"].write(tmp_path)), ranks=3)
    assert [list(shard.blocks[2].branch.mixture.own) for shard in shards] == [[0, 1], [2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("mixtral", {"num_experts_per_tok": 8}, "only 7 to choose from"),
        ("glm4_moe", {"n_group": 3}, "n_group"),
        ("glm4_moe", {"topk_group": 5}, "topk_group"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
    ],
)
def test_a_routing_that_cannot_be_followed_is_refused(name, fields, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        read_model_config(FAMILIES[name].write(tmp_path, **fields))
