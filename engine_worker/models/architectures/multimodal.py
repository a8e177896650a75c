"""Idefics3 and LLaVA: a vision encoder in front of one of the text architectures.

Transformers omits default values from a nested config, so the defaults are listed here.
"""

from collections.abc import Callable

from engine_worker.models.architectures.config_fields import Fields, text_config

_LLAMA = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_QWEN = _LLAMA | {"vocab_size": 151936, "intermediate_size": 22016}
_TEXT_DEFAULTS = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"intermediate_size": 14336},
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "phi3": _LLAMA | {"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192},
}

_CLIP = {"model_type": "clip_vision_model", "patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_SIGLIP = {"patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_IDEFICS3_TOWER = _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_CLIP_COLOURS = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_PLAIN_COLOURS = {"image_mean": 0.5, "image_std": 0.5}


def _idefics3(given: Fields, processor: Fields) -> Fields:
    vision = _pixel_scaling(_PLAIN_COLOURS | processor) | {
        "family": "idefics3",
        "vision_config": _IDEFICS3_TOWER | _nested(given, "vision_config") | {"model_type": "siglip_vision_model"},
        "image_token_id": given.get("image_token_id", 128257),
        "scale_factor": given.get("scale_factor", 2),
    }
    return _text(given) | {"vision": vision, "tie_word_embeddings": given.get("tie_word_embeddings", False)}


def _llava(given: Fields, processor: Fields) -> Fields:
    tower = _nested(given, "vision_config")
    layers = given.get("vision_feature_layer", -2)
    is_siglip = tower.get("model_type") == "siglip_vision_model"
    vision = _pixel_scaling((_PLAIN_COLOURS if is_siglip else _CLIP_COLOURS) | processor) | {
        "family": "llava",
        "vision_config": (_SIGLIP if is_siglip else _CLIP) | tower,
        "image_token_id": given.get("image_token_index", given.get("image_token_id", 32000)),
        "vision_feature_layer": layers if isinstance(layers, list) else [layers],
        "vision_feature_select_strategy": given.get("vision_feature_select_strategy", "default"),
        "projector_hidden_act": given.get("projector_hidden_act", "gelu"),
        "multimodal_projector_bias": given.get("multimodal_projector_bias", True),
    }
    tied = {"tie_word_embeddings": True} if given.get("tie_word_embeddings") else {}
    return _text(given) | tied | {"vision": vision}


# By `model_type`. From config.json and the image processor's settings, each gives the text architecture's fields.
MULTIMODAL: dict[str, Callable[[Fields, Fields], Fields]] = {"idefics3": _idefics3, "llava": _llava}


def _text(given: Fields) -> Fields:
    text = text_config(given | {"text_config": _nested(given, "text_config")})
    dtype = {name: given[name] for name in ("torch_dtype", "dtype") if name in given}
    return _TEXT_DEFAULTS.get(str(text.get("model_type", "llama")), {}) | text | dtype


def _nested(given: Fields, name: str) -> Fields:
    if not isinstance(nested := given.get(name), dict):
        raise ValueError(f"{name} must be an object")
    return nested


def _pixel_scaling(processor: Fields) -> Fields:
    def by_channel(name: str, neutral: float) -> object:
        value = processor[name] if processor.get("do_normalize", True) else neutral
        return value if isinstance(value, list | tuple) else [value] * 3

    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    mean, std = by_channel("image_mean", 0), by_channel("image_std", 1)
    return {"rescale_factor": factor, "image_mean": mean, "image_std": std}
