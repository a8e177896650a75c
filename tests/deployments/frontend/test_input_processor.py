"""From a request's bytes to the engine's request."""

import json

import pytest

from deployments.frontend.input_processor import InputProcessor
from deployments.protocols.openai.requests import ChatRequest, CompletionRequest
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.errors import LoadError, RequestError
from tests.support import reference, tiny

HI = [{"role": "user", "content": "Hi"}]
HI_TOKENS = [256, *b"user: Hi\nassistant:"]


def load(model, **settings):
    return InputProcessor(find_checkpoint(EngineConfig(model=str(model), **settings)))


def prepare(model, **fields):
    kind = ChatRequest if "messages" in fields else CompletionRequest
    return model.prepare("id", kind.parse(json.dumps(fields).encode()).to_request(), context=100)[0].request


def prompt(model, **fields):
    return prepare(model, **fields).inputs[0].token_ids


@pytest.fixture(scope="module")
def model(tiny_model):
    return load(tiny_model)


@pytest.mark.real_model
def test_prompts_equal_those_of_transformers():
    model = load(reference.MODEL, revision=reference.REVISION)
    text, *chats = reference.CASES[:3]
    assert prompt(model, prompt=text["prompt_text"]) == text["prompt"]
    assert [prompt(model, messages=chat["messages"]) for chat in chats] == [chat["prompt"] for chat in chats]


def test_there_is_one_bos_though_template_and_tokenizer_both_add_it(model):
    assert prompt(model, messages=HI) == HI_TOKENS
    assert prompt(model, prompt="Hi") == prompt(model, prompt=["Hi"]) == [256, *b"Hi"]
    assert prompt(model, prompt=[5, 6]) == prompt(model, prompt=[[5, 6]]) == [5, 6]


def answers(model, **fields):
    return model.prepare("id", CompletionRequest.from_fields(fields).to_request(), context=100)


def test_each_prompt_of_a_batch_has_its_own_seed_unless_one_is_given(model):
    for seed, different in ((None, 3), (-1, 3), (7, 1)):
        batch = answers(model, prompt=["Hi"] * 3, seed=seed)
        assert len({answer.request.generation_config.seed for answer in batch}) == different


def test_the_tokenizers_end_token_stops_an_answer_too(tmp_path):
    config = prepare(load(tiny.write_checkpoint(tmp_path, eos_token_id=7)), prompt="Hi").generation_config
    assert config.stop_token_ids == (7, 257)


def test_other_servers_fields_at_values_that_change_nothing(model):
    fields = {"max_tokens": -1, "min_tokens": 0, "skip_special_tokens": True, "use_beam_search": False}
    assert prepare(model, messages=HI, **fields).generation_config.max_tokens is None
    assert not prepare(model, prompt="Hi", logprobs=False).generation_config.logprobs


def test_text_parts(model):
    parts = [{"type": "text", "text": text} for text in ("a", "", "{{ b }}")]
    assert prompt(model, messages=[{"role": "user", "content": parts}]) == [256, *b"user: a\n{{ b }}\nassistant:"]


def test_fields_that_change_nothing_are_accepted(model):
    extras = {"user": "u", "presence_penalty": 0.0, "tools": [], "stop": None, "logit_bias": {}, "top_p": None}
    assert prepare(model, messages=HI, seed=1, **extras) == prepare(model, messages=HI, seed=1)


def test_numbers_as_other_languages_write_them(model):
    assert prepare(model, prompt="a", seed=1.0, max_tokens="3") == prepare(model, prompt="a", seed=1, max_tokens=3)


def test_a_body_saved_on_windows():
    body = json.dumps({"prompt": "é"}, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    assert CompletionRequest.parse(body).prompt == ["é"]


def test_seeds(model):
    def seeds(**fields):
        return {prepare(model, prompt="a", **fields).generation_config.seed for _ in range(3)}

    assert seeds(seed=0) == {0} and seeds(seed=2**63 - 1) == {2**63 - 1}
    assert len(seeds()) == len(seeds(seed=-1)) == 3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({"prompt": empty}, "prompt") for empty in ("", [], [""], [[]], None)),
        *(
            ({"prompt": bad}, "prompt")
            for bad in ([300], [-1], [2**70], [1.5], [True], ["a", ""], ["a"] * 257, {}, "a" * 99)
        ),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "messages"),
        ({"messages": HI, "top_logprobs": 2}, None),
        ({"messages": HI, "tools": [{"type": "function"}]}, "tools"),
        *(
            ({"prompt": "a", name: value}, name)
            for name, value in [
                ("temperature", -1),
                ("temperature", "hot"),
                ("temperature", 10**400),
                ("top_p", 1.5),
                ("max_tokens", 0),
                ("max_tokens", 2.5),
                ("seed", 2**64),
                ("n", 33),
                ("logprobs", 21),
                ("stop", ["a"] * 33),
                ("stop", "a" * 257),
                ("presence_penalty", 2.5),
                ("repetition_penalty", 0),
                ("top_k", -2),
                ("min_p", 2),
                ("logit_bias", {"300": 1}),
                ("logit_bias", {"1": 101}),
                ("logit_bias", {"a": 1}),
                ("stop_token_ids", [300]),
                ("best_of", 2),
                ("suffix", "a"),
                ("response_format", {"type": "json_schema"}),
                ("response_format", {"type": "json_object", "schema": "{"}),
                ("debug_config", {"disagg_config": {}}),
                ("max_new_tokens", 5),
            ]
        ),
    ],
)
def test_bad_fields_are_refused_by_name(model, fields, param):
    with pytest.raises(RequestError) as raised:
        prepare(model, **fields)
    assert raised.value.param == param


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000])
def test_bad_bodies_are_refused(body):
    with pytest.raises(RequestError, match="JSON"):
        CompletionRequest.parse(body)


def test_a_template_in_its_own_file_and_tokens_as_objects(tmp_path):
    folder = tiny.write_checkpoint(tmp_path)
    tiny.write_json(folder / "tokenizer_config.json", {"bos_token": {"content": "<s>", "lstrip": False}})
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE + "\n", encoding="utf-8-sig", newline="\r\n")
    assert prompt(load(folder), messages=HI) == HI_TOKENS


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_chat_is_refused_but_completions_work(tmp_path, template, message):
    tiny.write_json(tiny.write_checkpoint(tmp_path) / "tokenizer_config.json", {"chat_template": template})
    with pytest.raises(RequestError, match=message):
        prepare(load(tmp_path), messages=HI)
    assert prompt(load(tmp_path), prompt="a") == [256, 97]


def test_a_template_that_does_not_parse_stops_loading(tmp_path):
    (tiny.write_checkpoint(tmp_path) / "chat_template.jinja").write_text("\n{% if %}")
    with pytest.raises(LoadError, match="line 2 of the chat template"):
        load(tmp_path)


def test_a_huge_prompt_is_refused_without_tokenizing_all_of_it(model):
    with pytest.raises(RequestError, match=r"maximum context length is 100 tokens.*more than 200 tokens"):
        prepare(model, prompt="a1" * 2_000_000)
