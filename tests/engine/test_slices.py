"""A tower runs in slices between steps, and every answer is the same as without them."""

import asyncio
import re
import threading
import time

import pytest
from vllm import AsyncEngineArgs
from vllm.model_executor.layers.linear import LinearBase
from vllm.v1.engine.async_llm import AsyncLLM

import hijacks
from hw_plugin.features.slicing import policy
from hw_plugin.native import library
from tests.engine import tiny_media
from tests.engine.parity import (
    assert_parity,
    bits,
    engine,
    on_runner,
    scored,
    tower_blocks,
    tower_calls,
)

pytestmark = pytest.mark.plain_steps

TEXT, FAMILY = "Some plain words.", "qwen2_5_vl"
OPTIONS = tiny_media.OPTIONS | {"limit_mm_per_prompt": {"video": 0}, "enable_prefix_caching": False}


@pytest.fixture(autouse=True)
def _short_slices(monkeypatch):
    """With the tower slowed down by `watch`, each slice is one product. Engines inherit this."""
    monkeypatch.setattr(policy, "LONGEST", 0.004)
    monkeypatch.setattr(policy, "CHUNK", 32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_media.vision_family(tmp_path_factory.mktemp(FAMILY), FAMILY)


def watch(runner, seconds=0.005):
    """Notes a T for each long step of the tower, and the tokens of each pass of the text layers."""
    runner.events = events = []

    def note(*_):
        if not library.is_diverted():
            events.append("T")
            time.sleep(seconds)

    for module in runner.model.visual.modules():
        if isinstance(module, LinearBase):
            module.register_forward_hook(note)
    if blocks := tower_blocks(runner):
        pause = blocks._pause
        blocks._pause = lambda: pause() or note()
    runner.model.register_forward_pre_hook(
        lambda _, args, given: events.append(given["positions"].shape[-1]), with_kwargs=True
    )


def pictured(seed):
    return tiny_media.with_image(FAMILY, "A long question about a picture. " * 4, seed)


def beside_a_stream(llm):
    """The answers, and the most products that the tower ran without a step between them."""
    on_runner(llm, watch)
    prompts = [TEXT, pictured(1), pictured(4), pictured(1)]
    outputs = llm.generate(prompts, [scored(230), *[scored(4)] * 3], use_tqdm=False)
    events = on_runner(llm, lambda runner: runner.events)
    runs = re.findall("T+", "".join(map(str, events)))
    return prompts, outputs, events, max(map(len, runs))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.full),
    ],
    ids=["one rank", "TP", "PP"],
)
def test_a_stream_flows_while_images_are_encoded(folder, monkeypatch, options):
    # The stream must outlast the images, so it gets one token a step.
    monkeypatch.setattr("hw_plugin.features.multi_step.policy.STEP_SECONDS", 0)
    with engine(folder, **OPTIONS | options) as llm:
        prompts, outputs, events, longest = beside_a_stream(llm)
        # The second image has the shapes of the first, and the repeated one is not encoded again.
        blocks = on_runner(llm, lambda runner: len(runner.model.visual.blocks))
        assert tower_calls(llm) == {"eager": blocks, "replayed": blocks}
        # With two stages, every other step has no tokens.
        assert longest <= (4 if "pipeline_parallel_size" in options else 2) < events.count("T") / 2
        assert max(event for event in events[events.index("T") :] if event != "T") <= 3 * 32 + 1
        assert_parity(llm, outputs[1:], prompts=prompts[1:])
        llm.llm_engine.reset_encoder_cache()
        alone = [llm.generate([prompt], scored(4), use_tqdm=False)[0] for prompt in prompts[1:]]
        assert [*map(bits, alone)] == [*map(bits, outputs[1:])]


@pytest.mark.full
def test_an_abort_or_a_reset_in_the_middle_of_an_image(folder):
    def wait_for_the_tower():
        while "T" not in on_runner(llm, lambda runner: runner.events):
            pass

    def threads():
        return on_runner(llm, lambda _: [thread.name for thread in threading.enumerate()])

    with engine(folder, **OPTIONS) as llm:
        expected = bits(llm.generate([pictured(1)], scored(4), use_tqdm=False)[0])
        on_runner(llm, lambda runner: watch(runner, 0.3))
        name = llm.llm_engine.add_request("left", pictured(2), scored(4))
        wait_for_the_tower()
        assert "hw-slices" in threads()
        llm.llm_engine.abort_request([name], internal=True)
        llm.generate([TEXT], scored(4), use_tqdm=False)
        assert "hw-slices" not in threads()

        llm.llm_engine.reset_encoder_cache()
        on_runner(llm, lambda runner: runner.events.clear())
        llm.llm_engine.add_request("reset", pictured(1), scored(4))
        wait_for_the_tower()
        llm.llm_engine.reset_encoder_cache()
        outputs = []
        while llm.llm_engine.has_unfinished_requests():
            outputs += llm.llm_engine.step()
        assert bits(outputs[-1]) == expected


def test_an_engine_that_sleeps_between_two_images(folder, tmp_path, monkeypatch):
    async def answer(llm, name, seed):
        async for output in llm.generate(pictured(seed), scored(4), name):
            last = output
        return bits(last)

    async def both(llm):
        return await asyncio.gather(answer(llm, "first", 1), answer(llm, "second", 2))

    async def run():
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(str(folder), **options))
        try:
            expected = await both(llm)
            await llm.reset_encoder_cache()
            await llm.collective_rpc(lambda worker: watch(worker.model_runner, 0.02))
            asked = asyncio.create_task(both(llm))
            while "T" not in (await llm.collective_rpc(events))[0]:
                pass
            await llm.sleep(mode="keep")
            before = await llm.collective_rpc(events)
            await asyncio.sleep(0.5)
            assert await llm.collective_rpc(events) == before
            await llm.wake_up()
            assert await asked == await both(llm) == expected
        finally:
            llm.shutdown()

    def events(worker):
        return worker.model_runner.events

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    options = OPTIONS | {"enable_sleep_mode": True}
    asyncio.run(run())


@pytest.mark.full
def test_without_the_hijack_one_step_encodes_the_image(folder, monkeypatch):
    hijacks.install()
    (hijack,) = (hijack for hijack in hijacks.declared() if hijack.name == "encoder_slices")
    try:
        with monkeypatch.context() as patch:
            patch.setenv(hijack.toggle, "off")
            hijack.undo()
            with engine(folder, **OPTIONS) as llm:
                *_, events, longest = beside_a_stream(llm)
    finally:
        hijacks.declared().undo()
        hijacks.install()
    assert longest >= events.count("T") / 2
