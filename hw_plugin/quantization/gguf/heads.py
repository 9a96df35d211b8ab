"""What follows an embedder's or a reranker's last layer."""

from __future__ import annotations

import json
from pathlib import Path

import gguf
import torch
from safetensors.torch import save_file
from torch import Tensor

from hw_plugin.quantization.gguf import configs
from hw_plugin.quantization.gguf.configs import encoders
from hw_plugin.quantization.gguf.configs.common import Config
from hw_plugin.quantization.gguf.container import File


def _floats(file: File, name: str, rows: list[int] | slice = slice(None)) -> Tensor:
    tensor = file.tensors[name]
    return torch.tensor(gguf.dequantize(tensor.data[rows], tensor.tensor_type), dtype=torch.float32)


def write_modules(file: File, folder: Path, config: Config) -> None:
    """As sentence-transformers has them, which is how vLLM knows an embedder."""
    if configs.is_classifier(config) or not (mode := configs.POOLING[file.get(".pooling_type", 0)]):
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
    for name in encoders.PROJECTIONS:
        if f"{name}.weight" in file.tensors:
            outputs, inputs = (weight := _floats(file, f"{name}.weight")).shape
            path = add("Dense", {"in_features": inputs, "out_features": outputs, "bias": False})
            save_file({"linear.weight": weight}, path / "model.safetensors")
    add("Normalize", {})
    (folder / "modules.json").write_text(json.dumps(modules))


def is_part(file: File, name: str) -> bool:
    """Whether this module, and not the table of names, deals with that tensor."""
    stem = name.rpartition(".")[0]
    if file.architecture == "gemma-embedding":
        return stem in encoders.PROJECTIONS
    if encoders.is_qwen3_reranker(file):
        return stem in ("cls.output", "output")
    return file.architecture == "bert" and stem in ("cls", "cls.output")


def weights(file: File, config: Config) -> dict[str, Tensor]:
    """Those of a classifier's head."""
    if encoders.is_qwen3_reranker(file):
        if "cls.output.weight" in file.tensors:
            yes, no = _floats(file, "cls.output.weight")
        else:
            table = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
            rows = [*map(file.get("tokenizer.ggml.tokens").index, ("yes", "no"))]
            yes, no = _floats(file, table, rows)
        # The sigmoid of this is the share of "yes" in a softmax over the two.
        return {"score.weight": (yes - no)[None]}
    if not configs.is_classifier(config):
        return {}
    found, width = {}, config["hidden_size"]
    for stem, layer in ("cls", "bert.pooler.dense"), ("cls.output", "classifier"):
        found[f"{layer}.weight"] = _floats(file, f"{stem}.weight").view(-1, width)
        found[f"{layer}.bias"] = _floats(file, f"{stem}.bias")
    return found
