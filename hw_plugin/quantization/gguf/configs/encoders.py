"""Embedders and rerankers."""

from hw_plugin.models import qwen3_reranker
from hw_plugin.quantization.gguf.configs import gemma
from hw_plugin.quantization.gguf.configs.common import Config, named
from hw_plugin.quantization.gguf.container import File, refuse_file

ARCHITECTURES = "bert", "nomic-bert", "gemma-embedding"
# The layers that follow EmbeddingGemma's pooling.
PROJECTIONS = "dense_2", "dense_3"
_LABELS = ".classifier.output_labels"


def _token_types(file: File, config: Config) -> Config:
    types = file.tensors["token_types.weight"].n_elements // config["hidden_size"]
    return {"type_vocab_size": types}


def bert(file: File, config: Config) -> Config:
    """XLM-RoBERTa too, once the converter has cut the unused rows from its table of positions."""
    del config["rope_parameters"]
    labels, positions = file.get(_LABELS, []), file.shape("position_embd.weight")[0]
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


def nomic(file: File, config: Config) -> Config:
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


def embedding_gemma(file: File, config: Config) -> Config:
    for name in PROJECTIONS:  # The tensors' shapes say the same.
        file.get(f".{name}_feat_in", 0), file.get(f".{name}_feat_out", 0)
    own = {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True}
    return gemma.gemma3(file, config) | own


def is_qwen3_reranker(file: File) -> bool:
    """Older converters kept it a generator, with only its name to tell."""
    is_named = qwen3_reranker.is_named(file.get("general.name", ""))
    return file.architecture == "qwen3" and (is_named or "cls.output.weight" in file.tensors)


def qwen3_scores(file: File) -> Config:
    if file.get(_LABELS, ["yes", "no"]) != ["yes", "no"]:
        refuse_file(file.path, "its labels are not yes and no", "Use the original checkpoint")
    own = {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {0: "LABEL_0"}}
    return own | {qwen3_reranker.MARK: True, "use_sep_token": False}
