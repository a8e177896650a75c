"""What the frontend makes of a pooling model's folder, with no engine."""

import logging

import pytest

from deployments.frontend import chat_format
from deployments.frontend.input_processor import InputProcessor
from deployments.frontend.pooling.prompt import Texts
from deployments.frontend.request import GenerationRequest
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from tests.support import tiny, tiny_pooling


def inputs_of(folder):
    return InputProcessor(find_checkpoint(EngineConfig(model=str(folder))))


@pytest.mark.parametrize(
    ("input_type", "text"), [(None, b"q: a"), ("clustering", b"q: a"), ("search_query", b"q: a"), ("document", b"a")]
)
def test_a_document_does_not_get_a_querys_prompt_by_default(tmp_path, input_type, text):
    settings = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    tiny.write_json(tiny_pooling.bert(tmp_path) / "config_sentence_transformers.json", settings)
    request = GenerationRequest(Texts(param="input", inputs=["a"], input_type=input_type))
    (part,) = inputs_of(tmp_path).prepare("id", request, 200)
    assert bytes(part.request.inputs[0].token_ids[1:-1]) == text


def test_the_log_names_no_conventions_of_chat(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(chat_format, "logger", logging.getLogger("captured"))
    with caplog.at_level(logging.INFO, "captured"):
        inputs_of(tiny_pooling.bert(tmp_path))
    assert "Tool calls" not in caplog.text
