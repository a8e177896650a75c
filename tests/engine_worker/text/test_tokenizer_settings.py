import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from engine_worker.text.tokenizer import Tokenizer
from tests.support import tiny

FORMS = ["Crème北", "creme 北", "crème北", "Crème 北"]
BERTS_TEMPLATE = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))


def saved(folder, words, settings, **parts):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(str(folder / "tokenizer.json"))
    tiny.write_json(folder / "tokenizer_config.json", settings)
    return Tokenizer(folder)


@pytest.mark.parametrize(
    ("settings", "expected"),  # as Transformers normalizes the first form
    [
        ({}, "creme 北"),
        ({"tokenizer_class": "BertTokenizerFast", "do_lower_case": True, "strip_accents": None}, "creme 北"),
        ({"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False}, "crème北"),
        ({"do_lower_case": False}, "Crème 北"),
        ({"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": True}, "Crème 北"),
    ],
)
def test_berts_settings_override_its_normalizer(tmp_path, settings, expected):
    words = sorted({word for form in FORMS for word in form.split()})
    parts = {
        "normalizer": normalizers.BertNormalizer(lowercase=False),
        "pre_tokenizer": pre_tokenizers.WhitespaceSplit(),
    }
    (tokens,) = saved(tmp_path, words, settings, **parts).encode_each(FORMS[:1])
    assert [words[token] for token in tokens] == expected.split()


@pytest.mark.parametrize(
    ("settings", "before", "text", "expected"),
    [
        ({"tokenizer_class": "XLMRobertaTokenizer"}, pre_tokenizers.Metaspace(), "a  a ", "▁a ▁a"),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, pre_tokenizers.Metaspace(), "a ", "▁a ▁"),
        ({"tokenizer_class": "RobertaTokenizer", "add_prefix_space": True}, pre_tokenizers.ByteLevel(False), "a", "Ġa"),
    ],
)
def test_the_class_decides_how_spaces_are_read(tmp_path, settings, before, text, expected):
    words = ["a", "▁a", "▁", "Ġa"]
    (tokens,) = saved(tmp_path, words, settings, pre_tokenizer=before).encode_each([text])
    assert [words[token] for token in tokens] == expected.split()


@pytest.mark.parametrize(
    ("settings", "template", "has_segments"),
    [
        ({}, None, True),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, BERTS_TEMPLATE, True),
        ({"tokenizer_class": "TokenizersBackend"}, BERTS_TEMPLATE, False),
        ({"model_input_names": ["input_ids", "attention_mask"]}, BERTS_TEMPLATE, False),
    ],
)
def test_a_pairs_special_tokens_and_segments(tmp_path, settings, template, has_segments):
    parts = {"normalizer": normalizers.BertNormalizer()} | ({"post_processor": template} if template else {})
    tokenizer = saved(tmp_path, ["a", "[CLS]", "[SEP]"], settings, **parts)
    assert tokenizer.special_tokens_around(2) == ([[1], [2], [2]], has_segments)
