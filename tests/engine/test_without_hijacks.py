"""What goes wrong in vLLM without each hijack. When one of these fails, that hijack can retire."""

import os
import re
import threading
from pathlib import Path

import pytest
import torch
import transformers as hf
from vllm import EngineArgs
from vllm.config import KVTransferConfig, SpeculativeConfig
from vllm.lora.request import LoRARequest
from vllm.v1.engine.exceptions import EngineDeadError

import hijacks
from hw_plugin.config import releases
from hw_plugin.host import Host, Memory
from hw_plugin.native import library
from hw_plugin.startup import admission
from tests.engine import (
    test_defaults,
    test_embedders,
    test_multi_step,
    test_prefill_bound,
    test_published_templates,
    tiny,
    vision,
)
from tests.engine.parity import SMOL, on_runner, random_prompts, scored
from tests.unit import test_public_media

full = pytest.mark.full
# These need the helpers or the servers of another file.
ELSEWHERE = {
    **dict.fromkeys(
        ("index_route", "stored_responses"),
        "test_agents.py::test_without_the_hijacks_there_is_no_index_and_no_previous_response",
    ),
    **dict.fromkeys(
        ("dropped_tools", "parser_defaults"),
        "test_tool_formats.py::test_without_the_hijacks_tools_are_lost_and_nothing_is_chosen",
    ),
    **dict.fromkeys(
        ("keep_alive", "prefill_progress"),
        "test_long_waits.py::test_without_the_hijacks_a_long_prompt_is_silent",
    ),
    "direct_encoders": "test_direct.py::test_without_the_hijack_the_scheduler_gives_the_same_bits",
    **dict.fromkeys(
        ("aborted_pooling", "foreign_tokens", "null_fields"),
        "test_direct.py::test_without_the_hijacks_foreign_ids_pass_null_fails_and_a_sleep_kills",
    ),
    **dict.fromkeys(
        ("bounded_whitespace", "dropped_turns", "request_fields", "system_messages"),
        "test_conversations.py::test_without_the_hijacks_input_is_lost_and_blanks_never_end",
    ),
    **dict.fromkeys(
        ("reasoning_switch", "stops_in_reasoning"),
        "test_smollm3.py::test_without_the_hijacks_reasoning_is_taken_for_the_answer",
    ),
    "dead_engines": "test_dead_engines.py::test_without_the_hijack_a_call_waits_for_ever",
    "fair_batches": "test_fair_batches.py::test_a_short_request_is_in_the_next_step",
    "sentence_transformers": "test_sentence_transformers.py::test_without_the_hijack_cls_is_pooled",
    "long_inputs": "test_direct.py::test_without_the_hijack_a_long_input_is_not_named",
    "token_labels": "test_published_encoders.py::test_without_the_hijack_tokens_have_no_labels",
    "qwen3_reranker": "test_embedders.py::test_qwen3s_reranker_is_told_by_its_name_or_its_card",
    "token_deltas": "test_tool_formats.py::test_without_the_hijack_tokens_are_lost",
    "start_up_errors": "test_mistakes.py::test_without_the_hijack_the_cause_is_not_last",
    "graceful_shutdown": "test_shutdown.py::test_without_the_hijack_a_dead_engine_is_a_success",
    "orphans": "test_shutdown.py::test_without_the_hijack_the_engine_lives_on",
    "ec_connector": "test_encoder_runner.py::test_without_the_hijack_a_lost_entry_kills_the_engine",
    "encoder_slices": "test_slices.py::test_without_the_hijack_one_step_encodes_the_image",
    "lost_adapters": "test_lora.py::test_an_evicted_adapter_whose_files_have_gone",
    "transcripts": "test_transcripts.py::test_without_the_hijack_sentences_are_lost",
    "nixl_idle": "test_disaggregation_without_hijacks.py::test_a_thread_spins_and_blocks_leak",
}


@pytest.fixture(autouse=True)
def _without(request, monkeypatch):
    """A test named test_without_NAME[__CASE] runs with that hijack off, as do its engines."""
    hijacks.install()
    name = request.node.name.removeprefix("test_without_")
    for hijack in (hijack for hijack in hijacks.declared() if hijack.name == name.split("__")[0]):
        monkeypatch.setenv(hijack.toggle, "off")
        hijack.undo()
    yield
    monkeypatch.undo()
    hijacks.install()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama")


def config_of(model, **options):
    return EngineArgs(str(model), **tiny.OPTIONS | options).create_engine_config()


def test_every_hijack_has_such_a_test():
    here = {name.removeprefix("test_without_") for name in globals()}
    assert {hijack.name for hijack in hijacks.declared()} <= here | ELSEWHERE.keys()
    for file, test in (place.split("::") for place in ELSEWHERE.values()):
        assert f"def {test}(" in Path(__file__).with_name(file).read_text()


