"""The registry, on a small package that each test writes."""

import asyncio
import functools
import importlib
import inspect
import multiprocessing
import sys
import uuid

import pytest
import wrapt

from hijacks.registry import Hijack, HijackError, Registry, SharedCut, State
from hijacks.registry.signatures import fits
from hw_plugin import Refusal

SOURCE = """
def double(x, factor=2): return x * factor

class Base:
    def inherited(self): return 1

class Thing(Base):
    def method(self, x): return x
    @staticmethod
    def static(x): return x
    @classmethod
    def klass(cls, x): return x
    async def later(self, x): return x
    @property
    def value(self): return 1
"""
SIGNATURES = {
    "double": "(x, factor=...)",
    "Thing.method": "(self, x)",
    "Thing.static": "(x)",
    "Thing.klass": "(cls, x)",
    "Thing.inherited": "(self)",
}


class Package:
    def __init__(self, folder):
        self.name = f"upstream_{uuid.uuid4().hex}"
        (folder / self.name).mkdir()
        user = "from .first import double as twice"
        for module, text in {
            "__init__": "",
            "first": SOURCE,
            "second": SOURCE,
            "user": user,
        }.items():
            (folder / self.name / f"{module}.py").write_text(text)

    def load(self, module="first"):
        return importlib.import_module(f"{self.name}.{module}")

    def wrap(self, hijack, target, signature=None, module="first"):
        path = f"{self.name}.{module}:{target}"
        hijack.wraps(path, signature=signature or SIGNATURES[target])(plus_100)
        return hijack


def plus_100(wrapped, instance, args, kwargs):
    return wrapped(*args, **kwargs) + 100


def declare(name="sample", **options):
    return Hijack(name, summary="Adds 100.", reason="A test.", retire_when="Never.", **options)


