import pytest
import tokenizers

from engine_worker.text.tokenizer import Tokenizer
from tests.support import tiny

FORMS = ["Crème北", "creme 北", "crème北", "Crème 北"]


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
    saved = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}))
    saved.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False)
    saved.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    saved.save(str(tmp_path / "tokenizer.json"))
    tiny.write_json(tmp_path / "tokenizer_config.json", settings)
    assert [words[token] for token in Tokenizer(tmp_path).encode_each(FORMS[:1])[0]] == expected.split()
