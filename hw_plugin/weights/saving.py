"""Writes the checkpoints that saved.py reads.

vLLM loads the model once, and each layer's codes are written as they are made. So a saved
checkpoint has exactly the codes that quantizing at load gives on one rank.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from vllm import LLM, EngineArgs
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from hw_plugin import Refusal
from hw_plugin.formats import GGUF
from hw_plugin.formats.checkpoints import readers, saved
from hw_plugin.formats.checkpoints.published import Stored, Weights
from hw_plugin.formats.lazy import LazyWeight
from hw_plugin.formats.sources import Floats, is_range
from hw_plugin.native.quantized import Codes
from hw_plugin.weights import loader
from hw_plugin.weights.assembly import Run
from hw_plugin.weights.copies import Target

# Other forms of the weights, which must not be copied beside ours.
_WEIGHTS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx", "*.onnx_data", "*.h5"),
    *("*.msgpack", "*.ot", "*.tflite", "*.index.json", "params.json"),
)
_FILE_BYTES = 2 << 30


class _Layers:
    """The loader's observer. It writes one file for each layer's weight."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._target, self._pieces = folder, "", 0
        self._pending: Stored = {}
        # By a layer's weight, the checkpoint's tensors that it is made of. None is for any other.
        self._sources: dict[str, set[str | None]] = defaultdict(set)
        self._uses_of_row: dict[str | None, Tensor] = {None: torch.zeros(1)}

    def _file(self, target: str) -> Path:
        return self._folder / f"codes-{[*self._sources].index(target):05}.safetensors"

    def _flush(self) -> None:
        if self._pending:
            save_file(self._pending, self._file(self._target))
        self._pending = {}

    def __call__(self, target: Target, run: Run, rows: Tensor, codes: Codes) -> None:
        if target.name != self._target:
            self._flush()
            self._target = target.name
        source, columns = run.piece
        assert isinstance(source, Floats) and run.selection
        name = source.name if len(columns) == source.inputs and is_range(columns) else None
        self._sources[target.name].add(name)
        if name:
            uses = self._uses_of_row.setdefault(name, torch.zeros(source.weights.shape[:2].numel()))
            uses.index_add_(0, rows, torch.ones(len(rows), dtype=uses.dtype))
            bits = int(run.selection.format.name.partition("_")[0].removeprefix("int"))
            fields = saved.piece(rows, codes, bits, run.selection.input_scales)
            fields["shape"] = torch.tensor([*source.shape, source.is_transposed])
            self._pending |= {f"{name}:{self._pieces}:{key}": x for key, x in fields.items()}
            self._pieces += 1

    def finish(self) -> set[str | None]:
        """Finishes writing, and returns the names of the tensors that are saved as codes.

        One that the model does not simply copy, each row once, is saved as floats. So is whatever
        shares a layer with it, so that loading rounds the whole layer again, to the same codes.
        """
        self._flush()
        floats = {name for name, uses in self._uses_of_row.items() if (uses != 1).any()}
        while more := [
            names for names in self._sources.values() if names & floats and names - floats
        ]:
            floats.update(*more)
        for target, names in self._sources.items():
            if names & floats:
                self._file(target).unlink(missing_ok=True)
        return self._uses_of_row.keys() - floats


def _write_floats(weights: Weights, folder: Path) -> None:
    pending: Stored = {}

    def flush() -> None:
        save_file(pending, folder / f"floats-{len([*folder.glob('floats-*')]):05}.safetensors")
        pending.clear()

    size = 0
    for name, tensor in weights:
        pending[name] = tensor.contiguous().clone()
        if (size := size + tensor.nbytes) > _FILE_BYTES:
            flush()
            size = 0
    flush()


def _write_rest(model: ModelConfig, folder: Path, quantized: set[str | None]) -> None:
    reader = DefaultModelLoader(LoadConfig(load_format="hf", use_tqdm_on_load=False))
    weights = reader.get_all_weights(model, torch.nn.Module())
    _write_floats((each for each in weights if each[0] not in quantized), folder)


def _gguf_floats(name: str, model: ModelConfig) -> Weights:
    from hw_plugin.formats.gguf import model_files

    for key, weight in model_files.weights(readers.stored_scheme(model)):
        if isinstance(weight, LazyWeight):
            if not isinstance(source := weight.sources[0], Floats):
                raise Refusal(f"{name} is already quantized. Give its F16 or BF16 file.")
            weight = weight.changed(dtype=source.weights.dtype).floats()
        yield key, weight


def _as_checkpoint(name: str, model: ModelConfig, folder: Path) -> str:
    """Converts an unquantized GGUF file back to a safetensors checkpoint in `folder`."""
    shutil.copytree(model.model, folder)
    _write_floats(_gguf_floats(name, model), folder)
    config = json.loads((folder / "config.json").read_bytes())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _copy_other_files(model: ModelConfig, folder: Path, scheme: dict[str, Any]) -> None:
    """Copies the files other than weights. config.json, which makes a folder a model, is last."""
    source = Path(model.model)
    if not source.is_dir():
        source = Path(
            snapshot_download(model.model, revision=model.revision, ignore_patterns=[*_WEIGHTS])
        )
    # Of subfolders, vLLM reads only those of sentence-transformers' modules, such as 1_Pooling.
    for path in source.iterdir():
        if path.is_dir() and path.name[0].isdigit():
            shutil.copytree(path, folder / path.name)
        elif path.is_file() and not any(map(path.match, (*_WEIGHTS, "config.json"))):
            shutil.copyfile(path, folder / path.name)
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    config["quantization_config"] = scheme
    os.sync()
    (folder / "config.json").write_text(json.dumps(config, indent=2))


@contextlib.contextmanager
def _appearing_whole(out: Path) -> Iterator[Path]:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".unfinished", f"{out.name}.", out.parent) as temporary:
            (folder := Path(temporary) / out.name).mkdir()
            yield folder
            folder.rename(out)
    except (OSError, SafetensorError) as error:
        raise Refusal(f"Cannot write {out}: {error}") from error


def save(name: str, method: str, out: Path, **options: Any) -> None:
    """Quantizes a model into `out`, which appears only once complete. `options` go to vLLM."""
    try:
        model = EngineArgs(name, **options).create_model_config()
    except (ValueError, OSError) as error:
        raise Refusal(f"Cannot open the model {name}: {error}") from error
    if model.quantization not in (None, GGUF):
        raise Refusal(f"{name} is already quantized. Give the unquantized checkpoint.")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The observer is in this process.
    scheme = {"quant_method": method, "version": saved.VERSION}
    if suppressed := readers.stored_scheme(model).get("suppressed_tokens"):
        scheme["suppressed_tokens"] = suppressed
    with _appearing_whole(out) as folder:
        if model.quantization == GGUF:
            name = _as_checkpoint(name, model, folder.with_name(f"{folder.name}.floats"))
            model = EngineArgs(name).create_model_config()
        loader.observer.set(layers := _Layers(folder))
        try:
            engine = LLM(
                name,
                quantization=cast(Any, method),
                load_format="hf",
                enforce_eager=True,
                max_model_len=min(model.max_model_len, 1024),
                max_num_seqs=1,
                skip_mm_profiling=True,
                skip_tokenizer_init=model.runner_type == "generate"
                and not model.is_multimodal_model,
                kv_cache_memory_bytes=1 << 30,
                **options,
            )
        finally:
            loader.observer.set(None)
        engine.llm_engine.engine_core.shutdown()
        _write_rest(model, folder, layers.finish())
        _copy_other_files(model, folder, scheme)
