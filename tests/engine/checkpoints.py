"""Writes tiny models in each published format, beside the floats that their codes stand for.

A program, because these libraries patch transformers: python -m tests.engine.checkpoints FOLDER
AutoGPTQ does not import on this transformers, and GPTQModel needs another torch. So GPTQ is packed
by AutoRound's exporter. DeepSeek's FP8 and ModelOpt's NVFP4 are compressed-tensors' under their own
names.
"""

import json
import shutil
import sys
from functools import partial, reduce
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.engine import tiny

SIZES = tiny.WHOLE_GROUPS | {"hidden_size": 256, "initializer_range": 0.06}
# Rounded activations can tip a router's near-tie, so every expert is chosen.
FAMILIES = {
    "qwen2": SIZES,
    "qwen3_moe": SIZES | {"num_experts": 2, "moe_intermediate_size": 256},
}


def grouped(weight, size):
    return weight.view(len(weight), -1, size if size and size > 0 else weight.shape[1])


def compressed(layout, weights, inputs=None):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    args, compressor = scheme.weights, BaseCompressor.get_value_from_registry(layout)

    def quantize(weight):
        if args.strategy == "block":
            blocks = weight.unflatten(0, (-1, 64)).unflatten(2, (-1, 128))
            extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
        else:
            groups = grouped(weight, args.group_size)
            extremes = weight.aminmax() if args.strategy == "tensor" else groups.aminmax(dim=-1)
        factor = generate_gparam(*weight.aminmax()) if args.strategy == "tensor_group" else None
        scale, zero = calculate_qparams(*extremes, args, factor)
        scale = scale.half().float() if args.type == "int" else scale
        given = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        given |= {} if factor is None else {"weight_global_scale": factor}
        given |= {"input_scale": torch.tensor([0.05])} if inputs is _STATIC else {}
        plain = fake_quantize(weight, scale, zero, args, global_scale=factor)
        return compressor.compress(given, scheme), plain

    groups = {"group_0": scheme.model_dump(mode="json")}
    return quantize, {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": groups,
    }


def native_fp8(weights):
    quantize, _ = compressed("float-quantized", weights)

    def renamed(weight):
        tensors, plain = quantize(weight)
        suffix = "_inv" if "block_structure" in weights else ""
        return {
            "weight": tensors["weight"],
            f"weight_scale{suffix}": tensors["weight_scale"],
        }, plain

    block = weights.get("block_structure")
    return renamed, {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": block,
    }


def modelopt():
    quantize, _ = compressed("nvfp4-pack-quantized", _NVFP4)

    def renamed(weight):
        tensors, plain = quantize(weight)
        scales = {"weight_scale_2": 1 / tensors["weight_global_scale"][0]}
        scales |= {"weight_scale": tensors["weight_scale"], "input_scale": torch.tensor(1.0)}
        return {"weight": tensors["weight_packed"]} | scales, plain

    scheme = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    return renamed, scheme | {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}


