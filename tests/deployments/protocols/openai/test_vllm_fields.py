"""vLLM's request fields, and requests as real clients send them."""

import json
import logging
import re

import pytest

from deployments.frontend import text_constraints
from deployments.frontend.helpers import Limits
from deployments.protocols import ignored_fields
from tests.support import tiny
from tests.support.local_api import HI, call_text, saying
from tests.support.servers import events

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
BOS, EOS = 256, tiny.CONFIG["eos_token_id"]
TOOLS = [{"type": "function", "function": {"name": name}} for name in "ab"]


def complete(api, **fields):
    reply = api.post(COMPLETE, {"prompt": "Hi", "temperature": 0, "return_token_ids": True} | fields)
    assert reply.ok, reply.text
    return reply.json()["choices"][0]


def chat(api, **fields):
    reply = api.post(CHAT, {"messages": HI, "temperature": 0, "max_tokens": 100} | fields)
    assert reply.ok, reply.text
    return reply.json()


def contents(api, **fields):
    choices = chat(api, **{"temperature": 1, "seed": 1, "n": 8} | fields)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return {choice["message"]["content"] for choice in choices}


def test_min_tokens_puts_off_stop_tokens_and_stop_strings(api):
    eager = {"logit_bias": {EOS: 100, ord("a"): 50}}
    assert complete(api, **eager)["token_ids"] == [EOS]
    assert complete(api, **eager, min_tokens=3)["token_ids"] == [*b"aaa", EOS]
    with saying("ab ab ab"):
        assert [complete(api, stop="ab", min_tokens=least)["text"] for least in (1, 2, 4, 5)] == [
            *("", "ab ", "ab ", "ab ab ")
        ]


def test_min_tokens_gives_way_when_only_a_stop_is_left(api):
    assert complete(api, min_tokens=9, guided_choice=["ok"])["text"] == "ok"
    assert complete(api, min_tokens=9, allowed_token_ids=[EOS])["token_ids"] == [EOS]
    assert complete(api, min_tokens=3, guided_regex="a+", logit_bias={EOS: 100})["text"] == "aaa"


def test_allowed_token_ids(api):
    allowed = [31, 63, 97, 255]  # 31 is the sign bit of a mask's word
    assert set(complete(api, allowed_token_ids=allowed, temperature=9, seed=1, max_tokens=60)["token_ids"]) == {
        *allowed
    }


def test_bad_words_are_never_completed(api):
    narrow = {"allowed_token_ids": [*b"ab_?"], "temperature": 9, "seed": 1, "max_tokens": 300}
    words = ["aab", "bb", "?", "_a_"]
    assert all(word in complete(api, **narrow)["text"] for word in words)
    text = complete(api, **narrow, bad_words=words)["text"]
    assert len(text) == 300 and "aa" in text and "bab" in text and not any(word in text for word in words)


@pytest.mark.parametrize("fields", [{"bad_words": ["a"]}, {"bad_words": ["aa"]}, {"guided_regex": "ab"}])
def test_rules_that_leave_no_token_are_the_requests_fault(api, fields):
    reply = api.post(COMPLETE, {"prompt": "Hi", "allowed_token_ids": [97]} | fields)
    assert reply.status_code == 400 and "No token is left" in reply.text


def test_stops_and_special_tokens_may_be_shown(api):
    def ending(**fields):
        choice = complete(api, **fields)
        return choice["text"], choice["stop_reason"]

    with saying([*b"a", BOS, *b"bcd"]):
        assert ending() == ("abcd", None)
        assert ending(skip_special_tokens=False) == ("a<s>bcd", None)
        assert ending(skip_special_tokens=False, include_stop_str_in_output=True) == ("a<s>bcd</s>", None)
        assert ending(skip_special_tokens=False, stop=">b") == ("a<s", ">b")
        assert ending(stop="<s>") == ("a", "<s>")
        assert ending(stop=["bc", "d"], include_stop_str_in_output=True) == ("abc", "bc")
        assert ending(stop_token_ids=[*b"c"], include_stop_str_in_output=True) == ("abc", ord("c"))
        assert chat(api, skip_special_tokens=False)["choices"][0]["message"]["content"] == "a<s>bcd"


@pytest.mark.parametrize(("path", "prompt"), [(CHAT, {"messages": HI}), (COMPLETE, {"prompt": "Hi"})])
def test_token_ids_and_running_usage_in_a_stream(api, path, prompt):
    options = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    with saying("é!"):
        *chunks, last = events(api.post(path, prompt | options | {"return_token_ids": True}))
    assert [chunk["choices"][0]["token_ids"] for chunk in chunks] == [[195], [169], [33], [EOS]]
    assert [chunk["usage"]["completion_tokens"] for chunk in (*chunks, last)] == [1, 2, 3, 4, 4]
    given = [(chunk | chunk["choices"][0]).get("prompt_token_ids") for chunk in chunks]
    assert given == [api.post("/tokenize", prompt).json()["tokens"], None, None, None]


