"""The engine utilities, through each client, on real engines."""

import asyncio
import contextlib
import csv
import gc
import inspect
import json
import os
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.network_utils import get_open_port
from vllm.v1.engine.async_llm import AsyncLLM

from hw_plugin.features.utilities import unchunked
from tests.engine import servers, tiny
from tests.engine.http import eventually
from tests.engine.parity import assert_parity, on_runner, random_prompts, scored

OPTIONS = {"enable_prefix_caching": False, "num_gpu_blocks_override": 12}


class Offline:
    def __init__(self, llm):
        self.llm, self.client = llm, llm.llm_engine.engine_core

    def call(self, name, *args, **kwargs):
        return getattr(self.client, name)(*args, **kwargs)

    def generate(self, lengths, tokens):
        return self.llm.generate(random_prompts(lengths), scored(tokens), use_tqdm=False)


class Online:
    def __init__(self, model, runner):
        async def start():
            return AsyncLLM.from_engine_args(AsyncEngineArgs(str(model), **tiny.OPTIONS | OPTIONS))

        self.run = runner.run
        self.llm = self.run(start())
        self.client = self.llm.engine_core

    def call(self, name, *args, **kwargs):
        assert inspect.iscoroutinefunction(getattr(self.client, name))
        (result,) = self.run(getattr(self.client, name)(*args, **kwargs))
        return result

    def generate(self, lengths, tokens):
        async def one(index, prompt):
            return [o async for o in self.llm.generate(prompt, scored(tokens), str(index))][-1]

        async def together():
            return await asyncio.gather(*map(one, range(len(lengths)), random_prompts(lengths)))

        return self.run(together())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama", tie_word_embeddings=True)


@pytest.fixture(scope="module", params=["InprocClient", "SyncMPClient", "AsyncMPClient"])
def started(request, model, tmp_path_factory):
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("HW_PLUGIN_PROFILE_DIR", str(tmp_path_factory.mktemp("out") / "My profiles"))
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", str(int(request.param != "InprocClient")))
        stack.callback(tiny.forget_in_process_engine, threads)
        if request.param == "AsyncMPClient":
            engine = Online(model, stack.enter_context(asyncio.Runner()))
            stack.callback(engine.llm.shutdown)
        else:
            engine = Offline(stack.enter_context(tiny.start(model, **OPTIONS)))
        assert type(engine.client).__name__ == request.param
        yield engine


@pytest.fixture
def engine(started):
    started.call("init_metric")
    return started


def profiled(engine, lengths, tokens):
    engine.call("start_scheduler_profile")
    outputs = engine.generate(lengths, tokens)
    profile = engine.call("stop_scheduler_profile")
    with open(profile["csv"], newline="") as file:
        rows = [{k: float(v) for k, v in row.items()} for row in csv.DictReader(file)]
    return profile, rows, outputs


def test_latency_lies_within_a_stopwatch(engine):
    start = time.perf_counter()
    engine.generate([100], 5)
    elapsed = time.perf_counter() - start
    latency = engine.call("get_latency")
    assert latency == json.loads(json.dumps(latency)), "plain values only"
    assert (latency["tokens"], latency["dropped"]) == ([64, 36, 1, 1, 1, 1], 0)
    assert latency["encoder_s"] == [0] * 6
    assert all(0 < f < s for f, s in zip(latency["forward_s"], latency["step_s"], strict=True))
    assert sum(latency["step_s"]) < elapsed
    engine.call("init_metric", False, min_prefill_batch=1)
    assert engine.call("get_latency")["step_s"] == []


def test_memory_matches_the_checkpoint_and_the_cache(engine, model):
    usage = engine.call("get_memory_usage")
    stored = sum(tensor.nbytes for tensor in load_file(model / "model.safetensors").values())
    # vLLM pads the vocabulary from 251 to 256.
    assert usage["weights_bytes"] == stored + 5 * 72 * 4
    # Blocks x layers x tokens x (key and value) x KV heads x head size x float32.
    assert usage["kv_cache_bytes"] == 12 * 2 * 32 * 2 * 2 * 12 * 4
    assert (usage["num_blocks"], usage["free_blocks"]) == (12, 11)
    assert usage["peak_bytes"] > 100e6


def counted_by_torch(model, batch, input_len, output_len):
    """Token by token, because torch counts the masked half of a prompt's attention too."""
    reference = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    cache, flops = None, []
    for _ in range(input_len + output_len - 1):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            hidden, cache = reference.model(torch.ones(batch, 1).long(), past_key_values=cache)[:2]
            if len(flops) >= input_len - 1:
                reference.lm_head(hidden)
        flops.append(counter.get_total_flops())
    return sum(flops[:input_len]), sum(flops[input_len:])


