"""Every writer, on file systems that refuse some calls, and under the longest names."""

import errno
import fcntl
import os
import stat
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import pp_bandits as pb
from pp_bandits.cli.report import Report
from pp_bandits.io import files
from pp_bandits.io.permissions import ACCESS_LIST

LOG = pb.as_log(arm=[0, 1], reward=[1, 0], n_arms=2)
CALLS = {
    "chown": [(os, "chown"), (os, "fchown")],
    "chmod": [(os, "chmod"), (os, "fchmod")],
    "utime": [(os, "utime")],
    "xattr": [(os, f"{verb}xattr") for verb in ("list", "get", "set", "remove")],
    "fsync": [(os, "fsync")],
    "flock": [(fcntl, "flock")],
}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file any group")


def refuse(monkeypatch, kinds, code=errno.ENOTSUP):
    def refused(*args, **options):
        raise OSError(code, os.strerror(code))

    for kind in kinds:
        for module, name in CALLS[kind]:
            monkeypatch.setattr(module, name, refused, raising=False)


def table(path):
    report = Report("")
    report.table(path.stem, "", pd.DataFrame({"a": [1]}))
    report.write(path.parent)


WRITERS = {
    ".nc": lambda path: pb.save(LOG, path),
    ".agent": lambda path: pb.Agent(pb.policies.Uniform(), n_arms=2, seed=0).save(path),
    ".png": lambda path: pb.plots.save(Figure((1, 1)), path.with_suffix("")),
    ".csv": table,
}


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL])
@pytest.mark.parametrize("suffix", WRITERS)
def test_a_share_that_refuses_all_it_can_is_written_to(suffix, code, tmp_path, monkeypatch):
    path = tmp_path / f"result{suffix}"
    WRITERS[suffix](path)
    path.chmod(0o640)
    before = path.stat().st_ino
    refuse(monkeypatch, CALLS, code)
    WRITERS[suffix](path)
    assert path.stat().st_ino != before and path.stat().st_size and mode_of(path) == 0o640
    WRITERS[suffix](tmp_path / f"new{suffix}")
    assert not [*tmp_path.glob(".*.part"), *tmp_path.glob(".*.turn")]


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize("code", [errno.EPERM, errno.EACCES, errno.ENOTSUP])
def test_an_agent_is_saved_whichever_one_call_is_refused(kind, code, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SECONDS_TO_WAIT", 1)
    refuse(monkeypatch, [kind], code)
    for _ in range(2):
        WRITERS[".agent"](tmp_path / "a.agent")
        assert "agent_policy" in pb.load(tmp_path / "a.agent").attrs


def test_a_checkpoint_is_kept_on_such_a_share(tmp_path, monkeypatch):
    refuse(monkeypatch, CALLS)
    env = pb.envs.Bernoulli([0.2, 0.4])
    folder = tmp_path / ("c" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    runs = pb.simulate(env, {"p": pb.policies.Fixed(0)}, steps=5, seeds=2, checkpoint=folder)
    assert pb.load(folder).identical(runs)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.EDQUOT])
def test_a_flush_that_lost_the_write_is_an_error(code, tmp_path, monkeypatch):
    pb.save(LOG, tmp_path / "log.nc")
    refuse(monkeypatch, ["fsync"], code)
    with pytest.raises(ValueError, match="cannot write"):
        pb.save(LOG.isel(step=[0]), tmp_path / "log.nc")
    assert pb.load(tmp_path / "log.nc").equals(LOG)


@needs_root
@pytest.mark.parametrize(("before", "after"), [(0o660, 0o600), (0o664, 0o644), (0o604, 0o600)])
def test_a_group_that_cannot_be_kept_opens_the_file_to_no_one(before, after, tmp_path, monkeypatch):
    path = tmp_path / "log.nc"
    pb.save(LOG, path)
    os.chown(path, -1, 4321)
    path.chmod(before)
    pb.save(LOG, path)
    assert (path.stat().st_gid, mode_of(path)) == (4321, before)
    refuse(monkeypatch, ["chown"], errno.EINVAL)
    pb.save(LOG, path)
    assert mode_of(path) == after


def test_an_access_list_is_kept_or_else_the_group_is_shut_out(tmp_path, monkeypatch):
    path = tmp_path / "log.nc"
    pb.save(LOG, path)
    # Linux's tags for the owner, one user, the group, the mask and the others, with their rights.
    entries = [(1, 6, -1), (2, 6, 4321), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    try:
        os.setxattr(path, ACCESS_LIST, listed)
    except (OSError, AttributeError):
        pytest.skip("needs a file system with access lists")
    pb.save(LOG, path)
    assert os.getxattr(path, ACCESS_LIST) == listed
    monkeypatch.delattr(os, "setxattr")
    pb.save(LOG, path)
    assert mode_of(path) == 0o600


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_writers_take_turns_without_locks(code, tmp_path, monkeypatch):
    path = tmp_path / "count"
    path.write_text("0")
    refuse(monkeypatch, ["flock"], code)

    def add_one(_):
        with files.sole_writer(path):
            count = int(path.read_text())
            time.sleep(0.01)
            path.write_text(str(count + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(8)))
    assert path.read_text() == "8"


def test_a_turn_that_never_comes_names_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SECONDS_TO_WAIT", 0.1)
    with files.sole_writer(tmp_path / "a.agent"), pytest.raises(ValueError, match=".a.agent.lock"):
        WRITERS[".agent"](tmp_path / "a.agent")


@pytest.mark.parametrize("letter", ["n", "é", "試"])
@pytest.mark.parametrize("suffix", WRITERS)
def test_a_name_may_be_as_long_as_the_file_system_allows(suffix, letter, tmp_path):
    room = os.pathconf(tmp_path, "PC_NAME_MAX") - len(suffix)
    count, left = divmod(room, len(letter.encode()))
    stem = "x" * left + letter * count
    for _ in range(2):
        WRITERS[suffix](tmp_path / f"{stem}{suffix}")
    assert (tmp_path / f"{stem}{suffix}").stat().st_size
    with pytest.raises(ValueError, match="name is too long"):
        WRITERS[suffix](tmp_path / f"x{stem}{suffix}")
    assert not list(tmp_path.glob(".*.part"))


def test_a_name_that_is_too_long_to_read_is_called_so():
    with pytest.raises(ValueError, match="name is too long|no such file"):
        pb.tables.read_log("n" * 300 + ".csv", arm="a", reward="r")


@pytest.mark.parametrize("kind", [xr.Dataset, xr.DataTree])
def test_results_that_were_loaded_and_joined_are_saved_whole(kind, tmp_path):
    def stored(name, value):
        pb.save(xr.Dataset({"regret": ("policy", [value])}, {"policy": [name]}), tmp_path / name)
        return pb.load(tmp_path / name)

    joined = xr.concat([stored("ep", 1), stored("laplace", 2.5)], "policy")
    pb.save(joined if kind is xr.Dataset else kind.from_dict({"part": joined}), tmp_path / "both")
    again = pb.load(tmp_path / "both")
    regret = (again if kind is xr.Dataset else again["part"])["regret"]
    assert regret.to_series().to_dict() == {"ep": 1, "laplace": 2.5}
