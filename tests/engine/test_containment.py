"""Whatever one request raises in a step, that request alone fails, and the rest are unchanged."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from vllm.v1.engine.exceptions import EngineDeadError

from tests.engine import tiny, tiny_media
from tests.engine.parity import assert_parity, bits, engine, random_prompts, scored

full = pytest.mark.full
POISON, BAD_SEED, BAD_TEMPERATURE = 250, 13, 0.125


def fail_if(condition):
    if condition:
        raise RuntimeError("a planted fault")


def before(owner, name, check):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: check(*args) or original(*args, **kwargs))


def plant_faults(worker):
    """Real faults of these kinds are refused before they reach the engine."""
    runner = worker.model_runner

    def after_forward(_, args, kwargs, result):
        fail_if(kwargs["input_ids"] is not None and POISON in kwargs["input_ids"])

    runner.model.register_forward_hook(after_forward, with_kwargs=True)
    if sampler := runner.sampler:
        before(sampler, "add_request", lambda _, params: fail_if(params.seed == BAD_SEED))
        heat = sampler.sampling_states.temperature
        before(sampler, "sample", lambda _, rows, *rest: fail_if(BAD_TEMPERATURE in heat[rows]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"pipeline_parallel_size": 2}, marks=full),
        pytest.param(
            {"tensor_parallel_size": 2, "enable_dbo": True, "dbo_prefill_token_threshold": 2},
            marks=full,
        ),
    ],
    ids=["one-rank", "pipeline", "tensor-overlap"],
)
def test_faults_in_admission_the_model_and_sampling(tmp_path, options):
    healthy = random_prompts([3, 45, 70])
    # The second healthy prompt takes the culprit's first blocks for a prefix hit.
    start = healthy[1]["prompt_token_ids"][:16]
    culprits = [
        ([POISON, *start], scored()),
        ([*start, POISON], scored()),
        ([*start, 7], scored(seed=BAD_SEED, temperature=1)),
        ([*start, 8], scored(temperature=BAD_TEMPERATURE)),
        ([*start, 9], scored(allowed_token_ids=[2], min_tokens=5, stop_token_ids=[2])),
    ]
    params = scored(8, temperature=1, seed=1, logprobs=2)
    with tiny.start(tiny.save(tmp_path, "llama"), block_size=8, **options) as llm:
        expected = [*map(bits, llm.generate(healthy, params, use_tqdm=False))]
        llm.collective_rpc(plant_faults)
        for tokens, bad in culprits:
            assert llm.reset_prefix_cache()
            # Paused, so that they all come in one step.
            llm.sleep(0)
            llm.enqueue([{"prompt_token_ids": tokens}, *healthy], [bad, *[params] * 3])
            llm.wake_up(["scheduling"])
            failed, *others = llm.wait_for_completion(use_tqdm=False)
            assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
            assert [*map(bits, others)] == expected


def test_a_hybrid_does_not_go_on_from_a_state_that_a_fault_has_advanced(tmp_path):
    begun, fresh = random_prompts([70, 3])
    with tiny.start(tiny.save(tmp_path, "lfm2"), enable_prefix_caching=False) as llm:
        expected = [*map(bits, llm.generate([begun, fresh], scored(4)))]
        llm.collective_rpc(plant_faults)
        llm.sleep(0)
        # The first prompt fills a step, and its second chunk shares one with the others.
        llm.enqueue([begun, {"prompt_token_ids": [5, POISON]}, fresh], scored(4))
        llm.wake_up(["scheduling"])
        *failed, healthy = llm.wait_for_completion(use_tqdm=False)
        assert [output.outputs[0].finish_reason for output in failed] == ["error"] * 2
        assert [*map(bits, [*llm.generate(begun, scored(4)), healthy])] == expected


@full
def test_a_fault_that_is_no_requests_still_ends_the_engine(tmp_path):
    def break_model(worker):
        worker.model_runner.model.register_forward_hook(lambda *_: fail_if(True))

    with tiny.start(tiny.save(tmp_path, "llama")) as llm:
        llm.collective_rpc(break_model)
        with pytest.raises(EngineDeadError):
            llm.generate(random_prompts([5]), scored())


@full
def test_an_image_that_the_tower_cannot_encode(tmp_path):
    def plant(worker):
        model = worker.model_runner.model
        embed = model.embed_multimodal
        model.embed_multimodal = lambda **given: (
            fail_if(given["image_grid_thw"][0, 2] == 6) or embed(**given)
        )

    def pictured(*image):
        media = {"image": tiny_media.image(*image)}
        return {"prompt": tiny_media.QWEN_IMAGE + "What?", "multi_modal_data": media}

    healthy, options = ["Only text.", pictured(0)], {"limit_mm_per_prompt": {"video": 0}}
    folder = tiny_media.vision_family(tmp_path, "qwen3_vl")
    with engine(folder, **tiny_media.OPTIONS | options) as llm:
        llm.collective_rpc(plant)
        failed, *others = llm.generate([pictured(1, 96), *healthy], scored(4), use_tqdm=False)
        assert failed.outputs[0].finish_reason == "error"
        assert llm.reset_prefix_cache()
        assert [*map(bits, others)] == [*map(bits, llm.generate(healthy, scored(4)))]


def test_faults_in_pooling(tmp_path):
    torch.manual_seed(0)
    model = hf.BertModel(hf.BertConfig(**tiny_media.TEXT))
    model.embeddings.word_embeddings.weight.data[POISON] = torch.nan
    model.save_pretrained(tmp_path)
    tiny_media.tokenizer().save_pretrained(tmp_path)

    def plant(worker):
        pooler = worker.model_runner.model.pooler
        before(pooler, "forward", lambda _, batch: fail_if(13 in batch.prompt_lens))

    healthy = random_prompts([3, 45])
    with engine(tmp_path, **tiny_media.OPTIONS) as llm:
        expected = [*map(bits, llm.encode(healthy, pooling_task="embed"))]
        llm.collective_rpc(plant)
        culprits = [{"prompt_token_ids": tokens} for tokens in ([5] * 13, [5, POISON])]
        outputs = llm.encode(culprits + healthy, pooling_task="embed")
        assert [output.outputs.data.numel() for output in outputs[:2]] == [0, 0]
        assert [*map(bits, outputs[2:])] == expected


def overflowing(folder):
    """Its activations pass 65,504, and its weights do not."""
    file = tiny.save(folder, "llama") / "model.safetensors"
    weights = load_file(file)
    for name in ("up_proj", "down_proj"):
        weights[f"model.layers.0.mlp.{name}.weight"] *= 1000
    save_file(weights, file, {"format": "pt"})
    return folder


def test_the_default_type_does_not_overflow(tmp_path):
    with tiny.start(overflowing(tmp_path), dtype="auto") as llm:
        assert_parity(llm, llm.generate(random_prompts([20, 5]), scored(prompt_logprobs=0)))
        halves = llm.apply_model(
            lambda model: model.lm_head.weight.packed.format.dtype == torch.float16
        )
        assert halves == [True]


def test_an_overflow_of_float16_names_the_flag(tmp_path, capfd):
    with tiny.start(overflowing(tmp_path), dtype="float16") as llm:
        (output,) = llm.generate(random_prompts([20]), scored())
        assert output.outputs[0].finish_reason == "error"
    assert "Restart with --dtype bfloat16" in "".join(capfd.readouterr())
