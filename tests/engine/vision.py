"""Helpers for tests that send images."""

import functools
import itertools
import json
import random

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from hw_plugin_tools.bench.pictures import image_part
from tests.engine.http import metric, post
from tests.engine.parity import LIMITS

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile an image, and three for a wide one. The model's default is up to 17.
WHOLE = {"do_image_splitting": False}
TILED = {"do_image_splitting": True, "size": {"longest_edge": 1024}}
OPTIONS = (
    "--mm-processor-kwargs",
    json.dumps(WHOLE),
    "--max-model-len",
    "2048",
    "--trust-request-mm-kwargs",
)
ENV = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
ENTRY_BYTES = 64 * 576 * 2
_seeds = itertools.count()


def new_image():
    """One that no cache has seen."""
    rng = random.Random(next(_seeds))
    image = Image.new("RGB", (256, 256), tuple(rng.randbytes(3)))
    for _ in range(3):
        x, y = rng.randrange(160), rng.randrange(160)
        ImageDraw.Draw(image).ellipse((x, y, x + 96, y + 96), tuple(rng.randbytes(3)))
    return image


def store(role, path, **more):
    config = {"ec_connector": "HwStoreConnector", "ec_role": role}
    return config | {"ec_connector_extra_config": {"path": str(path), **more}}


def ask(url, *images, uuid=None, **more):
    parts = [image_part(image.tobytes(), image.width) for image in images]
    parts = [part | {"uuid": uuid} if uuid else part for part in parts]
    message = {"role": "user", "content": [*parts, {"type": "text", "text": "Describe this."}]}
    fixed = {"max_tokens": 16, "temperature": 0, "logprobs": True, "return_token_ids": True}
    return post(url, "/v1/chat/completions", timeout=300, messages=[message], **fixed | more)


def answer(reply):
    """Each token, with its log-probability."""
    assert reply.ok, reply.text
    (choice,) = reply.json()["choices"]
    scores = [token["logprob"] for token in choice["logprobs"]["content"]]
    assert scores
    return list(zip(choice["token_ids"], scores, strict=True))


def count(url, event):
    return metric(url, "vllm:ec_store_items_total", event=event)


@functools.cache
def _reference():
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    return AutoProcessor.from_pretrained(MODEL), model.eval()


@torch.no_grad()
def differences(reply, images, options=WHOLE):
    """From transformers in float32, on the same tokens."""
    processor, model = _reference()
    tokens, scores = zip(*answer(reply), strict=True)
    pixels = processor.image_processor([list(images)], return_tensors="pt", **options)
    ids = torch.tensor([[*reply.json()["prompt_token_ids"], *tokens[:-1]]])
    logits = model(input_ids=ids, **pixels).logits[0, -len(tokens) :]
    return (logits.log_softmax(-1)[range(len(tokens)), tokens] - torch.tensor(scores)).abs()


def assert_parity(*found):
    found = torch.cat(found)
    print(f"parity over {len(found)} tokens: mean {found.mean():.4f}, worst {found.max():.4f}")
    assert found.mean() <= LIMITS[torch.bfloat16][0]
    assert found.max() <= LIMITS[torch.bfloat16][1]
