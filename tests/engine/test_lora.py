import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from vllm.lora.request import LoRARequest
from vllm.v1.engine.exceptions import EngineDeadError

from tests import support
from tests.engine import tiny
from tests.engine.parity import LIMITS, graph_steps, random_prompts, scored

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ADAPTERS = [
    (8, [*ATTENTION, "gate_proj", "up_proj", "down_proj", "embed_tokens"]),
    (4, ["q_proj", "embed_tokens", "lm_head"]),
    (3, ["v_proj", "down_proj", "in_proj_qkv", "in_proj_z", "out_proj"]),  # With a delta net's.
]
LORA = {
    "enable_lora": True,
    "enable_lora_embedding_modules": True,
    "max_loras": 2,  # Fewer slots than adapters.
    "max_cpu_loras": 3,
    "max_lora_rank": 8,
}


def together(llm, prompts, adapters):
    llm.sleep(level=0)  # Holds the scheduler, so that the requests share steps on any machine.
    llm.enqueue(prompts, scored(8), lora_request=adapters, use_tqdm=False)
    llm.wake_up(tags=["scheduling"])
    return llm.wait_for_completion(use_tqdm=False)


def save_adapters(base, folder, adapters=ADAPTERS):
    """PEFT's models and our requests, the first of each with no adapter."""
    references, requests = [AutoModelForCausalLM.from_pretrained(base)], [None]
    for number, (rank, targets, *more) in enumerate(adapters, 1):
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, **dict(*more))
        references.append(get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval())
        for name, parameter in references[-1].named_parameters():
            if "lora_" in name:
                parameter.data.normal_(std=0.15)
        references[-1].save_pretrained(folder / str(number), save_embedding_layers=False)
        requests.append(LoRARequest(str(number), number, str(folder / str(number))))
    return references, requests


@torch.no_grad()
def assert_matches(reference, output):
    tokens, ours = output.outputs[0].token_ids, output.outputs[0].logprobs
    ids = torch.tensor([[*output.prompt_token_ids, *tokens[:-1]]])
    theirs = reference(input_ids=ids).logits[0, -len(tokens) :].log_softmax(-1)
    worst = max(abs(a[t].logprob - b[t]) for t, a, b in zip(tokens, ours, theirs, strict=True))
    assert worst <= LIMITS[torch.float32][0]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        pytest.param("qwen3_5_text", {}, marks=pytest.mark.full),
        pytest.param("qwen2", {"tensor_parallel_size": 2}, marks=pytest.mark.full),
    ],
)
def test_several_adapters_in_one_batch_match_peft(tmp_path, family, options):
    base = tiny.save(tmp_path / "base", family, tie_word_embeddings=False)
    references, requests = save_adapters(base, tmp_path)
    # One prompt for all, so that only the adapters tell the answers apart.
    prompts = random_prompts([70]) * 4 + random_prompts([5, 1, 30, 12])
    with tiny.start(base, **LORA | options) as llm:
        missing = LoRARequest("missing", 1, str(tmp_path / "missing"))
        with pytest.raises(Exception, match="No adapter found"):
            llm.generate(prompts[0], lora_request=missing, use_tqdm=False)
        (gguf := tmp_path / "adapter.gguf").write_bytes(b"GGUF")
        with pytest.raises(ValueError, match="is in GGUF"):
            llm.generate(prompts[0], lora_request=LoRARequest("gguf", 1, str(gguf)))
        outputs = together(llm, prompts, requests * 2)
        assert graph_steps(llm)["eager"] == 1  # The warm-up.
    assert len({tuple(output.outputs[0].token_ids) for output in outputs[:4]}) == 4
    for reference, output in zip(references * 2, outputs, strict=True):
        assert_matches(reference, output)
    support.matched(llm.llm_engine.vllm_config)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        pytest.param("gpt_oss", {}, marks=pytest.mark.full),
        pytest.param("qwen3_5_moe_text", {}, marks=pytest.mark.full),
        pytest.param("qwen3_moe", {"tensor_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param(
            "qwen3_moe",
            {"tensor_parallel_size": 2, "enable_expert_parallel": True},
            marks=pytest.mark.full,
        ),
    ],
)
def test_adapters_on_experts_match_peft(tmp_path, family, options):
    base = tiny.save(tmp_path / "base", family)
    stacks = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    adapters = [(8, ["q_proj"], stacks), (3, [], stacks), (4, ["v_proj"])]
    references, requests = save_adapters(base, tmp_path, adapters)
    prompts = random_prompts([70]) * 4 + random_prompts([5, 1, 30, 12])
    if family != "gpt_oss":  # For the others vLLM expects a pair of matrices for each expert.
        options = options | {"enable_mixed_moe_lora_format": True}
        requests[1].is_3d_lora_weight = requests[2].is_3d_lora_weight = True
    with tiny.start(base, enable_lora=True, max_loras=2, max_lora_rank=8, **options) as llm:
        outputs = together(llm, prompts, requests * 2)
        assert graph_steps(llm)["eager"] == 1  # The warm-up.
    assert len({tuple(output.outputs[0].token_ids) for output in outputs[:4]}) == 4
    for reference, output in zip(references * 2, outputs, strict=True):
        assert_matches(reference, output)
    support.matched(llm.llm_engine.vllm_config)


