"""The two encoder hijacks, in engines whose runner a test can reach."""

import contextlib

import pytest
import torch
from vllm.config import ECTransferConfig
from vllm.v1.engine.exceptions import EngineDeadError

from hw_plugin import Refusal
from hw_plugin.features.slicing.policy import CHUNK
from tests.engine import vision
from tests.engine.parity import bits, engine, on_runner, scored
from tests.engine.vision import new_image

pytestmark = pytest.mark.plain_steps


def start(connector=None, **options):
    options |= {"ec_transfer_config": ECTransferConfig(**connector)} if connector else {}
    return engine(vision.MODEL, mm_processor_kwargs=vision.WHOLE, max_model_len=1024, **options)


def prompt(*images, question="Describe this."):
    text = f"<|im_start|>User:{'<image>' * len(images)}{question}<end_of_utterance>\nAssistant:"
    return {"prompt": text} | ({"multi_modal_data": {"image": list(images)}} if images else {})


def run(llm, *prompts, tokens=8):
    return [output.outputs[0] for output in llm.generate(prompts, scored(tokens), use_tqdm=False)]


def scores(llm, *images):
    (output,) = run(llm, prompt(*images))
    return [
        (token, row[token].logprob)
        for token, row in zip(output.token_ids, output.logprobs, strict=True)
    ]


def forget(llm):
    llm.reset_prefix_cache()
    llm.llm_engine.reset_encoder_cache()


def encoding_steps(llm):
    client = llm.llm_engine.engine_core
    steps = sum(seconds > 0 for seconds in client.get_latency()["encoder_s"])
    client.init_metric(False, 1)
    return steps


@contextlib.contextmanager
def replaced(llm, owner, name, make):
    """Puts a fault into the worker: `make` is given the method, and returns its stand-in."""

    def put(runner):
        runner.saved = getattr(owner(runner), name)
        setattr(owner(runner), name, make(runner.saved))

    on_runner(llm, put)
    yield
    on_runner(llm, lambda runner: setattr(owner(runner), name, runner.saved))


def deleted_before_the_load(llm):
    def make(read):
        return lambda key: (read.__self__.path(key).unlink(), read(key))[1]

    return replaced(llm, lambda runner: runner.ec_connector.ec_connector.store, "read", make)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "HW_PLUGIN_PREFILL_SECONDS", "off"
        )  # It would shorten a slow machine's chunks.
        with start(vision.store("ec_both", folder)) as llm:
            yield llm, folder


def test_ec_both_saves_only_what_it_encodes(both):
    (llm, folder), images = both, [new_image(), new_image()]
    first = scores(llm, images[0])
    (entry,) = folder.iterdir()
    written, _ = entry.stat().st_ino, encoding_steps(llm)
    forget(llm)
    assert (scores(llm, images[0]), encoding_steps(llm)) == (first, 0)
    forget(llm)
    scores(llm, *images)
    assert (len([*folder.iterdir()]), entry.stat().st_ino) == (2, written)


def test_an_images_tokens_are_prefilled_in_chunks_beside_a_stream(both):
    llm, text = both[0], "A long question. " * 80
    pictured = prompt(new_image())
    pictured["prompt"] += text
    (alone,) = llm.generate([pictured], scored(2), use_tqdm=False)
    assert len(alone.prompt_token_ids) > 2 * CHUNK
    forget(llm)
    encoding_steps(llm)
    llm.llm_engine.add_request("stream", "Count: 1, 2,", scored(200))
    llm.llm_engine.step()
    llm.llm_engine.add_request("pictured", pictured, scored(2))
    finished = {}
    while llm.llm_engine.has_unfinished_requests():
        finished |= {output.request_id: output for output in llm.llm_engine.step()}
    assert max(llm.llm_engine.engine_core.get_latency()["tokens"]) == CHUNK + 1
    assert bits(finished["pictured"]) == bits(alone)


def test_an_entry_deleted_between_lookup_and_load_is_encoded_locally(both):
    llm, image = both[0], new_image()
    expected, _ = scores(llm, image), encoding_steps(llm)
    forget(llm)
    with deleted_before_the_load(llm):
        assert (scores(llm, image), encoding_steps(llm)) == (expected, 1)


def test_an_item_that_cannot_be_had_fails_its_requests_and_poisons_nothing(both):
    llm, image = both[0], new_image()
    expected, (text,) = scores(llm, image), run(llm, prompt(), tokens=1)
    forget(llm)
    broken = replaced(llm, lambda runner: runner.model, "embed_multimodal", lambda _: None)
    with broken:
        for entry in both[1].iterdir():
            entry.write_bytes(b"")
        # One token, which must not be returned. The last two share the first's prefix.
        asked = prompt(image), prompt(), prompt(image), prompt(image, question="Why? " * 30)
        outputs = run(llm, *asked, tokens=1)
    assert [output.finish_reason for output in outputs] == ["error", "length", "error", "error"]
    assert [list(output.token_ids) for output in outputs] == [[], list(text.token_ids), [], []]
    assert scores(llm, image) == expected


