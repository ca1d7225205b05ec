"""The benchmark's rows for what a person waits for: whole processes, cold and with a cache."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import Row, limit, timed

import pp_bandits as pb

SCRIPT = """
import time
import pp_bandits as pb

policy = pb.Bayes(pb.models.Logistic(3, 6), pb.Auto(), pb.rules.Thompson(), refit_every=10)
env, simulate = pb.envs.Dose(), pb.simulate
started = time.perf_counter()
simulate(env, {"auto": policy}, steps=2000, seeds=8)
print(time.perf_counter() - started)
"""


def with_a_cache_in(folder: str) -> dict[str, str]:
    """The environment of a user who has set nothing, and whose cache folder is there."""
    unset = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    return unset | {"XDG_CACHE_HOME": folder}


def python(folder: str, *arguments: str) -> tuple[float, str]:
    """The seconds that it takes, and what it prints."""
    command = [sys.executable, *arguments]
    env = with_a_cache_in(folder)
    return timed(
        lambda: (
            subprocess.run(
                command, env=env, cwd=folder, capture_output=True, text=True, check=True
            ).stdout
        )
    )


def second_run() -> Row:
    with tempfile.TemporaryDirectory() as folder:
        whole_first, first = python(folder, "-c", SCRIPT)
        whole_second, second = python(folder, "-c", SCRIPT)
    detail = (
        f"{float(second):.1f} s against {float(first):.1f} s; "
        f"with the imports, {whole_second:.1f} s against {whole_first:.1f} s"
    )
    what = "Auto on the dose: a script's second run over its first"
    return limit(what, float(second) / float(first), 0.25, detail)


def _from_cold(work: str, *arguments: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = python(folder, *arguments)
    return {"work": f"{work} from cold", "seconds": f"{seconds:.3g}", "cost": seconds}


def cold_demo() -> Row:
    return _from_cold("The demo", "-m", "pp_bandits", "demo")


def cold_example() -> Row:
    """Each version runs the example in its own README."""
    readme = (Path(pb.__file__).parents[1] / "README.md").read_text()
    code, *_ = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    return _from_cold("The README's example", "-c", code)
