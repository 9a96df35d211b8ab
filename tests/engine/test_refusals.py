"""What we cannot run is refused, by name and with a remedy, before any weight is loaded."""

import json

import pytest
from transformers import AutoConfig
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs

from tests import support
from tests.engine import tiny
from tests.engine.parity import SMOL

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


def assert_refused(message, model, **options):
    with pytest.raises(ValueError, match=f"vllm-hw-plugin cannot run.*{message}") as caught:
        EngineArgs(str(model), skip_tokenizer_init=True, **options).create_engine_config()
    support.refused(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "fp8"}, "fp8 quantization"),
        ({"kv_cache_dtype": "int4_per_token_head"}, "Drop --kv-cache-dtype"),
        (
            {
                "enable_prompt_embeds": True,
                "kv_transfer_config": KVTransferConfig(
                    kv_connector="LMCacheConnectorV1", kv_role="kv_both"
                ),
            },
            "prompt embeddings with LMCache",
        ),
        ({"enable_dbo": True}, "overlap without tensor parallelism"),
        ({"tensor_parallel_size": 3, "ubatch_size": 3}, "Drop --ubatch-size"),
        (
            {"tensor_parallel_size": 3, "pipeline_parallel_size": 2, "enable_dbo": True},
            "overlap with pipeline parallelism",
        ),
        (
            {
                "kv_transfer_config": KVTransferConfig(
                    kv_connector="ExampleConnector", kv_role="kv_both"
                )
            },
            "Use Nixl",
        ),
        ({"speculative_config": NGRAM | {"method": "ngram_gpu"}}, "Use ngram, draft_model, mtp"),
        ({"speculative_config": NGRAM, "pipeline_parallel_size": 2}, "decoding with pipeline"),
        (
            {"speculative_config": NGRAM | {"rejection_sample_method": "block"}},
            "with rejection_sample_method",
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_options_that_we_cannot_run(options, message):
    assert_refused(message, SMOL, **options)


def test_flags_for_a_gpu_are_ignored_in_one_line_each(caplog):
    config = EngineArgs(
        SMOL,
        cpu_offload_gb=1,
        attention_backend="FLASH_ATTN",
        moe_backend="triton",
        compilation_config={"mode": 3},
        max_cudagraph_capture_size=64,
    ).create_engine_config()
    config.__post_init__()  # As each later process does.
    warned = [record.message.split()[0] for record in caplog.records if record.levelname != "INFO"]
    assert warned == [
        "--attention-backend",
        "--moe-backend",
        "--cpu-offload-gb",
        "torch.compile",
        "--max-cudagraph-capture-size",
    ]
    assert not config.compilation_config.mode


def test_a_recurrent_model_that_vllm_leaves_to_transformers(tmp_path):
    AutoConfig.for_model("mamba", architectures=["MambaForCausalLM"]).save_pretrained(tmp_path)
    assert_refused("recurrent layers of mamba", tmp_path, max_model_len=64)


@pytest.mark.parametrize(
    ("family", "message"),
    [("lfm2", "recurrent"), ("deepseek_v3", "latent"), ("gemma4_text", "several head sizes")],
)
def test_what_lmcache_cannot_store(tmp_path, family, message):
    transfer = KVTransferConfig(kv_connector="LMCacheConnectorV1", kv_role="kv_both")
    model = tiny.save(tmp_path, family)
    tiny.import_architecture(model)
    assert_refused(f"LMCache with.*{message}", model, kv_transfer_config=transfer)


def test_quantizing_twice(tmp_path):
    config = tiny.save(tmp_path, "llama") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": GPTQ}))
    assert_refused("already quantized", tmp_path, quantization="hw_int4")


def test_what_experts_cannot_go_with(tmp_path):
    model = tiny.save(tmp_path, "mixtral")
    assert_refused("experts with data parallelism", model, enable_lora=True, data_parallel_size=2)
    assert_refused("--fully-sharded-loras", model, enable_lora=True, fully_sharded_loras=True)
    ranks = {"tensor_parallel_size": 2, "data_parallel_size": 2}
    assert_refused("Drop --enable-expert-parallel", model, enable_expert_parallel=True, **ranks)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}


def compressed(inputs=None, **weights):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32} | weights
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"0": group},
    }


@pytest.mark.parametrize(
    ("family", "scheme", "message"),
    [
        ("llama", GPTQ | {"bits": 3}, "gptq with 3-bit"),
        ("llama", GPTQ | {"checkpoint_format": "marlin"}, "the marlin layout"),
        ("llama", compressed() | {"format": "marlin-24"}, "the marlin-24 layout"),
        ("llama", AWQ | {"group_size": 16}, "awq with groups of 16"),
        ("llama", AWQ | {"version": "GEMV"}, "the gemv layout"),
        ("llama", compressed(num_bits=8, type="float"), "blocks of 1 by 32"),
        ("llama", {"quant_method": "bitsandbytes"}, "bitsandbytes quantization"),
        ("llama", {"quant_method": "fp8", "fmt": "e5m2"}, "fp8 with e5m2"),
        ("llama", {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "with W4A8_AWQ"),
        ("llama", {"quant_method": "hw_int4", "version": 2}, "version 2 of its format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_schemes_that_we_cannot_run(tmp_path, family, scheme, message):
    config = tiny.save(tmp_path, family) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": scheme}))
    assert_refused(message, tmp_path, dtype="float16")


def test_a_scheme_in_a_file_of_its_own(tmp_path):
    scheme = {"bits": 2, "group_size": 32, "sym": True, "desc_act": True}
    (tiny.save(tmp_path, "llama") / "quantize_config.json").write_text(json.dumps(scheme))
    assert_refused("2-bit weights", tmp_path, dtype="float16", quantization="gptq")


@pytest.mark.full
def test_a_layer_that_needs_a_gpu_is_named(tmp_path, capfd):
    with pytest.raises(RuntimeError), tiny.start(tiny.save(tmp_path, "deepseek_v4")):
        pass
    assert "vllm-hw-plugin cannot run the layer DeepseekV4" in "".join(capfd.readouterr())
