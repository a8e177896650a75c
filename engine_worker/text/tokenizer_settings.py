"""What the files beside tokenizer.json add to it, in Transformers' order of precedence."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized")


def read_tokenizer_settings(folder: Path) -> dict[str, Any]:
    """The older files count only if tokenizer_config.json does not list the added tokens itself."""
    settings = _read(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return _read(folder / "special_tokens_map.json") | settings
    added = {number: {"content": text} for text, number in _read(folder / "added_tokens.json").items()}
    return settings | _read(folder / "special_tokens_map.json") | {"older_added_tokens": added}


def add_listed_tokens(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Fine-tunes often add or mark a token in the settings alone."""
    known = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    older = {at: each for at, each in settings.get("older_added_tokens", {}).items() if each["content"] not in known}
    named, changed = _special_texts(settings), []
    for _, fields in sorted(settings.get("added_tokens_decoder", older).items(), key=lambda item: int(item[0])):
        text, before = fields["content"], known.get(fields["content"])
        special = bool(fields.get("special") or text in named or (before and before.special))
        token = AddedToken(text, special=special, **{name: fields[name] for name in _OPTIONS if name in fields})
        if repr(token) != repr(before):
            changed.append(token)
            known[text] = token
    changed += [AddedToken(text, special=True) for text in named if text not in known]
    if changed:
        tokenizer.add_tokens(changed)


def _special_texts(settings: dict[str, Any]) -> list[str]:
    named = [settings.get(f"{kind}_token") for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens", [])
    tokens = [*named, *(extra.values() if isinstance(extra, dict) else extra)]
    return [token["content"] if isinstance(token, dict) else token for token in tokens if token]


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return {name: value for name, value in settings.items() if value is not None}
