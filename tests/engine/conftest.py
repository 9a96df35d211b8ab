import importlib

import pytest


@pytest.fixture(autouse=True, scope="session")
def _shared_imports():
    importlib.import_module("tests.engine.imports")
