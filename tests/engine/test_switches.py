"""A switch takes away its own feature and no other, and the order of installing changes nothing."""

import contextlib
import random

import pytest
from fastapi import FastAPI
from vllm import EngineArgs
from vllm.entrypoints.serve.middleware import register

import hijacks
from hijacks.registry import Registry
from hw_plugin.api import access
from hw_plugin.api.middleware import MIDDLEWARE
from hw_plugin.features.multi_step import policy
from tests.engine import test_defaults, test_multi_step, tiny
from tests.engine.parity import bits, on_runner, random_prompts, scored

NAMES = [hijack.name for hijack in hijacks.declared()]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama")


@contextlib.contextmanager
def without(name):
    hijacks.install()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(hijacks.declared()[name].toggle, "off")
        hijacks.declared()[name].undo()
        try:
            yield
        finally:
            patch.undo()
            hijacks.install()


def observe(model):
    """An engine's answer, and whether the feature of each hijack in it is at work."""
    banned = scored(3, allowed_token_ids=[2], min_tokens=3, stop_token_ids=[2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "STEP_SECONDS", test_multi_step.LONG_ENOUGH)
        with tiny.start(model) as llm:
            core = llm.llm_engine.engine_core

            def answers(name, *arguments):
                return hasattr(core, name) and bool(getattr(core, name)(*arguments))

            def has_utility(name):
                with contextlib.suppress(Exception):
                    return bool(core.call_utility(name))
                return False

            answer = bits(llm.generate(random_prompts([70]), scored(9))[0])
            llm.collective_rpc("reload_weights")
            (again,) = llm.generate(random_prompts([70]), scored(9))
            assert bits(again) == answer
            (failed,) = llm.generate(random_prompts([5]), banned)
            return answer, {
                "weight_reload": again.num_cached_tokens == 0,
                "failed_requests": failed.outputs[0].finish_reason == "error",
                "multi_step": max(test_multi_step.tokens_by_step(llm, scored(20))) > 1,
                "block_tables": on_runner(llm, lambda r: hasattr(r.block_tables, "prepare")),
                "engine_utilities": answers("get_latency"),
                "scheduler_profile": answers("start_scheduler_profile"),
                "engine_metrics": has_utility("gauges"),
                "live_patches": has_utility("hijack_states"),
            }


@pytest.fixture(scope="module")
def expected(llama):
    hijacks.install()
    answer, works = observe(llama)
    assert all(works.values())
    return answer


@pytest.mark.parametrize(
    "name",
    [n if n == "engine_utilities" else pytest.param(n, marks=pytest.mark.full) for n in NAMES],
)
def test_an_engine_without_one_hijack_has_the_others_features(llama, expected, name):
    with without(name):
        answer, works = observe(llama)
    assert answer == expected
    assert works == {feature: feature != name for feature in works}


def test_an_engine_whose_hijacks_were_installed_in_a_shuffled_order(llama, expected):
    hijacks.declared().undo()
    Registry(random.Random(0).sample([*hijacks.declared()], len(NAMES))).install()
    answer, works = observe(llama)
    assert answer == expected
    assert all(works.values())


@pytest.mark.parametrize("name", NAMES)
def test_the_other_middleware_stays_in_order(name):
    with without(name):
        register.init_entrypoints_middleware(test_defaults.parsed(), app := FastAPI(), ())
    found = [each.cls for each in app.user_middleware if each.cls.__module__.startswith("hw_")]
    ordered = ("foreign_origins", access.Guard), *MIDDLEWARE
    assert found == [middleware for hijack, middleware in ordered if hijack != name]


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("logits_processors", "custom logits processors"),
        ("prompt_embeds", "prompt embeddings"),
        ("two_batch_overlap", "microbatching"),
    ],
)
def test_the_other_features_are_still_let_through(llama, name, refused):
    config = EngineArgs(str(llama), **tiny.OPTIONS).create_engine_config()
    config.parallel_config.enable_dbo = config.model_config.enable_prompt_embeds = True
    config.model_config.logits_processors = ["any"]
    with without(name):
        assert config._get_standalone_cpu_model_runner_unsupported_features() == [refused]