@pytest.mark.full
@torch.no_grad()
def test_an_adapter_with_matrices_for_each_expert_and_one_under_other_names(tmp_path):
    base = tiny.save(tmp_path / "base", "mixtral")
    (merged, _), (_, renamed) = save_adapters(
        base, tmp_path, [(4, [], {"target_parameters": ["experts.down_proj"]})]
    )
    tensors = {}
    for number, layer in enumerate(merged.model.layers):
        gates, ups = layer.mlp.experts.gate_up_proj.chunk(2, 1)
        for name, stack in (("w1", gates), ("w3", ups), ("w2", layer.mlp.experts.down_proj)):
            for expert, weight in enumerate(stack):
                a, b = torch.randn(4, weight.shape[1]) / 6, torch.randn(len(weight), 4) / 6
                weight += 2 * b @ a
                key = f"base_model.model.model.layers.{number}.block_sparse_moe.experts.{expert}"
                tensors |= {f"{key}.{name}.lora_A.weight": a, f"{key}.{name}.lora_B.weight": b}
    LoraConfig(r=4, lora_alpha=8, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path / "2")
    save_file(tensors, tmp_path / "2/adapter_model.safetensors")
    with tiny.start(base, enable_lora=True, max_lora_rank=8) as llm:
        with pytest.raises(Exception, match="vLLM calls this model's experts"):
            llm.generate(random_prompts([3]), lora_request=renamed, use_tqdm=False)
        adapter = LoRARequest("2", 2, str(tmp_path / "2"))
        assert_matches(merged, together(llm, random_prompts([30]), [adapter])[0])


@pytest.mark.parametrize(
    ("hijack", "ranks"),
    [
        ("on", {}),
        pytest.param("on", {"tensor_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param("on", {"pipeline_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param("off", {}, marks=pytest.mark.full),
    ],
)
def test_an_evicted_adapter_whose_files_have_gone(tmp_path, monkeypatch, hijack, ranks):
    monkeypatch.setenv("HW_PLUGIN_HIJACK_LOST_ADAPTERS", hijack)
    # A forked engine would keep this process's hijacks.
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn" if hijack == "off" else "fork")
    base = tiny.save(tmp_path / "base", "llama", tie_word_embeddings=False)
    references, requests = save_adapters(base, tmp_path)
    (prompt,) = random_prompts([20])
    with tiny.start(base, **LORA | {"max_cpu_loras": 2}, **ranks) as llm:
        for adapter in requests[1:]:
            together(llm, random_prompts([3]), [adapter])
        shutil.move(tmp_path / "1", tmp_path / "away")
        if hijack == "off":
            with pytest.raises(EngineDeadError):
                together(llm, [prompt], requests[1:2])
            return
        plain, lost, kept = together(llm, [prompt] * 3, requests[:3])
        assert (lost.outputs[0].finish_reason, lost.outputs[0].token_ids) == ("error", [])
        assert_matches(references[0], plain)
        assert_matches(references[2], kept)
        # What the base model computed in its place must not be in the prefix cache.
        shutil.move(tmp_path / "away", tmp_path / "1")
        (again,) = together(llm, [prompt], requests[1:2])
        assert again.num_cached_tokens == 0
        assert_matches(references[1], again)


def test_adapters_outlive_a_reload_and_a_recapture(tmp_path):
    base = tiny.save(tmp_path / "base", "llama", tie_word_embeddings=False)
    references, requests = save_adapters(base, tmp_path)
    with tiny.start(base, **LORA) as llm:
        together(llm, random_prompts([3, 4]), requests[1:3])
        shutil.rmtree(tmp_path / "1")
        llm.collective_rpc("reload_weights")
        assert llm.llm_engine.engine_core.recapture_model()["graphs"]
        assert llm.llm_engine.list_loras() == {1, 2}
        outputs = together(llm, random_prompts([20] * 4), requests)
    for reference, output in zip(references, outputs, strict=True):
        assert_matches(reference, output)