@pytest.fixture
def package(tmp_path, monkeypatch):
    made = Package(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("HW_PLUGIN_HIJACKS", raising=False)
    return made


@pytest.mark.parametrize("imported_first", [True, False])
def test_every_kind_of_target_in_either_order(package, imported_first):
    hijack = declare()
    for target in SIGNATURES:
        package.wrap(hijack, target)

    @hijack.wraps(f"{package.name}.first:Thing.later", signature="async (self, x)")
    async def later(wrapped, instance, args, kwargs):
        return await wrapped(*args, **kwargs) + 100

    @hijack.adds(f"{package.name}.first:Thing")
    def added(self):
        return self.method(5)

    if imported_first:
        package.load("user")
    hijack.install()
    hijack.install()
    assert (package.name in sys.modules) == imported_first
    assert hijack.state == (State.ACTIVE if imported_first else State.PENDING)
    module, user = package.load(), package.load("user")
    thing = module.Thing()
    assert hijack.state == State.ACTIVE
    assert [module.double(1), user.twice(1), thing.added()] == [102, 102, 105]
    assert {thing.method(1), thing.static(1), module.Thing.klass(1), thing.inherited()} == {101}
    assert module.Base().inherited() == 1
    assert inspect.iscoroutinefunction(thing.later)
    assert asyncio.run(thing.later(1)) == 101
    hijack.undo()
    assert [module.double(1), user.twice(1), thing.static(1), hijack.state] == [2, 2, 1, State.OFF]


def test_undo_restores_the_very_same_objects(package):
    module, hijack = package.load(), declare()
    before = dict(vars(module)), dict(vars(module.Thing))
    for target in SIGNATURES:
        package.wrap(hijack, target)
    hijack.adds(f"{package.name}.first:Thing", name="extra")(staticmethod(len))
    for _ in range(2):
        hijack.install()
        assert module.Thing.extra("ab") == 2
        hijack.undo()
        for old, new in zip(before, (vars(module), vars(module.Thing)), strict=True):
            assert old.keys() == new.keys()
            assert all(old[name] is new[name] for name in old)


def with_wrapt(owner):
    wrapt.wrap_function_wrapper(owner, "method", lambda f, _, args, kwargs: -f(*args, **kwargs))


def with_a_closure(owner):
    inner = owner.method
    owner.method = functools.wraps(inner)(lambda self, x: -inner(self, x))


@pytest.mark.parametrize("wrap_over", [with_wrapt, with_a_closure])
def test_undo_under_someone_elses_wrapper(package, wrap_over):
    thing = package.load().Thing
    original, hijack = vars(thing)["method"], package.wrap(declare(), "Thing.method")
    hijack.install()
    wrap_over(thing)
    theirs = vars(thing)["method"]
    assert (thing().method(1), hijack.state) == (-101, State.ACTIVE)
    hijack.undo()
    assert thing().method(1) == -1
    assert vars(thing)["method"] is theirs
    assert (theirs.__wrapped__ is original) == (wrap_over is with_wrapt)


def test_undo_before_the_import(package):
    hijack = package.wrap(declare(), "double")
    hijack.install()
    hijack.undo()
    assert package.load().double(1) == 2


def test_being_replaced_shows_and_is_not_undone(package):
    thing, hijack = package.load().Thing, package.wrap(declare(), "Thing.method")
    hijack.install()
    thing.method = lambda self, x: 7
    assert hijack.state == State.FAILED
    assert "replaced" in hijack.describe()["detail"]
    hijack.undo()
    assert thing().method(1) == 7


@pytest.mark.parametrize(
    ("target", "signature", "problem"),
    [
        ("Thing.gone", "(self)", "gone no longer exists"),
        ("Gone.method", "(self)", "Gone no longer exists"),
        ("Thing.method", "(self, y)", "its signature is (self, x), not (self, y)"),
        ("double", "(x, factor)", "its signature is (x, factor=...)"),
        ("Thing.later", "(self, x)", "its signature is async (self, x)"),
        ("Thing.value", "(self)", "it is now a property"),
        ("Thing.inherited", None, "it already has inherited"),
    ],
)
def test_drift_is_loud_and_takes_back_the_whole_hijack(package, target, signature, problem):
    hijack = package.wrap(declare(), "double")
    if signature:
        package.wrap(hijack, target, signature, module="second")
    else:
        hijack.adds(f"{package.name}.second:Thing", name="inherited")(len)
    hijack.install()
    assert package.load().double(1) == 102
    with pytest.raises(HijackError) as raised:
        package.load("second")
    for part in ("'sample'", f"second:{target}", "HW_PLUGIN_HIJACK_SAMPLE=0", problem):
        assert part in str(raised.value)
    assert (package.load().double(1), hijack.state) == (2, State.FAILED)
    with pytest.raises(HijackError):
        hijack.install()


def test_a_missing_module_fails_without_waiting_for_an_import(package):
    with pytest.raises(HijackError, match="there is no module"):
        package.wrap(declare(), "double", module="renamed").install()


def test_a_missing_optional_package_is_harmless():
    hijack = declare(requires=["no_such_package"])
    hijack.wraps("no_such_package.module:function", signature="()")(plus_100)
    hijack.install()
    assert hijack.state == State.UNAVAILABLE


@pytest.mark.parametrize(
    ("default", "own", "applied"),
    [("", "", True), ("OFF", "", False), ("no", "Yes", True), ("true", "0", False)],
)
def test_switches(package, monkeypatch, default, own, applied):
    monkeypatch.setenv("HW_PLUGIN_HIJACKS", default)
    monkeypatch.setenv("HW_PLUGIN_HIJACK_SAMPLE", own)
    Registry([package.wrap(declare(), "double")]).install()
    assert package.load().double(1) == (102 if applied else 2)


def test_a_misspelt_switch_names_the_nearest(monkeypatch):
    monkeypatch.setenv("HW_PLUGIN_HIJACK_RANK_ROUTEING", "0")
    with pytest.raises(Refusal, match=r"Did you mean HW_PLUGIN_HIJACK_RANK_ROUTING\?"):
        Registry([declare("sample"), declare("rank_routing")]).install()


def test_a_pending_hijack_applies_in_a_forked_child(package):
    package.wrap(declare(), "double").install()
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: sys.exit(package.load().double(1)))
    child.start()
    child.join()
    assert child.exitcode == 102


