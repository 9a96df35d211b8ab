"""A replayed step has the bits of an eager one, on every kind of model."""

import ctypes

import pytest
import torch
import transformers as hf

from tests.engine import tiny, tiny_media
from tests.engine.parity import (
    LIMITS,
    assert_parity,
    bits,
    engine,
    graph_breaks,
    graph_steps,
    on_runner,
    random_prompts,
    scored,
)
from tests.engine.tiny_media import audio, image

M_PERTURB = -6
GEMMA_3N = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0],
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 24,
    "vocab_size_per_layer_input": 251,
    "hidden_size_per_layer_input": 8,
    "laurel_rank": 4,
}


@pytest.fixture(autouse=True)
def _poisoned_memory():
    """As MALLOC_PERTURB_ does, so that what is read before it is written is never zero."""
    ctypes.CDLL(None).mallopt(M_PERTURB, 1)
    yield
    ctypes.CDLL(None).mallopt(M_PERTURB, 0)


def forget(llm):
    assert llm.reset_prefix_cache()
    llm.llm_engine.reset_encoder_cache()


def check(llm, run, prompts, replays=True):
    """One at a time and then together, replayed and then eagerly: all four are the same."""
    results = []
    for eager in (False, True):
        if eager:
            assert ("replayed" in graph_steps(llm)) == replays
            on_runner(llm, lambda runner: runner.graphs.clear())
        results.append([run([prompt])[0] for prompt in prompts])
        forget(llm)
        results.append(run(prompts))
        forget(llm)
    assert all([*map(bits, found)] == [*map(bits, results[0])] for found in results)
    return results[0]


def check_generation(llm, prompts, **options):
    params = scored(6, logprobs=3, **options)
    return check(llm, lambda given: llm.generate(given, params, use_tqdm=False), prompts)


def with_media(text, **media):
    return {"prompt": text, "multi_modal_data": media}


@pytest.mark.parametrize("make", [tiny_media.clip, tiny_media.siglip])
def test_a_dual_encoder_embeds_images_and_text_as_transformers_does(tmp_path, make):
    folder = make(tmp_path)
    prompts = [with_media("", image=image(0)), "a cat", with_media("", image=image(1)), "a dog"]
    with engine(folder, runner="pooling", **tiny_media.OPTIONS) as llm:
        found = check(llm, lambda given: llm.embed(given, use_tqdm=False), prompts)
        assert graph_breaks(llm) == []
    given = hf.AutoProcessor.from_pretrained(folder)(
        text=["a cat", "a dog"], images=[image(0), image(1)], return_tensors="pt"
    )
    with torch.no_grad():
        expected = hf.AutoModel.from_pretrained(folder)(**given)
    expected = torch.stack([expected.image_embeds, expected.text_embeds], 1).flatten(0, 1)
    ours = torch.tensor([output.outputs.embedding for output in found])
    assert torch.cosine_similarity(ours, expected).min() > 0.9999


def test_an_image_leaves_nothing_behind_in_qwen3_vl(tmp_path):
    folder = tiny_media.vision_family(tmp_path, "qwen3_vl", num_hidden_layers=3)
    text, pictured = "Some plain words, and no picture at all.", tiny_media.QWEN_IMAGE + "What?"
    prompts = [
        text,
        with_media(pictured, image=image(0)),
        text[::-1],
        with_media(pictured, image=image(1, 96)),
        text.upper(),
    ]
    with engine(folder, limit_mm_per_prompt={"video": 0}, **tiny_media.OPTIONS) as llm:
        outputs = check_generation(llm, prompts)
    model = hf.AutoModelForImageTextToText.from_pretrained(folder)
    processor = hf.AutoProcessor.from_pretrained(folder)
    for prompt, output in zip(prompts, outputs, strict=True):
        pictures = None if isinstance(prompt, str) else prompt["multi_modal_data"]["image"]
        given = processor(text=output.prompt, images=pictures, return_tensors="pt")
        with torch.no_grad():
            expected = model(**given).logits[0, -1].log_softmax(-1)
        for token, found in output.outputs[0].logprobs[0].items():
            assert abs(found.logprob - expected[token]) < LIMITS[torch.float32][1]


@pytest.mark.parametrize(
    ("save", "marker", "modality", "make"),
    [
        pytest.param(tiny_media.llava, "<image>", "image", image, marks=pytest.mark.full),
        (tiny_media.qwen2_audio, tiny_media.QWEN_AUDIO, "audio", audio),
    ],
    ids=["llava", "qwen2_audio"],
)
def test_media_and_text_in_alternation(tmp_path, save, marker, modality, make):
    media = [with_media(f"{n}{marker} Go on.", **{modality: make(n)}) for n in range(2)]
    with engine(save(tmp_path), **tiny_media.OPTIONS | {"max_model_len": 250}) as llm:
        check_generation(llm, [media[0], "Only text.", media[1], "More text."])


@pytest.mark.full
def test_an_encoder_decoder():
    start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    with engine("openai/whisper-tiny", max_num_seqs=4) as llm:
        check_generation(llm, [with_media(start, audio=audio(n, n + 1)) for n in range(3)])


@pytest.mark.parametrize("fast", [pytest.param(False, marks=pytest.mark.full), True])
def test_gemma_3n_whose_later_layers_may_skip_the_prompt(tmp_path, fast):
    folder = tiny.save(tmp_path, "gemma3n_text", **GEMMA_3N)
    with tiny.start(folder, kv_sharing_fast_prefill=fast) as llm:
        assert graph_breaks(llm) == []
        assert_parity(llm, check_generation(llm, random_prompts([1, 70, 9, 33])))


@pytest.mark.full
def test_a_classifier(tmp_path):
    torch.manual_seed(0)
    config = hf.BertConfig(**tiny_media.TEXT, num_labels=1)
    hf.BertForSequenceClassification(config).save_pretrained(tmp_path)
    tiny_media.tokenizer().save_pretrained(tmp_path)
    with engine(tmp_path, **tiny_media.OPTIONS) as llm:
        prompts = random_prompts([1, 70, 9, 33] * 5)
        check(llm, lambda given: llm.classify(given, use_tqdm=False), prompts)


def test_dynamic_rotary_scaling_follows_each_tokens_own_position(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    folder = tiny.save(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=40)
    params = scored(6)
    with tiny.start(folder) as llm:
        prompts = random_prompts([100, 9, 38, 20])
        run = lambda given: llm.generate(given, params, use_tqdm=False)  # noqa: E731
        assert_parity(llm, check(llm, run, prompts, replays=False)[1::2])


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_the_last_layer_finishes_only_the_tokens_that_are_read(tmp_path, family):
    def watch(runner):
        runner.finished = seen = []
        runner.model.register_forward_hook(lambda _, args, out: seen.append(int(out.any(1).sum())))

    prompts = random_prompts([9, 30])
    with tiny.start(tiny.save(tmp_path, family)) as llm:
        on_runner(llm, watch)
        results = []
        for scoring in (None, 1):
            results.append(llm.generate(prompts, scored(1, prompt_logprobs=scoring)))
            forget(llm)
        finished = on_runner(llm, lambda runner: runner.finished)
    assert sum(finished) == 2 + 39  # The prompts may start a step apart.
    assert [x.outputs[0].logprobs for x in results[0]] == [
        x.outputs[0].logprobs for x in results[1]
    ]