def test_hfu(engine, model):
    engine.call("init_metric", use_unchunk_sched=True, min_prefill_batch=3)
    engine.generate([30] * 3, 6)
    info, steps = engine.call("get_hfu_info", 3, 30, output_len=6), engine.call("get_latency")
    assert steps["tokens"] == [60, 30, 3, 3, 3, 3, 3]
    times = sum(steps["step_s"][:2]), sum(steps["step_s"][2:])
    counts = counted_by_torch(model, 3, 30, 6)
    for phase, flops, seconds in zip((info["prefill"], info["decode"]), counts, times, strict=True):
        assert phase["flops"] == pytest.approx(flops, rel=0.005)
        assert phase["measured_s"] == pytest.approx(seconds)
        assert phase["hfu"] == pytest.approx(flops / seconds / info["peak_flops"], rel=0.005)
        busiest = max(phase["hfu"], phase["bandwidth_utilization"])
        assert phase["ideal_s"] == pytest.approx(busiest * seconds)
    for other, prefill_matches in (((2, 45, 6), False), ((3, 30, 7), True)):
        info = engine.call("get_hfu_info", *other)
        assert (info["prefill"]["hfu"] is not None) == prefill_matches
        assert {info["decode"][k] for k in ("measured_s", "hfu", "bandwidth_utilization")} == {None}


def test_unchunked_scheduling(engine):
    lengths = [40, 30, 20, 100, 5, 9]
    _, rows, _ = profiled(engine, lengths, 8)
    assert any(row["prefill_tokens"] and row["decode_tokens"] for row in rows)
    engine.call("init_metric", True, len(lengths))
    _, rows, outputs = profiled(engine, lengths, 8)
    assert not any(row["prefill_tokens"] and row["decode_tokens"] for row in rows)
    assert [row["scheduled_tokens"] for row in rows[:4]] == [40, 50, 64, 50]
    assert_parity(engine.llm, outputs)


def test_a_short_tail_waits_and_is_then_served(engine):
    engine.call("init_metric", True, 8)
    start = time.monotonic()
    assert len(engine.generate([5], 2)[0].outputs[0].token_ids) == 2
    assert time.monotonic() - start >= unchunked.PATIENCE


@pytest.mark.parametrize("unchunk", [False, True])
def test_a_profile_of_a_queue_and_preemptions(engine, unchunk):
    engine.call("init_metric", unchunk)
    profile, rows, outputs = profiled(engine, [30] * 10, 50)
    assert_parity(engine.llm, outputs)
    total = {name: sum(row[name] for row in rows) for name in rows[0]}
    assert total["preempted"] > 0
    assert (total["admitted"], total["finished"]) == (10 + total["preempted"], 10)
    assert total["scheduled_tokens"] == total["prefill_tokens"] + total["decode_tokens"]
    assert total["scheduled_tokens"] == sum(engine.call("get_latency")["tokens"])
    assert profile["summary"]["kv_usage"]["max"] > 0.9
    assert profile["summary"]["waiting"]["mean"] == pytest.approx(total["waiting"] / len(rows))
    chart = "".join(ElementTree.parse(profile["chart"]).getroot().itertext())
    assert f"{total['preempted']:.0f} preempted" in chart
    assert not unchunk or not any(row["prefill_tokens"] and row["decode_tokens"] for row in rows)


def test_profiles_that_go_wrong(engine):
    with pytest.raises(ValueError, match="No scheduler profile is running"):
        engine.call("stop_scheduler_profile")
    engine.call("start_scheduler_profile")
    assert "No step ran" in engine.call("stop_scheduler_profile")["message"]
    earlier = profiled(engine, [3], 1)[0]
    folder = Path(engine.call("start_scheduler_profile")["directory"])
    assert str(folder) == os.environ["HW_PLUGIN_PROFILE_DIR"]
    with pytest.raises(ValueError, match="already running"):
        engine.call("start_scheduler_profile")
    engine.generate([3], 4)
    moved = folder.rename(folder.with_name("moved"))
    folder.touch()  # A file in its place stops even root.
    with pytest.raises(OSError, match="The recording is kept"):
        engine.call("stop_scheduler_profile")
    folder.unlink()
    moved.rename(folder)
    profile = engine.call("stop_scheduler_profile")
    assert profile["steps"] == 4
    assert len(Path(earlier["csv"]).read_text().splitlines()) == 2


