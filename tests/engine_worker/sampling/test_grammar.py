"""Grammars over a vocabulary in SentencePiece's style, as those of Mistral and Phi-3 are."""

from itertools import product

import numpy as np
import pytest
import tokenizers
from llguidance import LLParserLimits
from tokenizers import decoders, normalizers

from engine_worker.generation_config import GenerationConfig
from engine_worker.sampling import grammar as grammars
from engine_worker.sampling.grammar import GrammarCompiler
from engine_worker.sampling.logits_processor import LogitsProcessor
from engine_worker.text.tokenizer import Tokenizer

PIECES = ["<s>", "</s>", "<tool_call>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder, vocabulary = tmp_path_factory.mktemp("pieces"), {piece: number for number, piece in enumerate(PIECES)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    inner.add_special_tokens(PIECES[:3])
    inner.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def allowed(grammar):
    logits = np.zeros(len(PIECES) + 2, np.float32)  # a model may have more rows than its tokenizer has tokens
    LogitsProcessor(GenerationConfig(), [], grammar)(logits)
    return [PIECES[token] for token in np.flatnonzero(logits == 0)]


def test_each_step_allows_every_spelling_and_no_silent_token(tokenizer):
    grammar = GrammarCompiler(tokenizer, len(PIECES) + 2).compile('start: "a aé" ("<s>" | "<tool_call>")?', [1])
    steps = [["a", "<0x61>"], ["▁a", "▁", "<0x20>"], ["<0xC3>"], ["<0xA9>"], ["<tool_call>", "</s>", "<0x3C>"]]
    for pieces in steps:
        assert set(allowed(grammar)) == set(pieces)
        grammar.follow(PIECES.index(pieces[0]))
    assert grammar.has_ended and not grammar.fault


def test_markup_is_decoded_though_it_is_special(tokenizer):
    assert tokenizer.decode([0, 2, 4, 1]) == "<tool_call>a"


def test_a_full_lexer_is_started_afresh_and_gives_the_same_masks(tmp_path, monkeypatch):
    def masks(states):
        monkeypatch.setattr(grammars, "_LIMITS", LLParserLimits(max_lexer_states=states))
        grammar = GrammarCompiler(Tokenizer(tmp_path), len(words)).compile("start: /[ab]*a[ab]{20}/", [])
        choices = [grammar.fork() for _ in range(4)]
        for tokens in np.random.default_rng(0).integers(2, size=(150, 4)).tolist():
            for choice, token in zip(choices, tokens, strict=True):
                choice.follow(token)
                yield choice.fault or (choice.mask.tolist(), choice.may_end)

    # A mask looks at a state for each word, and the answer itself passes through only one.
    words = ["".join(letters) for length in range(1, 6) for letters in product("ab", repeat=length)]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({word: number for number, word in enumerate(words)}, []))
    inner.decoder = decoders.ByteLevel()
    inner.save(str(tmp_path / "tokenizer.json"))
    assert [*masks(2500)] == [*masks(250_000)]
    assert "too many states" in [*masks(100)][-1]
    monkeypatch.setattr(grammars, "_TOKENS_BETWEEN_RESTARTS", 1000)
    assert "too many states" in [*masks(2500)][-1]
