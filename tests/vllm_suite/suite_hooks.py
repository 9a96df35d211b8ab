"""The pytest plugin that applies chosen.toml to vLLM's tests."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

CHOSEN = tomllib.loads(Path(__file__).with_name("chosen.toml").read_text())


def pytest_sessionstart():
    # An engine would load them, but many tests build a configuration with no engine.
    from vllm.plugins import load_general_plugins

    load_general_plugins()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # One file parses deeply nested JSON as it is imported, which passes Python 3.11's limit.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10_000)
    try:
        return (yield)
    finally:
        sys.setrecursionlimit(limit)


def pytest_runtest_teardown():
    # An engine in this process freezes vLLM's variables, and later engines would run here too.
    from vllm import envs

    envs.disable_envs_cache()


def pytest_collection_modifyitems(items):
    for item in items:
        # Collecting garbage after each of these would take ten times as long as the test.
        if item.path.parent.name in ("core", "structured_output") and "e2e" not in item.path.stem:
            item.add_marker(pytest.mark.skip_global_cleanup)
        for why, patterns in CHOSEN["left_out"].items():
            if any(re.search(pattern, item.nodeid) for pattern in patterns):
                item.add_marker(pytest.mark.skip(why))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ValueError as error:
        for name in CHOSEN["refused"]:
            if f"vllm-hw-plugin cannot run {name}" in str(error):
                pytest.skip(f"We refuse {name}.")
        raise
