"""A call that is waiting for an engine raises when that engine dies."""

import asyncio
import os
import signal
import threading

import pytest
from vllm import AsyncEngineArgs, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from tests.engine import tiny
from tests.engine.parity import random_prompts
from tests.engine.test_switches import without

pytestmark = pytest.mark.timeout(180)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), "llama")


def die_in(worker, method):
    setattr(worker, method, lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.parametrize(
    ("method", "call"),
    [
        ("sleep", lambda llm: llm.sleep()),
        ("execute_model", lambda llm: llm.generate(random_prompts([5]), SamplingParams())),
    ],
)
def test_offline(model, method, call):
    with tiny.start(model, enable_sleep_mode=True, enforce_eager=True) as llm:
        llm.collective_rpc(die_in, args=(method,))
        with pytest.raises(EngineDeadError):
            call(llm)


def test_in_a_server(model):
    async def run():
        tiny.import_architecture(model)
        options = tiny.OPTIONS | {"enable_sleep_mode": True, "enforce_eager": True}
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(str(model), **options))
        try:
            await llm.collective_rpc(die_in, args=("sleep",))
            for _ in range(2):
                with pytest.raises(EngineDeadError):
                    await llm.sleep()
        finally:
            llm.shutdown()

    asyncio.run(run())


@pytest.mark.full
def test_without_the_hijack_a_call_waits_for_ever(model):
    with without("dead_engines"), tiny.start(model, enable_sleep_mode=True) as llm:
        llm.collective_rpc(die_in, args=("sleep",))
        threading.Thread(target=llm.sleep, daemon=True).start()
        client = llm.llm_engine.engine_core
        client.output_queue_thread.join()  # Nothing else would answer the call.
        (call,) = client.utility_results.values()
        assert not call.done()
        call.set_result(None)
