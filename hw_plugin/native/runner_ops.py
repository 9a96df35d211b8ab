"""The torch.ops._C operators that vLLM's CPU model runner calls and its PyPI wheel lacks.

Their names and the order of their arguments are vLLM's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hw_plugin.native import ops
from hw_plugin.native.library import call


def _gather_block_table(table: Tensor, out: Tensor, *rest: object) -> None:
    call("gather_block_table", out, table, *rest, None, 0, 1)


def _slot_mapping(table: Tensor, out: Tensor, *rest: object) -> None:
    call("slot_mapping", out, table, *rest)


def _following_tokens(count: int, *rest: object) -> Tensor:
    out = torch.empty(count, dtype=torch.int64)
    call("following_tokens", out, *rest)
    return out


def _decode_inputs(*arguments: Any) -> Tensor:
    *tensors, count, newly_sampled = arguments
    out = torch.empty(count, dtype=torch.int64)
    call("decode_inputs", out, *tensors, newly_sampled)
    return out


def _sample(*arguments: Any) -> Tensor:
    # One uniform draw against the running sum gives what Gumbel noise on every logit would.
    # That sum is always in float64, and there is no drafting to give a second stream to.
    *tensors, divide, _drafting, _float64 = arguments
    return ops.sample(*tensors, divide=divide)


def _kernel(name: str) -> Callable[..., None]:
    return functools.partial(call, name)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "gather_block_table_cpu(Tensor table, Tensor(a!) out, Tensor requests, Tensor used, int rows)"
    " -> ()": _gather_block_table,
    "compute_slot_mapping_cpu(Tensor table, Tensor(a!) out, Tensor requests, Tensor starts,"
    " Tensor positions, int block_size, bool enabled, int padding) -> ()": _slot_mapping,
    "prepare_prefill_inputs_cpu(Tensor(a!) input_ids, Tensor(b!) next_tokens, Tensor requests,"
    " Tensor starts, Tensor tokens, Tensor prefill_lengths, Tensor computed)"
    " -> ()": _kernel("prefill_inputs"),
    "get_prompt_logprobs_token_ids_cpu(int count, Tensor starts, Tensor requests, Tensor computed,"
    " Tensor tokens) -> Tensor": _following_tokens,
    "prepare_pos_seq_lens_cpu(Tensor requests, Tensor starts, Tensor computed,"
    " Tensor(a!) positions, Tensor(b!) lengths) -> ()": _kernel("positions_and_lengths"),
    "prepare_mrope_positions_cpu(Tensor(a!) positions, Tensor prefill_positions, Tensor deltas,"
    " Tensor requests, Tensor starts, Tensor prefill_lengths, Tensor computed)"
    " -> ()": _kernel("mrope_positions"),
    "combine_sampled_and_draft_tokens_cpu(Tensor(a!) input_ids, Tensor requests,"
    " Tensor last_sampled, Tensor starts, Tensor lengths, Tensor prefill_lengths, Tensor drafts,"
    " Tensor logit_starts, int count, int newly_sampled) -> Tensor": _decode_inputs,
    "post_update_cpu(Tensor requests, Tensor(a!) computed, Tensor(b!) last_sampled,"
    " Tensor(c!)? token_counts, Tensor sampled, Tensor kept, Tensor rejected, Tensor? starts,"
    " Tensor(d!) tokens, Tensor(e!) totals) -> ()": _kernel("record_sampled"),
    "gumbel_sample_cpu(Tensor logits, Tensor requests, Tensor temperature, Tensor seeds,"
    " Tensor positions, bool divide, bool drafting, bool float64) -> Tensor": _sample,
    "apply_logit_bias_cpu(Tensor(a!) logits, Tensor requests, Tensor positions,"
    " Tensor allowed_counts, Tensor allowed, Tensor bias_counts, Tensor biased, Tensor biases,"
    " Tensor min_lengths, Tensor stop_counts, Tensor may_stop, Tensor stops, bool check_may_stop)"
    " -> ()": _kernel("bias_logits"),
}


@functools.cache
def register() -> torch.library.Library:
    """Registers the operators, once. The cache keeps the library, and so the operators, alive."""
    library = torch.library.Library("_C", "FRAGMENT")
    for schema, function in _OPERATORS.items():
        library.impl(library.define(schema), function, "CPU")
    return library
