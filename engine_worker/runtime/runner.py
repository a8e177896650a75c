"""Loads one shard's slice of a model, and runs steps on it."""

import logging
from contextlib import ExitStack

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from engine_worker.checkpoints.library import compiled_library
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.checkpoints.weights import converted_weights, split_parameters, weight_bytes
from engine_worker.config import EngineConfig
from engine_worker.errors import LoadError, loading
from engine_worker.kernels.cpu import CpuKernels
from engine_worker.kernels.cpu.processors import usable_processors
from engine_worker.models.layout import Place, split_model
from engine_worker.models.llama import Llama
from engine_worker.models.rope import rotation_table
from engine_worker.runtime.collectives import Communicator
from engine_worker.runtime.host import allocate, free_memory
from engine_worker.runtime.step_inputs import StepInputs, lay_out
from engine_worker.scheduling.step import Step
from engine_worker.trace import EventTraceRecorder, span

logger = logging.getLogger(__name__)


class ShardRunner:
    """Every shard of a group must be given the same steps in the same order."""

    def __init__(self, config: EngineConfig, place: Place, recorder: EventTraceRecorder | None = None) -> None:
        """Finds the model, and checks that the whole group fits. No shard may `load` before all have done this."""
        self.place, self._recorder, self._cache_root = place, recorder, config.cache_root
        self.checkpoint = find_checkpoint(config)
        with loading("model discovery"):
            self._slices = split_model(self.checkpoint.model, place.stages, place.ranks)
        kernels = CpuKernels(usable_processors()[0], config.quantization)
        models = [Llama(self.checkpoint.model, part, kernels) for part in self._slices]
        self._model = models[place.index]
        if (needed := sum(map(weight_bytes, models))) > (free := free_memory()):
            raise LoadError("weights", f"they take {needed / 1e9:.1f} GB, and only {free / 1e9:.1f} GB is free")

    def load(self, threads: int, communicator: Communicator | None = None) -> None:
        model, self._communicator = self._model, communicator
        with loading("library"):
            library = compiled_library(model, self._cache_root)
            self._step = relax.VirtualMachine(tvm.runtime.load_module(str(library.path)), tvm.cpu())["step"]
            tvm_ffi.get_global_func("shardserve.attach_thread_pool")(str(library.path), threads)

        with loading("weights"):
            weights = converted_weights(model, self.checkpoint.weight_files(), self._cache_root)
            size = weights.path.stat().st_size
            content = allocate((size,), "uint8", huge_pages=True)
            with weights.path.open("rb") as file:
                file.readinto(content.data)
            self._parameters = _tensor_list(split_parameters(model, content))

        # With the checksums of the other shards, this tells which groups give the same answers.
        self.fingerprint = f"{library.path.parent.name} {weights.checksum}"
        part = model.part
        logger.info(
            "Loaded %s: layers %s, query heads %s, %.0f MB in %s, %d thread(s)",
            self.place,
            _first_to_last(part.layers),
            _first_to_last(part.query_heads),
            size / 1e6,
            model.kernels.name,
            threads,
        )

    @property
    def group_bytes_per_token(self) -> int:
        """What a cached token takes on all shards together."""
        heads = sum(len(part.layers) * len(part.kv_heads) for part in self._slices)
        return 2 * heads * self._model.heads.size * np.dtype(self._model.kernels.cache_dtype).itemsize

    def allocate_cache(self, pages: int, context: int) -> None:
        model = self._model
        self._caches = _tensor_list(
            [allocate((pages, *model.page_shape), model.kernels.cache_dtype) for _ in model.layers]
        )
        self._rotations = tvm.runtime.tensor(rotation_table(model.config.rope_parameters, model.heads.size, context))

    def run(self, step: Step) -> np.ndarray | None:
        """On the leader, returns the logits of the chunks that want them."""
        place, inputs = self.place, lay_out(step)
        if place.is_first_stage:
            x = _integers(inputs.tokens)
        else:
            x = self._receive(place.index - place.ranks, len(inputs.tokens), self._model.config.hidden_size)
        with ExitStack() as spans:
            for name, is_decode in (("prefill", False), ("decode", True)):
                ids = {chunk.request_id: None for chunk in step.chunks if chunk.is_decode == is_decode}
                spans.enter_context(span(self._recorder, list(ids), name))
            result = self._forward(x, inputs)
        if place.is_leader:
            return self._gather_logits(result)
        assert self._communicator is not None
        self._communicator.send(place.index - place.rank if place.is_last_stage else place.index + place.ranks, result)
        return None

    def _forward(self, x: tvm_ffi.Tensor, inputs: StepInputs) -> tvm_ffi.Tensor:
        tables = _integers(inputs.runs), _integers(inputs.page_table), _integers(inputs.picks)
        return self._step(x, *tables, self._rotations, self._caches, self._communicator, self._parameters)

    def _gather_logits(self, own: tvm_ffi.Tensor) -> np.ndarray:
        others = self._slices[self.place.index + 1 :]
        parts = [own, *(self._receive(part.place.index, own.shape[0], len(part.vocabulary)) for part in others)]
        return np.concatenate([np.from_dlpack(part) for part in parts], axis=1)[:, : self._model.config.vocab_size]

    def _receive(self, shard: int, rows: int, columns: int) -> tvm_ffi.Tensor:
        assert self._communicator is not None
        tensor = tvm.runtime.empty((rows, columns), "float32")
        self._communicator.receive(shard, tensor)
        return tensor


def _integers(values: list) -> tvm_ffi.Tensor:
    return tvm.runtime.tensor(np.array(values, np.int32))


def _tensor_list(arrays: list[np.ndarray]) -> tvm_ffi.Array:
    return tvm_ffi.Array([tvm.runtime.from_dlpack(array) for array in arrays])


def _first_to_last(items: range) -> str:
    return f"{items[0]}-{items[-1]}"
