"""Puts a chat's images into its prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from deployments.frontend.chat_template import IMAGE_MARK
from deployments.frontend.image_loader import in_decoder
from engine_worker.checkpoints.model_config import read_image_processor
from engine_worker.checkpoints.source import Checkpoint
from engine_worker.data import Data, ImageData, TokenData
from engine_worker.errors import RequestError
from engine_worker.images.cropping import decode_crops, make_cropper
from engine_worker.images.decoding import EncodedImage
from engine_worker.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class PromptImage:
    image: EncodedImage
    is_one_crop: bool


class ImagePrompts:
    """The tokens follow from the images' sizes alone, so a prompt can be refused before any pixel is decoded."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        vision = checkpoint.model.vision
        assert vision is not None
        self._tokenizer = tokenizer
        self._token = vision.image_token_id
        self.embed_size = vision.embed_size
        self._cropper = make_cropper(vision, read_image_processor(checkpoint.folder))
        self.placeholder = tokenizer.decode([self._token], keep_silent=True).strip()
        if self._encode(self.placeholder).count(self._token) != 1:
            raise ValueError(f"tokenizer.json has no special token for the image token id, {self._token}")
        # The placeholder as ordinary tokens, for when a user types it. Encoding it in two halves avoids the special
        # token. The line break stops a tokenizer from adding a space, as it may at the start of a text.
        halves = self.placeholder[:1], self.placeholder[1:]
        skipped = len(self._encode("\n"))
        self._literal_tokens = [token for half in halves for token in self._encode(f"\n{half}")[skipped:]]

    def tokens(self, text: str, images: Sequence[PromptImage], add_special_tokens: bool) -> list[int]:
        """`text` has a mark for each image. The result has the image token at the positions of crops only."""
        first, *later = text.split(IMAGE_MARK)
        if len(later) != len(images):
            cause = f"The model's chat template shows {len(later)} images for the {len(images)} in these messages."
            raise RequestError(f"{cause} Try them in a user's message.", "messages")
        segments = [first]  # a crop goes between each pair
        for each, after in zip(images, later, strict=True):
            opening, *rest = self._cropper.markup(each.image.size, each.is_one_crop)
            segments[-1:] = [segments[-1] + opening, *rest[:-1], rest[-1] + after]
        expansions: list[list[int]] = []  # what each placeholder of the joined text becomes
        for segment in segments:  # a placeholder inside one is the user's own text
            expansions += [self._literal_tokens] * segment.count(self.placeholder) + [[self._token] * self.embed_size]
        # Encoded as a whole, because a tokenizer may treat the start of a text differently.
        tokens = self._tokenizer.encode(self.placeholder.join(segments), add_special_tokens=add_special_tokens)
        if tokens.count(self._token) != len(expansions) - 1:
            raise RequestError(f"The messages hold text that this model takes for {self.placeholder}.", "messages")
        next_expansion = iter(expansions).__next__
        return [each for token in tokens for each in (next_expansion() if token == self._token else (token,))]

    def inputs(self, tokens: list[int], images: Sequence[PromptImage]) -> list[Data]:
        inputs: list[Data] = []
        start = 0
        for each in images:
            width, height = each.image.size
            for pixels in in_decoder(width * height, decode_crops, self._cropper, each.image, each.is_one_crop):
                end = tokens.index(self._token, start)
                inputs += [TokenData(tokens[start:end])] * (end > start) + [ImageData(pixels, self.embed_size)]
                start = end + self.embed_size
        return inputs + [TokenData(tokens[start:])] * (start < len(tokens))

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
