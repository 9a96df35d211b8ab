"""The push connector without its hijacks."""

import contextlib
import time
from pathlib import Path

import pytest
import requests

from hw_plugin_tools.bench.server import running
from tests.engine import test_disaggregation as documented
from tests.engine.http import eventually, post
from tests.engine.test_disaggregation import DECODER, PREFILLER, all_free

OFF = {f"HW_PLUGIN_HIJACK_{name}": "off" for name in ("NIXL_IDLE", "NIXL_PUSH")}


def is_spinning(server):
    tasks = [t for p in server.processes() for t in Path(f"/proc/{p.pid}/task").iterdir()]
    return any((task / "stat").read_text().rpartition(") ")[2][0] == "R" for task in tasks)


@pytest.mark.full
def test_a_thread_spins_and_blocks_leak():
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                running(["bash", "-c", documented.push(command)], url, documented.ENV | OFF)
            )
            for command, url in zip(documented.SERVICES, (PREFILLER, DECODER), strict=False)
        ]
        for server in servers:
            server.wait_until_healthy()
        body = documented.prefilled(documented.request_for(100), transfer_id="paired")
        eventually(lambda: all_free(PREFILLER), 2 * documented.LEASE)
        with pytest.raises(requests.Timeout):
            post(DECODER, timeout=15, **body)
        time.sleep(10)
        assert not all_free(DECODER)
        assert any(map(is_spinning, servers))
