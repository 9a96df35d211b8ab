"""Speculation gives the bits of plain decoding, whatever is drafted and however much stands."""

import asyncio
import itertools
import json
import re

import pytest
import requests
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from vllm import AsyncEngineArgs
from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM

from hw_plugin.features.speculation.policy import Drafting
from hw_plugin.features.speculation.worker import Speculation
from tests.engine import test_agents as agents
from tests.engine import test_families as families
from tests.engine import test_lora as lora
from tests.engine import tiny
from tests.engine.drafting import ALWAYS, AlwaysDrafts, copy_the_weights, switched
from tests.engine.families import FAMILIES
from tests.engine.http import post
from tests.engine.parity import SMOL, bits, engine, graph_steps, on_runner, random_prompts, scored
from tests.engine.servers import launch

full = pytest.mark.full
DEFAULT, COPY = {}, {"copy": True}
CHOICES = ["the capital of France is Paris", "the capital of Spain is Madrid"]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


def by_model(folder, **options):
    return {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 3} | options


def accepted_share(llm):
    names = "num_accepted_tokens", "num_draft_tokens"
    accepted, drafted = (families.counter(llm, f"vllm:spec_decode_{name}") for name in names)
    print(f"{accepted} of {drafted} drafts were accepted")
    return accepted / drafted


def mixed_requests(name):
    """A random model repeats itself only if it has few tokens to choose from."""
    few = {"allowed_token_ids": [7, 8, 9], "temperature": 1}
    options = [
        {"max_tokens": 150, "logprobs": 1} | few,
        {"temperature": 2, "top_k": 200, "top_p": 0.99, "logprobs": 3},
        {"presence_penalty": 0.3, "frequency_penalty": 0.2, "repetition_penalty": 1.2} | few,
        {"prompt_logprobs": 1, "logit_bias": {7: 3}, "min_p": 0.1} | few,
        {"ignore_eos": False, "stop_token_ids": [9], "min_tokens": 13} | few,
        {},
    ]
    return [
        (prompt, scored(**{"max_tokens": 30, "seed": seed} | own))
        for seed, ((prompt, _), own) in enumerate(
            zip(families.requests_for(name), options, strict=True)
        )
    ]


def answers(llm, name):
    asked = mixed_requests(name)
    outputs = [output for request in asked for output in families.run(llm, [request])]
    # This takes from the prefix cache what an answer left there, a hybrid's state included.
    tokens = [*outputs[0].prompt_token_ids, *outputs[0].outputs[0].token_ids]
    outputs += families.run(llm, [({"prompt_token_ids": tokens}, scored(4))])
    assert outputs[-1].num_cached_tokens > len(outputs[0].prompt_token_ids)
    # Together they are chunked and preempted, and start again from the prefix cache.
    return [*map(bits, outputs + families.run(llm, asked))]


def check(name, folder, speculation, **options):
    if "sliding_window" in FAMILIES[name].config:  # Or vLLM caches no window within an answer.
        options["prefix_cache_retention_interval"] = None
    with switched(None), families.start(name, folder, **options) as llm:
        expected = answers(llm, name)
        assert not any("spec_decode" in metric.name for metric in llm.get_metrics())
    config = speculation if "method" in speculation else None
    with families.start(name, folder, speculative_config=config, **options | ALWAYS) as llm:
        if speculation == COPY:
            copy_the_weights(llm)
        assert answers(llm, name) == expected
        assert 0 < accepted_share(llm) < 1
        assert graph_steps(llm)["eager"] == 1  # The warm-up.
        if config and config["method"] != "ngram":
            assert (
                on_runner(
                    llm, lambda runner: runner.find(Speculation).draft_network.graphs.steps["eager"]
                )
                == 1
            )


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5_text",
        *(
            pytest.param(name, marks=full)
            for name in ("llama", "gpt_oss", "granitemoehybrid", "jamba", "lfm2", "gemma3")
        ),
    ],
)
def test_by_default(tmp_path, name):
    check(name, families.save(name, tmp_path), DEFAULT)


