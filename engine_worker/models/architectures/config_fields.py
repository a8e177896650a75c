"""Gathers the settings that a `config.json` may keep in several places: RoPE's, and a nested text model's."""

from typing import Any, TypeAlias

Fields: TypeAlias = dict[str, Any]

# For these, Transformers tells `null` from a missing key.
NULLABLE = ("sliding_window", "q_lora_rank", "norm_topk_prob", "rope_interleave")


def text_config(given: Fields) -> Fields:
    """A multimodal model's text fields. RoPE settings at the top are meant for it too, as nothing else reads them."""
    if not isinstance(text := given.get("text_config", {}), dict):
        raise ValueError("text_config must be an object")
    outer = merged_rope(given.get("rope_parameters"), given.get("rope_scaling"))
    return text | {"rope_scaling": merged_rope(text.get("rope_scaling"), outer)} if outer else text


def merged_rope(*places: object) -> Fields:
    """Later values win. Earlier ones stay, so that adding YaRN keeps the model's own `rope_theta`."""
    rope: Fields = {}
    for place in filter(None, places):
        if not isinstance(place, dict):
            raise ValueError(f"rope_parameters and rope_scaling must be objects, and one has {place!r:.40}")
        kind = next((place[key] for key in ("rope_type", "type") if place.get(key, "default") != "default"), None)
        if kind is not None and rope.setdefault("rope_type", kind) != kind:
            raise ValueError(f"RoPE of the kind {rope['rope_type']!r} cannot also be scaled with {kind!r}; keep one")
        for key in place.keys() - {"rope_type", "type"}:
            rope[key] = merged_rope(rope.get(key), place[key]) if isinstance(place[key], dict) else place[key]
    return rope


def one_rope(given: Fields) -> Fields:
    """Transformers 5 keeps all of RoPE in `rope_parameters`. Earlier versions spread it over the top level."""
    spread = {key: given[key] for key in ("rope_theta", "partial_rotary_factor") if key in given}
    rope = merged_rope(spread, given.get("rope_parameters"), given.get("rope_scaling"))
    if nested := [key for key, value in rope.items() if isinstance(value, dict)]:
        raise ValueError(f"rope_parameters or rope_scaling has settings under {min(nested)}, which this model lacks")
    return rope


def ropes_by_layer_type(given: Fields) -> tuple[Fields | None, Fields | None, Fields]:
    """The RoPE of full attention, that of sliding attention, and the settings that name no type of layer."""
    rope = merged_rope(given.get("rope_parameters"), given.get("rope_scaling"))
    return rope.pop("full_attention", None), rope.pop("sliding_attention", None), rope
