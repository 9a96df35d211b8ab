"""The worker's side: puts a request's own embeddings among those of its tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.cpu.encoder_runner import EncoderRunner
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.model_states.interface import ModelState
from vllm.v1.worker.cpu.states import CPURequestState

from hw_plugin.config.model import dtype_of
from hw_plugin.config.subclassing import extend
from hw_plugin.hooks.worker import Runner, WorkerHooks


class _Given(NamedTuple):
    start: int  # The position of the first row. vLLM leaves out those in the prefix cache.
    rows: Tensor
    is_token: Tensor  # Where a token's own embedding stays.


class _WithPromptEmbeds(ModelState):
    given: dict[str, _Given]
    buffer: Tensor

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        if (rows := new_req_data.prompt_embeds) is not None:
            if rows.shape[1:] != self.buffer.shape[1:]:
                raise ValueError(f"Each prompt embedding must be {self.buffer.shape[1]} wide")
            flags = new_req_data.prompt_is_token_ids or [False] * len(rows)
            is_token = torch.tensor(flags, dtype=torch.bool)  # A resumed request may have none.
            start = new_req_data.prompt_len - len(rows)
            self.given[new_req_data.req_id] = _Given(start, rows.to(self.dtype), is_token)

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self.given.pop(req_id, None)

    def dummy_inputs_embeds(self, num_tokens: int) -> Any:
        if self.supports_mm_inputs:
            return super().dummy_inputs_embeds(num_tokens)
        return self.buffer[:num_tokens]

    def prepare_inputs_embeds(
        self,
        scheduled_encoder_inputs: dict[str, list[int]],
        input_batch: InputBatch,
        req_states: CPURequestState,
    ) -> Tensor:
        if self.supports_mm_inputs:
            embed: Any = super().prepare_inputs_embeds  # type: ignore[safe-super]
            embeds = embed(scheduled_encoder_inputs, input_batch, req_states)
        else:
            embeds = self.buffer[: input_batch.num_tokens]
            embeds.copy_(self.model.embed_input_ids(input_batch.input_ids))  # type: ignore[operator]
        starts = input_batch.query_start_loc_np
        for index, name in enumerate(input_batch.req_ids):
            if given := self.given.get(name):
                own = embeds[starts[index] : starts[index + 1]]
                first = input_batch.num_computed_tokens_np[index] - given.start
                rows, is_token = (part[first : first + len(own)] for part in given[1:])
                own[: len(rows)][~is_token] = rows[~is_token]
        return embeds


class _PassingEmbeds(EncoderRunner):
    """Caches the embeddings that a multimodal chat sends as media, which need no encoder."""

    def prepare_mm_inputs(self, scheduled_encoder_inputs: dict[str, list[int]]) -> Any:
        cache = self.encoder_cache
        for name, indices in scheduled_encoder_inputs.items():
            for item in map(cache.mm_features[name].__getitem__, indices):
                if item.modality == "prompt_embeds" and item.data is not None:
                    rows: Any = item.data["embedding"].data
                    cache.encoder_outputs[item.identifier] = rows.to(self.dtype)
        return super().prepare_mm_inputs(scheduled_encoder_inputs)


class PromptEmbeds(WorkerHooks):
    def prepare(self) -> None:
        runner = self.runner
        runner.uses_inputs_embeds = True
        state = extend(runner.model_state, _WithPromptEmbeds)  # type: ignore[type-abstract]
        state.given = {}
        state.buffer = torch.zeros(
            state.max_num_tokens, state.inputs_embeds_size, dtype=dtype_of(runner.model_config)
        )
        if state.supports_mm_inputs:
            extend(state.encoder_runner, _PassingEmbeds)

    @staticmethod
    def applies(runner: Runner) -> object:
        return runner.is_first_pp_rank

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since the embeddings come from clients and not from the weights."""
