"""A prompt's embeddings give the very answer that its tokens do."""

import base64
import io

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from vllm import EngineArgs

from tests.engine import tiny, vision
from tests.engine.http import post
from tests.engine.parity import SMOL, bits, graph_steps, random_prompts, scored
from tests.engine.servers import launch
from tests.engine.test_replay import GEMMA_3N

full = pytest.mark.full
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        pytest.param("lfm2", {}, marks=full),
        pytest.param("llama", {"speculative_config": NGRAM}, marks=full),
        pytest.param("qwen2", {"tensor_parallel_size": 2, "enable_dbo": True}, marks=full),
        pytest.param("llama", {"pipeline_parallel_size": 2}, marks=full),
        pytest.param("llama", {"enable_lora": True}, marks=full),
    ],
)
def test_in_a_batch_with_tokens_chunked_and_cached(tmp_path, family, options):
    model = tiny.save(tmp_path, family)
    table = AutoModelForCausalLM.from_pretrained(model).get_input_embeddings().weight.data
    tokens = random_prompts([100, 1, 37])
    embedded = [{"prompt_embeds": table[prompt["prompt_token_ids"]]} for prompt in tokens]
    with tiny.start(model, enable_prompt_embeds=True, **options) as llm:
        outputs = llm.generate(tokens + embedded, scored(), use_tqdm=False)
        assert [*map(bits, outputs[:3])] == [*map(bits, outputs[3:])]
        (again,) = llm.generate(embedded[0], scored(), use_tqdm=False)
        assert bits(again) == bits(outputs[0])
        assert again.num_cached_tokens or family != "llama"
        assert graph_steps(llm)["eager"] == 1  # The warm-up.
        if not options:
            narrow = {"prompt_embeds": torch.zeros(4, 5)}
            bad, good = llm.generate([narrow, embedded[2]], scored(), use_tqdm=False)
            assert bad.outputs[0].finish_reason == "error"
            assert bits(good) == bits(outputs[2])


def test_after_a_preemption(tmp_path):
    model = tiny.save(tmp_path, "llama")
    table = AutoModelForCausalLM.from_pretrained(model).get_input_embeddings().weight.data
    prompts = [{"prompt_embeds": table[p["prompt_token_ids"]]} for p in random_prompts([32, 32])]
    options = {"num_gpu_blocks_override": 7, "max_model_len": 128, "disable_log_stats": False}
    with tiny.start(model, enable_prompt_embeds=True, **options) as llm:
        together = llm.generate(prompts, scored(80), use_tqdm=False)
        assert sum(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
        assert bits(together[1]) == bits(llm.generate(prompts[1], scored(80), use_tqdm=False)[0])


def test_models_that_need_their_tokens_are_refused(tmp_path):
    gemma = str(tiny.save(tmp_path, "gemma3n_text", **GEMMA_3N))
    encoder = "sentence-transformers/all-MiniLM-L6-v2"
    for model, cause in ((gemma, "embeddings for each layer"), (encoder, "encoder-only")):
        arguments = EngineArgs(model, enable_prompt_embeds=True, skip_tokenizer_init=True)
        with pytest.raises(ValueError, match=cause):
            arguments.create_engine_config()


@full
@pytest.mark.parametrize(
    ("model", "kind"), [(SMOL, AutoModelForCausalLM), (vision.MODEL, AutoModelForImageTextToText)]
)
def test_as_a_part_of_a_chat(model, kind):
    text = "What is the capital of France?"
    table = kind.from_pretrained(model).get_input_embeddings().weight.data
    file = io.BytesIO()
    torch.save(table[AutoTokenizer.from_pretrained(model).encode(text)].bfloat16(), file)
    part = {"type": "prompt_embeds", "data": base64.b64encode(file.getvalue()).decode()}
    with launch(model, "--enable-prompt-embeds", "--dtype", "bfloat16") as server:
        server.wait_until_healthy()
        messages = [{"role": "user", "content": [part]}]
        # These two look up the prompt's tokens, and its placeholder is past the vocabulary.
        for options in ({}, {"repetition_penalty": 1.01}, {"prompt_logprobs": 1}):
            body = {"messages": messages, "temperature": 0, "max_tokens": 20, **options}
            reply = post(server.url, "/v1/chat/completions", **body).json()
            assert "Paris" in reply["choices"][0]["message"]["content"]
