"""Checkpoint folders that were damaged, tidied or left half done; and a container's limits."""

import _thread
import shutil
import signal
import threading
import types

import pytest
import xarray as xr

import pp_bandits as pb
from pp_bandits.execute import resources, threads


def run(folder):
    env, policies = pb.envs.Bernoulli([0.6, 0.2]), {"ucb": pb.policies.UCB1()}
    return pb.simulate(env, policies, steps=200, seeds=48, batch_size=16, checkpoint=folder)


@pytest.mark.parametrize("harm", ["zeroed", "truncated", "swapped"])
def test_a_damaged_batch_is_left_out_and_run_again(harm, tmp_path):
    whole, file = run(tmp_path), tmp_path / "batch-0-16-32.nc"
    data = file.read_bytes()
    half = len(data) // 2
    harmed = {
        "zeroed": data[:half] + bytes(4096) + data[half + 4096 :],
        "truncated": data[:half],
        "swapped": (tmp_path / "batch-0-0-16.nc").read_bytes(),
    }
    file.write_bytes(harmed[harm])
    with pytest.warns(pb.HealthWarning, match="damaged batches 'batch-0-16-32.nc'"):
        xr.testing.assert_identical(pb.load(tmp_path), whole.drop_sel(seed=range(16, 32)))
    xr.testing.assert_identical(run(tmp_path), whole)
    xr.testing.assert_identical(pb.load(tmp_path), whole)


def test_copies_are_ignored_and_leftovers_removed(tmp_path):
    whole = run(tmp_path)
    shutil.copy(tmp_path / "batch-0-0-16.nc", tmp_path / "batch-0-32-48 (1).nc")
    leftover, theirs = tmp_path / ".batch-0-0-16.nc.0a1b2c3d.part", tmp_path / "film.part"
    leftover.touch(), theirs.touch()
    xr.testing.assert_identical(run(tmp_path), whole)
    assert not leftover.exists() and theirs.exists()


def test_a_folder_without_runs_is_named(tmp_path):
    with pytest.raises(ValueError, match="not a checkpoint"):
        pb.load(tmp_path)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/cpu.max": "max 100000",
                "job/cpu.max": "50000 100000",
                "job/memory.max": "3000",
                "job/memory.current": "2500",
                "job/memory.stat": "anon 2000\ninactive_file 500",
            },
        ),
        (
            "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "3000",
                "memory/memory.usage_in_bytes": "2000",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limits_are_respected(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "membership")
    silent = types.SimpleNamespace(platform="gpu", memory_stats=lambda: None)
    assert (resources.cores(), resources.free_bytes(), resources.free_bytes(silent)) == (
        1,
        1000,
        1000,
    )
    with pytest.raises(ValueError, match="GB is free"):
        run(None)


def test_ctrl_c_does_not_wait_for_a_running_program(request):
    # A background job inherits SIG_IGN.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    may_end, ended = threading.Event(), threading.Event()

    def long_program():
        _thread.interrupt_main()
        may_end.wait(20)
        ended.set()

    with pytest.raises(KeyboardInterrupt):
        threads.interruptibly(long_program)
    assert not ended.is_set()
    may_end.set()
