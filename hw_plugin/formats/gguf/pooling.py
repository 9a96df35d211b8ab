"""What follows an embedder's or a reranker's last layer."""

import json
from pathlib import Path

import gguf
import torch
from safetensors.torch import save_file
from torch import Tensor

from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.settings import Config, is_classifier

# llama.cpp's numbers, with sentence-transformers' names.
MODES = {0: None, 1: "mean_tokens", 2: "cls_token", 3: "lasttoken"}
# The layers that follow EmbeddingGemma's pooling.
PROJECTIONS = "dense_2", "dense_3"
LABELS = ".classifier.output_labels"


def floats(file: File, name: str, rows: list[int] | slice = slice(None)) -> Tensor:
    tensor = file.tensors[name]
    return torch.tensor(gguf.dequantize(tensor.data[rows], tensor.tensor_type), dtype=torch.float32)


def write_modules(file: File, folder: Path, config: Config) -> None:
    """Writes sentence-transformers' files, by which vLLM knows an embedder."""
    if is_classifier(config) or not (mode := MODES[file.get(".pooling_type", 0)]):
        return
    modules = [{"type": "sentence_transformers.models.Transformer", "path": ""}]

    def add(kind: str, settings: Config) -> Path:
        (path := folder / f"{len(modules)}_{kind}").mkdir()
        (path / "config.json").write_text(json.dumps(settings))
        modules.append({"type": f"sentence_transformers.models.{kind}", "path": path.name})
        return path

    add(
        "Pooling", {"word_embedding_dimension": config["hidden_size"], f"pooling_mode_{mode}": True}
    )
    for name in PROJECTIONS:
        if f"{name}.weight" in file.tensors:
            outputs, inputs = (weight := floats(file, f"{name}.weight")).shape
            path = add("Dense", {"in_features": inputs, "out_features": outputs, "bias": False})
            save_file({"linear.weight": weight}, path / "model.safetensors")
    add("Normalize", {})
    (folder / "modules.json").write_text(json.dumps(modules))
