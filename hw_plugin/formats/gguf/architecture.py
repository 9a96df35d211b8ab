"""What a module in `families/` declares about each of llama.cpp's architectures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from hw_plugin.formats.gguf import layout
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.layout import Layer, Step
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config


class Tower(NamedTuple):
    """A vision encoder and its projector, as an mmproj file holds them."""

    projector: str  # llama.cpp's name for it.
    # Given the model's file, the mmproj file and the text model's configuration, returns the whole
    # model's configuration and its processor.
    describe: Callable[[File, File, Config], tuple[Config, Any]]
    text_prefix: str  # Takes the place of `model.` in the text model's names.
    prefix: str  # Goes before each name that starts with a dot.
    names: Mapping[str, str]  # With # for a layer's number.
    rearrange: Callable[[Layer, File], None] = lambda tensors, tower: None


class Ollama(NamedTuple):
    """How a file of Ollama's converter differs from one of llama.cpp's."""

    name: str = ""  # For the architecture, where Ollama has its own.
    splitting: str = ""  # The pre-tokenizer of a file that names none.
    # Changes the file in memory. It is also given the architecture's name as it was written.
    mend: Callable[[File, str], None] = lambda file, written_as: None
    # The mean and deviation of each colour, if we can run the tower that the file holds.
    pixels: tuple[list[float], list[float]] | None = None


class Mtp(NamedTuple):
    """How a checkpoint holds its modules for multi-token prediction."""

    setting: str  # In config.json, the number of such modules.
    # A module's path. `index` counts the modules, and `block` counts on from the model's layers.
    layer: str
    # Of the tensors that a layer lacks or names otherwise. One that starts with a dot is within it.
    names: Mapping[str, str]


# As DeepSeek V3 has it, and the families that follow that model.
APPENDED_MTP = Mtp(
    "num_nextn_predict_layers",
    "model.layers.{block}",
    table(
        "nextn.eh_proj=.eh_proj nextn.enorm=.enorm nextn.hnorm=.hnorm "
        "nextn.shared_head_norm=.shared_head.norm"
    ),
)


@dataclass(frozen=True)
class Architecture:
    # Returns what it adds to the settings that all architectures have.
    describe: Callable[[File, Config], Config]
    # transformers' name for each tensor, where that is not the one in `names.USUAL`.
    names: Mapping[str, str] = field(default_factory=dict)
    # These undo, in order, what the converter did to each layer's tensors.
    rearrange: Sequence[Step] = (layout.split_qkv,)
    # Whether transformers adds 1 to a norm's weight as it runs, which the converter has done.
    adds_one_to_norms: bool = False
    # Returns the stems of the tensors that have no name in `names`, and are read some other way.
    set_aside: Callable[[File], Sequence[str]] = lambda file: ()
    # Returns the weights that are made from those tensors, or from the file's keys.
    more_weights: Callable[[File, Config], Mapping[str, Tensor]] = lambda file, config: {}
    # Returns what goes before each of the names.
    prefix: Callable[[Config], str] = lambda config: ""
    # Returns the whole configuration, where that holds the text model's within it.
    wrap: Callable[[File, Config], Config] = lambda file, config: config
    # Whether its last blocks may be layers for multi-token prediction (MTP).
    has_drafts: bool = False
    mtp: Mtp | None = None  # Without this, they are left out.
    drafts_by: str = ""  # vLLM's method of speculation, if it only drafts for another model.
    is_encoder: bool = False
    tower: Tower | None = None
    ollama: Ollama = field(default_factory=Ollama)