@full
@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_ngram(tmp_path, name):
    check(name, families.save(name, tmp_path), NGRAM)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {"dtype": "bfloat16"}),
        pytest.param("qwen2_5_vl", {}, marks=full),
        pytest.param("llama", {"kv_cache_dtype": "fp8"}, marks=full),
        pytest.param("qwen2", {"tensor_parallel_size": 2}, marks=full),
    ],
    ids=["images-and-window", "mrope", "8-bit-cache", "two-ranks"],
)
def test_a_copy_of_the_weights(tmp_path, name, options):
    check(name, families.save(name, tmp_path), COPY, **options)


@pytest.mark.parametrize(
    ("name", "draft", "options"),
    [
        ("llama", {"quantization": "hw_int8"}, {}),
        pytest.param("mistral", {}, {"dtype": "bfloat16"}, marks=full),
        pytest.param("qwen2", {}, {"tensor_parallel_size": 2}, marks=full),
    ],
    ids=["quantized", "sliding-window", "two-ranks"],
)
def test_a_draft_model(tmp_path, name, draft, options):
    # Some prompts start past the end of its context, and some answers cross it.
    sizes = {"num_hidden_layers": 1, "head_dim": 8, "max_position_embeddings": 228}
    smaller = tiny.save(tmp_path / "draft", name, **sizes)
    check(name, families.save(name, tmp_path / "target"), by_model(smaller, **draft), **options)


@full
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path):
    """So the draft model is fed the right tokens at the right places, after a pause too."""
    folder = tiny.save(tmp_path, "llama")
    params = [scored(60), scored(61, temperature=1, top_p=0.9, seed=1), scored(7)]

    def pause_now_and_then(runner):
        hooks, steps = runner.find(Speculation), itertools.count()
        draft = hooks.draft
        hooks.draft = lambda asked, prices: draft(asked if next(steps) % 8 > 3 else [], prices)

    with tiny.start(folder, speculative_config=by_model(folder), **ALWAYS) as llm:
        on_runner(llm, pause_now_and_then)
        outputs = llm.generate(random_prompts([90, 5, 1]), params, use_tqdm=False)
        assert outputs and accepted_share(llm) == 1


def layer_like(weights, old, new):
    return {
        name.replace(old, new): weight.clone()
        for name, weight in weights.items()
        if name.startswith(old)
    }


