"""Tiny models with MTP modules, trained for seconds on a made-up language.

A miswired head is never wrong, only slow, so it takes a head that can be right to show it.
"""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy, rms_norm
from transformers import AutoConfig, AutoModelForCausalLM

from tests.engine import gguf_models

FIRST, WORDS = 40, 36
_RULES = torch.randint(6, (2, WORDS), generator=torch.Generator().manual_seed(3))


def sentences(count, length):
    """Half of each word follows from the word before it, and half from the one before that."""
    words = [*torch.randint(WORDS, (2, count))]
    while len(words) < length:
        words.append(6 * _RULES[0, words[-1]] + _RULES[1, words[-2]])
    return torch.stack(words, 1) + FIRST


def loss_of(logits, tokens):
    return cross_entropy(logits.mT, tokens)


def train(networks, losses, steps):
    """`losses` is given a batch of sentences."""
    optimizer = torch.optim.Adam(nn.ModuleList(networks).parameters(), 3e-3, fused=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Beside another test, a second thread mostly waits.
    for _ in range(steps):
        own = [*losses(sentences(32, 9))]
        optimizer.zero_grad()
        sum(own).backward()
        optimizer.step()
        if max(own) < 0.04:
            break
    torch.set_num_threads(threads)


def untrained(name, folder, **changes):
    """Returns a model, for a folder that llama.cpp's converter can read, and its settings."""
    gguf_models.save(name, folder)
    settings = json.loads((folder / "config.json").read_text()) | changes
    config = AutoConfig.from_pretrained(
        folder, dtype=torch.float32, initializer_range=0.04, **changes
    )
    return AutoModelForCausalLM.from_config(config), settings


def store(model, folder, settings, more=()):
    model.save_pretrained(folder)
    save_file(load_file(folder / "model.safetensors") | dict(more), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


class Head(nn.Module):
    """A model of one layer, fed the next token's embedding and the target's last hidden state."""

    def __init__(self, config):
        super().__init__()
        config, width = copy.deepcopy(config), config.hidden_size
        if config.model_type == "nemotron_h":
            config.layers_block_type = config.mtp_layers_block_type
            self.epsilon = config.layer_norm_epsilon
        else:
            config.num_hidden_layers, config.first_k_dense_replace = 1, 0
            is_indexed = hasattr(config, "index_topk")
            config.layer_types = ["indexed_attention" if is_indexed else "full_attention"]
            config.mlp_layer_types = ["sparse"]
            self.epsilon = config.rms_norm_eps
        self.body = AutoModelForCausalLM.from_config(config)
        self.fc = nn.Linear(2 * width, width, False)
        # They start far apart, so that mistaking one for the other, or for none, would show.
        self.gains = nn.Parameter(torch.randn(2, width))

    def forward(self, embeddings, hidden):
        parts = zip((embeddings, hidden), self.gains, strict=True)
        joined = torch.cat([rms_norm(x, x.shape[-1:], gain, self.epsilon) for x, gain in parts], -1)
        return self.body.model(inputs_embeds=self.fc(joined), use_cache=False).last_hidden_state


def _published_names(name, head, folder, layers, index=0):
    head.body.save_pretrained(folder)
    own, (embedding, hidden) = load_file(folder / "model.safetensors"), head.gains.data
    (folder / "model.safetensors").unlink()
    old, norm = "model.layers.0.", own.get("model.norm.weight")
    if name.startswith("qwen"):  # Its norms add 1 to their weights.
        layer = f"mtp.layers.{index}."
        rest = {"fc": head.fc.weight, "norm": norm}
        rest |= {"pre_fc_norm_embedding": embedding - 1, "pre_fc_norm_hidden": hidden - 1}
        rest = {f"mtp.{key}.weight": weight for key, weight in rest.items()}
    else:
        layer = f"model.layers.{layers + index}."
        rest = {"eh_proj": head.fc.weight, "enorm": embedding, "hnorm": hidden}
        if name == "nemotron_h":
            old, layer = "backbone.layers.", "mtp.layers."
            rest = {f"0.{key}": weight for key, weight in rest.items()}
            rest["1.final_layernorm"] = own["backbone.norm_f.weight"]
        else:
            rest["shared_head.norm"] = norm
        rest = {f"{layer}{key}.weight": weight for key, weight in rest.items()}
    inner = {key.replace(old, layer): x for key, x in own.items() if ".layers." in key}
    return {key: weight.data.clone() for key, weight in (inner | rest).items()}


def save(name, folder, steps=400, modules=1):
    """Saves a checkpoint that llama.cpp's converter can read. With no steps, it is random."""
    model, settings = untrained(name, folder)
    heads = [Head(model.config) for _ in range(modules)]
    for head in heads[1:] if name.startswith("qwen") else ():
        head.fc, head.gains = heads[0].fc, heads[0].gains
        head.body.model.norm = heads[0].body.model.norm

    def losses(tokens):
        hidden = model.model(tokens, use_cache=False).last_hidden_state[:, :-1]
        yield loss_of(model.lm_head(hidden[:, 1:]), tokens[:, 2:])
        for depth, head in enumerate(heads * (2 // modules), 1):
            hidden = head(model.get_input_embeddings()(tokens[:, depth:-1]), hidden[:, :-1])
            yield loss_of(model.lm_head(hidden), tokens[:, depth + 1 :])

    train([model, *heads], losses, steps)
    more, layers = {}, model.config.num_hidden_layers
    for index, head in enumerate(heads):
        more |= _published_names(name, head, folder / "head", layers, index)
    key = "mtp_num_hidden_layers" if name.startswith("qwen3_5") else "num_nextn_predict_layers"
    return store(model, folder, settings | {key: modules}, more)


def add_random_head(folder, scratch):
    """Gives a saved Qwen3.5 with a vision encoder an MTP layer."""
    text = AutoConfig.from_pretrained(folder).text_config
    head = _published_names("qwen", Head(text), scratch, text.num_hidden_layers)
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    settings["text_config"]["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(settings))
