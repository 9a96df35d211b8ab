"""Every tie to vLLM and LMCache is declared, and `patches --check` sees any of them go."""

import ast
import collections
import contextlib
import importlib
import inspect
import json
from pathlib import Path

import pytest
import torch
from vllm import EngineArgs

import hijacks
from hijacks.registry import Registry
from hijacks.registry.targets import Addition
from hw_plugin.catalog import FEATURES
from hw_plugin.config import upstream
from hw_plugin_tools import cli, patches
from tests.engine.parity import SMOL

ROOT = Path(__file__).parents[2]
SOURCES = [
    file for folder in ("hijacks", "hw_plugin", "tools") for file in (ROOT / folder).rglob("*.py")
]
WRAPPED = [
    (h.name, t.path) for h in hijacks.declared() for t in h.targets if not isinstance(t, Addition)
]
DECLARED = [
    *WRAPPED,
    *((hijack.name, path) for hijack in hijacks.declared() for path in hijack.relied_on),
    *((feature.name, path) for feature in FEATURES for path in feature.relies_on if ":" in path),
]
# The private names of these belong to Python and torch.
NOT_VLLM = (
    torch,
    torch._C,
    torch.ops.aten,
    torch.Tensor,
    torch.nn.Module(),
    torch.ops.aten.add.Tensor,
    collections.namedtuple("Row", ""),
    importlib.import_module("atexit"),
    importlib.import_module("os"),
    importlib.import_module("hashlib"),
)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name.strip("_") != ""


def names_in(tree):
    """The private names that a file defines for itself, and those that it takes from elsewhere."""
    own, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute):
            on_self = getattr(node.value, "id", None) == "self"
            (own if on_self and isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith(
            ("vllm", "lmcache", "nixl")
        ):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in (
            "getattr",
            "hasattr",
            "setattr",
        ):
            used.add(getattr(node.args[1], "value", ""))
    return own, {name for name in used if isinstance(name, str) and is_private(name)}


def undeclared(text):
    own, used = names_in(ast.parse(text))
    declared = {part for _, path in DECLARED for part in upstream.split(path)[1]}
    others = used - own - declared - {"_Hash"}
    return {
        name
        for name in others
        if not name.startswith(("_self_", "_hw_"))
        and not any(hasattr(owner, name) for owner in NOT_VLLM)
    }


def test_no_private_name_is_used_undeclared():
    assert undeclared("scheduler._secret()\ngetattr(x, '_other')") == {"_secret", "_other"}
    found = {str(file.relative_to(ROOT)): undeclared(file.read_text()) for file in SOURCES}
    assert not {file: names for file, names in found.items() if names}


def test_no_private_method_is_overridden_undeclared():
    importlib.import_module("vllm.config")  # Some of vLLM's modules import only after this one.
    declared = {upstream.split(path)[1][-1] for _, path in DECLARED}
    found = set()
    for file in (ROOT / "hw_plugin").rglob("*.py"):
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for cls in vars(importlib.import_module(name)).values():
            if inspect.isclass(cls) and cls.__module__ == name:
                theirs = [b for b in cls.__mro__ if b.__module__.startswith(("vllm", "lmcache"))]
                found |= {
                    n for n in vars(cls) if is_private(n) and any(n in vars(b) for b in theirs)
                }
    assert "_dummy_run" in found
    assert found - {"_abc_impl", "_is_protocol"} <= declared


@contextlib.contextmanager
def removed(path):
    """From the real vLLM. An instance's attribute is renamed in the methods that assign to it."""
    module, (*owners, name) = upstream.split(path)
    owner = importlib.import_module(module)
    for part in owners:
        owner = getattr(owner, part)
    with pytest.MonkeyPatch.context() as patch:
        for base in getattr(owner, "__mro__", [owner]):
            if name in vars(base) and base is not object:
                patch.delattr(base, name)
            patch.delitem(vars(base).get("__annotations__", {}), name, raising=False)
            members = vars(base).values() if inspect.isclass(base) else ()
            for function in (inspect.unwrap(m) for m in members if inspect.isroutine(m)):
                if name in getattr(code := getattr(function, "__code__", None), "co_names", ()):
                    names = tuple(f"{n}_renamed" if n == name else n for n in code.co_names)
                    patch.setattr(function, "__code__", code.replace(co_names=names))
        yield


@pytest.fixture(scope="module")
def unpatched():
    assert cli.main(["patches", "--check"]) == 0
    hijacks.declared().undo()
    yield
    hijacks.declared().undo()
    hijacks.install()


@pytest.mark.parametrize(("feature", "path"), DECLARED, ids=lambda text: text.rpartition(":")[2])
def test_the_check_names_whatever_is_removed_and_its_feature(
    unpatched, monkeypatch, capsys, feature, path
):
    # The other hijacks are left out only to save time.
    registry = Registry(hijack for hijack in hijacks.declared() if hijack.name == feature)
    monkeypatch.setattr(patches.hijacks, "declared", lambda: registry)
    with removed(path):
        status = cli.main(["patches", "--check", "--json"])
        registry.undo()
    printed = capsys.readouterr().out
    failed = {
        e["name"]: e["detail"]
        for e in json.loads(printed[printed.index("[\n") :])
        if e["state"] == "failed"
    }
    assert status == 1
    # A constructor takes its attributes with it, and the first of those may be what is named.
    assert upstream.split(path.removesuffix(".__init__"))[1][-1] in failed[feature]


@pytest.mark.parametrize(
    "name", ["loopback_default", "media_uuids", "request_checks", "weight_reload"]
)
def test_drift_in_an_essential_hijack_is_refused_unless_it_is_off(unpatched, monkeypatch, name):
    hijack = hijacks.declared()[name]
    hijacks.declared().undo()
    with removed(hijack.targets[-1].path):
        hijacks.install()
        with pytest.raises(ValueError, match=f"set {hijack.toggle}=0"):
            EngineArgs(SMOL).create_engine_config()
        hijack.undo()
        monkeypatch.setenv(hijack.toggle, "0")
        hijacks.install()
        assert EngineArgs(SMOL).create_engine_config()
        hijacks.declared().undo()


def test_under_a_tenth_of_the_parameters_are_any():
    nodes = [node for file in SOURCES for node in ast.walk(ast.parse(file.read_text()))]
    types = [ast.unparse(n.annotation) for n in nodes if isinstance(n, ast.arg) and n.annotation]
    assert types.count("Any") < len(types) / 10
