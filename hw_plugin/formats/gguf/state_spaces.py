"""The keys and tensors of a Mamba layer, which several families have."""

from hw_plugin.formats.gguf import layout, names
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config

NAMES = table(
    "ssm_in=mamba.in_proj ssm_conv1d=mamba.conv1d ssm_dt.bias=mamba.dt_bias ssm_a=mamba.A_log "
    "ssm_d=mamba.D ssm_norm=mamba.norm ssm_out=mamba.out_proj"
)
# The names in a model that calls each layer's one module `mixer`.
BACKBONE = names.under("mixer", NAMES | names.ATTENTION | names.MLP) | table(
    "blk=backbone.layers token_embd=backbone.embeddings output_norm=backbone.norm_f attn_norm=norm"
)


def mamba_layer(file: File, config: Config) -> Config:
    return {
        "mamba_expand": file.get(".ssm.inner_size") // config["hidden_size"],
        "mamba_d_state": file.get(".ssm.state_size"),
        "mamba_d_conv": file.get(".ssm.conv_kernel"),
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_proj_bias": file.has("ssm_in.bias"),
    }


def mamba2_layer(file: File, config: Config) -> Config:
    heads = file.get(".ssm.time_step_rank")
    return mamba_layer(file, config) | {
        "mamba_n_heads": heads,
        "mamba_d_head": file.get(".ssm.inner_size") // heads,
        "mamba_n_groups": file.get(".ssm.group_count"),
    }


def restore(layer: Layer, config: Config, file: File) -> None:
    """Gives a recurrent layer's tensors their own shapes, and takes the logarithm of its rates."""
    if "ssm_a" in layer:
        # Mamba-1 has a rate for each element of the state, and the others have one for each head.
        for stem in ("ssm_d", "ssm_norm", *["ssm_a"] * ("ssm_x.weight" not in layer)):
            layout.change(layer, stem, lambda values: values.flatten().clone())
        layout.change(layer, "ssm_a", lambda rates: (-rates).log())
        layout.change(layer, "ssm_conv1d.weight", lambda weight: weight.unsqueeze(1))
