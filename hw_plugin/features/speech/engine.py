"""Runs Whisper's decoder in the engine, on behalf of one client's request."""

from __future__ import annotations

import itertools
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import numpy as np
from vllm import CompletionOutput, SamplingParams
from vllm.exceptions import GenerationError
from vllm.sampling_params import BeamSearchParams

if TYPE_CHECKING:
    from fastapi import Request
    from vllm.entrypoints.speech_to_text.base.serving import SpeechToTextBaseServing


class Engine:
    def __init__(self, serving: SpeechToTextBaseServing, raw_request: Request | None) -> None:
        self._serving, self._raw_request, self._passes = serving, raw_request, itertools.count()
        self.request_id = f"{serving.task_type}-{serving._base_request_id(raw_request)}"

    async def generate(
        self, samples: np.ndarray, tokens: list[int], params: SamplingParams | BeamSearchParams
    ) -> AsyncGenerator[CompletionOutput, None]:
        """Yields what the decoder writes after these tokens. It costs one pass of the encoder."""
        serving, raw = self._serving, self._raw_request
        audio = {"audio": (samples, serving.asr_config.sample_rate)}
        prompt: Any = {
            "encoder_prompt": {"prompt": "", "multi_modal_data": audio},
            "decoder_prompt": {"prompt_token_ids": tokens},
        }
        (rendered,) = await serving.renderer.render_cmpl_async([prompt])
        name = f"{self.request_id}-{next(self._passes)}"
        serving._log_inputs(name, rendered, params, None)
        options: dict[str, Any] = {
            "trace_headers": await serving._get_trace_headers(raw.headers) if raw else None,
            "data_parallel_rank": serving._get_data_parallel_rank(raw),
        }
        if isinstance(params, BeamSearchParams):
            results = serving.beam_search(rendered, name, params, **options)
        else:
            results = serving.engine_client.generate(rendered, params, name, **options)
        async with aclosing(results):
            async for result in results:
                if (reason := result.outputs[0].finish_reason) in ("error", "abort"):
                    raise GenerationError(f"The engine ended the transcription with an {reason}.")
                yield result.outputs[0]

    async def choose(self, samples: np.ndarray, first: int, among: list[int]) -> tuple[int, float]:
        """Returns the likeliest of these tokens to follow the first, and its log-probability."""
        params = SamplingParams(
            max_tokens=1, temperature=0, allowed_token_ids=among, logprobs=0, watermarking=False
        )
        *_, output = [each async for each in self.generate(samples, [first], params)]
        assert output.cumulative_logprob is not None
        return output.token_ids[0], output.cumulative_logprob
