"""Tiny models with an MTP layer, trained for seconds on a made-up language.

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


class Head(nn.Module):
    """A model of one layer, fed the next token's embedding and the target's last hidden state."""

    def __init__(self, config):
        super().__init__()
        config, width = copy.deepcopy(config), config.hidden_size
        config.num_hidden_layers, config.first_k_dense_replace = 1, 0
        config.layer_types, config.mlp_layer_types = ["full_attention"], ["sparse"]
        self.body, self.fc = (
            AutoModelForCausalLM.from_config(config),
            nn.Linear(2 * width, width, False),
        )
        # They start far apart, so that mistaking one for the other, or for none, would show.
        self.gains = nn.Parameter(torch.randn(2, width))
        self.epsilon = config.rms_norm_eps

    def forward(self, embeddings, hidden):
        parts = zip((embeddings, hidden), self.gains, strict=True)
        joined = torch.cat([rms_norm(x, x.shape[-1:], gain, self.epsilon) for x, gain in parts], -1)
        return self.body.model(inputs_embeds=self.fc(joined), use_cache=False).last_hidden_state


def _train(model, head, steps):
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 4e-3)
    for _ in range(steps):
        tokens = sentences(48, 10)
        hidden = model.model(tokens, use_cache=False).last_hidden_state
        ahead = head(model.model.embed_tokens(tokens[:, 1:]), hidden[:, :-1])
        loss = cross_entropy(model.lm_head(hidden[:, 1:-1]).mT, tokens[:, 2:])
        loss += cross_entropy(model.lm_head(ahead[:, :-1]).mT, tokens[:, 2:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if loss < 0.03:
            return


def _published_names(name, head, folder, layers):
    head.body.save_pretrained(folder)
    own, (embedding, hidden) = load_file(folder / "model.safetensors"), head.gains.data
    if name.startswith("qwen"):  # Its norms add 1 to their weights.
        layer = "mtp.layers.0."
        rest = {"fc": head.fc.weight, "norm": own["model.norm.weight"]}
        rest |= {"pre_fc_norm_embedding": embedding - 1, "pre_fc_norm_hidden": hidden - 1}
        rest = {f"mtp.{key}.weight": weight for key, weight in rest.items()}
    else:
        layer = f"model.layers.{layers}."
        rest = {"eh_proj": head.fc.weight, "shared_head.norm": own["model.norm.weight"]}
        rest |= {"enorm": embedding, "hnorm": hidden}
        rest = {f"{layer}{key}.weight": weight for key, weight in rest.items()}
    inner = {
        key.replace("model.layers.0.", layer): x for key, x in own.items() if ".layers." in key
    }
    return {key: weight.data.clone() for key, weight in (inner | rest).items()}


def save(name, folder, steps=500):
    """Saves a checkpoint that llama.cpp's converter can read. With no steps, it is random."""
    gguf_models.save(name, folder)
    settings = json.loads((folder / "config.json").read_text())
    config = AutoConfig.from_pretrained(folder, dtype=torch.float32, initializer_range=0.04)
    model, head = AutoModelForCausalLM.from_config(config), Head(config)
    _train(model, head, steps)
    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    weights |= _published_names(name, head, folder / "head", config.num_hidden_layers)
    (folder / "head" / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors")
    key = "mtp_num_hidden_layers" if name.startswith("qwen3_5") else "num_nextn_predict_layers"
    (folder / "config.json").write_text(json.dumps(settings | {key: 1}))
    return folder


def add_random_head(folder, scratch):
    """Gives a saved Qwen3.5 with a vision encoder an MTP layer."""
    text = AutoConfig.from_pretrained(folder).text_config
    head = _published_names("qwen", Head(text), scratch, text.num_hidden_layers)
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    settings["text_config"]["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(settings))
