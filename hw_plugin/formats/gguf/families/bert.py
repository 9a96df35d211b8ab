"""Embedders and rerankers of the BERT kind."""

from torch import Tensor

from hw_plugin.formats.gguf import pooling
from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File, refuse_file
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, is_classifier, named

TITLE = "BERT, XLM-RoBERTa, Nomic"

_HEAD = {"cls": "bert.pooler.dense", "cls.output": "classifier"}


def _token_types(file: File, config: Config) -> Config:
    types = file.tensors["token_types.weight"].n_elements // config["hidden_size"]
    return {"type_vocab_size": types}


def _bert(file: File, config: Config) -> Config:
    """Returns BERT's settings. They fit XLM-RoBERTa, whose unused positions the converter cuts."""
    del config["rope_parameters"]
    labels, positions = file.get(pooling.LABELS, []), file.shape("position_embd.weight")[0]
    found = _token_types(file, config) | {
        "max_position_embeddings": positions,
        "hidden_act": "gelu",
    }
    if not any(name.startswith("cls.") for name in file.tensors):
        return named("bert", "BertModel") | found
    if not {"cls.weight", "cls.output.weight"} <= file.tensors.keys():
        cause = "the converter left out the first of its head's two layers, so its scores are wrong"
        refuse_file(file.path, cause, "Use the original checkpoint")
    count = file.tensors["cls.output.weight"].n_elements // config["hidden_size"]
    names = labels if len(labels) == count else [f"LABEL_{n}" for n in range(count)]
    head = {"id2label": dict(enumerate(names))}
    return named("bert", "BertForSequenceClassification") | found | head


def _nomic(file: File, config: Config) -> Config:
    # vLLM reads these under the names of Nomic's own code.
    published = {
        **dict.fromkeys(("mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias"), False),
        "activation_function": "swiglu",
        "pad_token_id": 0,
        "rotary_emb_scale_base": None,
        "rotary_emb_interleaved": False,
        "layer_norm_epsilon": config["layer_norm_eps"],
        "n_inner": config["intermediate_size"],
        "n_embd": config["hidden_size"],
        "n_layer": config["num_hidden_layers"],
    }
    return named("nomic_bert", "NomicBertModel") | _token_types(file, config) | published


def _head(file: File, config: Config) -> dict[str, Tensor]:
    found = {}
    for stem, layer in _HEAD.items() if is_classifier(config) else ():
        found[f"{layer}.weight"] = pooling.floats(file, f"{stem}.weight").view(
            -1, config["hidden_size"]
        )
        found[f"{layer}.bias"] = pooling.floats(file, f"{stem}.bias")
    return found


_BERT = table(
    "blk=encoder.layer "
    "token_embd=embeddings.word_embeddings token_types=embeddings.token_type_embeddings "
    "position_embd=embeddings.position_embeddings token_embd_norm=embeddings.LayerNorm "
    "attn_q=attention.self.query attn_k=attention.self.key attn_v=attention.self.value "
    "attn_output=attention.output.dense attn_output_norm=attention.output.LayerNorm "
    "ffn_up=intermediate.dense ffn_down=output.dense layer_output_norm=output.LayerNorm"
)

_NOMIC = _BERT | table(
    "blk=encoder.layers attn_qkv=attn.qkv_proj attn_output=attn.out_proj attn_output_norm=attn_ln "
    "ffn_up=mlp.up_proj ffn_down=mlp.down_proj layer_output_norm=mlp_ln"
)

ARCHITECTURES = {
    "bert": Architecture(
        _bert,
        _BERT,
        set_aside=lambda file: [*_HEAD],
        more_weights=_head,
        prefix=lambda config: "bert." * is_classifier(config),
        is_encoder=True,
    ),
    "nomic-bert": Architecture(_nomic, _NOMIC, rearrange=(), is_encoder=True),
}
