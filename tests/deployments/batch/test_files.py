"""What goes into a batch, and what comes out."""

import gzip
import json
from unittest.mock import patch

import pytest
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from deployments.batch.format import BatchRequest, parse_request
from deployments.batch.lines import read_lines
from deployments.batch.replica import answer_here
from deployments.ingress.bodies import MAX_BODY_BYTES
from deployments.settings.serve import ServeSettings
from engine_worker.engine import Engine
from tests.support import tiny
from tests.support.batches import request, results, run, texts, write
from tests.support.local_api import HI


def test_each_route_answers_as_the_server_does(tiny_model, api, tmp_path):
    lines = [
        request(1, n=2, logprobs=2),
        request(2, "/v1/chat/completions", messages=HI, max_tokens=5, model="gpt-4o"),
        request(3, "/v1/responses", input="Hi", max_output_tokens=16, temperature=0, seed=None),
        request(1, n=2, logprobs=2, stream=True, stream_options={"include_usage": True}) | {"custom_id": "streamed"},
        {"custom_id": 7, "url": "completions/", "body": request(1, n=2, logprobs=2)["body"], "note": "mine"},
    ]
    result = run(tiny_model, write(tmp_path / "in", lines), tmp_path / "out", "--served-model-name", "tiny")
    assert result.exit_code == 0 and result.stdout == "" and "5 of 5 lines answered, 0 failed." in result.stderr
    written = results(tmp_path / "out")
    assert all(list(each) == ["id", "custom_id", "response", "error"] and not each["error"] for each in written)
    assert {each["response"]["status_code"] for each in written} == {200} and len({it["id"] for it in written}) == 5
    bodies = {each["custom_id"]: each["response"]["body"] for each in written}
    served = [api.post(line["url"], line["body"]).json() for line in lines[:3]]
    assert bodies["r1"]["choices"] == bodies["streamed"]["choices"] == bodies[7]["choices"] == served[0]["choices"]
    assert Completion.model_validate(bodies["r1"]).model == "tiny"
    assert bodies["r2"]["choices"] == served[1]["choices"] and ChatCompletion.model_validate(bodies["r2"])
    assert Response.construct(**bodies["r3"]).output_text == Response.construct(**served[2]).output_text != ""


def test_a_bad_line_fails_alone_with_its_number(poisoned_model, tmp_path):
    faults = [
        (b'{"custom_id": "cut', None, "not valid JSON"),
        (json.dumps(request(4), ensure_ascii=False).encode("latin-1"), None, "UTF-8"),
        (b"[" * 5000, None, "not valid JSON"),
        ([request(5)], None, "not a JSON object"),
        (request(6) | {"custom_id": None}, None, "no custom_id"),
        (request(7) | {"custom_id": True}, None, "custom_id must be a string"),
        (request(0, prompt="again"), None, '"r0", is also that of line 1'),
        (request(8, prompt="a" * MAX_BODY_BYTES), None, f"limit of {MAX_BODY_BYTES} bytes"),
        (request(9) | {"method": "GET"}, "r9", "POST"),
        (request(10) | {"body": "text"}, "r10", "body must be an object"),
        (request(11, "/v1/images"), "r11", "not one of /v1/chat/completions"),
        (request(12, temperature=-1), "r12", "temperature"),
        (request(13, prompt="a" * 3000), "r13", "2048"),
        (request(14, prompt=[tiny.POISON_TOKEN]), "r14", "finite"),
    ]
    source = write(tmp_path / "in", [request(0), b"", *(line for line, _, _ in faults), request(1)])
    result = run(poisoned_model, source, tmp_path / "out")
    assert result.exit_code == 3 and "2 of 16 lines answered, 14 failed." in result.stderr
    assert "Line 3: " in result.stderr and "And 9 more." in result.stderr
    assert set(texts(tmp_path / "out")) == {"r0", "r1"}
    failed = {each["error"]["line"]: each for each in results(tmp_path / "out") if each["error"]}
    for number, (_, custom_id, cause) in enumerate(faults, 3):
        message = BatchError.model_validate(failed[number]["error"]).message
        assert failed[number]["custom_id"] == custom_id and message.startswith(f"Line {number}: ") and cause in message
    response = failed[14]["response"]
    assert (response["status_code"], response["body"]["error"]["param"]) == (400, "temperature")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.rstrip("\n"),
        lambda text: "\ufeff\r\n \t\n" + text.replace("\n", " \n\n"),
        lambda text: text.replace("\n", "\n\ufeff"),
    ],
)
def test_files_as_people_save_them(saved, tmp_path):
    lines = [request(number, prompt=" a\u2028b\x85\r\n\ufeff") for number in range(3)]
    (tmp_path / "in").write_bytes(saved(write(tmp_path / "clean", lines).read_bytes().decode()).encode())
    read = [parse_request(line, 1000) for line in read_lines(tmp_path / "in", 1000)]
    assert [(json.loads(it.custom_id), json.loads(it.body)) for it in read] == [
        (line["custom_id"], line["body"]) for line in lines
    ]


@pytest.mark.parametrize("length", [10, 11, 12, 21, 22, 23])
def test_a_long_line_is_not_held_and_takes_no_other_with_it(length, tmp_path):
    first, second = read_lines(write(tmp_path / "in", [b"a" * length, b"b"]), 10)
    assert (first.content, second.content, second.number) == (b"a" * min(length, 11), b"b", 2)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(request(1)).encode("utf-16"),
        json.dumps([request(1)], indent=2).encode(),
        gzip.compress(json.dumps(request(1)).encode(), mtime=0),
    ],
    ids=["utf-16", "array", "gzip"],
)
def test_a_file_with_no_request_is_refused_whole(content, tiny_model, tmp_path):
    (tmp_path / "in").write_bytes(content)
    result = run(tiny_model, tmp_path / "in", tmp_path / "out")
    assert result.exit_code == 1 and "must be UTF-8, with one JSON request on each line. Line 1" in result.stderr
    assert not (tmp_path / "out").exists()


def test_an_empty_file_has_an_empty_output(tiny_model, tmp_path):
    assert run(tiny_model, write(tmp_path / "in", [b""]), tmp_path / "out").exit_code == 0
    assert results(tmp_path / "out") == []


def test_a_slow_line_holds_up_no_other_and_few_are_read_ahead(tiny_model):
    def requests():
        nonlocal read
        for read in range(1, 101):
            body = {"prompt": [1], "max_tokens": 2000 if read == 1 else 2, "ignore_eos": True}
            yield BatchRequest(read, "", "/v1/completions", json.dumps(body).encode())

    def step_unless_alone(engine):
        """Only a barrier would leave the slow line by itself, and with this it never ends first by chance."""
        if len(order) == 99 or sum(engine.occupancy().levels[f"{it}_sequences"] for it in ("running", "waiting")) > 1:
            step(engine)

    read, order, step = 0, [], Engine.step
    with patch.object(Engine, "step", step_unless_alone):
        for number, _ in answer_here(
            ServeSettings(model=str(tiny_model), device="cpu", max_num_sequence=4), requests()
        ):
            assert read - len(order) <= 12
            order.append(number)
    assert sorted(order) == list(range(1, 101)) and order[-1] == 1