def add_mtp_head(folder, name):
    """Its layer is a copy of one of the model's, and its input is mostly the next token's."""
    weights, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    width = config["hidden_size"]
    mix = torch.cat([torch.eye(width), torch.eye(width) / 8], 1)
    if name == "deepseek_v3":
        config["num_nextn_predict_layers"], head = 1, "model.layers.2."
        added = layer_like(weights, "model.layers.1.", head) | {f"{head}eh_proj.weight": mix}
        added |= {
            f"{head}{norm}.weight": torch.ones(width)
            for norm in ("enorm", "hnorm", "shared_head.norm")
        }
        added[f"{head}shared_head.head.weight"] = weights["lm_head.weight"].clone()
        added[f"{head}embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    else:
        config["mtp_num_hidden_layers"] = 1
        added = layer_like(weights, "model.layers.1.", "mtp.layers.0.") | {"mtp.fc.weight": mix}
        norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        added |= {f"mtp.{norm}.weight": torch.zeros(width) for norm in norms}
    save_file(weights | added, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@full
@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v3"])
def test_mtp(tmp_path, name):
    folder = add_mtp_head(families.save(name, tmp_path), name)
    check(name, folder, {"method": "mtp", "num_speculative_tokens": 2})


def with_eagle3_head(folder):
    """Returns a model, and options for a random head that drafts only the tokens 6 to 9."""
    target, head = families.save("llama", folder / "target", num_hidden_layers=8), folder / "head"
    config = AutoConfig.from_pretrained(target, num_hidden_layers=1)
    config.architectures, config.draft_vocab_size = ["LlamaForCausalLMEagle3"], 4
    config.save_pretrained(head)
    weights, width = load_file(target / "model.safetensors"), config.hidden_size
    own = layer_like(weights, "model.layers.0.", "midlayer.")
    own |= {
        name: weight.repeat(1, 2)
        for name, weight in own.items()
        if name[-13:-7] in ("q_proj", "k_proj", "v_proj")
    }
    own |= {f"{norm}.weight": torch.ones(width) for norm in ("midlayer.hidden_norm", "norm")}
    own["fc.weight"] = torch.eye(width).repeat(1, 3)
    own["lm_head.weight"], own["d2t"] = weights["lm_head.weight"][6:10].clone(), torch.full([4], 6)
    save_file(own, head / "model.safetensors")
    return target, {"method": "eagle3", "model": str(head), "num_speculative_tokens": 3}


@full
def test_eagle3(tmp_path):
    check("llama", *with_eagle3_head(tmp_path))


def test_eagle3_reads_the_same_states_from_a_replayed_step_as_from_an_eager_one(tmp_path):
    """A head that is fed anything else is still never wrong, so only its input can show it."""

    def record(runner):
        model, runner.fed = runner.find(Speculation).draft_network.model, []
        model.model.fc.register_forward_pre_hook(lambda _, x: runner.fed.append(x[0].tolist()))

    (target, speculation), found = with_eagle3_head(tmp_path), []
    for is_eager in (True, False):
        options = {"speculative_config": speculation, "enforce_eager": is_eager}
        with families.start("llama", target, **options | ALWAYS) as llm:
            on_runner(llm, record)
            llm.generate(random_prompts([9]), scored(6), use_tqdm=False)
            found.append(on_runner(llm, lambda runner: runner.fed))
            assert is_eager or graph_steps(llm)["replayed"]
    assert found[0] and found[0] == found[1]


@pytest.mark.parametrize("source", ["copy", pytest.param("model", marks=full)])
def test_with_adapters(tmp_path, source):
    base = tiny.save(tmp_path / "base", "llama", tie_word_embeddings=False)
    adapters, results = lora.save_adapters(base, tmp_path)[1], []
    for speculation in (None, COPY if source == "copy" else by_model(base)):
        config = None if speculation == COPY else speculation
        with (
            switched(speculation),
            tiny.start(base, speculative_config=config, **ALWAYS | lora.LORA) as llm,
        ):
            if speculation == COPY:
                copy_the_weights(llm)
            results.append(
                [*map(bits, lora.together(llm, random_prompts([9]) * len(adapters), adapters))]
            )
            assert not speculation or 0 < accepted_share(llm) < 1
    assert results[0] == results[1]


def test_grammars_stop_strings_and_bad_words_on_a_real_model():
    prompt = (
        'Repeat: {"name": "Ada", "age": 36} {"name": "Ada", "age": 36} {"name": "Ada", "age": 36} '
    )
    schema = {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "string"}},
    }
    params = [
        scored(30, ignore_eos=False, structured_outputs=StructuredOutputsParams(json=schema)),
        scored(30, ignore_eos=False, structured_outputs=StructuredOutputsParams(choice=CHOICES)),
        scored(30, stop=["age"]),
        scored(30, bad_words=['"age']),
        scored(
            30, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex=r'[{}"a-zA: ,]*')
        ),
    ]
    results = []
    for speculation in (None, COPY):
        with switched(speculation), engine(SMOL, **ALWAYS) as llm:
            if speculation:
                copy_the_weights(llm)
            outputs = llm.generate([prompt] * len(params), params, use_tqdm=False)
            results.append([(output.outputs[0].text, bits(output)) for output in outputs])
            assert not speculation or 0 < accepted_share(llm) < 1
    assert results[0] == results[1]


@full
def test_tool_calls_on_a_real_model():
    tools = [{"type": "function", "function": agents.FUNCTION}]
    asked = {"messages": [agents.QUESTION], "tools": tools, "logprobs": True, "max_tokens": 40}
    options = [{"temperature": 0}, {"tool_choice": "required", "temperature": 0.7, "seed": 1}]
    results = []
    for switch in ("off", "on"):
        always = "--scheduler-cls", ALWAYS["scheduler_cls"]
        with launch(agents.GRANITE, *always, env={"HW_PLUGIN_SPECULATION": switch}) as server:
            server.wait_until_healthy()
            replies = [post(server.url, "/v1/chat/completions", **asked | own) for own in options]
            choices = [reply.json()["choices"][0] for reply in replies]
            calls = [[c["function"] for c in each["message"]["tool_calls"]] for each in choices]
            results.append((calls, [each["logprobs"] for each in choices]))
            metrics = requests.get(f"{server.url}/metrics", timeout=60).text
            accepted = re.search(r"num_accepted_tokens_total\S* [1-9]", metrics)
            assert all(calls) and bool(accepted) == (switch == "on")
    assert results[0] == results[1]


