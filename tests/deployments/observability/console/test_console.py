"""The console, over an engine in this process. What needs shards is in test_lifecycle.py and traces/test_served.py."""

import json
import re
import threading
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect

from deployments.embedded.runtime import EmbeddedRuntime
from deployments.settings.api import ApiSettings
from engine_worker.config import EngineConfig
from tests.support import local_api, tiny_pooling
from tests.support.browser import needs_chromium
from tests.support.console import MARKUP, assert_fits, console, enter, row, total
from tests.support.servers import wait_until

KEY = "sécret"
HEADERS = {"Authorization": f"Bearer {KEY}".encode()}
TRACES_PAGE = Path(__file__).parents[4] / "docs" / "traces.md"

pytestmark = needs_chromium


@pytest.fixture
def api(tiny_model):
    with closing(EmbeddedRuntime(EngineConfig(model=str(tiny_model)), "cpu", False)) as runtime:
        runtime.frontend.name = MARKUP
        with local_api.listening(runtime, ApiSettings(api_key=KEY), [runtime.frontend]) as api:
            yield api


@pytest.fixture
def page(api):
    with console(api.url) as page:
        enter(page, "API key", "wrong")
        expect(page.get_by_text("That key is wrong.")).to_be_visible()
        expect(page.locator("main")).to_be_hidden()
        enter(page, "API key", KEY)
        expect(page.get_by_role("status")).to_have_text("1 replica ready")
        yield page


def test_a_chat_keeps_its_turns_and_what_others_wrote_stays_text(api, page):
    with local_api.saying(MARKUP + " é"):
        for turns, question in enumerate(["<i>Hi</i>", "More"], start=1):
            with page.expect_request("**/v1/chat/completions") as sent:
                enter(page, "Message", question)
            expect(page.get_by_text("Where did the time go?")).to_have_count(turns)
    said = ["<i>Hi</i>", MARKUP + " é", "More", MARKUP + " é"]
    assert page.locator(".message.user, .message .text").all_inner_texts() == said
    assert [message["content"] for message in json.loads(sent.value.post_data)["messages"]] == said[:3]

    headers = HEADERS | {"X-Request-Id": MARKUP}
    api.post("/v1/completions", {"prompt": "a", "max_tokens": 1}, headers=headers)
    expect(page.locator("#rows code").first).to_have_text(MARKUP)
    expect(total(page, "Finished")).to_have_text("3")
    expect(total(page, "Output tokens")).to_have_text(str(2 * (len(said[1].encode()) + 1) + 1))
    expect(page.get_by_label("Model")).to_have_value(MARKUP)
    assert page.locator("img").count() == page.get_by_text("bold", exact=True).count() == 0
    page.get_by_role("button", name="Clear").click()
    expect(page.locator(".message")).to_have_count(0)


