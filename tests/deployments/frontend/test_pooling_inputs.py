"""What the frontend makes of a pooling model's folder, with no engine."""

import json
import logging

import pytest

from deployments.frontend import chat_format
from deployments.frontend.input_processor import InputProcessor
from deployments.frontend.pooling.prompt import Texts
from deployments.frontend.request import GenerationRequest
from deployments.protocols.pooling.embeddings import EmbeddingRequest
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.errors import RequestError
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


def tokens_of(folder, name, changes, **body):
    """With these changes to one of the folder's files."""
    path = tiny_pooling.bert(folder) / name
    tiny.write_json(path, json.loads(path.read_text()) | changes)
    (part,) = inputs_of(folder).prepare("id", EmbeddingRequest.from_fields(body).to_request(), 4)
    return list(part.request.inputs[0].token_ids)


@pytest.mark.parametrize(
    ("asked", "kept"),
    [
        ({"truncate": True}, b"rd"),
        ({"truncate": "END"}, b"wo"),
        ({"truncate": True, "truncation_side": "right"}, b"wo"),
    ],
)
def test_the_folder_says_which_end_is_cut_unless_the_request_does(tmp_path, asked, kept):
    tokens = tokens_of(tmp_path, "tokenizer_config.json", {"truncation_side": "left"}, input="word", **asked)
    assert bytes(tokens[1:-1]) == kept


def test_a_model_without_special_tokens_takes_only_ids_that_are_said_to_be_its_own(tmp_path):
    bare = "tokenizer.json", {"post_processor": None}
    with pytest.raises(RequestError, match="check_embedding_ctx_length=False"):
        tokens_of(tmp_path / "a", *bare, input=[5, 6])
    assert tokens_of(tmp_path / "b", *bare, input=[5, 6], add_special_tokens=True) == [5, 6]


def test_the_log_names_no_conventions_of_chat(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(chat_format, "logger", logging.getLogger("captured"))
    with caplog.at_level(logging.INFO, "captured"):
        inputs_of(tiny_pooling.bert(tmp_path))
    assert "Tool calls" not in caplog.text
