"""A full disk, Ctrl-C, other releases' files, and how messages are worded."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import pp_bandits as pb
from pp_bandits.cli import arguments, main
from pp_bandits.cli.wording import with_flags
from pp_bandits.io.files import check_format

SMALL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n"
TINY_STUDY = ["bernoulli", "--policies", "greedy", "--seeds", "2", "--steps", "200", "--quiet"]


def python(code, *args):
    command = [sys.executable, "-B", "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [
        (SMALL_DISK, 1, "ValueError: cannot write"),
        ("import os; os.fsync = lambda _: os.kill(os.getpid(), 9)\n", -9, ""),
    ],
    ids=["full disk", "kill"],
)
def test_a_save_that_fails_leaves_the_old_file_whole(mishap, status, message, tmp_path):
    old, path = xr.Dataset({"a": ("i", [1.0])}), tmp_path / "runs.nc"
    pb.save(old, path)
    save = "import sys, xarray, pp_bandits as pb\n"
    save += "pb.save(xarray.Dataset({'a': ('i', [0.5] * 10**5)}), sys.argv[1])"
    done = python(mishap + save, path)
    assert done.returncode == status and message in done.stderr
    xr.testing.assert_identical(pb.load(path), old)
    assert status < 0 or list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--json"]])
def test_a_finished_study_is_printed_though_the_disk_is_full(more, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    out = tmp_path / "out"
    run = "import matplotlib.font_manager\n" + SMALL_DISK + "import pp_bandits.__main__"
    done = python(run, *TINY_STUDY, "--out", out, *more)
    assert done.returncode == 2 and done.stderr.startswith("pp-bandits: cannot write")
    assert "greedy" in (json.loads(done.stdout)["policies"] if more else done.stdout)
    assert [file.name for file in out.iterdir()] == ["bernoulli_regret.csv"]


# Each presses Ctrl-C at its own moment. An ignored Ctrl-C runs into the timeout.
COMMAND = """
import os, signal, sys, threading
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
def press():
    os.kill(os.getpid(), signal.SIGINT)
{}
from pp_bandits.cli import main
sys.exit(main(["bernoulli"]))
"""
IMPORTING = """
sys.addaudithook(lambda event, args: event == "import" and args[0] == "jax" and press())
"""
COMPUTING_AND_WRITING = """
import jax, types
from pp_bandits.io.files import atomic
def run(argv):
    endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x < 2, jax.numpy.cos, x))
    endless(3.0)
    with atomic(sys.argv[1]) as scratch:
        scratch.write_text("half")
        threading.Timer(0.3, press).start()
        float(endless(1.0))
sys.modules["pp_bandits.cli.commands"] = types.SimpleNamespace(run=run)
"""


@pytest.mark.parametrize("moment", [IMPORTING, COMPUTING_AND_WRITING], ids=["imports", "JAX"])
def test_ctrl_c_ends_the_command_and_leaves_nothing(moment, tmp_path):
    done = python(COMMAND.format(moment), tmp_path / "file")
    assert done.returncode == 128 + signal.SIGINT
    assert done.stderr.startswith("pp-bandits: interrupted") and done.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_every_earlier_format_opens_and_no_later_one():
    for found in (1, np.int64(2), 3):
        check_format("f", found, 3)
    with pytest.raises(ValueError, match="version 4.*upgrade"):
        check_format("f", 4, 3)
    for found in (0, "1", None, np.array([1, 2])):
        with pytest.raises(ValueError, match="damaged"):
            check_format("f", found, 3)


@pytest.mark.parametrize(
    ("message", "worded"),
    [
        ("use features= or drop=, then", "use --features or --drop, then"),
        ("(see Format(header=))", "(see --header)"),
        ("the log's arms need uniform=True; 'it'", "the log's arms need --uniform; 'it'"),
        (
            "'a drop= b' and \"it's drop= \" need drop=",
            "'a drop= b' and \"it's drop= \" need --drop",
        ),
        (r"""'"\' drop= ' in drop=.csv or arms=2.csv""", None),
        ("not this command's: checkpoint= or record_every=1", None),
    ],
)
def test_arguments_become_flags_and_the_users_text_stays(message, worded):
    assert with_flags(message, arguments.flags_of("replay")) == (worded or message)


def test_notes_name_flags_too(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("1,a\n2,b\n3,a\n")
    assert main(["table", str(tmp_path / "t.csv"), "--label", "9", "--out", str(tmp_path)]) == 2
    assert "(see --header)" in capsys.readouterr().err
