"""What each policy decides, on a real scheduler with no engine, worker or weights."""

import pytest
import torch
import transformers as hf
from vllm import EngineArgs, SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine import FinishReason
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

import hijacks
from hw_plugin.engine.scheduler import POLICIES, with_policies
from hw_plugin.features.multi_step import policy as multi_step
from hw_plugin.features.utilities import steps, unchunked
from hw_plugin.features.utilities.profile import Profiler
from hw_plugin.hooks.errors import OutputWithErrors, StepError

BLOCK = 16
NAMES = sorted({name for policy in POLICIES for name in policy.hijacks})


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    hijacks.install()
    folder = tmp_path_factory.mktemp("config")
    hf.LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(folder)
    options = {"max_model_len": 400, "max_num_batched_tokens": 160, "max_num_seqs": 8}
    arguments = EngineArgs(str(folder), skip_tokenizer_init=True, block_size=BLOCK, **options)
    made = arguments.create_engine_config()
    made.cache_config.num_gpu_blocks = 100
    return made


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    monkeypatch.setenv("HW_PLUGIN_PREFILL_SECONDS", "0.000000001")  # No chunk is quick enough.
    monkeypatch.setattr(multi_step, "STEP_SECONDS", 1e6)
    monkeypatch.setattr(unchunked, "PATIENCE", 1e6)


def scheduler_of(config, *names, base=Scheduler):
    return build(with_policies(base, names), config)


def build(kind, config):
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float32)
    group = KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(spec)})
    cache = KVCacheConfig(100, [], [group], hash_block_size=BLOCK, cache_hit_alignment_tokens=BLOCK)
    return kind(
        vllm_config=config,
        kv_cache_config=cache,
        structured_output_manager=StructuredOutputManager(config),
        block_size=BLOCK,
    )


def policy_of(scheduler, kind):
    (found,) = (policy for policy in scheduler.policies if isinstance(policy, kind))
    return found


def add(scheduler, name, length, max_tokens=40):
    init_none_hash(sha256)
    params, hasher = SamplingParams(max_tokens=max_tokens), get_request_block_hasher(BLOCK, sha256)
    scheduler.add_request(Request(name, [ord(name[0])] * length, params, None, block_hasher=hasher))


def step(scheduler, errors=None):
    """Answers as a worker would. Returns each request's tokens, the passes, and the replies."""
    output = scheduler.schedule()
    names, passes = [*output.num_scheduled_tokens], getattr(output, "passes", 1)
    drawn = [[] if scheduler.requests[name].is_prefill_chunk else [5] * passes for name in names]
    result = OutputWithErrors(names, drawn, step_errors=errors or {})
    replies = scheduler.update_from_output(output, result)
    return output.num_scheduled_tokens, passes, replies[0].outputs if replies else []


def chunks_beside_a_stream(scheduler):
    add(scheduler, "stream", 1)
    step(scheduler)
    add(scheduler, "long", 40)
    return [step(scheduler)[0].get("long") for _ in range(3)]


def passes_of_a_request(scheduler):
    add(scheduler, "alone", 5, max_tokens=32)
    return [step(scheduler)[1] for _ in range(7)]


def fails(scheduler, error):
    add(scheduler, "bad", 3), add(scheduler, "good", 3)
    ends = {reply.request_id: reply.finish_reason for reply in step(scheduler, {"bad": error})[2]}
    assert ends["good"] is None
    return ends["bad"] == FinishReason.ERROR


def keeps_prefill_apart(scheduler):
    policy_of(scheduler, unchunked.Unchunked).switch(2)
    add(scheduler, "a", 100)
    assert not step(scheduler)[0]  # It waits for a second prompt.
    add(scheduler, "b", 100)
    return [step(scheduler)[0] for _ in range(3)] == [{"a": 100}, {"b": 100}, {"a": 1, "b": 1}]


def profiles(scheduler):
    (profiler := policy_of(scheduler, Profiler)).start()
    assert passes_of_a_request(scheduler) == [1] * 7
    return [row.scheduled_tokens for row in profiler.rows] == [5] + [1] * 6