def test_a_refusal_is_shown_and_left_out_of_the_conversation(page):
    enter(page, "Message", "x" * 3000)
    expect(page.locator(".failure")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message", exact=True)).to_have_value("x" * 3000)
    expect(page.locator(".message")).to_have_count(0)
    with local_api.saying("ok"), page.expect_request("**/v1/chat/completions") as sent:
        enter(page, "Message", "Hi")
        expect(page.get_by_text("Where did the time go?")).to_be_visible()
    assert json.loads(sent.value.post_data)["messages"] == local_api.HI


def test_a_reply_that_is_stopped_is_marked_and_what_is_shown_is_what_is_sent(page):
    stopped = page.get_by_text("Stopped", exact=True)
    with local_api.stepping_while(lambda engine: False):
        page.get_by_label("Message", exact=True).fill("One")
        page.get_by_role("button", name="Send").dblclick()
        expect(stopped).to_have_count(1)
    may_step = threading.Semaphore(0)
    with local_api.saying("a" * 500), local_api.stepping_while(lambda engine: may_step.acquire(blocking=False)):
        enter(page, "Message", "Two")
        wait_until(lambda: may_step.release() or "".join(page.locator(".message .text").all_inner_texts()))
        page.get_by_role("button", name="Stop").click()
        expect(stopped).to_have_count(2)
    begun = page.locator(".message .text").last.inner_text()
    with local_api.saying("ok"), page.expect_request("**/v1/chat/completions") as sent:
        enter(page, "Message", "Three")
        expect(page.locator(".message .text").last).to_have_text("ok")
    shown = page.locator(".message.user, .message .text").all_inner_texts()
    assert shown == ["One", "", "Two", begun, "Three", "ok"] and begun.startswith("a")
    assert [message["content"] for message in json.loads(sent.value.post_data)["messages"]] == shown[:-1]


def test_the_list_shows_any_id_fits_and_says_when_it_is_paused(api, page):
    def send(id_):
        api.post("/v1/completions", {"prompt": "a" * 1500, "max_tokens": 1}, headers=HEADERS | {"X-Request-Id": id_})

    paused = page.get_by_text("The list is paused")
    for id_ in (first := str(uuid.uuid4()), "W" * 128):
        send(id_)
    expect(page.locator("#rows tr")).to_have_count(2)
    assert_fits(page)
    expect(paused).to_be_hidden()
    row(page, first).hover()
    expect(paused).to_be_visible()
    send("later")
    expect(total(page, "Finished")).to_have_text("3")
    assert page.locator("#rows tr").count() == 2
    page.mouse.move(0, 0)
    expect(row(page, "later")).to_be_visible()
    expect(paused).to_be_hidden()


def test_each_part_of_a_requests_time_has_a_look_of_its_own(page):
    table = TRACES_PAGE.read_text().partition("| Part | Time spent |")[2].partition("\n\n")[0]
    parts = [name for line in table.splitlines()[2:] for name in re.findall("`(.*?)`", line.split("|")[1])]
    assert {"queue", "preempted", "waiting for an engine"} < set(parts)
    looks = """names => names.map(name => {
        const span = document.querySelector(".legend").appendChild(document.createElement("i"));
        span.dataset.kind = name;
        return getComputedStyle(span).background;
    })"""
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert len(set(page.evaluate(looks, parts))) == len(parts)


def test_rates_and_percentiles_come_from_what_changed(api, page):
    def sample(now, tokens, slow):
        stats = json.loads(json.dumps(real["models"][MARKUP]))
        stats["totals"]["counts"] = {"completion_tokens": tokens, "draft_tokens": 40, "accepted_tokens": 30}
        buckets = {0.001: 1000, 0.3: slow}  # the quick ones were there before
        stats["totals"]["first_token"]["counts"] = [buckets.get(bound, 0) for bound in [*real["bounds"], None]]
        return real | {"now": real["now"] + 1000 + now, "models": {MARKUP: stats}}

    real = api.get("/debug/status", headers=HEADERS).json()
    status = sample(10, tokens=1500, slow=20) | {"history": [sample(0, tokens=300, slow=0)]}
    with page.route("**/debug/status*", lambda route: route.fulfill(json=status)):
        expect(page.locator("#cards .figures").first).to_contain_text("120 output")
        expect(page.locator("#cards .figures").nth(1)).to_have_text("250 ms median295 ms p95")
        expect(total(page, "Drafts accepted")).to_have_text("75%")
    with page.route("**/debug/status*", lambda route: route.abort()):
        expect(page.get_by_role("status")).to_have_text("Not connected")
    expect(page.get_by_role("status")).to_have_text("1 replica ready")


def test_an_embedding_model_has_its_own_charts_and_no_chat(tmp_path):
    with local_api.serving(tiny_pooling.bert(tmp_path), quantization="q0f32") as api, console(api.url) as page:
        reply = api.post("/v1/embeddings", {"input": "word"}).json()
        expect(page.locator("#requests")).to_contain_text(reply["id"])
        expect(page.locator("#cards")).to_contain_text("Time to reply")
        expect(page.locator("#chat")).to_be_hidden()
