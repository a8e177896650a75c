"""From a chat with images to its answer, against Hugging Face Transformers."""

import numpy as np
import pytest
from PIL import Image

from deployments.frontend.input_processor import InputProcessor
from deployments.protocols.openai.requests import ChatRequest
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.data import TokenData
from engine_worker.images.decoding import open_images
from tests.support import drawings, engines, image_files, reference

pytestmark = pytest.mark.real_model

SMOLVLM = {"model": reference.VISION_MODEL, "revision": reference.VISION_REVISION}
IMAGE_TOKEN = 49190


def with_our_inputs(case):
    files = [image_files.saved(Image.fromarray(getattr(drawings, name)())) for name in case["pictures"]]
    message = image_files.says(*(image_files.part(file, detail=case["detail"]) for file in files), case["question"])
    served, body = (
        InputProcessor(find_checkpoint(EngineConfig(**SMOLVLM))),
        ChatRequest(messages=[message]).to_request(),
    )
    (answer,) = served.prepare("id", body, 8192, open_images(files, max_pixels=10**6))
    inputs = list(answer.request.inputs)
    runs = (each.token_ids if isinstance(each, TokenData) else [IMAGE_TOKEN] * len(each) for each in inputs)
    assert [token for run in runs for token in run] == case["prompt"]
    return case | {"prompt": inputs}


@pytest.mark.large
def test_float32_gives_the_reference_answers():
    engine = engines.create(**SMOLVLM, quantization="q0f32")
    for case in reference.PICTURE_CASES.values():
        engines.assert_matches_reference(engine, with_our_inputs(case))


def test_q8_is_close_to_the_reference():
    engine = engines.create(**SMOLVLM)
    errors = []
    for case in (with_our_inputs(reference.PICTURE_CASES[name]) for name in ("one-crop", "two-images")):
        for known, expected in enumerate(case["top_logprobs"]):
            prompt = [*case["prompt"], TokenData(case["tokens"][:known])]
            (ours,) = engines.generate_one(engine, prompt, max_tokens=1, top_logprobs=20).logprobs
            errors += [abs(dict(ours["top_logprobs"])[token] - value) for token, value in expected[:2]]
    print(f"mean q8 logprob error {np.mean(errors):.4f}")
    assert np.mean(errors) < 0.15  # as for a text model