@full
def test_without_block_tables(llama, monkeypatch):
    def count_calls(runner):
        encode, runner.calls = library.encode_call, []
        library.encode_call = lambda name, *args: runner.calls.append(name) or encode(name, *args)

    monkeypatch.setenv("HW_PLUGIN_HIJACK_MULTI_STEP", "off")  # Its later passes are not counted.
    hijacks.declared()["multi_step"].undo()
    with tiny.start(llama) as llm:
        on_runner(llm, count_calls)
        llm.generate(random_prompts([5]), scored(7))
        assert on_runner(llm, lambda runner: runner.calls.count("slot_mapping")) == 7


@full
def test_without_multi_step(llama):
    with tiny.start(llama) as llm:
        assert test_multi_step.tokens_by_step(llm, scored(20)) == [1] * 20


@full
def test_without_ungated_experts(tmp_path, capfd):
    with pytest.raises(RuntimeError), tiny.start(tiny.save(tmp_path, "nemotron_h")):
        pass
    assert "is_act_and_mul=False is supported only" in "".join(capfd.readouterr())


@full
def test_without_roberta_positions(tmp_path):
    test_embedders.build("xlm-roberta", tmp_path)
    with pytest.raises(AttributeError, match="position_embedding_type"):
        EngineArgs(str(tmp_path)).create_model_config()


@full
def test_without_default_dtype(llama):
    assert config_of(llama, dtype="auto", runner="pooling").model_config.dtype == torch.float16


@full
def test_without_default_dtype__an_embedder(monkeypatch):
    monkeypatch.setattr(library, "chosen_isa", lambda: "avx512_bf16")
    model = EngineArgs("sentence-transformers/all-MiniLM-L6-v2").create_model_config()
    assert model.dtype != torch.bfloat16


@full
def test_without_dp_rank_routing():
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core_client import DPAsyncMPClient

    client = DPAsyncMPClient.__new__(DPAsyncMPClient)
    client.core_engine, client.core_engines = b"first", [b"first", b"second"]
    fields = dict.fromkeys(EngineCoreRequest.__struct_fields__) | {"data_parallel_rank": 1}
    assert client.get_core_engine_for_request(EngineCoreRequest(**fields)) == b"first"


@full
def test_without_encoder_only():
    config = EngineArgs(vision.MODEL).create_engine_config()
    config.model_config.multimodal_config.mm_encoder_only = True
    refused = config._get_standalone_cpu_model_runner_unsupported_features()
    assert "multimodal encoder-only instances" in refused


@full
def test_without_engine_utilities():
    from vllm.v1.engine.core_client import SyncMPClient

    assert not hasattr(SyncMPClient, "get_latency")


@full
def test_without_scheduler_profile():
    from vllm.v1.engine.core_client import SyncMPClient

    assert not hasattr(SyncMPClient, "start_scheduler_profile")


@full
def test_without_live_patches():
    from vllm.v1.engine.core import EngineCore

    assert not hasattr(EngineCore, "hijack_states")


@full
def test_without_failed_requests(llama):
    banned = scored(3, allowed_token_ids=[2], min_tokens=3, stop_token_ids=[2])
    with tiny.start(llama) as llm:
        (output,) = llm.generate(random_prompts([5]), banned)
        assert output.outputs[0].token_ids == [0, 0, 0]


