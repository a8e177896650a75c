"""Has each tool quantize a tiny model, and writes its tensors, a digest of its own dequantized weights, and
Transformers' answer from those weights.

    pip install compressed-tensors && pip install --no-deps autoawq auto-gptq
    python -m tests.reference.make_quantized
"""

import importlib
import importlib.util
import json
import sys
import tempfile
import types
from functools import partial
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import compressed_tensors.quantization as ct
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.reference.make_reference import continue_greedily, load
from tests.support import quantized, tiny

GROUP = 64


def without_package_init(name):
    """AutoAWQ and AutoGPTQ import their lists of models first, which need an earlier Transformers."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        if (package := ".".join(parts[:depth])) not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def linears(model):
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def under(name, tensors):
    return {f"{name}.{part}": tensor.clone().contiguous() for part, tensor in tensors.items()}


def awq(model):
    gemm, tensors = without_package_init("awq.modules.linear.gemm"), {}
    for name, linear in linears(model).items():
        groups = linear.weight.half().unflatten(1, (-1, GROUP))
        scales = (groups.amax(-1) - groups.amin(-1)) / 15
        zeros = (-groups.amin(-1) / scales).round().clamp(0, 15)
        codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
        linear.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
        layer = gemm.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
        linear.weight.data = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP).T
        tensors |= under(name, layer.state_dict())
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}


def gptq(model, bits=4, group_size=GROUP, sym=True, desc_act=False):
    solver = without_package_init("auto_gptq.quantization.gptq").GPTQ
    packed, tensors = without_package_init("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear, {}
    for name, linear in linears(model).items():
        solving, inputs = solver(linear), linear.in_features
        solving.quantizer.configure(bits, perchannel=True, sym=sym)
        solving.add_batch(torch.randn(512, inputs) * torch.rand(inputs), None)
        with mock.patch("torch.cuda.synchronize"):
            scales, zeros, groups = solving.fasterquant(group_size=group_size, actorder=desc_act)
        layer = packed(bits, group_size, inputs, linear.out_features, True)
        layer.pack(linear.half(), scales, zeros, groups)
        tensors |= under(name, layer.state_dict())
        linear.weight.data = layer.float()(torch.eye(inputs)).T
    return tensors, {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}


def fp8_blocks(model):
    config, tensors = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 64]}, {}
    quantizer = types.SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config.from_dict(config))
    for name, linear in linears(model).items():
        tensors |= Fp8Quantize(quantizer).convert({f"{name}.weight": [linear.weight.data]})
        pair = {part: tensors[f"{name}.{part}"] for part in ("weight", "weight_scale_inv")}
        linear.weight.data = Fp8Dequantize(quantizer).convert(pair)["weight"]
    return tensors, config


def compress(model, ignore=(), activations=None, **weights):
    """Rounds to the nearest level, with scales from each group's least and greatest weight. They are bfloat16s."""
    arguments = ct.QuantizationArgs(**weights)
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=arguments, input_activations=activations)
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head", *ignore])
    ct.apply_quantization_config(model, config)
    for linear in linears(model).values():
        if (scales := getattr(linear, "weight_scale", None)) is not None:
            down, across = (*scales.shape, 1)[:2]
            blocks = linear.weight.unflatten(1, (across, -1)).unflatten(0, (down, -1))
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
            scales.copy_(scale.bfloat16().reshape(scales.shape))
            linear.weight_zero_point.copy_(zero.reshape(scales.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def compressed_tensors(model, **options):
    compressor = compress(model, **options)
    tensors = {name: each.clone().contiguous() for name, each in model.state_dict().items() if "_proj" in name}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text("{}")
        compressor.update_config(folder)
        config = json.loads(path.read_text())["quantization_config"]
    compressor.decompress_model(model)
    return tensors, config


INT4, FP8 = {"num_bits": 4, "strategy": "group", "group_size": GROUP}, {"type": "float"}
BY_TOKEN = ct.QuantizationArgs(strategy="token", dynamic=True)
KINDS = {
    "awq": awq,
    "gptq": gptq,
    "gptq-act-order": partial(gptq, group_size=32, sym=False, desc_act=True),
    "gptq-8-bit": partial(gptq, bits=8, group_size=-1),
    "fp8-block": fp8_blocks,
    "fp8-channel": partial(compressed_tensors, **FP8, strategy="channel"),
    "fp8-tensor": partial(compressed_tensors, **FP8, strategy="tensor"),
    "w4a16": partial(compressed_tensors, **INT4, ignore=["re:.*1.self_attn.v_proj$"]),
    "w4a16-asymmetric": partial(compressed_tensors, **INT4, symmetric=False),
    "w8a8": partial(compressed_tensors, strategy="channel", activations=BY_TOKEN),
}


def case(name, model, matrices, config):
    answer = continue_greedily(model, tiny.random_tokens(quantized.PROMPT_LENGTH), 4)
    del answer["prompt"]
    return {"name": name, "quantization_config": config, "digest": quantized.digest(matrices), **answer}


def dense_case(name, folder):
    torch.manual_seed(0)
    tiny.write_checkpoint(folder, **quantized.CONFIG)
    model, plain = load(folder), load(folder)
    tensors, config = KINDS[name](model)
    save_file(tensors, quantized.KEPT / f"{name}.safetensors")
    # In a model of its own, so that no tool's rounding of activations takes part.
    matrices = {f"{name}.weight": linear.weight.data.clone() for name, linear in linears(model).items()}
    plain.load_state_dict(matrices, strict=False)
    return case(name, plain, matrices, config)


def gpt_oss_case(folder):
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "experts_implementation": "eager"}
    model, matrices = load(quantized.write_gpt_oss(folder), **options).float(), {}
    for number, layer in enumerate(model.model.layers):
        experts = layer.mlp.experts
        for n, (both, down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
            parts = {"gate_proj.weight": both.T[0::2], "up_proj.weight": both.T[1::2], "down_proj.weight": down.T}
            matrices |= under(f"model.layers.{number}.mlp.experts.{n}", parts)
    return case("mxfp4", model, matrices, quantized.MXFP4)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    quantized.KEPT.mkdir(exist_ok=True)
    lines = [{name: version(name) for name in ("transformers", "torch", "compressed-tensors", "autoawq", "auto-gptq")}]
    with tempfile.TemporaryDirectory() as scratch:
        lines += [*(dense_case(name, Path(scratch, name)) for name in KINDS), gpt_oss_case(Path(scratch, "gpt-oss"))]
    (quantized.KEPT / "cases.jsonl").write_text("".join(f"{json.dumps(line, separators=',:')}\n" for line in lines))
