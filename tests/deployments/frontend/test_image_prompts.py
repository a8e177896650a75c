"""From a chat with images to the engine's inputs."""

import json
import pickle
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import tvm
from PIL import Image

from deployments.frontend.input_processor import InputProcessor
from deployments.protocols.openai.requests import ChatRequest
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.data import ImageData, TokenData
from engine_worker.errors import LoadError, RequestError
from engine_worker.images import cropping as tiling
from engine_worker.images.decoding import EncodedImage, open_images
from engine_worker.images.files import ImageFiles
from engine_worker.images.settings import ImageSettings
from tests.support import image_files, reference, tiny, tiny_vision
from tests.support.image_files import data_url, noise, part, saved, says
from tests.support.local_api import in_this_process

_, *REFERENCE = map(json.loads, (Path(__file__).parents[2] / "reference" / "crops.jsonl").read_text().splitlines())


def find(model):
    revision = reference.VISION_REVISION if model == reference.VISION_MODEL else None
    return find_checkpoint(EngineConfig(model=str(model), revision=revision))


def load(model, template=None):
    return InputProcessor(find(model), template)


def prepare(model, *messages, context=8192, **fields):
    body = ChatRequest.from_fields({"messages": list(messages), **fields})
    images = open_images(ImageFiles(model.image_urls(body.to_request().prompt, context), ImageSettings()).read(), 2**26)
    return model.prepare("id", body.to_request(), context, images)[0]


def crops(answer):
    return [data for data in answer.request.inputs if isinstance(data, ImageData)]


def text(answer):
    """For a byte-level tokenizer. A crop is `#`, and a special token `|`."""
    runs = ([35] if isinstance(data, ImageData) else data.token_ids for data in answer.request.inputs)
    return "".join(chr(token) if token < 256 else "|" for run in runs for token in run)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: image_files.write_processor(tmp_path_factory.mktemp(name), name) for name in image_files.PROCESSORS}


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=pytest.mark.real_model if "/" in case["name"] else ()) for case in REFERENCE],
    ids=lambda case: case["name"],
)
def test_tokens_and_pixels_equal_those_of_transformers(case, folders):
    source = folders.get(name := case["name"], name)
    summaries = []
    model = load(source)
    vision = find(source).model.vision
    for _, messages in image_files.chats(name, lambda image, detail: part(image, detail=detail)):
        answer = prepare(model, *messages)
        tokens = [vision.image_token_id if token < 0 else token for token in answer.request.prefix_key]
        summaries.append(image_files.summary(tokens, np.concatenate([crop.pixels for crop in crops(answer)])))
        assert answer.usage["prompt_tokens"] == len(tokens)
    assert summaries == case["chats"]


def test_a_placeholder_in_a_users_text_stays_text(folders):
    model = load(folders["siglip"])
    image = part(noise())
    answer = prepare(model, says("a <image> b", image, "<ima", "ge><image>", image), says("<image>", role="assistant"))
    assert text(answer) == "|user: a <image> b#<image><image>#assistant: <image>assistant:"
    assert text(prepare(model, {"role": "user", "content": "<image>"})) == "|user: <image>assistant:"


def test_images_keep_their_places_among_tools(folders):
    call = {"id": "1", "function": {"name": "look", "arguments": '{"at": "<image>"}'}}
    result = says("Here:", part(noise(seed=1)), role="tool") | {"tool_call_id": "1"}
    model = load(folders["siglip"])
    answer = prepare(model, says(part(noise())), {"role": "assistant", "tool_calls": [call]}, result)
    assert '"<image>"' in text(answer) and "<tool_response>Here:#</tool_response>" in text(answer)
    assert crops(answer) == crops(prepare(model, says(part(noise()), part(noise(seed=1)))))


def test_a_template_for_text_gets_each_image_on_a_line(folders):
    message = says("a", part(noise()), "b")
    assert text(prepare(load(folders["clip"], tiny.TEMPLATE), message)) == "|user: a\n#\nb\nassistant:"
    with pytest.raises(RequestError, match="shows 0 images for the 1"):
        prepare(load(folders["clip"], "{{ messages[-1].content }}"), message, says("c", role="assistant"))


