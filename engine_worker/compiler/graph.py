"""Builds the Relax functions of a library, by running forward passes on symbolic tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from tvm.ir import IRModule
from tvm.relax.frontend import nn

from engine_worker.constants import (
    BAND_FIELDS,
    LOAD_COUNTERS,
    MAX_STEP_SEQUENCES,
    MAX_STEP_TOKENS,
    RUN_FIELDS,
    SCAN_FIELDS,
)
from engine_worker.kernels.lora import Adapters
from engine_worker.kernels.lora_slots import SlotTensor
from engine_worker.kernels.operations import Ops
from engine_worker.kernels.parameters import Parameter
from engine_worker.kernels.target import CompileTarget
from engine_worker.models.blocks.block import ForwardContext, parameters_of
from engine_worker.models.shard_model import ShardModel
from engine_worker.models.vision.encoder import EncoderBlock


@dataclass(frozen=True)
class RelaxFunction:
    """Once compiled, it takes the inputs, and then a list of the parameters' tensors if it has any."""

    body: Callable[..., Any]  # takes `Ops`, and every input except `communicator` by name
    inputs: dict[str, Any]  # a spec, or a list of specs, for each
    parameters: Sequence[Parameter | SlotTensor] = ()


def export(target: CompileTarget, functions: dict[str, RelaxFunction]) -> IRModule:
    module, _ = nn.Module().export_tvm({name: _method(target, each) for name, each in functions.items()})
    # With bounds, TVM reuses a few fixed buffers instead of keeping some for every row count it has seen.
    bounds = {"rows": MAX_STEP_TOKENS, "logit_rows": MAX_STEP_SEQUENCES}
    for name, function in functions.items():
        # On each call, TVM checks the shapes of only the first `num_input` arguments, so it skips the weights.
        module[name] = module[name].with_attr({"tir_var_upper_bound": bounds, "num_input": len(function.inputs)})
    return module


def export_model(target: CompileTarget, model: ShardModel) -> IRModule:
    """A shard's functions: `step`, the vision encoder's, and on the leader the sampler's if the device samples."""
    functions = {"step": _step(model)} | {block.function_name: _encode(block) for block in model.encoder}
    if (place_tokens := import_module(target.ops_module).OPS.place_tokens) and model.coord.is_first_stage:
        tables = {"sampled": nn.spec.Tensor(["samples"], "int32"), "tokens": nn.spec.Tensor(["rows"], "int32")}
        functions["place_tokens"] = RelaxFunction(lambda ops, sampled, tokens: place_tokens(sampled, tokens), tables)
    if model.coord.is_leader and not model.config.pooling:
        functions |= sampler_functions(target, model.config.vocab_size, model.coord.ranks)
    return export(target, functions)


def sampler_functions(target: CompileTarget, vocab_size: int, ranks: int) -> dict[str, RelaxFunction]:
    if (describe := import_module(target.ops_module).OPS.sample) is None:
        return {}
    bodies, inputs = describe(vocab_size, ranks)
    return {name: RelaxFunction(body, inputs) for name, body in bodies.items()}


def _step(model: ShardModel) -> RelaxFunction:
    def step(ops: Ops, x: nn.Tensor, caches: list[nn.Tensor], **tables: Any) -> nn.Tensor:
        if model.lora:
            ops = replace(ops, adapters=Adapters.of(model.lora_slots, ops.weights, tables.pop("bands")))
        owned = dict(zip(model.caches, caches, strict=True))
        by_block = {block: owned[owner] for block, owner in model.cache_owners().items()}
        last_cached = [*by_block][-1] if model.coord.is_last_stage and by_block else None
        context = ForwardContext(ops, caches=by_block, last_cached=last_cached, **tables)
        return model.forward(context, x)

    hidden = model.config.hidden_size
    inputs = {
        "x": nn.spec.Tensor(["rows"], "int32") if model.coord.is_first_stage else _floats("rows", model.boundary.width),
        "runs": nn.spec.Tensor(["runs", RUN_FIELDS], "int32"),
        "page_table": nn.spec.Tensor(["entries"], "int32"),
        "logits_indices": nn.spec.Tensor(["logit_rows"], "int32"),
        "caches": [nn.spec.Tensor(cache.shape(block.cache_kind), cache.dtype) for block, cache in model.caches.items()],
        "crops": _floats("crop_rows", hidden),
        "communicator": nn.spec.Object(nn.Object),
        "out": _floats("logit_rows" if model.coord.is_last_stage else "rows", model.output_width),
    }
    if model.window:
        inputs["window_table"] = nn.spec.Tensor(["entries"], "int32")
    if model.cache_cost.state:
        shapes: list[list[int | str]] = [["scans", SCAN_FIELDS], ["rows"], ["segments", 2]]
        inputs["state_tables"] = [nn.spec.Tensor(shape, "int32") for shape in shapes]
    if model.counts_load:
        inputs["counters"] = nn.spec.Tensor([len(LOAD_COUNTERS)], "int32")
    if model.lora:
        inputs["bands"] = [nn.spec.Tensor([rows, BAND_FIELDS], "int32") for rows in ("rows", "logit_rows")]
    slots = [tensor for each in model.lora_slots for tensor in each.tensors]
    return RelaxFunction(step, inputs, [*parameters_of(model.blocks), *slots])


def _encode(block: EncoderBlock) -> RelaxFunction:
    x, out = _floats(*block.input_shape), _floats(*block.output_shape)
    inputs = {"x": x, "communicator": nn.spec.Object(nn.Object), "out": out}
    return RelaxFunction(lambda ops, x, out: ops.copy(block.forward(ops, x), into=out), inputs, parameters_of([block]))


def _floats(*shape: int | str) -> nn.spec.Tensor:
    return nn.spec.Tensor(shape, "float32")


def _method(target: CompileTarget, function: RelaxFunction) -> nn.spec.MethodSpec:
    def run(*arguments: Any) -> Any:
        inputs = dict(zip(specs, arguments, strict=True))
        weights = dict(zip(function.parameters, inputs.pop("weights", ()), strict=True))
        ops = import_module(target.ops_module).OPS(target, weights, inputs.pop("communicator", None))
        return function.body(ops, **inputs)

    weights = [nn.spec.Tensor(parameter.shape, parameter.dtype) for parameter in function.parameters]
    specs = function.inputs | ({"weights": weights} if weights else {})
    converted = [nn.spec.Tuple(name, spec) if isinstance(spec, list) else spec for name, spec in specs.items()]
    return nn.spec.MethodSpec(run, list(specs), converted, param_mode="none", effect_mode="none")
