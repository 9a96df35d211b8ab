import os

import pytest

from hw_plugin.startup import environment


@pytest.mark.parametrize(
    ("given", "vllm_reports", "lmcache_reports"),
    [
        ({}, False, False),
        ({"VLLM_NO_USAGE_STATS": " 0"}, True, False),
        ({"DO_NOT_TRACK": "0"}, True, False),
        ({"VLLM_NO_USAGE_STATS": "0", "DO_NOT_TRACK": "true"}, False, False),
        ({"VLLM_NO_USAGE_STATS": "", "LMCACHE_TRACK_USAGE": "False"}, False, False),
        ({"LMCACHE_TRACK_USAGE": "True"}, False, True),
    ],
    ids=str,
)
def test_only_the_users_own_variable_turns_reports_on(given, vllm_reports, lmcache_reports):
    os.environ.clear()
    os.environ.update(given)
    for _ in range(2):  # Each process does it.
        environment.set_defaults()
    assert (os.environ["VLLM_NO_USAGE_STATS"] == "0") == vllm_reports
    assert (os.environ["LMCACHE_TRACK_USAGE"] != "false") == lmcache_reports
