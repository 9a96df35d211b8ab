"""Tiny models with a drafter in a folder of its own, trained as those in heads.py are."""

import copy
import json
import random
import shutil

import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.qwen3.modeling_qwen3 import rotate_half

from tests.engine.heads import FIRST, WORDS, loss_of, store, train, untrained

MASK, BLOCK = 5, 4
SMALL = {"hidden_size": 96, "intermediate_size": 128, "num_attention_heads": 2}
SMALL["num_key_value_heads"] = 2


def _norm(width):
    """Its weights are far from 1, so that mistaking it for another, or for none, would show."""
    norm = nn.RMSNorm(width, 1e-6)
    nn.init.normal_(norm.weight)
    return norm


def _attend(own, rope, queries, keys, is_causal):
    """`queries` are the last of `keys`, whose positions start at 0."""
    q, k, v = (
        project(x).unflatten(-1, (-1, own.head_dim)).transpose(1, 2)
        for project, x in ((own.q_proj, queries), (own.k_proj, keys), (own.v_proj, keys))
    )
    if hasattr(own, "q_norm"):
        q, k = own.q_norm(q), own.k_norm(k)
    cos, sin = rope(keys, torch.arange(keys.shape[1])[None])
    q, k = (x * cos[:, -x.shape[2] :] + rotate_half(x) * sin[:, -x.shape[2] :] for x in (q, k))
    seen = scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)
    return own.o_proj(seen.transpose(1, 2).flatten(2))


def _target(name, folder):
    """Returns the model, its settings, and a function for its loss and its inner states."""
    changes = {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4}
    model, settings = untrained(name, folder, **SMALL | changes)

    def run(tokens):
        output = model(tokens, output_hidden_states=True, use_cache=False)
        inner = torch.cat(output.hidden_states[1:4], -1)
        return loss_of(output.logits[:, 1:-1], tokens[:, 2:]), inner

    return model, settings, run


def _add_tokenizer(folder):
    for file in folder.with_name("model").glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def _store(network, folder, settings, more=()):
    folder.mkdir()
    save_file(network.state_dict() | dict(more), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    return _add_tokenizer(folder)


def eagle3(root, steps=400):
    """Returns the folders of a Llama and of its head, whose vocabulary is the language's."""
    model, settings, run = _target("llama", root / "model")
    head, width = nn.Module(), model.config.hidden_size
    head.fc, head.lm_head = nn.Linear(3 * width, width, False), nn.Linear(width, WORDS, False)
    head.midlayer = layer = copy.deepcopy(model.model.layers[0])
    head.norm, layer.input_layernorm, layer.hidden_norm = (_norm(width) for _ in range(3))
    for name in ("q_proj", "k_proj", "v_proj"):
        outputs = getattr(layer.self_attn, name).out_features
        setattr(layer.self_attn, name, nn.Linear(2 * width, outputs, False))

    def losses(tokens):
        loss, inner = run(tokens)
        yield loss
        hidden = head.fc(inner[:, :-1])
        for depth in (1, 2):
            hidden, given = hidden[:, :-1], model.model.embed_tokens(tokens[:, depth:-1])
            x = torch.cat([layer.input_layernorm(given), layer.hidden_norm(hidden)], -1)
            hidden = hidden + _attend(layer.self_attn, model.model.rotary_emb, x, x, True)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            yield loss_of(head.lm_head(head.norm(hidden)), tokens[:, depth + 1 :] - FIRST)

    train([model, head], losses, steps)
    own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": WORDS}
    own |= {"num_hidden_layers": 1, "layer_types": None, "num_aux_hidden_states": 3}
    own |= {"eagle_aux_hidden_state_layer_ids": [1, 2, 3], "tie_word_embeddings": False}
    more = {"d2t": torch.full([WORDS], FIRST)}
    return store(model, root / "model", settings), _store(head, root / "head", settings | own, more)


def dflash(root, steps=600):
    """Returns the folders of a Qwen3 and of a network that drafts three tokens at once."""
    model, settings, run = _target("qwen3", root / "model")
    head, width = nn.Module(), model.config.hidden_size
    head.fc, head.hidden_norm, head.norm = (
        nn.Linear(3 * width, width, False),
        *map(_norm, [width] * 2),
    )
    head.layers = copy.deepcopy(model.model.layers[:2])

    def losses(tokens):
        loss, inner = run(tokens)
        yield loss
        anchor = random.randint(1, tokens.shape[1] - BLOCK)
        block = tokens[:, anchor : anchor + BLOCK].where(torch.arange(BLOCK) == 0, MASK)
        hidden = model.model.embed_tokens(block)
        context = head.hidden_norm(head.fc(inner[:, :anchor]))
        for layer in head.layers:
            x = layer.input_layernorm(hidden)
            keys = torch.cat([context, x], 1)
            hidden = hidden + _attend(layer.self_attn, model.model.rotary_emb, x, keys, False)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        yield loss_of(
            model.lm_head(head.norm(hidden[:, 1:])), tokens[:, anchor + 1 : anchor + BLOCK]
        )

    random.seed(0)
    train([model, head], losses, steps)
    own = {"architectures": ["DFlashDraftModel"], "block_size": BLOCK, "num_target_layers": 4}
    own |= {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    own["dflash_config"] = {"mask_token_id": MASK, "target_layer_ids": [0, 1, 2]}
    return store(model, root / "model", settings), _store(head, root / "head", settings | own)


def assistant_logits(model, head, output, tokens, depths):
    """Yields the logits of each draft after the target's `output`, given the `tokens` before it."""
    hidden, length = output.hidden_states[-1][:, -1:], output.logits.shape[1]
    for depth in range(depths):
        given = torch.cat([model.model.embed_tokens(tokens[:, length + depth, None]), hidden], -1)
        shared, place = output.shared_kv_states, torch.tensor([[length]])
        found = head(inputs_embeds=given, position_ids=place, shared_kv_states=shared)
        hidden = found.last_hidden_state
        yield found.logits


def assistant(root, steps=700, **options):
    """Returns the folders of a Gemma 4 and of its assistant, which lies beside it."""
    model, settings = untrained("gemma4_text", root / "model", **SMALL)
    text = {"hidden_size": 64, "num_hidden_layers": 2, "layer_types": settings["layer_types"][:2]}
    text |= {
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "architectures": None,
    }
    text |= {"num_kv_shared_layers": 2, "final_logit_softcapping": None, "initializer_range": 0.04}
    text["per_layer_config"] = {n: x for n, x in settings["per_layer_config"].items() if int(n) < 2}
    config = hf.Gemma4AssistantConfig(
        text_config=settings | text, backbone_hidden_size=model.config.hidden_size, **options
    )
    head = hf.Gemma4AssistantForCausalLM(config)
    if head.masked_embedding:
        head.masked_embedding.token_ordering.copy_(torch.randperm(settings["vocab_size"]))

    def losses(tokens):
        length = random.randint(2, tokens.shape[1] - 3)
        output = model(tokens[:, :length], output_hidden_states=True, return_shared_kv_states=True)
        yield loss_of(output.logits[:, 1:], tokens[:, 2 : length + 1])
        for depth, logits in enumerate(assistant_logits(model, head, output, tokens, 2), 1):
            yield loss_of(logits, tokens[:, length + depth, None])

    random.seed(0)
    train([model, head], losses, steps)
    head.save_pretrained(beside := root / "model-assistant")
    _add_tokenizer(beside)
    return store(model, root / "model", settings), beside
