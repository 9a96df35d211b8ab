"""Tiny models with random weights, one for each thing that an architecture can do differently."""

import contextlib
import copy
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import ModelRegistry, envs
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

from tests.engine.families import FAMILIES
from tests.engine.parity import engine

LENGTH = 160
OPTIONS = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_model_len": LENGTH,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 1 << 23,
}
_SIZES = {
    "vocab_size": 251,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": LENGTH,
    # Large enough that attention is sharp, and a mistake shows in the logits.
    "initializer_range": 0.12,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}

# Sizes that two ranks can split into groups of 64.
WHOLE_GROUPS = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "initializer_range": 0.08,
}


@torch.no_grad()
def randomize(model):
    """Norms start at 1, and biases and the like at 0, which would hide a lot."""
    saved = model.state_dict(keep_vars=True)
    for name, tensor in saved.items():
        if tensor.is_floating_point() and (tensor.dim() == 1 or not tensor.any()):
            tensor += torch.randn_like(tensor) * 0.1
        # A state that fades within a token or two would hide a lost one.
        if name.endswith("A_log"):
            tensor.uniform_(-4, 0)
        if name.endswith(("dt_bias", "dt_proj.bias")):
            tensor.uniform_(-3, 0)
        # Later Gemmas leave it to these to divide their scores by the root of the head size.
        is_unscaled = model.config.model_type.startswith(("gemma3n", "gemma4"))
        if is_unscaled and name.endswith("q_norm.weight"):
            tensor /= len(tensor) ** 0.5
    return model


def save(folder, family, **changes):
    torch.manual_seed(0)
    own = FAMILIES[family].config if family in FAMILIES else {}
    config = AutoConfig.for_model(family.partition("-")[0], **copy.deepcopy(_SIZES | own | changes))
    randomize(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return folder


def import_architecture(folder):
    """vLLM would spend longer than the test on importing the class in a process of its own."""
    (name,) = json.loads((Path(folder) / "config.json").read_text())["architectures"]
    if hasattr(lazy := ModelRegistry.models.get(name), "module_name"):
        with contextlib.suppress(ImportError):  # vLLM then meets it too, and refuses the model.
            ModelRegistry.register_model(name, lazy.load_model_cls())


def start(folder, **options):
    import_architecture(folder)
    return engine(folder, **OPTIONS | options)


def forget_in_process_engine(threads):
    """Such an engine leaves settings in this process that engines forked later would inherit."""
    envs.disable_envs_cache()
    destroy_model_parallel()
    destroy_distributed_environment()
    torch.set_num_threads(threads)
