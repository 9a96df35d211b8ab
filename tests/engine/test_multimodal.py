import pytest
from PIL import Image

from tests import support
from tests.engine.parity import engine, graph_breaks, graph_steps, scored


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