def linear_of(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.copy_(weight)
    return layer


def gptq(bits, size, sym=True, desc_act=False):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def quantize(weight):
        # With desc_act, groups are made of the columns in the order of their importance.
        order = torch.randperm(weight.shape[1]) if desc_act else torch.arange(weight.shape[1])
        groups, top = grouped(weight[:, order], size), 2**bits - 1
        low, high = groups.aminmax(dim=-1)
        scales = (2 * groups.abs().amax(-1) / (top - 1) if sym else (high - low) / (top - 2)).half()
        steps = scales.float()[..., None]
        zeros = torch.full_like(low, 2 ** (bits - 1)) if sym else (-low / scales).round() + 1
        plain = ((groups / steps).round() * steps).flatten(1)[:, order.argsort()]
        packed = QuantLinear(bits, size, *weight.shape[::-1], False, g_idx=True)
        codes = (groups / steps).round() + zeros[..., None]
        # The exporter knows only groups in a row, so it is given the codes with a scale of 1.
        unit = torch.ones_like(low)
        packed.pack_248_bits(
            linear_of(codes.flatten(1)[:, order.argsort()] - 1), unit, unit, device="cpu"
        )
        words = packed.qweight
        packed.pack_248_bits(linear_of(weight * 0), scales.float(), zeros, device="cpu")
        g_idx = (order.argsort() // groups.shape[-1]).int()
        return {
            "qweight": words,
            "qzeros": packed.qzeros,
            "scales": packed.scales,
            "g_idx": g_idx,
        }, plain

    config = {"bits": bits, "group_size": size, "desc_act": desc_act, "sym": sym}
    return quantize, {"quant_method": "gptq"} | config


def awq(size):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def quantize(weight):
        low, high = grouped(weight, size).aminmax(dim=-1)
        scales = ((high - low) / 14).half().float()
        zeros = (-low / scales).round()
        packed = WQLinear_GEMM.from_linear(linear_of(weight), 4, size, False, scales.T, zeros.T)
        plain = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size)
        return packed.state_dict(), plain.T

    config = {"bits": 4, "group_size": size, "zero_point": True, "version": "GEMM"}
    return quantize, {"quant_method": "awq"} | config


def relabelled(make, **changes):
    quantize, scheme = make()
    return quantize, scheme | changes


def auto_round(packing):
    """Each is packed by the class that AutoRound's exporter chooses for it."""
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing

    kind = dynamic_import_quant_linear_for_packing(packing, 4, 128, False)

    def quantize(weight):
        groups = grouped(weight, 128)
        low, high = groups.aminmax(dim=-1)
        scales = ((high - low) / 13).half().float()
        zeros = (-low / scales).round() + 1
        plain = ((groups / scales[..., None]).round() * scales[..., None]).flatten(1)
        if "awq" in packing:
            packed = kind.from_linear(linear_of(plain), 4, 128, False, scales.T, zeros.T, "cpu")
        else:
            packed = kind(4, 128, *weight.shape[::-1], False)
            packed.device = "cpu"
            packed.pack(linear_of(plain), scales, zeros, None, device="cpu")
        return packed.state_dict(), plain

    config = {"bits": 4, "group_size": 128, "sym": False, "data_type": "int"}
    config |= {"extra_config": {"lm_head": {"bits": 16, "data_type": "float"}}}
    return quantize, {"quant_method": "auto-round", "packing_format": packing} | config


_DYNAMIC = {"num_bits": 8, "strategy": "token", "dynamic": True}
_STATIC = {"num_bits": 8, "strategy": "tensor"}
_ROWS = {"num_bits": 8, "strategy": "channel"}
_GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 64}
_FLOAT = {"type": "float"}
_BLOCKS = _FLOAT | {"num_bits": 8, "strategy": "block", "block_structure": [64, 128]}
_NVFP4 = _FLOAT | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_NVFP4 |= {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}
_MXFP4 = _FLOAT | _GROUPS | {"group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
# Each gives what quantizes one weight, and the quantization_config.
FORMATS = {
    "w8a8": partial(compressed, "int-quantized", _ROWS, _DYNAMIC),
    "w8a8-static": partial(compressed, "int-quantized", _STATIC, _STATIC),
    "w8a16": partial(compressed, "pack-quantized", _ROWS),
    "w4a16": partial(compressed, "pack-quantized", _GROUPS | {"group_size": 128}),
    "w4a16-asymmetric": partial(compressed, "pack-quantized", _GROUPS | {"symmetric": False}),
    "fp8-tensor": partial(compressed, "float-quantized", _STATIC | _FLOAT, _STATIC),
    "fp8-channel": partial(compressed, "float-quantized", _ROWS | _FLOAT, _DYNAMIC | _FLOAT),
    "fp8-block": partial(compressed, "float-quantized", _BLOCKS),
    "nvfp4": partial(compressed, "nvfp4-pack-quantized", _NVFP4),
    "mxfp4": partial(compressed, "mxfp4-pack-quantized", _MXFP4),
    "native-fp8-tensor": partial(native_fp8, _STATIC | _FLOAT),
    "native-fp8-block": partial(native_fp8, _BLOCKS),
    "minimax-fp8": partial(relabelled, partial(native_fp8, _BLOCKS), fmt="float8_e4m3fn"),
    "modelopt-nvfp4": modelopt,
    "gptq": partial(gptq, 4, 128),
    "gptq-8": partial(gptq, 8, -1),
    "gptq-8-asymmetric": partial(gptq, 8, 32, sym=False),
    "gptq-desc-act": partial(gptq, 4, 64, sym=False, desc_act=True),
    "awq": partial(awq, 32),
    "auto-round": partial(auto_round, "auto_round"),
    "auto-round-gptq": partial(auto_round, "auto_round:auto_gptq"),
    "auto-round-awq": partial(auto_round, "auto_round:auto_awq"),
}


def write(original, folder, tensors, scheme=None):
    shutil.copytree(original, folder)
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"quantization_config": scheme} if scheme else {}
    (folder / "config.json").write_text(json.dumps(config))


