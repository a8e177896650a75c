"""A checkpoint's tokenizer."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import tokenizers
from tokenizers import normalizers

from engine_worker.errors import loading
from engine_worker.text.encoder_tokenizers import follow_class, gives_segments
from engine_worker.text.tokenizer_settings import add_listed_tokens, read_tokenizer_settings

# Most tokenizers have these as plain text, and clients look for them in completions, so they are never silent.
MARKUP = {"<think>", "</think>", "<tool_call>", "</tool_call>"}

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write a printable byte as itself, and the others as the code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        with loading("tokenizer"):
            path = folder / "tokenizer.json"
            text = path.read_text(encoding="utf-8-sig")
            try:
                self._inner = tokenizers.Tokenizer.from_str(text)
            except Exception as error:  # the library raises nothing more specific
                raise ValueError(f"{path} is not a valid tokenizer: {error}") from error
            settings = read_tokenizer_settings(folder)
            follow_class(self._inner, settings)
            add_listed_tokens(self._inner, settings)
            self._gives_segments = gives_segments(settings)
        saved_side = (self._inner.truncation or {}).get("direction")
        self.cuts_from_left = settings.get("truncation_side", saved_side) == "left"
        # Some files keep the settings of their training run, which would change prompts silently.
        self._inner.no_truncation()
        self._inner.no_padding()
        self._is_byte_level = "ByteLevel" in repr(self._inner.decoder)
        self._added = self._inner.get_added_tokens_decoder()
        self.added_tokens = frozenset(token.content for token in self._added.values())
        special = {token.content: number for number, token in self._added.items() if token.special}
        self.silent_tokens_by_text = {text: number for text, number in special.items() if text not in MARKUP}
        self.silent_tokens = frozenset(self.silent_tokens_by_text.values())

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        return self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """Without special tokens."""
        return [each.ids for each in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def special_tokens_around(self, texts: int) -> tuple[list[list[int]], bool]:
        """Those before, between and after one text or a pair, and whether the last text is a segment of its own."""
        probe = self._inner.encode("a", "a" if texts == 2 else None)
        around: list[list[int]] = [[] for _ in range(texts + 1)]
        seen, segment = 0, 0
        for token, text, type_id in zip(probe.ids, probe.sequence_ids, probe.type_ids, strict=True):
            if text is None:
                around[seen].append(token)
            else:
                seen, segment = text + 1, type_id
        return around, segment > 0 and self._gives_segments

    def fold_case(self) -> None:
        """From now on, text is encoded in lower case."""
        self._inner.normalizer = normalizers.Sequence(
            [normalizers.Lowercase(), *filter(None, [self._inner.normalizer])]
        )

    def decode(self, tokens: Sequence[int], *, keep_silent: bool = False) -> str:
        shown = [token for token in tokens if keep_silent or token not in self.silent_tokens]
        if len(shown) > 1000:  # only this form releases the GIL, but it costs more
            return self._inner.decode_batch([shown], skip_special_tokens=False)[0]
        return self._inner.decode(shown, skip_special_tokens=False)

    def drop_marks(self, mark: str, after: str, tokens: Collection[str]) -> None:
        """From now on, a mark that follows one of these characters is not encoded, but breaks up these added tokens."""
        if not after:
            return
        # Normalizing comes after the search for added tokens, except for those that ask for the other order.
        for token in self._added.values():
            if token.normalized and token.content in tokens:
                options = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
                self._inner.add_tokens([tokenizers.AddedToken(token.content, normalized=False, **options)])
        drop = normalizers.Replace(tokenizers.Regex(f"(?<=[{re.escape(after)}]){mark}"), "")
        self._inner.normalizer = normalizers.Sequence([drop, *filter(None, [self._inner.normalizer])])

    def vocabulary(self) -> dict[str, int]:
        return self._inner.get_vocab()

    def token_bytes(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        piece = self._inner.id_to_token(token) or ""
        if token in self._added and (self._is_byte_level or self._added[token].special):
            return piece.encode()
        if self._is_byte_level:
            return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else piece.encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()
