"""A GGUF file's vocabulary, template and stops, as the files of a Transformers folder."""

import json
from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from engine_worker.checkpoints.gguf.header import Header
from engine_worker.models.architectures.config_fields import Fields

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # types of token
SPACE = "▁"
# A file names one token that ends a text, and a chat may end with others.
END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<eos>"),
    *("<|end|>", "<|return|>", "<|call|>"),
)
# Phi-3's other special tokens swallow the white space after them, which a file does not record.
_PHI3_KEEPS_SPACE_AFTER = {"<unk>", "<s>", "<|endoftext|>"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(number: str) -> str:
    return "|".join([_ENDINGS, _BEFORE_WORD + r"\p{L}+", number, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _cased_words(number: str, ending: str = "") -> str:
    words = [f"{_BEFORE_WORD}{_UPPER}{upper}{_LOWER}{lower}{ending}" for upper, lower in ("*+", "+*")]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # a word that is a token is not built up by merges
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # to Unicode's NFC


# A file has only a name for how its text is split into words.
SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    **dict.fromkeys(["smollm", "refact", "starcoder"], _Splitting((_DIGIT, _GPT2))),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _Splitting((_words(_DIGITS),), True, True)),
    "smaug-bpe": _Splitting((_words(_DIGITS),), True),  # SmolLM3's
    "dbrx": _Splitting((_words(_DIGITS),)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting((_words(_DIGIT),), composes=True)),
    "tekken": _Splitting((_cased_words(_DIGIT),), True, True),
    "gpt-4o": _Splitting((_cased_words(_DIGITS, f"{_ENDINGS}?"),)),
}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._settings = settings = header.under("tokenizer.ggml.")
        # Phi-4 has the same architecture, and a byte-level tokenizer.
        self._is_phi3 = (header.metadata.get("general.architecture"), settings.get("model")) == ("phi3", "llama")
        self._tokens: list[str] = list(header["tokenizer.ggml.tokens"])
        self._types: list[int] = settings.get("token_type") or [NORMAL] * len(self._tokens)
        while self._tokens and self._types[len(self._tokens) - 1] == UNUSED:  # they only fill the embedding's rows
            self._tokens.pop()
        self._ids = {token: number for number, token in enumerate(self._tokens)}
        ids = {
            role: settings.get(f"{role}_token_id", -1) for role in ("bos", "eos", "eot", "eom", "unknown", "padding")
        }
        self._roles = {role: self._tokens[number] for role, number in ids.items() if 0 <= number < len(self._tokens)}

    def tokenizer_json(self) -> Fields:
        if (kind := self._header["tokenizer.ggml.model"]) not in ("gpt2", "llama"):
            raise self._header.unsupported(f"a tokenizer of the kind {kind!r}")
        tokenizer, adds_bos = self._byte_level() if kind == "gpt2" else (self._sentence_pieces(), True)
        typed = zip(self._tokens, self._types, strict=False)
        added = [(token, kind) for token, kind in typed if kind in (UNKNOWN, CONTROL, USER_DEFINED)]
        stripping = {token for token, _ in added} - _PHI3_KEEPS_SPACE_AFTER if self._is_phi3 else ()
        tokenizer.add_tokens(
            [
                AddedToken(token, special=kind != USER_DEFINED, normalized=False, rstrip=token in stripping)
                for token, kind in added
            ]
        )
        around = {
            role: {"id": role, "ids": [self._ids[token]], "tokens": [token]}
            for role, is_usual in (("bos", adds_bos), ("eos", False))
            if self._settings.get(f"add_{role}_token", is_usual) and (token := self._roles.get(role))
        }
        single = [part for part in ("bos", "$A", "eos") if part == "$A" or part in around]
        tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=list(around.values()))
        return json.loads(tokenizer.to_str())

    def tokenizer_config(self) -> Fields:
        names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
        named = self._header.under("tokenizer.chat_template.")
        if default := self._header.metadata.get("tokenizer.chat_template"):
            named["default"] = default
        templates = [{"name": name, "template": text} for name, text in named.items()]
        return {name: self._roles.get(role) for role, name in names.items()} | {"chat_template": templates or None}

    def generation_config(self) -> Fields:
        ends = {token for token in END_TOKENS if token in self._ids and self._types[self._ids[token]] != NORMAL}
        if "<|return|>" in ends:  # gpt-oss goes on after its thought
            ends.discard("<|end|>")
        ends |= {self._roles[role] for role in ("eos", "eot", "eom") if role in self._roles}
        sampling = {
            _SAMPLING[key]: value for key, value in self._header.under("general.sampling.").items() if key in _SAMPLING
        }
        return sampling | {"eos_token_id": sorted(self._ids[token] for token in ends)}

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        if (name := self._header["tokenizer.ggml.pre"]) not in SPLITTINGS:
            raise self._header.unsupported(f"the pre-tokenizer {name!r}")
        splitting = SPLITTINGS[name]
        merges = [tuple(merge.split(" ")) for merge in self._settings.get("merges") or []]
        try:
            tokenizer = Tokenizer(models.BPE(self._ids, merges, ignore_merges=splitting.takes_whole_words))
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{self._header.path} has merges that do not fit its tokens: {error}") from error
        if splitting.composes:
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer, splitting.adds_bos

    def _sentence_pieces(self) -> Tokenizer:
        """SentencePiece joins any two neighbours that make a token, the one with the best score first."""
        ids, scores = self._ids, self._header["tokenizer.ggml.scores"]
        joined = sorted(ids, key=lambda token: -scores[ids[token]])
        halves = ((token[:cut], token[cut:]) for token in joined for cut in range(len(token) - 1, 0, -1))
        merges = [(left, right) for left, right in halves if left in ids and right in ids]
        unknown = self._roles.get("unknown")
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        has_prefix = bool(self._settings.get("add_space_prefix", True))
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE)] * has_prefix + [normalizers.Replace(" ", SPACE)]
        )
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
        return tokenizer
