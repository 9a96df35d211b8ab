"""Every declared feature is listed, and its parts are what the engine takes them for."""

import importlib
import pkgutil

import pytest

from hw_plugin import catalog, features
from hw_plugin.config.features import Feature
from hw_plugin.hooks.policy import Policy
from hw_plugin.hooks.worker import WorkerHooks


def test_every_declaration_is_listed_once():
    packages = [each.name for each in pkgutil.iter_modules(features.__path__) if each.ispkg]
    modules = [importlib.import_module(f"{features.__name__}.{name}") for name in packages]
    declared = {x.name for each in modules for x in vars(each).values() if isinstance(x, Feature)}
    listed = [feature.name for feature in catalog.FEATURES]
    assert "speculative decoding" in declared
    assert declared <= {*listed}
    assert len(listed) == len({*listed})


@pytest.mark.parametrize(("field", "base"), [("policies", Policy), ("worker", WorkerHooks)])
def test_each_part_has_its_base_class(field, base):
    paths = [path for feature in catalog.FEATURES for path in getattr(feature, field)]
    assert paths
    assert all(issubclass(pkgutil.resolve_name(path), base) for path in paths)


def test_a_part_that_does_not_import_is_drift():
    feature = Feature("sample", worker=["hw_plugin.features.absent:Hooks"])
    assert "does not import" in feature.drift()[0]
    assert not feature.drift(imports_parts=False)


def test_a_wrapper_of_no_stage_is_refused():
    with pytest.raises(TypeError, match="around_sampling names no stage"):
        type("Misspelt", (WorkerHooks,), {"around_sampling": print})