def test_recapture_and_the_connectors_turn(engine):
    assert engine.call("recapture_model", True, 2, 32) == {"graphs": 2, "prefill_graph": True}
    assert_parity(engine.llm, engine.generate([32, 32], 4))
    assert not any(engine.call("response_remote_alloc_once").values())


@pytest.mark.parametrize("bad", [0, -1, 10**6, 10**30, 1.5, "2", None, True])
def test_bad_arguments(engine, bad):
    for name, *args in (
        ("get_hfu_info", bad, 1, 1),
        ("get_hfu_info", 1, 1, bad),
        ("recapture_model", True, 1, bad),
        ("recapture_model", "yes", 1, 1),
        ("recapture_model", True, 8, 100),
        ("init_metric", True, bad),
        ("get_latency", bad),
    ):
        with pytest.raises(ValueError, match=r"must be|this engine's|too many"):
            engine.call(name, *args)
    assert engine.generate([3], 1)


def live_graphs(runner):
    gc.unfreeze()
    gc.collect()
    return sum(type(thing).__name__ in ("Graph", "Arena") for thing in gc.get_objects())


def test_recapture_in_mid_flight_harms_nothing_and_leaks_nothing(model):
    with tiny.start(model) as llm:
        engine, finished = llm.llm_engine, []
        before = on_runner(llm, live_graphs)
        for index, prompt in enumerate(random_prompts([90, 7, 30])):
            engine.add_request(str(index), prompt, scored(60))
        for _ in range(5):
            engine.engine_core.recapture_model(prefill_graph=True, batch_size=2, input_len=9)
        while engine.has_unfinished_requests():
            finished += [output for output in engine.step() if output.finished]
        assert_parity(llm, finished)
        assert on_runner(llm, live_graphs) == before


def test_flops_that_cannot_be_counted(model):
    with tiny.start(model, enforce_eager=True) as llm:
        on_runner(llm, lambda runner: runner.model.add_module("mixer", torch.nn.Conv1d(2, 2, 2)))
        with pytest.raises(ValueError, match="cannot be counted: mixer"):
            llm.llm_engine.engine_core.get_hfu_info(1, 4, 4)
        with pytest.raises(ValueError, match="--enforce-eager"):
            llm.llm_engine.engine_core.recapture_model()


@pytest.mark.full
def test_under_pipeline_parallelism(model):
    with tiny.start(model, pipeline_parallel_size=2, enable_prefix_caching=False) as llm:
        engine = Offline(llm)
        assert_parity(llm, engine.generate([100, 3, 40, 17], 20))
        latency = engine.call("get_latency")
        assert sum(latency["tokens"]) == 160 + 4 * 19
        assert all(0 < f < s for f, s in zip(latency["forward_s"], latency["step_s"], strict=True))
        engine.call("init_metric", True, 2)
        engine.call("recapture_model")
        assert_parity(llm, engine.generate([20, 20], 4))
        info = engine.call("get_hfu_info", 2, 20, 4)
        flops = info["prefill"]["flops"], info["decode"]["flops"]
        assert flops == pytest.approx(counted_by_torch(model, 2, 20, 4), rel=0.005)
        assert info["prefill"]["hfu"] > 0 < info["decode"]["hfu"]
        assert all(llm.collective_rpc(lambda w: w.model_runner.graphs.steps["replayed"]))


def collect_a_transfer_in_a_turn(model):
    """The prefiller is in this process and takes no step, so only a turn can see the transfer."""

    def instance():
        os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(get_open_port())
        transfer = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
        return tiny.start(model, kv_transfer_config=transfer)

    def answer(llm, params):
        extra = {"kv_transfer_params": params}
        return llm.generate(random_prompts([50]), scored(1, extra_args=extra))[0]

    with instance() as decoder:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        with instance() as prefiller:
            core = prefiller.llm_engine.engine_core
            first = answer(prefiller, {"do_remote_decode": True})
            params = first.kv_transfer_params
            assert core.response_remote_alloc_once()["finished_sending"] == []
            assert answer(decoder, params).outputs[0].token_ids == first.outputs[0].token_ids
            sent = [params["remote_request_id"]]
            eventually(lambda: core.response_remote_alloc_once()["finished_sending"] == sent, 10)
            usage = core.get_memory_usage()
            assert usage["free_blocks"] < usage["num_blocks"] - 1
            core.get_output()  # The next step hands what the turn found to the scheduler.
            assert core.get_memory_usage()["free_blocks"] == usage["num_blocks"] - 1


def test_a_turn_between_steps_collects_a_finished_transfer(model):
    # NIXL's threads in this process would hang the engines that later tests fork from it.
    servers.run_apart(collect_a_transfer_in_a_turn, model)
