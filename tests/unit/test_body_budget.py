"""How many request bodies a server holds at once."""

import asyncio

import pytest

from hw_plugin.features.input_checks import body_budget
from hw_plugin.features.input_checks.body_budget import BadBody, Body, Budget
from hw_plugin.features.input_checks.body_limits import BodyLimitsMiddleware

MIB = 1 << 20


def test_large_bodies_take_turns_and_a_small_one_does_not_wait():
    part, read, answered, go = b" " * (10 * MIB), [], [], asyncio.Event()

    async def route(scope, receive, send):
        if (size := len((await receive())["body"])) > MIB:
            await go.wait()
        answered.append(size)

    async def ask(server, parts):
        async def receive():
            await asyncio.sleep(0)
            read.append(len(parts[-1]))
            return {"type": "http.request", "body": parts.pop(), "more_body": bool(parts)}

        await server({"type": "http", "headers": []}, receive, None)

    async def run():
        server = BodyLimitsMiddleware(route)
        large = [asyncio.create_task(ask(server, [part] * 10)) for _ in range(7)]
        for _ in range(100):
            await asyncio.sleep(0)
        await ask(server, [b"{}"])
        assert sum(read) < (256 + 100 + 7 * 11) * MIB
        go.set()
        await asyncio.gather(*large)

    asyncio.run(run())
    assert answered == [2, *[100 * MIB] * 7]


def test_a_body_that_stops_coming_gets_408(monkeypatch):
    monkeypatch.setattr(body_budget, "SILENT_SECONDS", 0)
    with pytest.raises(BadBody) as caught:
        asyncio.run(Body(Budget()).read(asyncio.Event().wait, 1, 1))
    assert caught.value.status == 408
