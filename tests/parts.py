"""Lets the slow tests run in parts, and lets an interrupted run go on where it stopped."""

import argparse
import hashlib
import json
import subprocess
from pathlib import Path

import pytest

CACHE_KEY = "hw_plugin/passed"
# Roughly how long the `full` tests of each file or build take. It only balances the parts.
SECONDS = Path(__file__).with_name("seconds.json")


def _part(text):
    index, _, count = text.partition("/")
    if not (index.isdigit() and count.isdigit() and 1 <= int(index) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a part, such as 2/8")
    return int(index), int(count)


def pytest_addoption(parser):
    parser.addoption("--part", type=_part, default=(1, 1), help="Run part K of N, given as K/N.")
    parser.addoption("--resume", action="store_true", help="Leave out what passed on this code.")


def _code(root):
    """Returns a digest of the commit, of the changes to it, and of the files that it lacks."""
    command = "git rev-parse HEAD && git diff HEAD && git ls-files -oz --exclude-standard"
    command += " | xargs -0r git hash-object"
    return hashlib.sha256(subprocess.check_output(command, shell=True, cwd=root)).hexdigest()


class Resume:
    def __init__(self, config):
        self.cache, self.code = config.cache, _code(config.rootpath)

    def _key(self, item):
        # xdist appends "@group" to a test's id, so the key is made without the id.
        name = f"{item.location[0]}::{item.location[2]}"
        return f"{CACHE_KEY}/{hashlib.sha256(name.encode()).hexdigest()}"

    def pytest_collection_modifyitems(self, config, items):
        _keep(config, items, lambda item: self.cache.get(self._key(item), None) != self.code)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        if report.failed or report.when == "call":
            self.cache.set(self._key(item), self.code if report.passed else None)
        return report


def pytest_configure(config):
    if config.getoption("resume"):
        config.pluginmanager.register(Resume(config))


def _keep(config, items, is_kept):
    kept, dropped = [], []
    for item in items:
        (kept if is_kept(item) else dropped).append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=dropped)


def unit_of(item):
    """Returns the name of the tests that must share a part, since they share engines or a build."""
    build = getattr(item, "callspec", None) and item.callspec.params.get("remote")
    return build.partition("-")[0] if build else f"{item.path.parent.name}/{item.path.stem}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keeps one part. The longest units are dealt first, each to the part that has least so far."""
    index, count = config.getoption("part")
    measured = json.loads(SECONDS.read_text())
    seconds = {unit: measured.get(unit, 1) for unit in map(unit_of, items)}
    totals, parts = [0] * count, {}
    for unit in sorted(seconds, key=lambda unit: (-seconds[unit], unit)):
        parts[unit] = totals.index(min(totals))
        totals[parts[unit]] += seconds[unit]
    _keep(config, items, lambda item: parts[unit_of(item)] == index - 1)