@full
def test_without_gguf_files(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(Exception, match=r"model\.gguf") as raised:
        EngineArgs(str(tmp_path / "model.gguf")).create_model_config()
    assert "vllm-hw-plugin" not in str(raised.value)


@full
def test_without_lmcache_connector():
    from lmcache.inprocess.v1 import gpu_connector
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.metadata import LMCacheMetadata
    from lmcache.utils import EngineType

    metadata = LMCacheMetadata("model", 1, 1, 0, 0, torch.float32, (2, 2, 16, 2, 8))
    with pytest.raises(RuntimeError, match=re.compile("cpu", re.I)):
        gpu_connector.CreateGPUConnector(
            LMCacheEngineConfig.from_defaults(), metadata, EngineType.VLLM
        )


@full
def test_without_lora_preload(llama, monkeypatch):
    monkeypatch.setenv("HW_PLUGIN_HIJACK_LOST_ADAPTERS", "off")
    hijacks.declared()["lost_adapters"].undo()
    with tiny.start(llama, enable_lora=True) as llm, pytest.raises(EngineDeadError):
        llm.generate(random_prompts([5]), lora_request=LoRARequest("a", 1, str(llama / "none")))


@full
def test_without_prompt_cache(tmp_path):
    """An adapter's blocks keep their hashes when its files change."""
    from vllm.utils.hashing import sha256_cbor
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.request import Request

    def hashes(content):
        (tmp_path / "adapter_model.safetensors").write_bytes(content)
        options = {
            "lora_request": LoRARequest("a", 1, str(tmp_path)),
            "block_hasher": kv_cache_utils.get_request_block_hasher(16, sha256_cbor),
        }
        return Request("id", [*range(40)], scored(), None, **options).block_hashes

    kv_cache_utils.init_none_hash(sha256_cbor)
    assert hashes(b"one") == hashes(b"another") != []


@full
def test_without_model_admission(llama, monkeypatch):
    """The weights load, and nobody was asked for room."""
    monkeypatch.setattr(admission, "wait_for_room", (asked := []).append)
    with tiny.start(llama):
        assert not asked
    monkeypatch.delenv("HW_PLUGIN_HIJACK_MODEL_ADMISSION")
    hijacks.install()
    with tiny.start(llama):
        assert len(asked) == 1


@full
def test_without_nixl_checks(llama):
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import metadata

    configs = config_of(llama), config_of(llama, quantization="hw_int4")
    assert len({metadata.compute_nixl_compatibility_hash(c, "CUSTOM") for c in configs}) == 1


@full
def test_without_nixl_push(llama):
    from vllm.v1.engine.input_processor import InputProcessor

    push = {"kv_connector": "NixlPushConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    processor = InputProcessor(config_of(llama, kv_transfer_config=KVTransferConfig(**push)))
    params = scored(extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    request = processor.process_inputs("id", random_prompts([5])[0], params, ("generate",))
    assert "transfer_id" not in request.sampling_params.extra_args["kv_transfer_params"]


@full
def test_without_ray_executor():
    from vllm.v1.executor.ray_executor_v2 import RayExecutorV2

    # Each actor would claim a resource of Ray's beside the CPU that its bundle has reserved.
    assert RayExecutorV2._get_actor_resource_kwargs() != {"num_gpus": 0}


@full
def test_without_remote_replies():
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    writer = MessageQueue(1, 0, connect_ip="127.0.0.1")
    reader = MessageQueue.create_from_handle(writer.export_handle(), 0)
    threading.Timer(0.2, reader.shutdown).start()
    with pytest.raises(TimeoutError):
        reader.dequeue(timeout=2)


@full
def test_without_request_checks():
    from vllm.renderers.params import TokenizeParams
    from vllm.tokenizers import get_tokenizer

    text, params = "ab " * 3_400_000, TokenizeParams(100, truncate_prompt_tokens=9)
    assert params.apply_pre_tokenization(get_tokenizer(SMOL), {"prompt": text})["prompt"] == text


@full
def test_without_speculative_decoding(llama):
    config = config_of(llama)
    config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=2)
    assert "speculative decoding" in config._get_standalone_cpu_model_runner_unsupported_features()


@full
def test_without_two_batch_overlap(llama):
    config = config_of(llama)
    config.parallel_config.enable_dbo = True
    assert "microbatching" in config._get_standalone_cpu_model_runner_unsupported_features()


@full
def test_without_unread_replies(llama):
    def fail(worker):
        raise ValueError("Every rank raises this.")

    with tiny.start(llama, tensor_parallel_size=2) as llm:
        # vLLM mended this in 0.36, so the hijack goes when 0.35 does.
        is_stale = releases.LEAVES_REPLIES_UNREAD
        for call in (fail, *[lambda worker: worker.rank] * is_stale):
            with pytest.raises(Exception, match="Every rank raises this"):
                llm.collective_rpc(call)
        assert is_stale or llm.collective_rpc(lambda worker: worker.rank) == [0, 1]


@full
def test_without_weight_reload(llama):
    with tiny.start(llama) as llm:
        llm.generate(random_prompts([70]), scored(1))
        llm.collective_rpc("reload_weights")
        assert llm.generate(random_prompts([70]), scored(1))[0].num_cached_tokens == 64


def largest_defaults(monkeypatch):
    monkeypatch.setattr(Host, "memory", lambda *_: Memory(256 << 30, 200 << 30))
    return [max(table.values()) for table in EngineArgs.get_batch_defaults(1)]


@full
def test_a_large_host_has_the_usual_batch_defaults(monkeypatch):
    assert largest_defaults(monkeypatch) == [8192, 256]


@full
def test_without_batch_defaults(monkeypatch):
    assert largest_defaults(monkeypatch) == [16384, 1024]


@full
def test_without_bounded_prefill(tmp_path, monkeypatch):
    model = test_prefill_bound.long_model(tmp_path)
    assert test_prefill_bound.steps_beside_a_stream(model, monkeypatch) == [141]


@full
def test_without_engine_metrics():
    from vllm.v1.engine.core import EngineCore

    assert not hasattr(EngineCore, "gauges")


@full
def test_without_expert_lora(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("HW_PLUGIN_HIJACK_EXPERT_LORA", "on")  # Or it is refused sooner.
    with pytest.raises(RuntimeError), tiny.start(tiny.save(tmp_path, "mixtral"), enable_lora=True):
        pass
    assert "not supported for Fused MoE LoRA" in "".join(capfd.readouterr())


@full
def test_without_false_alarms(caplog):
    from vllm.plugins import load_endpoint_plugins

    assert load_endpoint_plugins() == []
    assert "Found endpoint plugin(s)" in caplog.text


@full
def test_without_logits_processors(llama, monkeypatch):
    monkeypatch.setenv("HW_PLUGIN_HIJACK_LOGITS_PROCESSORS", "on")  # Or it is refused sooner.
    with pytest.raises(ValueError, match="does not yet support: custom logits processors"):
        config_of(llama, logits_processors=["tests.engine.test_logits_processors:CountOn"])


@full
def test_without_prompt_embeds(llama, monkeypatch):
    monkeypatch.setenv("HW_PLUGIN_HIJACK_PROMPT_EMBEDS", "on")  # Or it is refused sooner.
    with pytest.raises(ValueError, match="does not yet support: prompt embeddings"):
        config_of(llama, enable_prompt_embeds=True)


@full
def test_without_model_inspection():
    from vllm.model_executor.models import registry

    assert registry._run_in_subprocess(os.getpid) != os.getpid()


@full
def test_without_loopback_default():
    assert test_defaults.parsed().host is None


@full
def test_without_guarded_routes():
    from starlette.applications import Starlette
    from starlette.testclient import TestClient
    from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

    (app := Starlette()).add_middleware(AuthenticationMiddleware, tokens=["key"])
    assert TestClient(app).post("/invocations").status_code == 404


def application():
    from starlette.testclient import TestClient
    from vllm.entrypoints.launchers.app import build_app

    return TestClient(build_app(test_defaults.parsed(), ()), base_url="http://localhost")


@full
def test_without_foreign_origins():
    assert application().get("/version", headers={"Host": "site.example"}).status_code == 200


@full
def test_without_model_route():
    assert application().get("/v1/models/any").status_code == 404


@full
def test_without_public_media():
    from vllm.multimodal.media import MediaConnector

    with test_public_media.picture_site() as site:
        assert MediaConnector().fetch_image(site.url).size == (3, 2)


@full
def test_without_media_uuids():
    from vllm.multimodal.parse import ImageProcessorItems, MultiModalDataItems
    from vllm.multimodal.processing.inputs import ProcessorInputs

    items = MultiModalDataItems(image=ImageProcessorItems([vision.new_image() for _ in range(2)]))
    hashes = ProcessorInputs([], items, {"image": ["x", "x"]}).get_mm_hashes("model", "blake3")
    assert len({*hashes["image"]}) == 1


@full
def test_without_fair_queues():
    from vllm.renderers.base import _SwappableExecutor

    assert type(_SwappableExecutor(1)._inner).__name__ == "ThreadPoolExecutor"


@full
def test_without_default_dtype__the_cache(tmp_path):
    scheme = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    hf.LlamaConfig(architectures=["LlamaForCausalLM"], quantization_config=scheme).save_pretrained(
        tmp_path
    )
    assert config_of(tmp_path).cache_config.cache_dtype.startswith("fp8")


@full
def test_without_unreachable_hub(monkeypatch):
    from vllm.transformers_utils.repo_utils import list_repo_files

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    list_repo_files.cache_clear()
    assert list_repo_files(SMOL) == []
    list_repo_files.cache_clear()


@full
def test_without_cached_tokens():
    assert not test_defaults.parsed().enable_prompt_tokens_details


@full
def test_without_fresh_seed():
    assert test_defaults.parsed().seed == 0


@full
def test_without_generous_limits():
    from vllm.exceptions import VLLMValidationError
    from vllm.renderers.params import TokenizeParams

    with pytest.raises(VLLMValidationError, match="32000"):
        TokenizeParams(max_total_tokens=1024, max_output_tokens=32000)


@full
def test_without_end_tokens(tmp_path, monkeypatch):
    assert test_defaults.answer_of_end_tokens(tmp_path, monkeypatch) == ([9] * 5, "length")


@full
def test_without_misread_calls():
    reader = test_published_templates.mistral_reader()
    ((name, _),) = reader.whole("[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{}<|im_end|>").calls
    assert "a1b2c3d4e" in name


@full
def test_without_template_lists():
    from jinja2.exceptions import SecurityError
    from transformers.utils.chat_template_utils import _compile_jinja_template

    with pytest.raises(SecurityError, match="append"):
        _compile_jinja_template("{% set ids = [] %}{{ ids.append(1) }}").render()