def test_another_plugins_hijacks_have_their_own_switches(package, monkeypatch):
    monkeypatch.setenv("HW_PLUGIN_HIJACKS", "0")
    monkeypatch.setenv("HW_PLUGIN_HIJACK_BLOCK_TABLES", "0")
    hijack = package.wrap(declare(prefix="THEIRS"), "double")
    Registry([hijack]).install()
    assert (hijack.toggle, package.load().double(1)) == ("THEIRS_HIJACK_SAMPLE", 102)


@pytest.mark.parametrize("target", ["double", "Thing.method", "Thing.static", "Thing.klass"])
def test_a_wrapper_gets_and_changes_arguments_by_name(package, target):
    hijack = Hijack("sample", summary="", reason="", retire_when="")

    @hijack.around(f"{package.name}.first:{target}", signature=SIGNATURES[target])
    def plus_one(proceed, *, x):
        return proceed(), proceed(x=x + 1)

    hijack.install()
    module, name = package.load(), target.removeprefix("Thing.")
    function, factor = (
        (module.double, 2) if name == "double" else (getattr(module.Thing(), name), 1)
    )
    assert function(3) == function(x=3) == (3 * factor, 4 * factor)
    with pytest.raises(TypeError, match="'x'"):
        function()


def test_a_wrapper_is_given_defaults_and_the_instance(package):
    hijack, first = Hijack("sample", summary="", reason="", retire_when=""), package.load()
    hijack.around(f"{package.name}.first:double", signature=SIGNATURES["double"])(
        lambda _, *, factor: factor
    )
    hijack.around(f"{package.name}.first:Thing.method", signature="(self, x)")(
        lambda _, thing, *, x: (thing, x)
    )
    hijack.install()
    thing = first.Thing()
    assert (first.double(1), first.double(1, 5)) == (2, 5)
    assert thing.method(1) == first.Thing.method(thing, 1) == (thing, 1)


@pytest.mark.parametrize(
    ("function", "by_position", "by_name"),
    [
        (lambda x, y=1, z=2: 0, True, True),
        (lambda x, y=1, *, z=2: 0, True, True),
        (lambda x, z=2, y=1: 0, False, True),
        (lambda x, z, y=1: 0, False, False),
        (lambda x, y=1, *, z: 0, False, False),
        (lambda x, renamed=1: 0, False, False),
    ],
)
def test_a_new_optional_parameter_is_not_drift(function, by_position, by_name):
    assert fits(function, "(x, y=...)", by_position=True, exact=False) == by_position
    assert fits(function, "(x, y=...)", by_position=False, exact=False) == by_name
    assert not fits(function, "(x, y=...)", by_position=False, exact=True)


@pytest.mark.parametrize("imported_first", [True, False])
@pytest.mark.parametrize("step", [1, -1])
def test_a_declared_order_holds_whichever_is_installed_first(package, step, imported_first):
    inner, outer, path = declare("inner"), declare("outer"), f"{package.name}.first:double"
    inner.around(path, signature="(x, factor=...)")(lambda proceed: [proceed(), "inner"])
    outer.around(path, signature="(x, factor=...)", outside="inner")(
        lambda proceed: [proceed(), "outer"]
    )
    if imported_first:
        package.load("user")
    Registry([inner, outer][::step]).install()
    user = package.load("user")
    assert user.twice(1) == [[2, "inner"], "outer"]
    inner.undo()
    assert user.twice(1) == [2, "outer"]
    inner.install()
    assert user.twice(1) == package.load().double(1) == [[2, "inner"], "outer"]


def test_a_shared_cut_is_one_wrapper_that_stays_until_its_last_member_goes(package):
    @SharedCut.around(f"{package.name}.first:double", signature="(x, factor=...)")
    def cut(proceed):
        return proceed(), sorted(cut.members)

    module, both = package.load(), [declare("a"), declare("b")]
    original = module.double
    for hijack in both:
        hijack.joins(cut)
        hijack.install()
    assert module.double(1) == (2, ["a", "b"])
    both[0].undo()
    assert (module.double(1), both[1].state) == ((2, ["b"]), State.ACTIVE)
    both[1].undo()
    assert module.double is original
