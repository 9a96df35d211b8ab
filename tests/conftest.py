import hashlib
import os
from unittest import mock

import pytest

from tests import support

pytest_plugins = ["tests.parts"]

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


@pytest.fixture(autouse=True, scope="module")
def _modules_environment(request):
    """The same for what a module's own fixtures set, which is before any test starts."""
    with mock.patch.dict(os.environ):
        if request.node.get_closest_marker("plain_steps"):
            os.environ["HW_PLUGIN_SPECULATION"] = "off"
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    support.seen.clear()
    result = yield  # Raises if the test has failed.
    if support.seen:
        name = hashlib.sha256(item.nodeid.encode()).hexdigest()
        item.config.cache.set(f"{support.CACHE_KEY}/{name}", support.seen)
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist a group goes to one worker: a file's tests share engines, and some share more."""
    for item in items:
        name = item.path.stem
        if item.path.parent.name == "kernels" or name in ("test_trial", "test_pool", "test_numa"):
            name = "native_builds"
        elif name.startswith(("test_disaggregation", "test_encoder_chain")):
            name = "the_manuals_ports"
        item.add_marker(pytest.mark.xdist_group(name))
        if name in ("native_builds", "test_packaging"):  # The first to need a build compiles it.
            item.add_marker(pytest.mark.timeout(2400))
