import shutil

import pytest
from vllm import EngineArgs

from hw_plugin.connectors import weights_identity
from tests.engine import tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), "llama")


def config_of(folder, **options):
    return EngineArgs(str(folder), **tiny.OPTIONS | options).create_engine_config()


def test_flags_that_change_the_weights_change_both_connectors_keys(folder):
    flags = [{}, {"quantization": "hw_int8"}, {"quantization": "hw_int4"}, {"revision": "v2"}]
    configs = [config_of(folder, **options) for options in (*flags, {"dtype": "auto"})]
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

    nixl_hash = base_worker.compute_nixl_compatibility_hash
    assert len({nixl_hash(config, "CUSTOM") for config in configs}) == len(configs)
    assert len({weights_identity.digest(config) for config in configs}) == len(configs)
    # So that a server of an earlier release can still be its peer.
    assert nixl_hash(configs[0], "CUSTOM") == nixl_hash.__wrapped__(configs[0], "CUSTOM")


def test_a_folder_goes_by_its_contents(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    digest = weights_identity.digest(config_of(folder))
    assert weights_identity.digest(config_of(copy)) == digest
    tiny.save(copy, "llama", initializer_range=0.2)
    shutil.copy(folder / "config.json", copy)
    assert weights_identity.digest(config_of(copy)) != digest
