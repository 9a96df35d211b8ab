"""Whisper, with cross-attention. The audio is synthetic, so only its scores mean anything."""

import io

import numpy as np
import requests
import soundfile
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from tests import support
from tests.engine.parity import LIMITS, bits, engine, graph_breaks, graph_steps, scored, tower_calls
from tests.engine.servers import launch

MODEL, RATE = "openai/whisper-tiny", 16_000
PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def sound(seconds, pitch):
    time = np.arange(seconds * RATE) / RATE
    return (0.3 * np.sin(pitch * time**2) * np.sin(9 * time)).astype(np.float32)


@torch.no_grad()
def test_parity_as_requests_join_and_leave():
    processor = WhisperProcessor.from_pretrained(MODEL)
    reference = WhisperForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32)
    sounds, differences = [sound(2, 900), sound(9, 300), sound(5, 2000)], []
    with engine(MODEL, max_num_seqs=2, max_num_batched_tokens=2048) as llm:
        prompts = [{"prompt": PROMPT, "multi_modal_data": {"audio": (s, RATE)}} for s in sounds]
        outputs = llm.generate(prompts, [scored(n) for n in (4, 14, 8)], use_tqdm=False)
        assert graph_steps(llm)["replayed"] >= 10
        assert tower_calls(llm) == {"eager": 4, "replayed": 2 * 4}
        # A first step is replayed too, once its shapes have come before.
        alone = [llm.generate(prompts[:1], scored(4), use_tqdm=False)[0] for _ in range(2)]
        eager = graph_steps(llm)["eager"]
        alone += llm.generate(prompts[:1], scored(4), use_tqdm=False)
        assert graph_steps(llm)["eager"] == eager
        assert [*map(bits, alone)] == [bits(outputs[0])] * 3
        assert graph_breaks(llm) == []
    for audio, output in zip(sounds, outputs, strict=True):
        tokens, ours = output.outputs[0].token_ids, output.outputs[0].logprobs
        features = processor(audio, sampling_rate=RATE, return_tensors="pt").input_features
        ids = torch.tensor([[*output.prompt_token_ids, *tokens[:-1]]])
        theirs = (
            reference(features, decoder_input_ids=ids).logits[0, -len(tokens) :].log_softmax(-1)
        )
        differences += [
            abs(a[t].logprob - b[t]) for t, a, b in zip(tokens, ours, theirs, strict=True)
        ]
    assert torch.tensor(differences).mean() <= LIMITS[torch.float16][0]
    assert max(differences) <= LIMITS[torch.float16][1]
    support.matched(llm.llm_engine.vllm_config)


def test_the_transcription_route():
    file = io.BytesIO()
    soundfile.write(file, sound(3, 500), RATE, format="WAV")
    with launch(MODEL) as server:
        server.wait_until_healthy()
        route, form = f"{server.url}/v1/audio/transcriptions", {"max_completion_tokens": 8}
        assert requests.post(route, form, files={"file": ("a.wav", b"noise")}).status_code == 400
        reply = requests.post(route, form, files={"file": ("a.wav", file.getvalue())})
        assert reply.json()["usage"]["seconds"] == 3
        assert reply.json()["text"] == ""  # It is no speech.
        assert "Slow path: The multimodal" not in server.log.read_text()
