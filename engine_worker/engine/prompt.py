"""Turns a request's inputs into prompt tokens and images."""

import hashlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine_worker.data import Data, ImageData, TextData
from engine_worker.data.request import PoolingInput, check_prompt
from engine_worker.errors import RequestError
from engine_worker.models.architectures.base import Architecture
from engine_worker.scheduling.encoder_cache import Crop
from engine_worker.text.tokenizer import Tokenizer


@dataclass
class Prompt:
    tokens: list[int] = field(default_factory=list)  # an image's positions hold the model's image token
    images: dict[int, ImageData] = field(default_factory=dict)  # by their first position

    def crops(self, cache_scope: tuple[str, ...]) -> list[Crop]:
        """The scope is mixed into the digests, or the encoder's cache would show what another tenant has sent."""
        salt = int.from_bytes(hashlib.sha256(repr(cache_scope).encode()).digest()[:16]) if self.images else 0
        return [Crop(image.digest ^ salt, range(start, start + len(image))) for start, image in self.images.items()]


def read_prompt(inputs: Sequence[Data], tokenizer: Tokenizer, model: Architecture, context: int) -> Prompt:
    """Raises `RequestError`."""
    prompt = Prompt()
    for data in inputs:
        if isinstance(data, TextData):
            prompt.tokens += tokenizer.encode(data.text, add_special_tokens=not prompt.tokens)
        elif isinstance(data, ImageData):
            prompt.images[len(prompt.tokens)] = data
            prompt.tokens += _placeholders(data, model)
        elif isinstance(data, PoolingInput):
            raise RequestError("This model generates text, and gives no vectors or scores.", "prompt")
        else:
            prompt.tokens += map(operator.index, data.token_ids)
    check_prompt(prompt.tokens, model.vocab_size, context)
    return prompt


def _placeholders(image: ImageData, model: Architecture) -> list[int]:
    if (vision := model.vision) is None:
        raise RequestError("This model takes no images.", "prompt")
    (_, height, width, _) = image.pixels.shape
    side = vision.input_size
    if (height, width, len(image)) != (side, side, vision.embed_size):
        wanted = f"This model takes crops of {side} x {side} pixels with an embed size of {vision.embed_size}"
        raise RequestError(f"{wanted}, not {width} x {height} with {len(image)}.", "prompt")
    return [vision.image_token_id] * vision.embed_size
