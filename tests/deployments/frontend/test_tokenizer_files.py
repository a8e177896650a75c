"""The files beside tokenizer.json count as they do in Transformers."""

import pytest

from deployments.frontend.chat_template import ChatTemplate
from engine_worker.text.tokenizer import Tokenizer
from tests.support import reference
from tests.support.fine_tunes import MESSAGES, TEXT, TOKENIZERS, TOOLS, write_tokenizer


@pytest.mark.parametrize("name", TOKENIZERS)
def test_tokens_text_and_prompts_are_those_of_transformers(tmp_path, name):
    case = reference.fine_tune_case(name)
    tokenizer, template = Tokenizer(write_tokenizer(tmp_path, name)), ChatTemplate(tmp_path)
    assert tokenizer.encode(TEXT, add_special_tokens=True) == case["tokens"]
    assert tokenizer.decode(case["tokens"]) == case["text"]
    assert [template.render(MESSAGES, tools, {}) for tools in ([], TOOLS)] == case["prompts"]
