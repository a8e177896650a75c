"""SmolLM2-135M-Instruct through the GPU path, on the CUDA simulator."""

import pytest

from tests.support import engines, reference

pytestmark = [pytest.mark.cudasim, pytest.mark.real_model, pytest.mark.large, pytest.mark.timeout(3600)]


def test_it_gives_the_reference_text():
    cases = reference.CASES[:3]  # the longer prompts would take hours
    # In 16 bits, one of them leaves the reference where its two best tokens are 0.002 apart.
    settings = {"revision": reference.REVISION, "quantization": "q0f32", "mode": "local"}
    requests = [engines.request(case["prompt"], max_tokens=len(case["tokens"])) for case in cases]
    answers = engines.generate(engines.create(reference.MODEL, None, "cuda", **settings), *requests)
    assert [choice.tokens for (choice,) in answers] == [case["tokens"] for case in cases]
