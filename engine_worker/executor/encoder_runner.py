"""Runs the vision encoder on image crops, a few blocks at a time, into the table that steps read embeddings from."""

from bisect import bisect_left

import numpy as np
import tvm_ffi
from tvm_ffi import Module, Tensor

from engine_worker.devices.device import Device
from engine_worker.devices.staging import StagingBuffers
from engine_worker.distributed.communicator import Communicator
from engine_worker.kernels.parameters import Parameter
from engine_worker.models.architectures.base import Architecture
from engine_worker.models.blocks.block import parameters_of
from engine_worker.models.shard_model import ShardModel
from engine_worker.models.vision.config import VisionConfig
from engine_worker.models.vision.encoder import patch_rows
from engine_worker.runtime import tensor_view
from engine_worker.scheduling.encoder_cache import NO_ENCODER, EncoderShape

CROP_TABLE_BYTES = 2**26


def encoder_shape(model: Architecture) -> EncoderShape:
    if (vision := model.vision) is None:
        return NO_ENCODER
    slots = CROP_TABLE_BYTES // (4 * vision.embed_size * model.hidden_size)
    return EncoderShape(max(2, min(slots, 1024)), vision.parts, vision.tower.rows)


class EncoderRunner:
    """Every shard has one. It does work and takes memory only in the first stage of a vision model."""

    def __init__(self, model: ShardModel, vm: Module, loaded: dict[Parameter, Tensor], device: Device) -> None:
        self._blocks = model.encoder
        self._device = device
        self._width = model.config.hidden_size
        self._vision = model.config.vision if model.encoder else None
        self._functions = [vm[block.function_name] for block in self._blocks]
        self._weights = [tvm_ffi.Array([loaded[each] for each in parameters_of([block])]) for block in self._blocks]

    def allocate(self, slots: int, steps_in_flight: int = 1) -> None:
        """The crop in slot n is `embed_size` rows of `table`, from row `n * embed_size`."""
        rows = slots * self._vision.embed_size if self._vision else 0
        self.table = self._device.allocate((max(rows, 1), self._width), "float32")
        if self._vision:
            self._patches = self._device.allocate(self._blocks[0].input_shape, "float32")
            self._staging = StagingBuffers(self._device, steps_in_flight, self._blocks[0].input_shape, "float32")
            self._states = self._device.allocate(self._blocks[-1].input_shape, "float32")

    def run(
        self, slot: int, pixels: bytes | np.ndarray | None, parts: range, communicator: Communicator | None
    ) -> None:
        """A crop's parts must come in order, with no other crop's between. Only the first needs its RGB bytes."""
        if (vision := self._vision) is None:
            return
        for number in parts:
            if number == 0:
                assert pixels is not None
                self._staging.next_array()[:] = patch_rows(pixels, vision, self._patches.shape[1])
                self._staging.upload(self._patches)
            is_last = number == vision.parts - 1
            x = self._patches if number == 0 else self._states if is_last else self._state_after(number - 1, vision)
            out = _slice(self.table, slot, vision.embed_size) if is_last else self._state_after(number, vision)
            self._functions[number](x, communicator, out, self._weights[number])

    def _state_after(self, part: int, vision: VisionConfig) -> Tensor:
        """Where a part writes. Past each depth that the projector reads, the next slice of the buffer is used."""
        return _slice(self._states, bisect_left(vision.kept_depths, (part + 1) // 2), vision.tower.rows)


def _slice(tensor: Tensor, number: int, rows: int) -> Tensor:
    width = tensor.shape[1]
    return tensor_view(tensor, (rows, width), number * rows * width)
