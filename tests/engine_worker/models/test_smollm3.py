"""SmolLM3-3B with its real weights, against Transformers."""

import pytest

from tests.support import engines, reference


@pytest.mark.real_model
@pytest.mark.timeout(1800)
@pytest.mark.large
def test_it_gives_the_tokens_and_logprobs_of_transformers():
    header, *cases = reference.read("smollm3.jsonl")
    engine = engines.create(header["model"], revision=header["revision"], quantization="q0f32", mode="local")
    for case in cases:
        engines.assert_matches_reference(engine, case)
