import hashlib
import json
import multiprocessing
import os
import random
import signal
import struct

import pytest
import torch

from hw_plugin import Refusal
from hw_plugin.features.encoder import entry, options
from hw_plugin.features.encoder.store import Store

KEY = "ab" * 32
fork = multiprocessing.get_context("fork")


def key(number):
    return entry.key_of({}, str(number))


def used(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_round_trip_is_exact(tmp_path, dtype):
    store, tensor = Store(tmp_path, 1 << 20), torch.randn(9, 7).to(dtype).T
    store.write(KEY, tensor)
    assert store.read(KEY).dtype == dtype
    assert torch.equal(store.read(KEY), tensor)
    assert [file.name for file in tmp_path.iterdir()] == [f"{KEY}.safetensors"]


def version_1(version="1"):
    """Built from the manual, with none of our code."""
    name = hashlib.sha256(b'[{"dtype":"float32","model":"m"},"uuid:\\u00e9"]').hexdigest()
    values = struct.pack("<2f", 1.5, -2)
    digest = hashlib.sha256(f'["{name}","float32",[1,2]]'.encode() + values).hexdigest()
    about = {"format": "vllm-hw-plugin/encoder-output", "version": version, "sha256": digest}
    tensor = {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]}
    header = json.dumps({"__metadata__": about, "embedding": tensor}).encode()
    return name, struct.pack("<Q", len(header)) + header + values


def test_format_version_1_opens(tmp_path):
    name, data = version_1()
    assert entry.key_of({"model": "m", "dtype": "float32"}, "uuid:é") == name
    (tmp_path / f"{name}.safetensors").write_bytes(data)
    assert Store(tmp_path, 1).read(name).tolist() == [[1.5, -2]]


def test_a_later_version_is_left_alone(tmp_path):
    store, (name, data) = Store(tmp_path, 1), version_1("2")
    store.path(name).write_bytes(data)
    with pytest.raises(entry.OtherVersion, match="version 2"):
        store.read(name)
    assert store.path(name).exists()


def test_no_truncation_or_changed_bit_gives_another_tensor():
    tensor = torch.randn(3, 4).bfloat16()
    data, noticed = entry.encode(KEY, tensor), 0
    for place in range(len(data)):
        with pytest.raises(entry.Damaged):
            entry.decode(KEY, data[:place])
        for bit in range(8):
            changed = bytearray(data)
            changed[place] ^= 1 << bit
            try:
                assert torch.equal(entry.decode(KEY, bytes(changed)), tensor)
            except (entry.Damaged, entry.OtherVersion):
                noticed += 1
    assert noticed > 0.99 * 8 * len(data)


def test_an_entry_under_another_name_is_removed(tmp_path):
    store = Store(tmp_path, 1 << 20)
    store.write(KEY, torch.ones(2, 2))
    store.path(KEY).rename(store.path(key(1)))
    with pytest.raises(entry.Damaged, match="checksum"):
        store.read(key(1))
    assert not store.touch(key(1))


def test_eviction_follows_a_reference_lru_and_spares_other_files(tmp_path):
    rng, store, recent = random.Random(0), Store(tmp_path, 5000), []
    (tmp_path / "model.safetensors.txt").write_bytes(bytes(9000))
    for step in range(300):
        name = key(rng.randrange(12))
        if not store.touch(name):
            assert name not in recent
            store.write(name, torch.zeros(1, 200))
        os.utime(store.path(name), (step, step))  # The clock ticks too slowly for this loop.
        recent = [*[other for other in recent if other != name][-3:], name]
        assert {file.stem for file in tmp_path.glob("*.safetensors")} == set(recent)
        assert used(tmp_path) <= 5000
    assert (tmp_path / "model.safetensors.txt").exists()


def test_a_hit_renews_an_entry(tmp_path):
    store = Store(tmp_path, 1 << 20)
    store.write(KEY, torch.ones(1, 1))
    for use in (store.touch, store.read):
        os.utime(store.path(KEY), (1, 1))
        use(KEY)
        assert store.path(KEY).stat().st_mtime > 1


def test_a_large_store_keeps_its_limit_between_listings(tmp_path):
    store = Store(tmp_path, 100_000)
    for number in range(800):
        store.write(key(number), torch.zeros(1, number % 40 + 1))
        assert used(tmp_path) <= 100_000
    assert used(tmp_path) > 95_000


def test_an_entry_over_the_limit_evicts_nothing(tmp_path):
    store = Store(tmp_path, 1000)
    store.write(KEY, torch.ones(1, 1))
    with pytest.raises(ValueError, match="exceeds max_bytes=1000"):
        store.write(key(1), torch.ones(1, 1000))
    assert store.touch(KEY)


def test_racing_writers_never_show_a_mixed_entry(tmp_path):
    def write(tensor):
        for _ in range(100):
            Store(tmp_path, 1 << 30).write(KEY, tensor)

    store, tensors = Store(tmp_path, 1 << 30), [torch.full((8, 999), n) for n in (1.0, 2.0)]
    store.write(KEY, tensors[0])
    writers = [fork.Process(target=write, args=(tensor,)) for tensor in tensors]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        found = store.read(KEY)
        assert any(torch.equal(found, tensor) for tensor in tensors)
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert len([*tmp_path.iterdir()]) == 1


def test_a_killed_writers_file_goes_and_a_live_ones_stays(tmp_path):
    def write(tensor):
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGSTOP)
        Store(tmp_path, 1 << 20).write(KEY, tensor)

    store, writer = Store(tmp_path, 1 << 20), fork.Process(target=write, args=(torch.ones(2, 2),))
    writer.start()
    try:
        os.waitpid(writer.pid, os.WUNTRACED)
        store.tidy()
        assert [file.suffix for file in tmp_path.iterdir()] == [".partial"]
    finally:
        writer.kill()
        writer.join()
    assert not store.touch(KEY)
    store.tidy()
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("size", [2048, 2048.0, "2048", " 2 kib\n", "2KiB"])
def test_options_as_people_type_them(size):
    parsed = options.parse({"path": " ~/store ", "max_bytes": size})
    assert (str(parsed.path), parsed.max_bytes) == (os.path.expanduser("~/store"), 2048)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "needs `path`"),
        ({"path": 3}, "needs `path`"),
        ({"Path": "x"}, "Use 'path'"),
        ({"shared_storage_path": "x"}, "Use 'path'"),
        *(({"path": "x", "max_bytes": n}, "above 0") for n in (0, -5, "lots", True, None, "5 zb")),
    ],
)
def test_bad_options_are_refused(given, message):
    with pytest.raises(Refusal, match=message):
        options.parse(given)
