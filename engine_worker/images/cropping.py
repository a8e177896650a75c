"""Cuts an image into the encoder's crops, with exactly the pixels that Transformers' processors give."""

import math
from abc import abstractmethod
from typing import Annotated

import numpy as np
from PIL import Image
from pydantic import BaseModel, BeforeValidator, PositiveInt

from engine_worker.checkpoints.json_files import validate_settings
from engine_worker.images.decoding import EncodedImage
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.models.vision.config import VisionConfig

Size = tuple[int, int]  # width and height
IDEFICS3_MAX_EDGE = 4096
# Transformers enlarges a thin strip to gigabytes before it crops or shrinks it. Past this size, we skip that step.
MAX_INTERMEDIATE_PIXELS = 2**26


class Edges(BaseModel):
    longest_edge: PositiveInt | None = None
    shortest_edge: PositiveInt | None = None
    width: PositiveInt | None = None
    height: PositiveInt | None = None

    @property
    def exact(self) -> Size | None:
        return (self.width, self.height) if self.width and self.height else None


def _number_as(*names: str) -> BeforeValidator:
    """Older files give a size as one number."""
    return BeforeValidator(lambda given: dict.fromkeys(names, given) if isinstance(given, int) else given)


class Cropper(BaseModel):
    """Its fields are those of an image processor's settings."""

    side: PositiveInt  # of a crop
    do_resize: bool = True

    def markup(self, size: Size, one_crop: bool) -> list[str]:
        """The text before each crop of an image of this size, and the text after the last."""
        return ["", ""]

    def crops(self, image: Image.Image, one_crop: bool) -> list[np.ndarray]:
        return [np.asarray(crop)[None] for crop in self._cut(image, one_crop)]

    @abstractmethod
    def _cut(self, image: Image.Image, one_crop: bool) -> list[Image.Image]: ...

    @abstractmethod
    def fits_encoder(self) -> bool: ...


class Idefics3Cropper(Cropper):
    """A grid of crops, and then the whole image scaled down to one."""

    resample: Image.Resampling = Image.Resampling.LANCZOS
    size: Edges = Edges(longest_edge=4 * 364)
    max_image_size: Edges | None = None
    do_image_splitting: bool = True

    def markup(self, size: Size, one_crop: bool) -> list[str]:
        columns, rows = (1, 1) if one_crop else self._grid(self._resized(size))
        separator = "<fake_token_around_image>"
        texts = []
        line_end = ""
        if columns * rows > 1:
            for row in range(1, rows + 1):
                for column in range(1, columns + 1):
                    texts.append(f"{line_end if column == 1 else ''}{separator}<row_{row}_col_{column}>")
                line_end = "\n"
        return [*texts, f"{2 * line_end}{separator}<global-img>", separator]

    def fits_encoder(self) -> bool:
        has_size = bool(self.size.longest_edge or self.size.exact)
        return has_size and (self.max_image_size is None or self.max_image_size.longest_edge == self.side)

    def _cut(self, image: Image.Image, one_crop: bool) -> list[Image.Image]:
        side = self.side
        image = image.resize(self._resized(image.size), self.resample)
        columns, rows = (1, 1) if one_crop else self._grid(image.size)
        image = image.resize((columns * side, rows * side), self.resample)
        if columns * rows == 1:
            return [image]
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        grid_crops = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return [*grid_crops, image.resize((side, side), self.resample)]

    def _resized(self, size: Size) -> Size:
        if not self.do_resize:
            return size
        if not self.size.longest_edge:
            return self.size.exact or size
        width, height = _with_long_edge(size, self.size.longest_edge)
        size = (width, height + height % 2 or 1) if size[0] >= size[1] else (width + width % 2 or 1, height)
        width, height = _with_long_edge(size, IDEFICS3_MAX_EDGE) if max(size) > IDEFICS3_MAX_EDGE else size
        return width or 1, height or 1

    def _grid(self, size: Size) -> Size:
        if not self.do_image_splitting:
            return 1, 1
        width, height = _with_long_edge(size, math.ceil(max(size) / self.side) * self.side)
        return math.ceil(width / self.side) or 1, math.ceil(height / self.side) or 1