def gpt_oss(root):
    sizes = {"num_local_experts": 2, "intermediate_size": 128, "hidden_size": 96}
    original = tiny.save(root / "gpt_oss", "gpt_oss", **sizes)
    stored, quantize = load_file(original / "model.safetensors"), FORMATS["mxfp4"]()[0]
    plain = dict(stored)
    for name in [name for name in stored if name.endswith("_proj")]:
        stack = stored.pop(name).mT
        tensors, values = quantize(stack.flatten(0, 1))
        stored[f"{name}_blocks"] = tensors["weight_packed"].view(*stack.shape[:2], -1, 16)
        stored[f"{name}_scales"] = tensors["weight_scale"].view(*stack.shape[:2], -1)
        plain[name] = values.view(stack.shape).mT
    write(original, root / "gpt_oss-mxfp4", stored, {"quant_method": "mxfp4"})
    write(original, root / "gpt_oss-mxfp4-plain", plain)


def mistral(root):
    """Mistral's own names and files, where the halves of a head's queries and keys alternate."""
    sizes = SIZES | {"num_key_value_heads": 2, "head_dim": 64, "sliding_window": None}
    original = tiny.save(root / "mistral", "mistral", **sizes)
    plain, stored = load_file(original / "model.safetensors"), {}
    quantize, _ = FORMATS["fp8-tensor"]()
    names = (
        "model.= embed_tokens=tok_embeddings lm_head=output self_attn=attention mlp=feed_forward "
    )
    names += "input_layernorm=attention_norm post_attention_layernorm=ffn_norm q_proj=wq k_proj=wk "
    names += "v_proj=wv o_proj=wo gate_proj=w1 down_proj=w2 up_proj=w3"
    for name, weight in plain.items():
        own = reduce(lambda text, pair: text.replace(*pair.split("=")), names.split(), name)
        if name.endswith("_proj.weight"):
            tensors, plain[name] = quantize(weight)
            weight, stem = tensors["weight"], own.removesuffix("weight")
            stored[f"{stem}qscale_weight"] = tensors["weight_scale"]
            stored[f"{stem}qscale_act"] = torch.tensor([0.05])
        if own.endswith(("wq.weight", "wk.weight")):
            weight = weight.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
        stored[own] = weight.contiguous()
    write(original, root / "mistral-fp8-plain", plain)
    (folder := root / "mistral-fp8").mkdir()
    save_file(stored, folder / "consolidated.safetensors")
    params = {"dim": 256, "hidden_dim": 256, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
    params |= {"head_dim": 64, "norm_eps": 1e-6, "rope_theta": 1e4, "vocab_size": 251}
    params |= {"max_position_embeddings": tiny.LENGTH}
    params["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    (folder / "params.json").write_text(json.dumps(params))


@torch.no_grad()
def main(root):
    gpt_oss(root)
    mistral(root)
    originals = {name: tiny.save(root / name, name, **sizes) for name, sizes in FAMILIES.items()}
    for family, original in originals.items():
        for format, make in FORMATS.items():
            stored, (quantize, scheme) = load_file(original / "model.safetensors"), make()
            plain = dict(stored)
            for name in [name for name in stored if name.endswith("_proj.weight")]:
                tensors, plain[name] = quantize(stored.pop(name))
                stored |= {name.removesuffix("weight") + key: x for key, x in tensors.items()}
            write(original, root / f"{family}-{format}", stored, scheme)
            write(original, root / f"{family}-{format}-plain", plain)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