def test_the_metadata_is_cleared_when_a_step_raises(both):
    def raising_step(runner):
        from vllm.v1.core.sched.output import SchedulerOutput

        from hw_plugin.features.encoder.store_connector import Loads

        step, connector = SchedulerOutput.make_empty(), runner.ec_connector
        with connector.maybe_get_output(step) as nothing:
            pass
        step.ec_connector_metadata = Loads([])
        with contextlib.suppress(KeyError), connector.maybe_get_output(step):
            bound = connector.ec_connector._connector_metadata is not None
            raise KeyError
        return nothing, bound, connector.ec_connector._connector_metadata

    assert [*on_runner(both[0], raising_step)] == [None, True, None]


def test_an_encoder_holds_no_language_model_and_stores_more_than_a_steps_budget(tmp_path):
    with start(
        vision.store("ec_producer", tmp_path), max_num_batched_tokens=80, max_num_seqs=2
    ) as llm:
        client = llm.llm_engine.engine_core
        memory = client.get_memory_usage()
        # The tower and its projection have 93.5 million parameters, of the model's 256.
        assert memory["weights_bytes"] == pytest.approx(2 * 93.5e6, rel=0.02)
        assert memory["kv_cache_bytes"] == 0
        images = [new_image() for _ in range(3)]
        for steps in (3, 0):
            (output,) = run(llm, prompt(*images))
            assert (output.finish_reason, len(output.token_ids)) == ("stop", 0)
            assert (encoding_steps(llm), len([*tmp_path.iterdir()])) == (steps, 3)

        def profile(runner):
            runner.profile_run()
            return len(runner.encoder_cache), len(runner._dummy_run(64)[0]), runner.graphs

        assert [*on_runner(llm, profile)] == [0, 0, None]
        client.recapture_model(False, 1, 1)


@pytest.mark.full
def test_mm_encoder_only_needs_no_connector():
    with start(mm_encoder_only=True) as llm:
        assert run(llm, prompt(new_image()))[0].finish_reason == "stop"
        assert encoding_steps(llm) == 1


@pytest.mark.full
def test_vllms_example_connector(tmp_path, both):
    def example(role):
        extra = {"ec_connector_extra_config": {"shared_storage_path": str(tmp_path)}}
        return start({"ec_connector": "ECExampleConnector", "ec_role": role} | extra)

    from safetensors.torch import save_file

    image = new_image()
    expected = scores(both[0], image)
    with example("ec_producer") as encoder, example("ec_consumer") as consumer:
        run(encoder, prompt(image))
        assert (scores(consumer, image), encoding_steps(consumer)) == (expected, 0)
        (entry,) = tmp_path.glob("*/*.safetensors")
        for damage in (
            lambda: entry.write_bytes(entry.read_bytes()[:999]),
            lambda: save_file({"ec_cache": torch.zeros(3, 576).bfloat16()}, entry),
            lambda: save_file({"ec_cache": torch.zeros(64, 5).bfloat16()}, entry),
        ):
            forget(consumer)
            damage()
            assert (scores(consumer, image), encoding_steps(consumer)) == (expected, 1)


@pytest.mark.full
def test_without_the_hijack_a_lost_entry_kills_the_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("HW_PLUGIN_HIJACK_EC_CONNECTOR", "0")
    monkeypatch.setenv("HW_PLUGIN_HIJACK_FAILED_REQUESTS", "0")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    with start(vision.store("ec_both", tmp_path)) as llm:
        image = new_image()
        scores(llm, image)
        forget(llm)
        next(tmp_path.iterdir()).write_bytes(b"")
        with pytest.raises(EngineDeadError):
            scores(llm, image)


def test_what_an_encoder_cannot_do_is_refused(tmp_path, monkeypatch):
    def refused(message, *connector, **options):
        with pytest.raises((Refusal, ValueError), match=message), start(*connector, **options):
            pass

    refused("needs `path`", vision.store("ec_producer", ""))
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_producer"}
    refused("encoder-only instance with --kv", mm_encoder_only=True, kv_transfer_config=transfer)
    monkeypatch.setenv("HW_PLUGIN_HIJACK_ENCODER_ONLY", "off")
    refused("HW_PLUGIN_HIJACK_ENCODER_ONLY=1", vision.store("ec_producer", tmp_path))