def test_too_many_tokens_are_refused_before_any_pixel_is_decoded(folders):
    model = load(folders["idefics3"])
    message = says(*[part(noise(9, 9))] * 3)
    needed = prepare(model, message).usage["prompt_tokens"]
    assert len(crops(prepare(model, message, context=needed + 1))) == 15
    refused = pytest.raises(RequestError, match=f"has {needed} tokens")
    with in_this_process(), patch.object(EncodedImage, "decode") as decode, refused:
        prepare(model, message, context=needed)
    decode.assert_not_called()
    with pytest.raises(RequestError, match="more than 48 tokens"):  # and before anything is fetched
        model.image_urls(ChatRequest.from_fields({"messages": [message]}).to_chat(), context=48)
    with pytest.raises(RequestError, match="up to 256 images"):
        prepare(model, *[says(*[part("")] * 100)] * 3)


@pytest.mark.parametrize("name", ["clip", "padded"])
def test_a_long_strip_takes_a_short_cut_to_nearly_the_same_crop(folders, name):
    model = load(folders[name])
    strip = Image.linear_gradient("L").resize((20, 600))
    messages = says(part(strip), part(strip.transpose(Image.Transpose.TRANSPOSE)))
    exact = np.array([crop.pixels for crop in crops(prepare(model, messages))], int)
    with in_this_process(), patch.object(tiling, "MAX_INTERMEDIATE_PIXELS", 300**2):
        assert np.abs([crop.pixels for crop in crops(prepare(model, messages))] - exact).max() <= 2
    assert len(crops(prepare(model, says(part(noise(65535, 1)))))) == 1


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("preprocessor_config.json", {"crop_size": 40}, "crops of 56 x 56"),
        ("preprocessor_config.json", {"do_center_crop": False}, "crops of 56 x 56"),
        ("preprocessor_config.json", {"resample": 99}, "resample"),
        ("tokenizer.json", tiny.byte_tokenizer(), "no special token"),
    ],
)
def test_a_folder_whose_parts_disagree_fails_at_start_up(tmp_path, file, content, cause):
    tiny.write_json(tiny_vision.write_checkpoint(tmp_path, "llava") / file, content)
    with pytest.raises(LoadError, match=cause):
        load(tmp_path)


def test_image_data():
    pixels = tiny_vision.random_crop("llava")
    image = ImageData(tvm.runtime.tensor(pixels), 64)
    assert len(image) == 64 and image == ImageData(pixels, 64) == pickle.loads(pickle.dumps(image)) != TokenData([])
    kept = ImageData(pixels, 64)
    pixels[0, -1, -1, -1] ^= 1
    assert np.array_equal(kept.pixels, image.pixels) and ImageData(pixels, 64).digest != image.digest
    for wrong in (pixels[0], pixels.astype(np.float32), pixels.transpose(0, 3, 1, 2)):
        with pytest.raises(ValueError, match="uint8 of the shape"):
            ImageData(wrong, 64)


@pytest.mark.parametrize(("name", "sizes"), [("idefics3", (32, 16)), ("clip", (56, 64)), ("siglip", (30, 49))])
def test_image_data_from_a_url(folders, name, sizes):
    url = data_url(saved(noise()))
    config = EngineConfig(model=str(folders[name]))
    fields = json.loads((folders[name] / "config.json").read_text())
    assert [ImageData.from_url(url, config)] == crops(prepare(load(folders[name]), says(part(url, detail="low"))))
    for each in (config, fields, {"model_type": fields["model_type"], "model_config": fields}):
        image = ImageData.from_url(url, each)
        assert (ImageData.get_input_size(each), ImageData.get_embed_size(each)) == sizes
        assert (image.pixels.shape, len(image)) == ((1, sizes[0], sizes[0], 3), sizes[1])
    with pytest.raises(ValueError, match="takes no images"):
        ImageData.get_embed_size(tiny.CONFIG)
