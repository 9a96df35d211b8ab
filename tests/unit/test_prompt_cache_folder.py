"""The prompt cache's files, with no engine."""

import ctypes
import mmap
import os
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hw_plugin import Refusal
from hw_plugin.config import settings
from hw_plugin.features.prompt_cache import entry
from hw_plugin.features.prompt_cache.folder import MOST_BY_DEFAULT, Folder, Names


def save(folder, path, content, used=0):
    entry.write(folder.create(path, entry.HEADER_BYTES + len(content)), path, memoryview(content))
    os.utime(path, ns=(used, used))


def test_any_changed_byte_length_or_name_is_refused(tmp_path):
    content, names = random.Random(0).randbytes(40), Names(tmp_path, ["a"])
    save(Folder(tmp_path, None), path := names.entry(b"key", 0), content)
    parts, whole = [memoryview(bytearray(n)) for n in (10, 30)], path.read_bytes()
    entry.read(path, parts)
    assert b"".join(parts) == content
    places = *range(40), *range(len(whole) - 48, len(whole))  # The zeros between are all alike.
    flipped = (whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in places)
    for damaged in (*flipped, *(whole[:n] for n in places), whole + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(OSError, match=r"checksum|bytes"):
            entry.read(path, parts)
    (other := names.entry(b"other", 0)).write_bytes(whole)
    with pytest.raises(OSError, match="checksum"):
        entry.read(other, parts)


@pytest.mark.parametrize("first", [8192, 100])
def test_an_entry_that_is_only_on_the_disk_is_read_into_any_memory(tmp_path, first):
    content, memory = random.Random(0).randbytes(3 << 20), memoryview(mmap.mmap(-1, 3 << 20))
    save(Folder(tmp_path, None), path := Names(tmp_path, ["a"]).entry(b"key", 0), content)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    entry.read(path, [memory[:first], memory[first:]])
    assert memory == content


@pytest.mark.skipif(os.geteuid() != 0, reason="Acting as another user needs root.")
def test_an_entry_is_ours_if_it_has_the_owner_that_our_files_get():
    nobody, parts = 65534, [memoryview(bytearray(4))]

    def as_under_root_squash(root):
        """Root's files then belong to nobody, in this thread alone."""
        ctypes.CDLL(None).setfsuid(nobody)
        save(Folder(root, None), path := Names(root, ["a"]).entry(b"key", 0), b"data")
        entry.read(path, parts)
        return path

    with tempfile.TemporaryDirectory() as shared, ThreadPoolExecutor(1) as thread:
        os.chown(shared, nobody, nobody)
        path = thread.submit(as_under_root_squash, Path(shared, "squashed")).result()
        assert (path.stat().st_uid, bytes(parts[0])) == (nobody, b"data")
        # Where root's files are root's, the same entry is a stranger's.
        local = path.parents[1].rename(Path(shared, "local"))
        with pytest.raises(OSError, match="another user"):
            entry.read(local / path.parent.name / path.name, parts)


def test_the_least_recently_used_go_first_and_a_users_files_never(tmp_path):
    folder, names = Folder(tmp_path, 10_000 + 9 * entry.HEADER_BYTES), Names(tmp_path, ["a"])
    times = random.Random(0).sample(range(1, 10), 9)
    for used in times:
        save(folder, names.entry(bytes([used]), 0), bytes(1000), used * 10**9)
    own = [tmp_path / "00-0.kv", names.folder / "notes.txt"]
    for file in own:
        file.write_bytes(bytes(20_000))
        os.utime(file, (0, 0))
    save(folder, names.entry(b"new", 0), bytes(1000))
    assert [used for used in range(1, 10) if not names.entry(bytes([used]), 0).exists()] == [1, 2]
    assert all(file.exists() for file in own)


def test_servers_that_share_a_folder_share_its_cap(tmp_path):
    def fill(number):
        folder, names = Folder(tmp_path, 50_000), Names(tmp_path, [str(number)])
        for key in range(100):
            os.close(folder.create(names.entry(bytes([key]), 0), 1000))

    for count in (None, b"rubbish"):
        if count:
            (tmp_path / "hw-plugin-bytes").write_bytes(count)
        with ThreadPoolExecutor(4) as pool:
            [*pool.map(fill, range(4, 8) if count else range(4))]
        assert 40 <= len([*tmp_path.glob("*/*.kv")]) <= 50


def test_an_entry_larger_than_the_cap_evicts_nothing(tmp_path):
    folder, names = Folder(tmp_path, 2000 + entry.HEADER_BYTES), Names(tmp_path, ["a"])
    save(folder, names.entry(b"small", 0), bytes(100))
    with pytest.raises(OSError, match="more than the cache may hold"):
        save(folder, names.entry(b"large", 0), bytes(2001))
    assert names.entry(b"small", 0).exists()


def test_the_default_cap_leaves_room_on_the_disk(tmp_path):
    disk = os.statvfs(tmp_path)
    assert Folder(tmp_path, None).cap(0) <= min(
        MOST_BY_DEFAULT, disk.f_bavail * disk.f_frsize * 0.6
    )


@pytest.mark.parametrize(
    ("text", "size"), [("", None), (" 2 ", 2 << 30), ("0.5", 1 << 29), ("3 GiB", 3 << 30)]
)
def test_the_cap_as_people_type_it(monkeypatch, text, size):
    monkeypatch.setenv("HW_PLUGIN_PROMPT_CACHE_GIB", text)
    assert settings.prompt_cache_bytes() == size


@pytest.mark.parametrize(
    ("name", "text"), [("_GIB", "0"), ("_GIB", "-1"), ("_GIB", "1,5"), ("", "1"), ("", " On")]
)
def test_a_bad_setting_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"HW_PLUGIN_PROMPT_CACHE{name}", text)
    with pytest.raises(Refusal, match=f"HW_PLUGIN_PROMPT_CACHE{name}="):
        settings.check()
