"""A checkpoint's tokenizer."""

import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers.decoders import DecodeStream

from engine_worker.errors import loading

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
            try:
                spec = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
            except ValueError as error:
                raise ValueError(f"{path} is not a valid tokenizer: {error}") from error
            self._is_byte_level = "ByteLevel" in repr(spec.decoder)
            self._compiled = spec.compile()
            self._added = self._compiled.added_tokens

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Some files keep their training run's truncation, which would shorten prompts silently.
        return self._compiled.encode(text, add_special_tokens=add_special_tokens, padding=None, truncation=None).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._compiled.decode(tokens, skip_special_tokens=True)

    def decode_stream(self, context: Sequence[int]) -> DecodeStream:
        return self._compiled.decode_stream(context or None, skip_special_tokens=True)

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be part of a character."""
        piece = self._compiled.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF[character] for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()
