"""Which of a checkpoint's tensors a model should have used, and did not."""

import re
from collections.abc import Iterable

from engine_worker.models.architectures.base import Architecture
from engine_worker.models.shard_model import split_model
from engine_worker.quantization.formats import Formats

_HARMLESS = (
    r"rotary_emb\.inv_freq$|position_ids$",  # tables that are computed
    r"(^|\.)mtp\.",  # predicts further tokens, for speculation
    r"vision_model\.head\.|vision_tower\.head\.",  # pools an image for classifying
    r"(^|\.)(audio_tower|embed_audio)\.",
)
_IMAGES = r"(^|\.)(visual|vision_tower|vision_model|embed_vision|multi_modal_projector)\."


def tensor_names(model: Architecture) -> set[str]:
    """All that the model reads."""
    (whole,) = split_model(model, 1, 1, Formats("q8"))
    return {each.name for parameter in whole.parameters for each in parameter.slices}


def describe_unused(names: Iterable[str], model: Architecture) -> str:
    """Lists those that are not known to be harmless. It is empty if all are."""
    harmless = re.compile("|".join([*_HARMLESS, *_of_this_model(model)]))
    found = [name for name in names if not harmless.search(name)]
    return ", ".join(map(repr, found[:4])) + (f" and {len(found) - 4} more" if len(found) > 4 else "")


def _of_this_model(model: Architecture) -> Iterable[str]:
    if model.pooling:  # heads for other tasks
        yield r"(^|\.)pooler\.|^cls\.|^lm_head\."
    if model.vision is None:
        yield _IMAGES
    elif model.vision.family == "llava":  # it takes its features from before the encoder's end
        yield r"vision_tower\..*(post_layernorm|encoder\.layers)\."
    if model.model_type in ("deepseek_v3", "glm4_moe"):  # one more layer, which predicts further tokens
        yield rf"\.layers\.{model.num_hidden_layers}\."
    if shared := getattr(model, "num_kv_shared_layers", 0):  # these read an earlier layer's keys and values
        layers = "|".join(map(str, range(model.num_hidden_layers - shared, model.num_hidden_layers)))
        yield rf"\.layers\.({layers})\.self_attn\.[kv]_(proj|norm)\."
