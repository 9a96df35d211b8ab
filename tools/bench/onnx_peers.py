"""An encoder on ONNX Runtime and on OpenVINO, from texts to pooled outputs."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
import torch
from onnx import TensorProto
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from hw_plugin.host import Host

ONNX_RUNTIME, OPENVINO = "ONNX Runtime", "OpenVINO"

# Takes a tokenized batch, and gives a row for each text.
Network = Callable[[dict[str, np.ndarray]], np.ndarray]


class _Pooled(nn.Module):
    """A model with its pooling, exported together so that a peer returns no more than we do."""

    def __init__(self, name: str, pooling: str | None, inputs: list[str]) -> None:
        super().__init__()
        kind = AutoModel if pooling else AutoModelForSequenceClassification
        self.model = kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
        self._pooling, self._inputs = pooling, inputs

    def forward(self, *tensors: Tensor) -> Tensor:
        given = dict(zip(self._inputs, tensors, strict=True))
        output = self.model(**given)[0]
        if self._pooling == "MEAN":
            output = (output * given["attention_mask"][..., None]).sum(1)
        elif self._pooling == "CLS":
            output = output[:, 0]
        return nn.functional.normalize(output) if self._pooling else output


class Peers:
    """Exports and runs an encoder. `pooling` is MEAN or CLS, or None for a reranker."""

    def __init__(self, name: str, pooling: str | None, folder: Path) -> None:
        self._tokenizer, self._folder = AutoTokenizer.from_pretrained(name), folder
        self._pooling = pooling
        sample = self._tokenizer(["A short text.", "Another"], padding=True, return_tensors="pt")
        torch.onnx.export(
            _Pooled(name, pooling, [*sample]).eval(),
            (*sample.values(),),
            folder / "exported.onnx",
            input_names=[*sample],
            dynamic_axes={key: {0: "texts", 1: "tokens"} for key in sample},
            dynamo=False,
        )

    def reference(self) -> Network:
        return _on_onnx_runtime(self._folder / "exported.onnx")

    def networks(self, quantize: bool, given: Path | None) -> Iterator[tuple[str, str, Network]]:
        """Yields (runtime, file's label, network) for each runtime and each file it can read."""
        sources = {"exported": self._folder / "exported.onnx"} | ({"given": given} if given else {})
        fusion = FusionOptions("bert")
        fusion.enable_shape_inference = False  # It fails on an export, and then less is fused.
        for kind, plain in sources.items():
            fused = self._folder / f"{kind}-fused.onnx"
            optimize_model(str(plain), opt_level=0, optimization_options=fusion).save_model_to_file(
                str(fused)
            )
            if quantize:
                plain, fused = self._quantized(plain), self._quantized(fused)
            yield OPENVINO, f"{kind} file", _on_openvino(plain)
            yield ONNX_RUNTIME, f"{kind} file", _on_onnx_runtime(plain)
            yield ONNX_RUNTIME, f"{kind} file, fused", _on_onnx_runtime(fused)

    def _quantized(self, file: Path) -> Path:
        target = self._folder / f"{file.stem}-int8.onnx"
        # The types of fused operators' outputs cannot be inferred.
        options = {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(file, target, per_channel=True, reduce_range=True, extra_options=options)
        return target

    def run(self, network: Network, batch: int, query: str | None, texts: Sequence[str]) -> Tensor:
        """Embeds the texts, or scores them against `query`, sorted by length to save padding."""
        pairs = ([query] * len(texts), texts) if query else (texts,)
        tokens = self._tokenizer(*pairs)
        lengths = np.array([*map(len, tokens["input_ids"])])
        order, rows = lengths.argsort(), []
        for start in range(0, len(order), batch):
            chosen = order[start : start + batch]
            given = {key: np.zeros((len(chosen), lengths[chosen[-1]]), np.int64) for key in tokens}
            for key, padded in given.items():
                for row, index in enumerate(chosen):
                    padded[row, : lengths[index]] = tokens[key][index]
            output = network(given)
            if output.ndim == 3:  # A given file may leave the pooling to its caller.
                mask = given["attention_mask"][:, None].astype(np.float32)
                output = (mask @ output if self._pooling == "MEAN" else output)[:, 0]
            rows.append(output)
        return torch.from_numpy(np.concatenate(rows)[order.argsort()])


def _on_onnx_runtime(file: Path) -> Network:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = Host().threads()
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return lambda given: session.run(None, given)[0]


def _on_openvino(file: Path) -> Network:
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": Host().threads()}
    model = openvino.Core().compile_model(file, "CPU", settings)
    return lambda given: model(given)[0]
