"""IBM's Granite: dense, with experts, and with Mamba-2 layers."""

from hw_plugin.formats.gguf import keys, layout, state_spaces
from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, expert_sizes, layers_with, named

TITLE = "Granite"


def _granite(file: File, config: Config) -> Config:
    found = {
        "attention_multiplier": file.get(".attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": file.get(".embedding_scale", 0) or 1.0,
        "residual_multiplier": file.get(".residual_scale", 0) or 1.0,
        "logits_scaling": file.get(".logit_scale", 0) or 1.0,
    } | expert_sizes(file, "num_local_experts", "intermediate_size")
    is_hybrid = file.has("ssm_conv1d.weight")
    if not is_hybrid:
        keys.expect(file, ".rope.scaling.finetuned", True)
    if not (is_hybrid or file.has("ffn_down_shexp.weight")):
        if "num_local_experts" in found:
            return found | named("granitemoe", "GraniteMoeForCausalLM")
        return found | named("granite", "GraniteForCausalLM")
    shared = file.shape(f"blk.0.ffn_down{'_shexp' * ('num_local_experts' in found)}.weight")[1]
    found["shared_intermediate_size"] = shared
    if not is_hybrid:
        return found | named("granitemoeshared", "GraniteMoeSharedForCausalLM")
    is_mamba = layers_with(file, "ssm_a")
    return named("granitemoehybrid", "GraniteMoeHybridForCausalLM") | {
        "num_local_experts": 0,
        **found,
        "layer_types": ["mamba" if mamba else "attention" for mamba in is_mamba],
        "position_embedding_type": "rope" if file.get(".rope.scaling.finetuned", True) else "nope",
        **state_spaces.mamba2_layer(file, config),
    }


def _join_shared(layer: Layer, config: Config, file: File) -> None:
    """Makes a hybrid's MLP a shared expert, and fuses a shared expert's gate and up matrices."""
    if config["model_type"] == "granitemoehybrid" and "ffn_down.weight" in layer:
        for part in ("gate", "up", "down"):
            layer[f"ffn_{part}_shexp.weight"] = layer.pop(f"ffn_{part}.weight")
    layout.join_gates(layer, config, file, suffix="_shexp")


_GRANITE = state_spaces.NAMES | table(
    "ffn_gate_inp=block_sparse_moe.router.layer ffn_gate_up_exps=block_sparse_moe.input_linear "
    "ffn_down_exps=block_sparse_moe.output_linear ffn_gate_up_shexp=shared_mlp.input_linear "
    "ffn_down_shexp=shared_mlp.output_linear"
)

_STEPS = (
    layout.split_qkv,
    layout.unpair_halves,
    state_spaces.restore,
    layout.join_gates,
    _join_shared,
)
ARCHITECTURES = dict.fromkeys(
    ("granite", "granitemoe", "granitehybrid"), Architecture(_granite, _GRANITE, _STEPS)
)
