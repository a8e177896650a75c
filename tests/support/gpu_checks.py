"""What any GPU must pass, whether it is real or simulated."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.config import EngineConfig
from tests.support import engines, reference, tiny, tiny_vision

PROMPT = tiny.random_tokens(150)  # over three tiles of keys
# The mean difference from the CPU's logprobs. A GPU rounds activations to 16 bits.
TOLERANCES = {"q0f32": 1e-4, "q0f16": 0.01, "q0bf16": 0.05, "q8": 0.05, "q4": 0.05}


def _probe():
    return engines.request(PROMPT, temperature=1.0, top_p=0.9, seed=7, max_tokens=6, top_logprobs=3)


def _steered_probe():
    options = {"repetition_penalty": 1.3, "logit_bias": {97: 1}, "grammar": "start: /[a-z]+/", "prompt_logprobs": True}
    return engines.request(PROMPT[:20], temperature=1.0, top_k=9, seed=7, max_tokens=4, **options)


def cpu_engine(model, quantization):
    """With quantized weights a CPU also rounds activations to 8 bits. So it is given the same weights as floats."""
    if quantization.startswith("q0"):
        return engines.create(model, quantization=quantization)
    with TemporaryDirectory() as folder:
        write_compiled_folder(EngineConfig(model=str(model), quantization=quantization), [], Path(folder))
        return engines.create(folder, quantization="q0f32")


def assert_agrees_with_the_cpu(prompt, choice, model, quantization):
    cpu = cpu_engine(model, quantization)
    errors = []
    for known, ours in enumerate(choice.logprobs):
        (theirs,) = engines.generate_one(cpu, prompt + choice.tokens[:known], max_tokens=1, top_logprobs=20).logprobs
        errors += [abs(logprob - dict(theirs["top_logprobs"])[token]) for token, logprob in ours["top_logprobs"]]
    print(f"{quantization}: mean difference from the CPU {np.mean(errors):.2g}")
    assert np.mean(errors) < TOLERANCES[quantization]


def check_encoder(folder, open_device, name):
    model = tiny_vision.write_checkpoint(folder, name)
    with engines.group(model, open_device=open_device, quantization="q0f32", mode="local") as make_engine:
        engines.assert_matches_reference(make_engine(), reference.tiny_vision_case(name))


def check_engine(poisoned_model, open_device, quantization, ranks):
    with engines.group(poisoned_model, 1, ranks, open_device, quantization=quantization, mode="local") as make_engine:
        engine = make_engine()
        (alone,) = engines.generate(engine, _probe())
        assert_agrees_with_the_cpu(PROMPT, alone[0], poisoned_model, quantization)
        if quantization == "q0f32":
            assert alone[0].tokens == engines.generate(cpu_engine(poisoned_model, "q0f32"), _probe())[0][0].tokens

        assert engines.generate(engine, _probe()) == [alone]
        assert engines.metrics(engine)["prefill_tokens_sum"] == 150 + 6  # that was a cache hit

        # Three sequences are padded to four. One request fails.
        others = [engines.request(prompt, max_tokens=12) for prompt in ([1, 2], [3], [tiny.POISON_TOKEN])]
        *_, (failed,), in_a_crowd = engines.generate(make_engine(prefill_chunk_size=37), *others, _probe())
        assert (in_a_crowd, failed.finish_reason) == (alone, "error")

        if quantization == "q0f32":  # a row with a logits processor, beside one without
            _, (ours,) = engines.generate(engine, engines.request([1], max_tokens=4), _steered_probe())
            ((theirs,),) = engines.generate(engines.create(poisoned_model, quantization="q0f32"), _steered_probe())
            scores = [[each["logprob"] for each in choice.prompt_logprobs] for choice in (ours, theirs)]
            assert ours.tokens == theirs.tokens and np.allclose(*scores, atol=1e-3)