def _with_long_edge(size: Size, edge: int) -> Size:
    """Dividing in another order would round some sizes the other way."""
    aspect = size[0] / size[1]
    return (edge, int(edge / aspect)) if size[0] >= size[1] else (int(edge * aspect), edge)


class LlavaCropper(Cropper):
    """One crop. CLIP's processor keeps the middle square, SigLIP's stretches, and LLaVA's own may pad first."""

    image_processor_type: str = "CLIPImageProcessor"
    resample: Image.Resampling = Image.Resampling.BICUBIC
    size: Annotated[Edges, _number_as("shortest_edge")] | None = None
    crop_size: Annotated[Edges, _number_as("width", "height")] | None = None
    do_center_crop: bool | None = None
    do_pad: bool = False
    image_mean: tuple[float, float, float] | float = (0.48145466, 0.4578275, 0.40821073)

    def fits_encoder(self) -> bool:
        square = (self.side, self.side)
        if not self._center_crops:
            return self.do_resize and self._resized((1, 1) if self._pads else (2, 1)) == square
        has_size = self.size is None or bool(self.size.shortest_edge or self.size.exact)
        return has_size and (self.crop_size is None or self.crop_size.exact == square)

    @property
    def _is_siglip(self) -> bool:
        return self.image_processor_type.startswith("Siglip")

    @property
    def _center_crops(self) -> bool:
        return not self._is_siglip if self.do_center_crop is None else self.do_center_crop

    @property
    def _pads(self) -> bool:
        return self.do_pad and self.image_processor_type.startswith("Llava")

    def _cut(self, image: Image.Image, one_crop: bool) -> list[Image.Image]:
        side = self.side
        image = self._padded(image) if self._pads else image
        width, height = self._resized(image.size)
        left, top = (width - side) // 2, (height - side) // 2
        if width * height <= MAX_INTERMEDIATE_PIXELS:
            return [image.resize((width, height), self.resample).crop((left, top, left + side, top + side))]
        scale = image.width / width, image.height / height
        x0, y0, x1, y1 = max(left, 0), max(top, 0), min(left + side, width), min(top + side, height)
        kept = x0 * scale[0], y0 * scale[1], min(x1 * scale[0], image.width), min(y1 * scale[1], image.height)
        return [image.resize((side, side), self.resample, kept)]

    def _resized(self, size: Size) -> Size:
        if not self.do_resize:
            return size
        usual = Edges(width=self.side, height=self.side) if self._is_siglip else Edges(shortest_edge=self.side)
        if not (short := (wanted := self.size or usual).shortest_edge):
            return wanted.exact or size
        long = int(short * max(size) / min(size))
        return (short, long) if size[0] <= size[1] else (long, short)

    def _padded(self, image: Image.Image) -> Image.Image:
        image = image.reduce(math.ceil(max(image.size) / MAX_INTERMEDIATE_PIXELS**0.5))
        edge = max(image.size)
        colour = tuple(int(mean * 255) for mean in np.broadcast_to(self.image_mean, 3))
        square = Image.new("RGB", (edge, edge), colour)
        square.paste(image, ((edge - image.width) // 2, (edge - image.height) // 2))
        return square


def decode_crops(cropper: Cropper, image: EncodedImage, one_crop: bool) -> list[np.ndarray]:
    return cropper.crops(image.decode(), one_crop)


def make_cropper(vision: VisionConfig, processor: Fields) -> Cropper:
    kind: type[Cropper] = Idefics3Cropper if vision.family == "idefics3" else LlavaCropper
    side = vision.input_size
    cropper = validate_settings(processor | {"side": side}, kind, "the image processor's settings")
    if not cropper.fits_encoder():
        raise ValueError(f"the image processor's settings do not give crops of {side} x {side}, as the encoder needs")
    return cropper
