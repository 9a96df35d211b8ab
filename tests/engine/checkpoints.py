"""Writes a tiny Qwen2 in each published format, beside the floats that its codes stand for.

A program, because these libraries patch transformers: python -m tests.engine.checkpoints FOLDER
AutoGPTQ does not import on this transformers, and GPTQModel needs another torch. So GPTQ is packed
by AutoRound's exporter.
"""

import copy
import sys
from pathlib import Path

import torch
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    fake_quantize,
)
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM

from tests.engine import tiny


def linears(model):
    return [(n, m) for n, m in model.named_modules() if n.endswith("_proj")]


def grouped(weight, size):
    return weight.view(len(weight), -1, size if size and size > 0 else weight.shape[1])


def compressed_tensors(model, plain, weights, inputs=None):
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    for name, layer in linears(model):
        args = layer.quantization_scheme.weights
        groups = grouped(layer.weight, args.group_size)
        extremes = layer.weight.aminmax() if args.strategy == "tensor" else groups.aminmax(dim=-1)
        scale, zero = calculate_qparams(*extremes, args)
        layer.weight_scale.copy_(scale.half())
        if not args.symmetric:
            layer.weight_zero_point.copy_(zero)
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(0.05)
        plain.get_submodule(name).weight.copy_(
            fake_quantize(layer.weight, layer.weight_scale, zero, args)
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor.update_config


def gptq(model, plain, bits, size):
    for name, layer in linears(model):
        scales = (grouped(layer.weight, size).abs().amax(-1) / (2 ** (bits - 1) - 1)).half()
        packed = QuantLinear(
            bits, size, *layer.weight.shape[::-1], layer.bias is not None, g_idx=True
        )
        packed.pack_248_bits(layer, scales.float(), 2 ** (bits - 1), device="cpu")
        model.set_submodule(name, packed)
        steps = scales.float()[..., None]
        plain.get_submodule(name).weight.copy_(
            ((grouped(layer.weight, size) / steps).round() * steps).flatten(1)
        )
    model.config.quantization_config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": size,
        "desc_act": False,
        "sym": True,
    }


def awq(model, plain, size):
    for name, layer in linears(model):
        low, high = grouped(layer.weight, size).aminmax(dim=-1)
        scales = ((high - low) / 14).half().float()
        packed = WQLinear_GEMM.from_linear(
            layer, 4, size, False, scales.T, (-low / scales).round().T
        )
        model.set_submodule(name, packed)
        weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size)
        plain.get_submodule(name).weight.copy_(weight.T)
    model.config.quantization_config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": size,
        "zero_point": True,
        "version": "GEMM",
    }


_DYNAMIC = {"num_bits": 8, "strategy": "token", "dynamic": True}
_STATIC = {"num_bits": 8, "strategy": "tensor"}
_GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 64}
FORMATS = {
    "w8a8": (compressed_tensors, {"num_bits": 8, "strategy": "channel"}, _DYNAMIC),
    "w8a8-static": (compressed_tensors, _STATIC, _STATIC),
    "w8a16": (compressed_tensors, {"num_bits": 8, "strategy": "channel"}),
    "w4a16": (compressed_tensors, _GROUPS),
    "w4a16-asymmetric": (compressed_tensors, _GROUPS | {"symmetric": False}),
    "gptq": (gptq, 4, 64),
    "gptq-8": (gptq, 8, -1),
    "awq": (awq, 32),
}


@torch.no_grad()
def main(root):
    original = tiny.save(root / "original", "qwen2", **tiny.WHOLE_GROUPS)
    for name, (quantize, *scheme) in FORMATS.items():
        model = AutoModelForCausalLM.from_pretrained(original).half().float()
        plain = copy.deepcopy(model)
        finish = quantize(model, plain, *scheme)
        model.save_pretrained(root / name)
        plain.save_pretrained(root / f"{name}-plain")
        if finish:
            finish(root / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
