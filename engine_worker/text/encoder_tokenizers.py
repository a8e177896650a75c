"""Transformers builds an encoder's tokenizer from its class and settings, even where tokenizer.json says otherwise."""

from typing import Any

from tokenizers import Tokenizer
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import ByteLevel, Metaspace, Sequence, WhitespaceSplit
from tokenizers.processors import BertProcessing

# These give the model no segment ids. Transformers 4 gave them for `PreTrainedTokenizer`, which 5 no longer writes.
_WITHOUT_SEGMENTS = ("XLMRobertaTokenizer", "RobertaTokenizer", "DistilBertTokenizer", "TokenizersBackend")


def follow_class(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    match _class_name(settings):
        case "BertTokenizer" | "":
            _follow_bert(tokenizer, settings)
        case "XLMRobertaTokenizer":
            # Without the split, many files make a token of the space or the newline that ends a text.
            scheme = "always" if settings.get("add_prefix_space", True) else "never"
            tokenizer.pre_tokenizer = Sequence([WhitespaceSplit(), Metaspace(prepend_scheme=scheme)])
        case "RobertaTokenizer":
            tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))


def gives_segments(settings: dict[str, Any]) -> bool:
    """Whether the model is told which tokens are those of a pair's second text."""
    if "model_input_names" in settings:
        return "token_type_ids" in settings["model_input_names"]
    return _class_name(settings) not in _WITHOUT_SEGMENTS


def _follow_bert(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    if not isinstance(normalizer := tokenizer.normalizer, BertNormalizer):
        return
    normalizer.lowercase = bool(settings.get("do_lower_case", True))
    normalizer.handle_chinese_chars = bool(settings.get("tokenize_chinese_chars", True))
    normalizer.strip_accents = bool(settings.get("strip_accents", normalizer.lowercase))
    first, last = map(tokenizer.token_to_id, ("[CLS]", "[SEP]"))
    if tokenizer.post_processor is None and first is not None and last is not None:
        tokenizer.post_processor = BertProcessing(("[SEP]", last), ("[CLS]", first))


def _class_name(settings: dict[str, Any]) -> str:
    return str(settings.get("tokenizer_class", "")).removesuffix("Fast")