def logs_steps(scheduler):
    passes = passes_of_a_request(scheduler)
    return len(policy_of(scheduler, steps.StepLog).finished) == sum(passes)


def has(kind):
    return lambda scheduler: any(isinstance(policy, kind) for policy in scheduler.policies)


# By hijack, whether its feature is at work in a scheduler.
WORKS = {
    "bounded_prefill": lambda scheduler: chunks_beside_a_stream(scheduler) == [16, 16, 8],
    "multi_step": lambda scheduler: passes_of_a_request(scheduler) == [1, 1, 9, 1, 15, 1, 4],
    "failed_requests": lambda scheduler: fails(scheduler, StepError("It raised.")),
    "lost_adapters": lambda scheduler: fails(scheduler, StepError("Gone.", is_lost_adapter=True)),
    "engine_utilities": lambda s: has(unchunked.Unchunked)(s) and keeps_prefill_apart(s),
    "scheduler_profile": lambda scheduler: has(Profiler)(scheduler) and profiles(scheduler),
}


@pytest.mark.parametrize("off", [*hijacks.declared()], ids=lambda hijack: hijack.name)
def test_a_switch_takes_away_its_own_policy_and_no_other(config, off):
    off.undo()
    try:
        kind = config.scheduler_config.get_scheduler_cls()
    finally:
        off.install()
    assert {name for name, works in WORKS.items() if not works(build(kind, config))} == {
        off.name
    } & WORKS.keys()
    assert logs_steps(build(kind, config))


@pytest.mark.parametrize("name", WORKS)
def test_a_policy_needs_no_other(config, name):
    assert WORKS[name](scheduler_of(config, name))


def test_every_policy_names_hijacks_that_bring_it(config):
    assert config.scheduler_config.get_scheduler_cls().policy_classes == POLICIES


def test_a_users_scheduler_gets_the_policies_and_sees_their_limits(config):
    limits = []

    class Own(Scheduler):
        def schedule(self, *args, **kwargs):
            limits.append(self.max_num_scheduled_tokens)
            return super().schedule(*args, **kwargs)

    scheduler = scheduler_of(config, *NAMES, base=Own)
    assert chunks_beside_a_stream(scheduler) == [16, 16, 8]
    assert (limits, scheduler.max_num_scheduled_tokens) == ([160, 17, 17, 17], 160)


def test_a_step_that_no_policy_has_seen(config):
    scheduler = scheduler_of(config, *NAMES)
    assert not scheduler.update_from_output(SchedulerOutput.make_empty(), OutputWithErrors([]))


def test_a_prompt_alone_is_not_bounded(config):
    add(scheduler := scheduler_of(config, *NAMES), "long", 140)
    assert step(scheduler)[0] == {"long": 140}


def test_two_prompts_ahead_of_a_stream_leave_it_its_token(config, monkeypatch):
    monkeypatch.setattr(config.scheduler_config, "long_prefill_token_threshold", 64)
    scheduler = scheduler_of(config, *NAMES)
    for name, length in (("a", 140), ("b", 140), ("stream", 1)):
        add(scheduler, name, length)
    assert step(scheduler)[0] == {"a": 64, "b": 64, "stream": 1}
    assert step(scheduler)[0] == {"a": 16, "b": 16, "stream": 1}


def test_a_waiting_request_gets_in_at_the_next_token(config):
    scheduler = scheduler_of(config, "multi_step")
    add(scheduler, "first", 2)
    step(scheduler), step(scheduler)
    add(scheduler, "second", 2)
    assert step(scheduler)[:2] == ({"first": 1, "second": 2}, 1)


def test_the_history_is_bounded_and_counts_what_falls_out(config, monkeypatch):
    monkeypatch.setattr(steps, "HISTORY", 20)
    scheduler = scheduler_of(config, *NAMES)
    assert sum(passes_of_a_request(scheduler)) == 32
    log = policy_of(scheduler, steps.StepLog)
    assert (len(log.finished), log.dropped, log.finished[0].number) == (20, 12, 12)
