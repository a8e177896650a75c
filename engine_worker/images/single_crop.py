"""`ImageData`'s helpers, for callers of the engine who write their own prompts."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from engine_worker.checkpoints.model_config import read_image_processor
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.images.cropping import make_cropper
from engine_worker.images.decoding import open_images
from engine_worker.images.files import ImageFiles
from engine_worker.images.settings import ImageSettings
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.models.architectures.multimodal import MULTIMODAL
from engine_worker.models.vision.config import VisionConfig


class SingleCrop:
    def __init__(self, config: EngineConfig | Mapping[str, Any]) -> None:
        vision, self._processor = _from_folder(config) if isinstance(config, EngineConfig) else _from_fields(config)
        if vision is None:
            raise ValueError("this model takes no images")
        self.vision = vision

    def pixels(self, url: str, settings: ImageSettings) -> np.ndarray:
        if (files := ImageFiles([url], settings)).needs_fetching:
            with ThreadPoolExecutor(1) as thread:  # the caller's thread may have an event loop running
                thread.submit(asyncio.run, files.fetch()).result()
        (image,) = open_images(files.read(), settings.max_image_pixels)
        return make_cropper(self.vision, self._processor).crops(image.decode(), one_crop=True)[0]


def _from_folder(config: EngineConfig) -> tuple[VisionConfig | None, Fields]:
    checkpoint = find_checkpoint(config)
    return checkpoint.model.vision, read_image_processor(checkpoint.folder) if checkpoint.model.vision else {}


def _from_fields(config: Mapping[str, Any]) -> tuple[VisionConfig | None, Fields]:
    """A model's config has no image processor settings, so this uses the vision tower's defaults."""
    if (read := MULTIMODAL.get(config.get("model_type", ""))) is None:
        return None, {}
    vision = VisionConfig.model_validate(read({"text_config": {}, **config.get("model_config", config)}, {})["vision"])
    return vision, {} if vision.tower.is_clip else {"image_processor_type": "SiglipImageProcessor"}