def test_prompt_logprobs_are_those_of_an_echo(api):
    reply = chat(api, prompt_logprobs=3, return_token_ids=True, logprobs=True, top_logprobs=1, max_tokens=1)
    prompt, (first, *scores) = reply["prompt_token_ids"], reply["prompt_logprobs"]
    echo = complete(api, prompt=prompt, echo=True, logprobs=3, max_tokens=0, return_tokens_as_token_ids=True)
    expected = echo["logprobs"]["top_logprobs"][1:]
    assert [{f"token_id:{token}": each["logprob"] for token, each in top.items()} for top in scores] == expected
    assert first is None and [int(next(iter(top))) for top in scores] == prompt[1:]
    for top in scores:
        ranks = [each["rank"] for each in sorted(top.values(), key=lambda each: -each["logprob"])]
        assert ranks in ([1, 2, 3], [1, 2, 3, None])
    assert len(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 1


def test_each_prompt_of_a_batch_has_its_own_logprobs(api):
    choices = api.post(COMPLETE, {"prompt": [[1, 97], [1, 98, 99]], "n": 2, "prompt_logprobs": 0}).json()["choices"]
    texts = [[each["decoded_token"] for top in one["prompt_logprobs"][1:] for each in top.values()] for one in choices]
    assert texts == [["a"], ["a"], ["b", "c"], ["b", "c"]] and choices[0]["logprobs"] is None


def test_truncation(api):
    def kept(**fields):
        return complete(api, **{"prompt": "abcde", "truncate_prompt_tokens": 3} | fields)["prompt_token_ids"]

    assert kept() == [BOS, *b"de"]
    assert kept(truncation_side="right") == [BOS, *b"ab"]
    assert kept(add_special_tokens=False) == kept(prompt=[BOS, *b"abcde"]) == [*b"cde"]
    assert kept(truncate_prompt_tokens=6) == [BOS, *b"abcde"]
    assert len(kept(prompt="a" * 200_000, truncate_prompt_tokens=-1)) == 2048 - 16
    assert complete(api, prompt="abcde", truncate_prompt_tokens=3, echo=True, max_tokens=0)["text"] == "de"
    whole, cut = (chat(api, return_token_ids=True, max_tokens=1, truncate_prompt_tokens=most) for most in (None, 5))
    assert cut["prompt_token_ids"] == whole["prompt_token_ids"][-5:]


def test_continuing_a_message_is_completing_its_prompt(api):
    messages = [*HI, {"role": "assistant", "content": "One, two, "}]
    prompt = api.prompt(messages=messages, continue_final_message=True)
    assert prompt == api.prompt(messages=HI) + " One, two, "
    reply = chat(api, messages=messages, continue_final_message=True, return_token_ids=True, max_tokens=9)
    expected = complete(api, prompt=reply["prompt_token_ids"], max_tokens=9)["text"]
    assert reply["choices"][0]["message"]["content"] == expected


def test_continuing_a_thought(api):
    fields = {"messages": [*HI, {"role": "assistant", "content": "<think>So"}], "continue_final_message": True}
    with saying("on</think>Yes"):
        shown, hidden = (chat(api, **fields, include_reasoning=on)["choices"][0]["message"] for on in (True, False))
    assert (shown["reasoning"], shown["content"]) == ("on", "Yes") and hidden == {"role": "assistant", "content": "Yes"}


@pytest.mark.parametrize(
    ("kind", "constraint", "language"),
    [
        ("choice", ["yes", "yes, é", 'a"/\\\n'], r'yes|yes, é|a"/\\\n'),
        ("regex", r"^\d{2}/[a-c[]\n$", r"[0-9]{2}/[a-c\[]\n"),
        ("grammar", 'root ::= word "s"  # plural\r\nword ::= [r-t]{1,3}', "[r-t]{1,3}s"),
        ("grammar", 'root ::= "(" root ")" | "x"', r"\(*x\)*"),
        ("grammar", 'start: "SELECT " COLUMN\nCOLUMN: "a" | "b" // names', "SELECT [ab]"),
        ("grammar", "\ufeff?start: /[a-z]{2}/", "[a-z]{2}"),
        ("grammar", 'root ::= "a" [a-z]\r\n  | "b" [a-z]\n  | [c-z]', "[ab][a-z]|[c-z]"),
        ("json", {"enum": [1, "a"]}, '1|"a"'),
        ("json", '{"type": "boolean"}', "true|false"),
    ],
)
def test_structured_outputs(api, kind, constraint, language):
    new, old = {"structured_outputs": {kind: constraint}}, {f"guided_{kind}": constraint}
    answers = contents(api, **new)
    assert len(answers) > 1 and all(re.fullmatch(language, answer) for answer in answers)
    assert contents(api, **old, guided_decoding_backend="outlines") == contents(api, **old, **new) == answers


def test_a_choice_may_follow_a_thought_but_not_a_space(api):
    fields = {"guided_choice": ["yes", "no"], "reasoning_effort": "low"}
    with saying("<think>Hm</think>\nno"):
        message = chat(api, **fields)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Hm", "no")
    with saying(" <think></think>no"):
        assert chat(api, **fields)["choices"][0]["message"]["content"] == "no"


def test_allowed_tools_narrow_the_calls_and_leave_the_prompt(api):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    assert api.prompt(messages=HI, tools=TOOLS, tool_choice=choice) == api.prompt(messages=HI, tools=TOOLS)
    with saying(f"<tool_call>[{call_text('a')}]</tool_call>"):
        answers = [chat(api, tools=TOOLS, tool_choice=each)["choices"][0]["message"] for each in ("required", choice)]
    assert [each["tool_calls"][0]["function"]["name"] for each in answers] == ["a", "b"]


DEEP_GRAMMAR = "start: a0\n" + "".join(f"a{n}:a{n + 1}\n" for n in range(7000)) + 'a7000:"x"'


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [999]}, "outside the vocabulary"),
        ({"bad_words": [""]}, "bad_words"),
        ({"bad_words": [f"{n:99}!" * 2 for n in range(99)]}, "4096 tokens"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 2048}, "no room"),
        ({"prompt_logprobs": 1, "stream": True}, "streamed"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "both"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "only one"),
        ({"guided_regex": "(?=a)"}, "look-arounds"),
        ({"guided_regex": r"\Qa.b\E"}, r"\Q is not supported"),
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_regex": "a", "tools": TOOLS}, "tools"),
        ({"guided_grammar": "root ::= other"}, "'other' not found"),
        ({"guided_grammar": "\n" * 99_000 + "x"}, "neither GBNF"),
        ({"guided_grammar": "start: start"}, "allows no text"),
        ({"guided_grammar": "start: other"}, "other"),
        ({"guided_grammar": DEEP_GRAMMAR}, "crashes the compiler"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag: not supported"),
        ({"tools": TOOLS[:1], "tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": TOOLS}}}, "not in"),
        ({"use_beam_search": True}, "use_beam_search: not supported"),
        ({"messages": [*HI, {"role": "assistant", "function_call": {}}]}, "function_call: not supported"),
    ],
)
def test_refusals_name_their_cause(api, fields, cause):
    reply = api.post(CHAT, {"messages": HI} | fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_unknown_fields_change_nothing_and_are_reported(api, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("deployments"), "propagate", True)
    monkeypatch.setattr(ignored_fields, "_logged", set())
    message = {"role": "user", "id": "m1", "content": [{"type": "text", "text": "Hi", "a\r\nb: é": 1}]}
    body = {"messages": [message] * 2, "max_token": 1, "user": "u", "x": None, "max_tokens": 9, "temperature": 0}
    for _ in range(2):
        reply = api.post(CHAT, body)
        names = "max_token, messages[].id, messages[].content[].a%0D%0Ab%3A%20%C3%A9"
        assert reply.headers["X-Ignored-Fields"] == names
    assert reply.json()["choices"] == chat(api, messages=HI * 2, max_tokens=9)["choices"]
    assert caplog.text.count(names) == 1
    flood = api.post(CHAT, body | {f"{n}" + "é" * 200: n for n in range(999)})
    assert len(flood.headers["X-Ignored-Fields"]) < 2000
    assert "X-Ignored-Fields" not in api.post(CHAT, {"messages": HI, "max_tokens": 1}).headers


@pytest.mark.parametrize(
    ("sent", "read"),
    [("Nice \ud83c", "Nice \ufffd"), ("\udf89\ud83c🎉", "\ufffd\ufffd🎉"), ("\\ud83c\\\udf89", "\\ud83c\\\ufffd")],
)
def test_half_an_emoji_becomes_a_replacement_character(api, sent, read):
    def messages(text):
        call = {"function": {"name": "a", "arguments": json.dumps({"text": text})}}
        return [{"role": "user", "content": text}, {"role": "assistant", "tool_calls": [call]}]

    assert api.prompt(messages=messages(sent)) == api.prompt(messages=messages(read))
    assert read in api.prompt(messages=messages(sent))


def test_a_grammar_that_is_slow_to_convert_is_stopped(api, monkeypatch):
    monkeypatch.setattr(text_constraints, "SLOW", Limits(0.1, 2**30))
    chain = "".join(f"r{number} ::= r{number + 1}\n" for number in range(900))
    grammar = f'root ::= r0\nwide ::= {"." * 50_000} wide\n{chain}r900 ::= "a"'
    reply = api.post(CHAT, {"messages": HI, "guided_grammar": grammar})
    assert reply.status_code == 400 and "cannot be read within 0.1 s" in reply.text


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("/v1/messages", "stop", ["a"]),
        ("/v1/messages", "guided_choice", ["a"]),
        ("/v1/messages", "response_format", {"type": "json_object"}),
        ("/v1/messages", "bad_words", ["a"]),
        ("/v1/responses", "max_tokens", 1),
        ("/v1/responses", "reasoning_effort", "none"),
    ],
)
def test_chats_fields_are_refused_where_they_would_be_lost(api, path, name, value):
    reply = api.post(path, {"messages": HI, "input": "Hi", name: value})
    assert reply.status_code == 400 and f"{name}: not supported" in reply.text
