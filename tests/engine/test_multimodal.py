import pytest
import torch
from PIL import Image

from tests import support
from tests.engine import vision
from tests.engine.parity import engine, graph_breaks, graph_steps, on_runner, scored, tower_calls

pytestmark = pytest.mark.plain_steps


@pytest.mark.full
def test_a_vision_model_sees_its_image_and_the_encoder_is_timed():
    prompt = "<|im_start|>User:<image>What color is this?<end_of_utterance>\nAssistant:"
    options = {"mm_processor_kwargs": {"do_image_splitting": False}, "max_model_len": 2048}
    with engine("HuggingFaceTB/SmolVLM-256M-Instruct", **options) as llm:
        for colour in ("red", "blue"):
            image = {"image": Image.new("RGB", (512, 512), colour)}
            (output,) = llm.generate({"prompt": prompt, "multi_modal_data": image}, scored(10))
            assert colour in output.outputs[0].text.lower()
        client = llm.llm_engine.engine_core
        # The text before an image is a step of its own.
        assert [seconds > 0 for seconds in client.get_latency()["encoder_s"]] == (
            [False, True] + [False] * 9
        ) * 2
        assert client.get_hfu_info(1, 8, 2)["decode"]["flops"] == pytest.approx(2 * 135e6, rel=0.01)
        assert graph_steps(llm)["replayed"] == 22
        assert graph_breaks(llm) == []
    support.matched(llm.llm_engine.vllm_config)


def embedded(runner):
    """Keeps what the tower and its projection give the language model."""
    runner.embedded = found = []
    runner.model.model.connector.register_forward_hook(lambda _, args, out: found.append(out))


@pytest.mark.full
def test_a_tower_is_replayed_with_its_eager_bits_and_is_faithful_under_either_quantization():
    prompt, image, found = "<image>", {"image": vision.new_image()}, {}
    for method in (None, "hw_int8", "hw_int4"):
        options = {"mm_processor_kwargs": vision.WHOLE, "enable_prefix_caching": False}
        with engine(vision.MODEL, quantization=method, max_model_len=2048, **options) as llm:
            on_runner(llm, embedded)
            for _ in range(2):
                llm.generate({"prompt": prompt, "multi_modal_data": image}, scored(1))
                llm.llm_engine.reset_encoder_cache()
            assert tower_calls(llm) == {"eager": 12, "replayed": 12}
            eager, replayed = on_runner(llm, lambda runner: [x.tolist() for x in runner.embedded])
        assert eager == replayed
        found[method] = torch.tensor(eager)
    for method in ("hw_int8", "hw_int4"):
        assert 0.998 < torch.cosine_similarity(found[method], found[None], -1).mean() < 1
