"""GPTQ's layout: [input, output], with the codes packed along the inputs and the zeros along the outputs."""

from typing import Literal

from pydantic import AliasChoices, BaseModel, Field

from engine_worker.checkpoints.quantized.scheme import (
    FLOAT_TYPES,
    Module,
    Scheme,
    codes_of,
    integer_type,
    scaled_integers,
    skipping,
)
from engine_worker.checkpoints.reader import Region, Shape
from engine_worker.quantization.code_types import CodeType
from engine_worker.quantization.quantize import Weights
from engine_worker.quantization.stored_types import IN_A_LAYER, StoredTypes


class _Rounding(BaseModel):
    bits: Literal[4, 8] = 4
    group_size: int = 128  # -1 for a whole row
    sym: bool = True
    desc_act: bool = False  # act-order: the columns were grouped by their activations, and `g_idx` lists the groups
    static_groups: bool = False

    @property
    def code_type(self) -> CodeType:
        is_scattered = self.desc_act and not self.static_groups and self.group_size > 0
        return integer_type(self.bits, self.sym, self.group_size, is_scattered)


class Gptq(Scheme, _Rounding):
    tensors = ("qweight", "qzeros", "scales", "g_idx")

    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        default="gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, _Rounding] = Field(default_factory=dict)  # by "+:pattern", or by "-:pattern" to skip layers
    modules_in_block_to_quantize: tuple[tuple[str, ...] | str, ...] = ()

    @property
    def stored_types(self) -> StoredTypes:
        def changed(rounding: _Rounding) -> CodeType:
            return self.model_copy(update=rounding.model_dump(exclude_unset=True)).code_type

        rules = [
            (key[2:], None) if key.startswith("-:") else (key.removeprefix("+:"), changed(rounding))
            for key, rounding in self.dynamic.items()
        ]
        lists = ([each] if isinstance(each, str) else each for each in self.modules_in_block_to_quantize)
        listed = [pattern for pattern, _ in skipping(name for names in lists for name in names)]
        return *rules, (listed[0] if listed else IN_A_LAYER, self.code_type)

    def read(self, module: Module, shape: Shape, region: Region) -> Weights | None:
        if "qweight" not in module:
            return None
        (outputs, inputs), (rows, columns) = shape, region
        roundings = [self, *self.dynamic.values()]
        found = 32 * len(module.get("qweight", "int32")) // inputs
        bits = found if any(each.bits == found for each in roundings) else self.bits
        count = len(module.get("scales", *FLOAT_TYPES))
        scales = module.get("scales", *FLOAT_TYPES, shape=(count, outputs))
        words = module.get("qweight", "int32", shape=(inputs * bits // 32, outputs))
        zeros = codes_of(module.get("qzeros", "int32", shape=(count, outputs * bits // 32)), bits, rows)
        if self.checkpoint_format == "gptq":  # it stores one less
            zeros = (zeros + 1) & (2**bits - 1)
        if "g_idx" in module:
            groups = module.listed_groups("g_idx", count, inputs, columns)
        else:
            groups = module.blocks(count, inputs, columns, [each.group_size for each in roundings])
        return scaled_integers(bits, codes_of(words.T[rows], bits, columns), zeros.T, scales[:, rows].T, groups)
