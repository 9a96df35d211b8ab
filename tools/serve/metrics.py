"""`/metrics`: those of every loaded model, each with the label `model`."""

import asyncio
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import aiohttp
from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from .process import URL, Server

_SECONDS = 8


async def _scrape(server: Server) -> str:
    try:
        async with asyncio.timeout(_SECONDS), server.session.get(f"{URL}/metrics") as reply:
            return await reply.text() if reply.ok else ""
    except (aiohttp.ClientError, TimeoutError, RuntimeError):  # It is being unloaded.
        return ""


def _merged(names: Iterable[str], texts: Mapping[str, str]) -> bytes:
    loaded = GaugeMetricFamily("hw_plugin:model_loaded", "Whether it is loaded.", labels=["model"])
    for name in names:
        loaded.add_metric([name], name in texts)
    families: dict[str, Metric] = {loaded.name: loaded}
    for name, text in texts.items():
        for found in text_string_to_metric_families(text):
            new = Metric(found.name, found.documentation, found.type)
            families.setdefault(found.name, new).samples += (
                sample._replace(labels=sample.labels | {"model": name}) for sample in found.samples
            )
    registry: Any = SimpleNamespace(collect=families.values)
    return generate_latest(registry)


async def of(names: Iterable[str], loaded: Mapping[str, Server]) -> bytes:
    texts = await asyncio.gather(*map(_scrape, loaded.values()))
    return await asyncio.to_thread(_merged, names, dict(zip(loaded, texts, strict=True)))
