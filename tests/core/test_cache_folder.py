"""The cache folder is private and bounded, and no damage to it is an error."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pp_bandits.core import cache_folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_folder.platformdirs, "user_cache_path", lambda name: tmp_path / name)
    return tmp_path / "pp-bandits"


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def test_the_entries_that_were_used_last_are_kept(folder, monkeypatch):
    monkeypatch.setattr(cache_folder, "MOST_BYTES", 3500)
    for age, name in enumerate("abc"):
        cache_folder.write(name, noise(1000))
        os.utime(folder / name, (age, age))
    assert cache_folder.read("a") == noise(1000)
    cache_folder.write("d", noise(1000))
    assert sorted(file.name for file in folder.iterdir()) == list("acd")
    assert folder.stat().st_mode & 0o777 == 0o700


def test_what_others_could_have_written_is_not_read(folder, monkeypatch):
    cache_folder.write("a", b"ours")
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
        assert cache_folder.read("a") is None
    assert cache_folder.read("a") == b"ours"
    folder.chmod(0o777)
    assert cache_folder.read("a") is None
    assert folder.stat().st_mode & 0o777 == 0o700


def test_any_damage_to_an_entry_is_noticed(folder):
    cache_folder.write("a", noise(200))
    whole = (folder / "a").read_bytes()
    for at in range(len(whole)):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]:
            (folder / "a").write_bytes(damaged)
            assert cache_folder.read("a") in (None, b"", noise(200))


def test_a_folder_that_cannot_be_made_holds_nothing(folder):
    folder.write_text("a file is in the way")
    cache_folder.write("a", b"code")
    assert cache_folder.read("a") is None


def test_a_reader_never_sees_part_of_anothers_writing(folder):
    versions = [noise(200_000, seed) for seed in range(4)]

    def write_and_read(turn):
        cache_folder.write("a", versions[turn % 4])
        return cache_folder.read("a")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(60))) <= set(versions)
    assert [file.name for file in folder.iterdir()] == ["a"]
