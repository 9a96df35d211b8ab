"""What keeps one client's large request from holding up the others, or taking their memory."""

import contextvars
import io
import json
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
from PIL import Image
from vllm import SamplingParams
from vllm.exceptions import GracefulHTTPError
from vllm.multimodal.media.image import ImageMediaIO
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import Request, RequestStatus

from hw_plugin.features.fairness import fair_queues, grammar_cost
from hw_plugin.features.input_checks.image_memory import ImageMemory


def optional_strings(count, **more):
    properties = {f"p{n}": {"type": "string"} for n in range(count)}
    return {"type": "object", "properties": properties, **more}


@pytest.mark.parametrize(
    ("wanted", "is_refused"),
    [
        ({"json": optional_strings(2000)}, True),
        ({"json": json.dumps({"$defs": {"a": {"items": [optional_strings(2000)]}}})}, True),
        ({"structural_tag": json.dumps({"format": {"json_schema": optional_strings(2000)}})}, True),
        ({"json": optional_strings(200, maxProperties=100)}, True),
        ({"json": {"enum": [*range(20_000)]}}, True),
        ({"json": {"type": "string", "pattern": "(.{100}){100}"}}, True),
        ({"regex": "[^a]" * 2000}, True),
        ({"json": optional_strings(1000)}, False),
        ({"json": optional_strings(5000, required=[f"p{n}" for n in range(5000)])}, False),
        ({"json": {"anyOf": [optional_strings(20)] * 400}}, False),
        ({"json": {"properties": {"pattern": {}, "enum": 1}, "required": [{}]}}, False),
        ({"regex": r"[\w.+-]{1,64}@[a-z0-9.-]{1,255}\s.{0,5000}\p{L}"}, False),
        ({"choice": [*map(str, range(5000))]}, False),
    ],
    ids=lambda value: value if isinstance(value, bool) else next(iter(value)),
)
def test_the_cost_of_a_grammar(wanted, is_refused):
    seconds = grammar_cost.seconds(StructuredOutputsParams(**wanted))
    assert (seconds > grammar_cost.MOST_SECONDS) == is_refused


def test_a_small_grammar_passes_a_large_one_and_an_abandoned_one_is_not_compiled():
    def request(count):
        wanted = StructuredOutputsParams(json=optional_strings(count))
        return Request("id", [1], SamplingParams(structured_outputs=wanted), None)

    compilers, release = fair_queues.GrammarCompilers(ThreadPoolExecutor(1)), threading.Event()
    compilers.submit(lambda _: release.wait(60), request(1000))
    waiting = compilers.submit(lambda _: "compiled", left := request(1000))
    assert compilers.submit(lambda _: "compiled", request(5)).result(30) == "compiled"
    left.status = RequestStatus.FINISHED_ABORTED
    release.set()
    assert isinstance(waiting.exception(30), CancelledError)


def test_requests_take_turns():
    def send(name, count):
        fair_queues._request.set(name)
        return [threads.submit(order.append, name) for _ in range(count)]

    threads, release, order = fair_queues.RoundRobin(ThreadPoolExecutor(1)), threading.Event(), []
    failing = threads.submit(lambda: release.wait(60) and 1 / 0)
    jobs = [contextvars.copy_context().run(send, *each) for each in (("a", 5), ("b", 1), ("c", 2))]
    jobs[0][-1].cancel()
    release.set()
    threads.shutdown()
    assert "".join(order) == "abcacaa"
    assert isinstance(failing.exception(), ZeroDivisionError)


def test_large_images_wait_for_memory_and_small_ones_do_not():
    def decode(side, end=None):
        Image.new("1", (side, side)).save(file := io.BytesIO(), "png")
        data = file.getvalue()[:end]
        return memory.decode(data, lambda: ImageMediaIO().load_bytes(data))

    memory = ImageMemory(2 * 2100**2)
    with pytest.raises(ValueError, match="Failed to load"):
        decode(2100, end=80)
    held = [decode(2100), decode(2100)]
    with pytest.raises(GracefulHTTPError, match="too many large images"):
        decode(2100)
    assert decode(1000).media.size == (1000, 1000)
    held.pop()
    assert decode(2100).media.size == (2100, 2100)
