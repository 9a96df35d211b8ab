"""Two servers must not both count on the same free memory."""

import os
import subprocess
import sys

import pytest

from hw_plugin import Refusal
from hw_plugin.host import claims

MIB = 1 << 20
HOLDER = """
from hw_plugin.host import claims
held = claims.claim("other", 400 << 20)
input("claimed\\n")
used = bytearray(b"x") * (100 << 20)
input("used\\n")
"""


def test_a_claim_shrinks_as_it_is_used_and_ends_with_its_process():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        holder.stdout.readline()
        assert claims.unused("ours")[holder.pid] == pytest.approx(400 * MIB, rel=0.02)
        assert holder.pid not in claims.unused("other")
        os.write(holder.stdin.fileno(), b"\n")
        holder.stdout.readline()
        assert claims.unused("ours")[holder.pid] == pytest.approx(300 * MIB, rel=0.02)
        holder.kill()
    assert holder.pid not in claims.unused("ours")


def test_one_worker_decides_at_a_time(monkeypatch):
    monkeypatch.setattr(claims, "_PREFIX", f"test-{os.getpid()}")
    monkeypatch.setattr(claims, "_PATIENCE_SECONDS", 0.05)
    with claims.alone(), pytest.raises(Refusal, match="has held"), claims.alone():
        pass
    with claims.alone():
        pass