class ChecksBorrowedBlocks(AlwaysDrafts):
    def _build_kv_connector_meta(self, connector, output):
        (drafting,) = (policy for policy in self.policies if isinstance(policy, Drafting))
        written = connector.connector_scheduler._current_batch_write_candidate_block_ids
        assert {block.block_id for block in drafting._spares._lent} <= written
        return super()._build_kv_connector_meta(connector, output)


def test_the_prompt_cache_finishes_saving_a_block_before_drafts_borrow_it(tmp_path, monkeypatch):
    name, results = "qwen3_5_text", []
    folder = families.save(name, tmp_path / "model")
    monkeypatch.setenv("HW_PLUGIN_PROMPT_CACHE", str(tmp_path / "prompts"))
    options = ALWAYS | {"scheduler_cls": f"{__name__}.ChecksBorrowedBlocks"}
    # The second engine reads what the first has saved.
    for speculation in (DEFAULT, None):
        with (
            switched(speculation),
            families.start(name, folder, **options if speculation == DEFAULT else {}) as llm,
        ):
            results.append(answers(llm, name))
            assert speculation is None or accepted_share(llm) > 0
    assert results[0] == results[1]


def drafted_and_accepted(llm, prompt, params):
    names = [f"vllm:spec_decode_num_{kind}_tokens" for kind in ("draft", "accepted")]
    before = [families.counter(llm, name) for name in names]
    llm.generate(prompt, params, use_tqdm=False)
    return [families.counter(llm, name) - old for name, old in zip(names, before, strict=True)]


def test_what_each_source_drafts_on_a_real_model():
    """A source that is miswired is never wrong, so only its rate of acceptance can show it."""
    story = "The lighthouse keeper opened the door and"
    key = "the_name_of_a_river_that_flows_through_Paris"
    schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    forced = scored(16, ignore_eos=False, structured_outputs=StructuredOutputsParams(json=schema))

    def accepted(salt, prompt=story, params=scored(24)):  # noqa: B008
        return drafted_and_accepted(llm, {"prompt": prompt, "cache_salt": salt}, params)

    with engine(SMOL, **ALWAYS) as llm:
        first, again, other = accepted("a"), accepted("a"), accepted("b")
        assert again[1] >= 16 > 2 * first[1]
        assert other[1] <= first[1] + 1  # Only the choice between two guesses may differ.
        unsalted = [drafted_and_accepted(llm, story, scored(24))[1] for _ in range(2)]
        assert unsalted[1] <= first[1] + 1
        assert accepted("c", "Answer in JSON.", forced)[1] >= 8
        endless = StructuredOutputsParams(grammar='root ::= "ab " root')
        assert accepted("d", params=scored(20, ignore_eos=False, structured_outputs=endless))[1]
    with engine(SMOL, **ALWAYS) as llm:
        copy_the_weights(llm)
        # One answer is too small a sample, since its text differs between instruction sets.
        prompts = story, "def quicksort(items):", "To bake bread, first", "Water boils because"
        assert sum(accepted(prompt, prompt)[1] for prompt in prompts) >= 14 * len(prompts)


@full
def test_streamed_input_goes_on_from_each_stop(tmp_path):
    folder = families.save("lfm2", tmp_path)
    # Each answer is 7, 7 and the stop token, which the prompt makes the n-grams draft.
    forced = {"logit_bias": {7: 50, 9: 100}, "min_tokens": 2, "stop_token_ids": [9]}
    params = scored(9, output_kind=RequestOutputKind.DELTA, ignore_eos=False, **forced)

    async def turns():
        for repeats in (2, 1, 14, 1):  # One of them takes two chunks.
            yield StreamingInput({"prompt_token_ids": [8, 7, 7, 9, 7] * repeats + [8]})

    async def answer(speculation):
        options = tiny.OPTIONS | ALWAYS | {"max_model_len": families.LENGTH}
        arguments = AsyncEngineArgs(str(folder), speculative_config=speculation, **options)
        llm = AsyncLLM.from_engine_args(arguments)
        try:
            parts = [output.outputs[0] async for output in llm.generate(turns(), params, "turns")]
        finally:
            llm.shutdown()
        return [scores for part in parts for scores in part.logprobs or ()]

    with switched(None):
        expected = asyncio.run(answer(None))
    assert [token for scores in expected for token in scores] == [7, 7, 9] * 4
    assert asyncio.run(answer(NGRAM)) == expected
