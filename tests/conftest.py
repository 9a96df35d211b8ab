import os
from unittest import mock

import pytest

from tests import support

# Before vLLM is imported: keep all traffic on loopback, and let tests send functions to workers.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    UCX_NET_DEVICES="lo",
    VLLM_NO_USAGE_STATS="1",
    LMCACHE_TRACK_USAGE="false",
    VLLM_ALLOW_INSECURE_SERIALIZATION="1",
)


@pytest.fixture(autouse=True)
def _environment():
    """Our command line sets variables, which a later test's servers would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    support.seen.clear()
    result = yield  # Raises if the test has failed.
    if support.seen:
        known = item.config.cache.get(support.CACHE_KEY, {})
        item.config.cache.set(support.CACHE_KEY, known | {item.nodeid: support.seen})
    return result
