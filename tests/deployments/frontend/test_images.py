"""Images through the HTTP API, to a tiny Idefics3."""

import asyncio
import gc
import io
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from unittest.mock import patch

import openai
import pytest
from PIL import Image

from deployments.cli.chat import chat
from deployments.client.engine_client import EngineLostError
from deployments.frontend import image_loader, image_prompt
from deployments.frontend.image_loader import DECODING_REQUESTS, ImageLoader
from deployments.frontend.workers import Load
from deployments.ingress.bodies import MAX_BODY_BYTES
from deployments.settings.api import ApiSettings
from engine_worker.errors import RequestError
from engine_worker.executor.encoder_runner import EncoderRunner
from engine_worker.images.decoding import EncodedImage
from tests.support import faults, local_api, tiny_vision
from tests.support.file_server import file_server
from tests.support.image_files import data_url, noise, part, saved, says
from tests.support.servers import wait_until

SETTINGS = ApiSettings(allowed_image_networks=["127.0.0.1"], max_image_bytes=6 * 2**20)
FILE = saved(noise())


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    with local_api.serving(tiny_vision.write_checkpoint(tmp_path_factory.mktemp("m"), "idefics3"), SETTINGS) as api:
        yield api


def ask(api, *images, **options):
    options = {"max_tokens": 4, "logprobs": True, "extra_body": {"ignore_eos": True}} | options
    return api.chat(messages=[says(*map(part, images), "What is it?")], **options)


def answer(api, *images):
    return ask(api, *images).choices[0]


def refusal(api, *images, **options):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(api, *images, **options)
    assert answer(api, FILE).finish_reason == "length"
    return f"{raised.value.code}: {raised.value.message}"


def test_the_answer_and_the_cache_follow_the_pixels(viewer):
    first, again, other = (ask(viewer, noise(50, 50, seed=seed), noise(50, 50)) for seed in (1, 1, 2))
    assert first.choices == again.choices != other.choices
    assert again.usage.prompt_tokens_details.cached_tokens > other.usage.prompt_tokens_details.cached_tokens == 0


def test_transparent_images_are_answered_like_those_on_white(viewer):
    mask = noise(mode="L", seed=1).convert("1")
    flat = Image.new("RGB", (40, 24), "white")
    flat.paste(clear := noise().quantize(16).convert("RGB"), mask=mask)
    clear.putalpha(mask)
    palette = noise().quantize(16)
    palette.putpalette([*palette.getpalette()[:48], 0, 0, 0])
    palette.paste(16, mask=mask.point(lambda value: not value))
    assert answer(viewer, clear) == answer(viewer, saved(palette, transparency=16)) == answer(viewer, flat)


@pytest.mark.parametrize(("mode", "format"), [("L", "PNG"), ("P", "PNG"), ("CMYK", "JPEG")])
def test_other_modes_are_answered_like_their_conversion(viewer, mode, format):
    file = saved(noise().convert(mode), format)
    assert answer(viewer, file) == answer(viewer, Image.open(io.BytesIO(file)).convert("RGB"))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_extreme_sizes(viewer):
    assert "12000 x 12000" in refusal(viewer, saved(Image.new("1", (12000, 12000)), compress_level=1))
    assert all(answer(viewer, noise(*size)).finish_reason == "length" for size in ((1, 1), (4000, 1)))


def test_refusals(viewer, api):
    assert refusal(viewer, *[FILE] * 30, stream=True).startswith("context_length_exceeded")
    assert "Image 1 cannot be used: its data URL is not valid base64" in refusal(viewer, "data:image/png;base64,?")
    assert "Image 2 cannot be used: it cannot be decoded" in refusal(viewer, FILE, FILE[:1000], stream=True)
    with pytest.raises(openai.BadRequestError, match="takes no images: llama is served as a text"):
        ask(api, FILE)


def test_a_refused_image_is_freed_without_the_collector():
    def decode(images):
        opened.append(weakref.ref(images[0]))
        images[0].decode()

    async def refuse():
        with suppress(RequestError):
            await ImageLoader(SETTINGS).run(Load(), decode, [data_url(FILE[:1000])])
            pytest.fail("The file is cut short.")

    opened = []
    gc.disable()
    try:
        asyncio.run(refuse())
        wait_until(lambda: opened[0]() is None, 5)  # the worker's thread may still be returning
    finally:
        gc.enable()


def test_every_route_counts_the_same_tokens(viewer):
    url = data_url(FILE)
    counts = []
    for detail in ("auto", "low"):
        messages = [says(part(url, detail=detail), "Hi")]
        reply = viewer.chat(messages=messages, max_tokens=3)
        content = [{"type": "input_image", "image_url": url, "detail": detail}, {"type": "input_text", "text": "Hi"}]
        response = viewer.client.responses.create(
            model="any", input=[{"role": "user", "content": content}], max_output_tokens=3, temperature=0
        )
        tokens = viewer.post("/tokenize", {"messages": messages}).json()["tokens"]
        assert reply.usage.prompt_tokens == response.usage.input_tokens == len(tokens)
        assert reply.choices[0].message.content == response.output_text
        counts.append(tokens.count(tiny_vision.IMAGE_TOKEN))
    assert counts == [5 * 16, 16]


