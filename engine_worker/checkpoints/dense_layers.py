"""Adds sentence-transformers' dense layers, which each have a folder of their own, to a model's tensors."""

from collections.abc import Iterable
from pathlib import Path

from engine_worker.checkpoints.reader import Reader, Region, Shape
from engine_worker.checkpoints.safetensors_files import WEIGHTS, SafetensorsReader
from engine_worker.checkpoints.sentence_transformers import DENSE
from engine_worker.models.architectures.base import Architecture
from engine_worker.quantization.quantize import Weights


def with_dense_layers(reader: Reader, folder: Path, model: Architecture) -> Reader:
    names = [layer.name.partition(".")[0] for layer in model.pooling.dense] if model.pooling else []
    layers = {name: SafetensorsReader([folder / name / WEIGHTS]) for name in names if name in DENSE}
    return _WithDenseLayers(reader, layers) if layers else reader


class _WithDenseLayers(Reader):
    """A layer's tensors are named after its folder, as in `2_Dense.linear.weight`."""

    def __init__(self, model: Reader, layers: dict[str, SafetensorsReader]) -> None:
        self._model = model
        self._layers = layers
        self._own_files = [path for layer in layers.values() for path in layer.files]
        self.settings = model.settings

    @property
    def files(self) -> list[Path]:
        return [*self._model.files, *self._own_files]

    @files.setter
    def files(self, paths: list[Path]) -> None:
        self._model.files = [path for path in paths if path not in self._own_files]

    @property
    def modules(self) -> tuple[str, ...]:
        return __name__, *self._model.modules

    def has(self, name: str) -> bool:
        return name.partition(".")[0] in self._layers or self._model.has(name)

    def unused(self, names: Iterable[str]) -> list[str]:
        return self._model.unused(names)

    def _read(self, name: str, shape: Shape, region: Region) -> Weights:
        folder, _, rest = name.partition(".")
        reader, name = (self._layers[folder], rest) if folder in self._layers else (self._model, name)
        return reader.read(name, shape, *(range(each.start, each.stop) for each in region))
