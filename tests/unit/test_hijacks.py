"""The contract that every one of our hijacks keeps, on the installed vLLM."""

import collections
import inspect
import pkgutil
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import wrapt

import hijacks
from hijacks.registry import Registry, State
from hijacks.registry.targets import Membership, Wrap
from hw_plugin_tools import cli


@pytest.fixture(params=hijacks.declared(), ids=lambda hijack: hijack.name)
def hijack(request, monkeypatch):
    request.param.undo()
    yield request.param
    monkeypatch.undo()
    request.param.undo()
    request.param.install()


def test_it_fits_and_comes_off(hijack):
    for _ in range(2):
        hijack.install()
        hijack.import_targets()
        assert hijack.state == State.ACTIVE
        assert all(target.applied for target in hijack.targets)
        hijack.undo()
        assert not any(target.applied for target in hijack.targets)


def test_its_switch_turns_it_off(hijack, monkeypatch):
    monkeypatch.setenv(hijack.toggle, "off")
    hijack.install()
    assert hijack.state == State.OFF


def test_it_lives_in_the_module_of_its_name(hijack):
    modules = [item for item in sys.modules.items() if item[0].startswith("hijacks.")]
    assert [m.hijack for name, m in modules if name.endswith(f".{hijack.name}")] == [hijack]


def wrappers():
    """By function, each of our wrappers that is in place, outermost first, as its hijack's name."""
    ours = collections.defaultdict(dict)
    for hijack in hijacks.declared():
        for target in hijack.targets:
            if isinstance(target, Membership):
                ours[target.path][id(target._cut._handle)] = "shared"
            elif isinstance(target, Wrap):
                ours[target.path][id(target._handle)] = hijack.name
    found = {}
    for path, names in ours.items():
        owner, name = re.fullmatch(r"(.*)[.:](\w+)", path).groups()
        chain = wrapt.wrapper_chain(inspect.getattr_static(pkgutil.resolve_name(owner), name))
        found[path] = [names[id(link)] for link in chain if id(link) in names]
    return found


def install_in(order):
    hijacks.declared().undo()
    Registry(order).install()
    for hijack in order:
        hijack.import_targets()
    assert {hijack.state for hijack in order} == {State.ACTIVE}
    return wrappers()


def test_no_function_has_more_than_two_wrappers_and_their_order_is_declared():
    declared = {
        (target.path, hijack.name, target.outside)
        for hijack in hijacks.declared()
        for target in hijack.targets
        if target.outside
    }
    found = install_in([*hijacks.declared()])
    assert {(path, *names) for path, names in found.items() if len(names) != 1} == declared


def test_the_order_of_installing_changes_nothing():
    order = [*hijacks.declared()]
    expected = install_in(order)
    assert install_in(order[::-1]) == expected
    for seed in range(3):
        random.Random(seed).shuffle(order)
        assert install_in(order) == expected


def test_declaring_imports_neither_vllm_nor_torch():
    code = "import sys, hijacks; hijacks.declared(); assert not {'vllm', 'torch'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_manuals_table_is_current(capsys):
    cli.main(["patches", "--markdown"])
    manual = (Path(__file__).parents[2] / "docs/hijacks.md").read_text()
    assert manual.endswith(capsys.readouterr().out), "run `make docs`"
