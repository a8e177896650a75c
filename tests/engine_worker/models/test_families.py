"""The newer families against Hugging Face Transformers, in prefill and decoding, on tiny random checkpoints."""

import pytest

from tests import cudasim
from tests.support import engines, reference
from tests.support.families import FAMILIES
from tests.support.family import LAYOUTS

GROUPS = dict(zip(LAYOUTS, [(1, 1), (2, 2), (1, 3), (1, 1, cudasim.open_device)], strict=True))
CASES = [
    pytest.param(
        name,
        layout,
        marks=[pytest.mark.cudasim] * (layout == "cudasim") + [pytest.mark.large] * (layout not in family.layouts),
    )
    for name, family in FAMILIES.items()
    for layout in LAYOUTS
]


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_agrees_with_transformers(name, layout, tmp_path):
    model, case = FAMILIES[name].write(tmp_path), reference.family_case(name)
    with engines.group(model, *GROUPS[layout], quantization="q0f32", mode="local") as make_engine:
        engines.assert_matches_reference(make_engine(), case)
        alone = engines.generate_one(make_engine(), case["prompt"])
        others = [engines.request(case["prompt"][:length], max_tokens=12) for length in (3, 70)]
        assert engines.generate(make_engine(prefill_chunk_size=37), *others, engines.request(case["prompt"]))[2] == [
            alone
        ]
