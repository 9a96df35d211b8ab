"""Encoder, language model and proxy, started by the commands in the manual, beside one instance."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from hw_plugin_tools.bench.server import running
from tests.engine import vision
from tests.engine.http import RANK
from tests.engine.servers import launch
from tests.engine.vision import ENTRY_BYTES, MODEL, TILED, answer, ask, count, new_image

PAGE = (Path(__file__).parents[2] / "docs/encoder.md").read_text()
COMMANDS = re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL)
ENCODER, LANGUAGE, PROXY = URLS = [f"http://127.0.0.1:{port}" for port in (8210, 8220, 8200)]
MAX_BYTES = int(7.5 * ENTRY_BYTES)

full = pytest.mark.full


class Deployment:
    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.alone = stack.enter_context(launch(MODEL, *vision.OPTIONS, env=vision.ENV))
        self.servers = [self.start(index) for index in range(3)]
        for server in (self.alone, *self.servers):
            server.wait_until_healthy()

    def start(self, index):
        command = COMMANDS[index].replace("~/encoder-store", str(self.folder))
        words = shlex.split(command.replace('"10 GiB"', str(MAX_BYTES)).replace("\\\n", ""))
        words[0] = str(Path(sys.executable).with_name(words[0]))
        options = [vision.OPTIONS, vision.OPTIONS, ()][index]
        return self.stack.enter_context(running([*words, *options], URLS[index], vision.ENV))

    def entries(self):
        return set(self.folder.glob("*.safetensors"))

    def stored(self, image):
        """Has the encoder publish it, and returns its file."""
        before = self.entries()
        assert ask(ENCODER, image, logprobs=False).ok
        (entry,) = self.entries() - before
        return entry

    def check(self, url, *images, **options):
        assert answer(ask(url, *images, **options)) == answer(
            ask(self.alone.url, *images, **options)
        )


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        deployment = Deployment(stack, tmp_path_factory.mktemp("encoder") / "store")
        yield deployment
        for server in deployment.servers:
            print(server.log.read_text()[-3000:])


@pytest.fixture
def split(started):
    yield started
    assert all(requests.get(f"{url}/health").ok for url in URLS)


def test_the_split_answers_as_one_instance_which_has_parity(split):
    image, differences = new_image(), []
    for images, options in (
        ([image], vision.WHOLE),
        ([image], TILED),
        ([new_image(), image, new_image()], vision.WHOLE),
    ):
        extra = {"mm_processor_kwargs": TILED} if options is TILED else {}
        reply = ask(split.alone.url, *images, **extra)
        assert answer(ask(PROXY, *images, **extra)) == answer(reply)
        differences.append(vision.differences(reply, images, options))
    vision.assert_parity(*differences)
    assert (count(LANGUAGE, "encoded"), count(LANGUAGE, "loaded")) == (0, 4)
    assert count(ENCODER, "encoded") == 4
    assert "Slow path: The multimodal" not in split.alone.log.read_text()


@full
def test_streams_errors_and_the_rank_pass_through(split):
    image, encoded = new_image(), count(LANGUAGE, "encoded")
    reply = ask(PROXY, image, stream=True, rank=0)
    assert (reply.headers[RANK], reply.text.endswith("data: [DONE]\n\n")) == ("0", True)
    assert count(LANGUAGE, "encoded") == encoded
    for bad in ({"rank": 7}, {"model": "other"}, {"mm_processor_kwargs": {"size": "x"}}):
        through, direct = (ask(url, image, **bad) for url in (PROXY, LANGUAGE))
        assert (through.status_code, through.json()) == (direct.status_code, direct.json())
        assert not through.ok


@full
def test_an_encoder_finishes_text_too(split):
    assert ask(ENCODER, logprobs=False).json()["usage"]["completion_tokens"] == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    ],
    ids=["truncated", "flipped"],
)
def test_a_damaged_entry_is_encoded_locally_and_then_published_again(split, damage):
    image, before = new_image(), [count(LANGUAGE, event) for event in ("damaged", "encoded")]
    entry, encoded = split.stored(image), count(ENCODER, "encoded")
    whole = entry.stat().st_size
    entry.write_bytes(damage(entry.read_bytes()))
    split.check(LANGUAGE, image)
    assert [count(LANGUAGE, event) - 1 for event in ("damaged", "encoded")] == before
    assert split.stored(image).stat().st_size == whole
    assert count(ENCODER, "encoded") == encoded


def test_a_clients_id_is_no_path(split):
    before = count(LANGUAGE, "loaded")
    split.check(PROXY, new_image(), uuid="../../escaped")
    assert count(LANGUAGE, "loaded") == before + 1
    assert [*split.folder.parent.iterdir()] == [split.folder]
    assert set(split.folder.iterdir()) == split.entries()


@full
def test_a_full_disk(split):
    mount = ["mount", "-t", "tmpfs", "-o", "size=8k", "tmpfs", split.folder]
    if subprocess.run(mount).returncode:
        pytest.skip("mounting a small file system needs root")
    image = new_image()
    try:
        reply = ask(ENCODER, image, logprobs=False)
        assert (reply.status_code, "No space left" in reply.text) == (500, True)
        split.check(PROXY, image)
        assert count(ENCODER, "save_failed") == 2
        assert not [*split.folder.iterdir()]
    finally:
        subprocess.run(["umount", split.folder], check=True)
    assert split.stored(image).exists()


@full
def test_ten_times_the_limit(split):
    images = [new_image() for _ in range(10 * MAX_BYTES // ENTRY_BYTES)]
    with ThreadPoolExecutor(12) as pool:  # More at once than the store holds.
        replies = list(pool.map(lambda image: ask(PROXY, image), images))
    assert all(map(answer, replies))
    vision.assert_parity(*(vision.differences(replies[n], [images[n]]) for n in range(0, 75, 8)))
    assert sum(entry.stat().st_size for entry in split.entries()) <= MAX_BYTES
    assert count(ENCODER, "evicted") >= len(images) - 7


@full
def test_two_encoders_race_on_one_key(split):
    config = json.dumps(vision.store("ec_producer", split.folder, max_bytes=MAX_BYTES))
    with launch(MODEL, *vision.OPTIONS, "--ec-transfer-config", config, env=vision.ENV) as rival:
        rival.wait_until_healthy()
        images, encoded = [new_image() for _ in range(3)], count(LANGUAGE, "encoded")
        for image in images:
            with ThreadPoolExecutor(2) as pool:
                asked = [pool.submit(ask, u, image, logprobs=False) for u in (ENCODER, rival.url)]
            assert all(reply.result().ok for reply in asked)
            split.check(LANGUAGE, image)
        assert count(rival.url, "saved") > 0
        assert count(LANGUAGE, "encoded") == encoded


@full
def test_an_encoder_is_killed_and_restarted(split):
    image = new_image()
    entry = split.stored(image)
    for process in split.servers[0].processes():
        process.kill()
    # What it would have left, had it been writing. test_store kills a writer at that moment.
    leftover = entry.with_suffix(f".{'0' * 32}.partial")
    leftover.write_bytes(entry.read_bytes()[:99])
    split.check(PROXY, new_image())
    split.servers[0] = split.start(0)
    split.servers[0].wait_until_healthy()
    assert not leftover.exists()
    encoded = count(LANGUAGE, "encoded")
    assert ask(ENCODER, image, logprobs=False).ok
    assert count(ENCODER, "encoded") == 0
    # Its scheduler now takes the item for cached, though its worker has never held it.
    entry.unlink()
    assert split.stored(image) == entry
    split.check(PROXY, image)
    assert count(LANGUAGE, "encoded") == encoded
