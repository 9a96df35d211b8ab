import contextlib
import json
import sys
from pathlib import Path

import pytest
from vllm.utils.network_utils import get_open_port

from hw_plugin_tools.bench.server import running
from tests.engine import vision
from tests.engine.http import metric
from tests.engine.servers import launch, proxy


@pytest.mark.full
def test_encoder_then_prefill_then_decode(tmp_path):
    with contextlib.ExitStack() as stack:

        def serve(ec_role, kv_role=None):
            options = ["--ec-transfer-config", json.dumps(vision.store(ec_role, tmp_path))]
            if kv_role:
                transfer = {"kv_connector": "NixlConnector", "kv_role": kv_role}
                options += ["--kv-transfer-config", json.dumps(transfer)]
            env = vision.ENV | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(get_open_port())}
            return stack.enter_context(launch(vision.MODEL, *vision.OPTIONS, *options, env=env))

        encoder = serve("ec_producer")
        prefiller, decoder = (serve("ec_consumer", role) for role in ("kv_producer", "kv_consumer"))
        port = get_open_port()
        command = f"""{Path(sys.executable).with_name("vllm-router")} --vllm-pd-disaggregation
            --host 127.0.0.1 --port {port} --prefill {prefiller.url} --decode {decoder.url}
            --worker-startup-check-interval 1"""
        router = stack.enter_context(running(command.split(), f"http://127.0.0.1:{port}"))
        front = stack.enter_context(proxy([encoder.url], [router.url]))
        for server in (encoder, prefiller, decoder, router, front):
            server.wait_until_healthy()
        differences, prompt_tokens = [], 0
        for number, options in ((1, vision.WHOLE), (2, vision.WHOLE), (1, vision.TILED)):
            images = [vision.new_image() for _ in range(number)]
            reply = vision.ask(front.url, *images, model=vision.MODEL, mm_processor_kwargs=options)
            differences.append(vision.differences(reply, images, options))
            prompt_tokens += reply.json()["usage"]["prompt_tokens"]
        vision.assert_parity(*differences)
        encoded = [vision.count(server.url, "encoded") for server in (encoder, prefiller, decoder)]
        assert encoded == [4, 0, 0]
        assert metric(decoder.url, "vllm:external_prefix_cache_hits_total") >= prompt_tokens - 3
