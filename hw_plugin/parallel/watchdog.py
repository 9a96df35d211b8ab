"""Ends a worker whose peer is dead, hung or cut off, which its executor reports as an error.

A timeout on the collectives would not do: a rank may rightly wait minutes for a long prefill.
"""

import os
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_world_group

from hw_plugin import logger

# Seconds: between heartbeats, for which one may be late, and for an orderly shutdown to arrive.
_BEAT, SILENCE, _GRACE = 2, 20, 5
_MESSAGE_BYTES = 256


class Watchdog:
    def __init__(self) -> None:
        world = get_world_group()
        world.barrier()  # Ranks start at different times, and the new group is impatient.
        self._group: Any = dist.new_group(
            world.ranks, timedelta(seconds=SILENCE), "gloo", use_local_synchronization=True
        )
        self._news = ""
        self._has_news, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hw-watchdog", daemon=True)
        self._thread.start()

    def report(self, news: str) -> None:
        """Tells the other ranks why this one will take part in no more collectives."""
        self._news = self._news or news
        self._has_news.set()

    def stop(self) -> None:
        self._stopping.set()
        self.report("is shutting down")
        self._thread.join(2 * _BEAT)

    def _beat(self) -> str:
        own = bytearray(self._news.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES))
        heard = [torch.empty(_MESSAGE_BYTES, dtype=torch.uint8) for _ in range(self._group.size())]
        try:
            dist.all_gather(heard, torch.frombuffer(own, dtype=torch.uint8), self._group)
        except Exception as error:
            return f"Another rank has died, or has been silent for {SILENCE} seconds ({error})"
        said = (row.numpy().tobytes().decode(errors="replace").strip() for row in heard)
        return "; ".join(f"Rank {rank} {news}" for rank, news in enumerate(said) if news)

    def _watch(self) -> None:
        while not (trouble := self._beat()):
            self._has_news.wait(_BEAT)
        if not self._stopping.wait(_GRACE):
            logger.error("%s. This worker is stopping.", trouble)
            # The main thread may be inside a collective, where no exception reaches it.
            os._exit(1)