def test_a_fetched_image(viewer):
    with file_server() as web, file_server("127.0.0.2") as forbidden:
        assert answer(viewer, web.offer(FILE)) == answer(viewer, FILE)
        assert "not public" in refusal(viewer, forbidden.offer(FILE)) and forbidden.connections == 0


def test_a_body_has_room_for_images_but_not_for_more_json(viewer):
    assert answer(viewer, FILE + bytes(5 * 2**20)) == answer(viewer, FILE)
    assert "max_image_bytes" in refusal(viewer, FILE + bytes(6 * 2**20))
    reply = viewer.post("/v1/chat/completions", {"messages": [says(part(FILE))], "metadata": "a" * 2**22})
    assert reply.status_code == 413 and "without its images" in reply.text
    call = {"function": {"name": "f", "arguments": '{"url":"data:' + "a" * 2**22 + '"}'}}
    for message in ({"role": "assistant", "tool_calls": [call]}, says("data:" + "a" * 2**22)):
        assert viewer.post("/v1/chat/completions", {"messages": [message]}).status_code == 413


def test_the_wait_for_a_turn_to_fetch_is_bounded():
    async def fetch_twice(url):
        loader = ImageLoader(SETTINGS.model_copy(update={"image_fetch_timeout_s": 1}))
        first = asyncio.create_task(loader.run(Load(), lambda _: go_on.wait(60), [url]))
        await asyncio.sleep(0)
        with pytest.raises(EngineLostError, match="fetching too many"):
            await loader.run(Load(), len, [url])
        assert await loader.run(Load("another tenant"), len, [url]) == 1
        go_on.set()
        assert await first and await loader.run(Load(), len, [url]) == 1

    go_on = threading.Event()
    with file_server() as web, patch.object(image_loader, "FETCHING_REQUESTS", 1):
        asyncio.run(fetch_twice(web.offer(FILE)))


def test_decoding_is_bounded_and_holds_up_no_text(viewer):
    real = EncodedImage.decode
    begun = []
    go_on = threading.Event()

    def decode(image):
        begun.append(image)
        go_on.wait(60)
        return real(image)

    admission = next(iter(viewer.registry)).admission
    with patch.object(EncodedImage, "decode", decode), ThreadPoolExecutor(5) as clients, ExitStack() as ending:
        ending.enter_context(local_api.in_this_process())
        ending.callback(go_on.set)
        calls = [clients.submit(answer, viewer, FILE) for _ in range(5)]
        while admission.held < 5 or len(begun) < DECODING_REQUESTS:
            time.sleep(0.01)
        with patch.object(SETTINGS, "max_held_image_bytes", len(FILE)):
            with pytest.raises(openai.RateLimitError, match="no room for more image files"):
                ask(viewer, FILE)
            assert answer(viewer).finish_reason == "length"
        assert len(begun) == DECODING_REQUESTS
        go_on.set()
        assert [call.result() for call in calls] == [answer(viewer, FILE)] * 5


def test_a_picture_that_crashes_its_decoder_fails_only_its_request(viewer):
    with patch.object(image_prompt, "decode_crops", faults.crash), pytest.raises(openai.BadRequestError) as raised:
        ask(viewer, FILE)
    assert raised.value.code == "invalid_image" and "crashes its decoder" in raised.value.message
    assert answer(viewer, FILE).finish_reason == "length"


def test_cached_pixels_are_kept_apart_by_salt(viewer):
    def encodings(salt):
        with patch.object(EncoderRunner, "run", autospec=True, side_effect=EncoderRunner.run) as run:
            ask(viewer, noise(50, 50, seed=77), extra_body={"cache_salt": salt})
        return run.call_count

    assert (first := encodings("a")) > 0 and [encodings("a"), encodings("b")] == [0, first]


def test_the_terminal_chat_shows_a_file(viewer, tmp_path, monkeypatch, capsys):
    def create(messages, **_):
        sent.append(viewer.prompt(messages=messages))
        yield from ()

    (tmp_path / "a b.png").write_bytes(FILE)
    lines = [f"/image {tmp_path}/none.png", f"/image '{tmp_path}/a b.png'", "Hi", "And?"]
    sent = []
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    chat(SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=create))))
    assert "none.png" in capsys.readouterr().err
    assert [prompt.count("<global-img>") for prompt in sent] == [1, 1]


def test_anthropics_images_are_seen_as_openais_and_are_exempt_from_the_limit_on_text(viewer):
    url = data_url(file := saved(noise(1200, 1000)))
    assert len(url) > MAX_BODY_BYTES
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}]
    reply = viewer.post("/v1/messages", {"messages": messages, "max_tokens": 4, "temperature": 0}).json()
    same = ask(viewer, file, extra_body={})
    assert reply["content"][0]["text"] == same.choices[0].message.content
    counted = viewer.post("/v1/messages/count_tokens", {"messages": messages}).json()
    assert counted == {"input_tokens": same.usage.prompt_tokens}
