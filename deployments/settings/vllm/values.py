"""Reads the values of those of vLLM's options that become settings."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from engine_worker.config import MAX_DRAFT_LENGTH, Quantization


@dataclass(frozen=True)
class Outcome:
    settings: dict[str, Any] = field(default_factory=dict)
    note: str = ""  # for the user, if the option is not followed to the letter


Reader = Callable[[Any], Outcome]  # raises `ValueError` to refuse the value, and says what to use instead

_OFF = (None, False, "false", "False")
_DTYPES = {"half": "float16", "float": "float32"}
# These only name what a quantized checkpoint's config says. vLLM's other methods quantize a plain one as it loads.
_CHECKPOINT_FORMATS = re.compile(
    r"(auto_)?(awq|gptq)(_marlin)?|compressed-tensors|moe_wna16|(gpt_oss_)?mxfp4|gguf|(fbgemm_)?fp8"
)


def is_on(value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("must be true or false") from None


def json_object(value: Any) -> dict[str, Any]:
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise ValueError("""must be a JSON object; quote it whole, as '{"key": "value"}'""")
    return found


def count(value: Any) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    found = re.fullmatch(r"([0-9]{1,18})([KMG]?)|([0-9]{1,18}(?:\.[0-9]+)?)([kmg])", str(value).strip())
    if found is None:
        raise ValueError("must be a whole number, such as 4096, 32K for 32,768 or 25.6k for 25,600")
    if found[1]:
        return int(found[1]) * 1024 ** ["", "K", "M", "G"].index(found[2])
    return int(float(found[3]) * 1000 ** ["", "k", "m", "g"].index(found[4]))


def renamed(setting: str) -> Reader:
    return lambda value: Outcome({setting: value})


def switch(setting: str, on: Any, off: Any) -> Reader:
    return lambda value: Outcome({setting: on if is_on(value) else off})


def at_most(setting: str, most: int) -> Reader:
    """For an upper bound, which a lower one keeps too."""

    def read(value: Any) -> Outcome:
        wanted = count(value)
        return Outcome({setting: min(wanted, most)}, f"lowered to {most}, the most here" if wanted > most else "")

    return read


def context(value: Any) -> Outcome:
    if str(value).strip().lower() in ("-1", "auto"):  # the longest that fits, which is the default here
        return Outcome()
    return Outcome({"max_single_sequence_length": count(value)})


def dtype(value: Any) -> Outcome:
    name = str(value).removeprefix("torch.")
    if name not in ("auto", "bfloat16", *_DTYPES, *_DTYPES.values()):
        raise ValueError("must be auto, bfloat16, float16, half, float32 or float")
    return Outcome() if name == "auto" else Outcome({"dtype": _DTYPES.get(name, name)})


def quantization(value: Any) -> Outcome:
    if value in get_args(Quantization):
        return Outcome({"quantization": value})
    if value == "None":
        return Outcome()
    if _CHECKPOINT_FORMATS.fullmatch(str(value)):
        return Outcome(note="not needed, since a quantized checkpoint names its format; for a plain one, use q8 or q4")
    raise ValueError(f"use one of {', '.join(get_args(Quantization))}, or leave it out")


def kv_cache_dtype(value: Any) -> Outcome:
    if value in ("int8", "int8_per_token_head"):
        return Outcome({"kv_cache_dtype": "int8"})
    if str(value) in ("auto", "", "None"):
        return Outcome({"kv_cache_dtype": "auto"})
    if value in ("float16", "bfloat16"):
        return Outcome({"kv_cache_dtype": "auto"}, "taken as auto, which has 16 bits or more")
    raise ValueError("use int8 on a CPU, or leave it out, and lower --max-model-len if memory is short")


def names(value: Any) -> Outcome:
    first, *others = value if isinstance(value, list | tuple) and value else [value or None]
    return Outcome({"served_model_name": first} | ({"model_aliases": others} if others else {}))


def speculation(value: Any) -> Outcome:
    config = {key: each for key, each in json_object(value).items() if each is not None}
    model, length = config.pop("model", None), count(config.pop("num_speculative_tokens", 0))
    method = config.pop("method", "ngram" if model in ("ngram", "[ngram]") else "draft_model")
    settings: dict[str, Any] = {"spec_draft_length": min(length, MAX_DRAFT_LENGTH)}
    if method in ("ngram", "ngram_gpu"):
        settings |= {"speculative_mode": "ngram"}
    elif method != "draft_model":  # such as eagle or mtp
        return Outcome(note="left out, which changes only the speed; the methods here are ngram and draft_model")
    elif model:
        settings |= {"speculative_mode": "small_draft", "additional_models": [model]}
    else:
        raise ValueError("name a draft model, or use the method ngram")
    notes = [f"num_speculative_tokens is lowered to {MAX_DRAFT_LENGTH}"] if length > MAX_DRAFT_LENGTH else []
    notes += [f"{', '.join(config)} left out, which changes only the speed"] if config else []
    return Outcome(settings, "; ".join(notes))


def structured_outputs(value: Any) -> Outcome:
    needless = ("backend", "reasoning_parser", "reasoning_parser_plugin", "disable_fallback")
    if asked := [key for key, each in json_object(value).items() if key not in needless and each not in _OFF]:
        raise ValueError(f"{asked[0]} is not supported; say in each request's schema or grammar what it allows")
    return Outcome(note="not needed, since llguidance enforces every grammar")
