"""Run the GPU tests, and time each method on the GPU beside this machine's CPU.

The most important work comes first, and each line is printed when it is known. Each timing has a
process of its own. A few of them compile side by side, and are then timed one at a time.
"""

import argparse
import faulthandler
import multiprocessing
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SECONDS_IN_ALL = 460
SECONDS_TO_COMPILE = 100
SECONDS_TO_TIME = 30
SIDE_BY_SIDE = 4
REHEARSAL_SHRINKS_BY = 64


class Case(NamedTuple):
    name: str
    steps: int
    gpu_seeds: int
    cpu_seeds: int


CASES = [
    Case("Beta Thompson", steps=2000, gpu_seeds=262_144, cpu_seeds=32_768),
    Case("Laplace", steps=5000, gpu_seeds=8192, cpu_seeds=1024),
    Case("SMC", steps=1000, gpu_seeds=512, cpu_seeds=256),
    Case("Ordinal Laplace", steps=5000, gpu_seeds=2048, cpu_seeds=512),
    Case("UCB1", steps=2000, gpu_seeds=262_144, cpu_seeds=65_536),
    Case("EP", steps=5000, gpu_seeds=2048, cpu_seeds=512),
    Case("Auto", steps=1000, gpu_seeds=512, cpu_seeds=256),
    Case("NUTS", steps=1000, gpu_seeds=512, cpu_seeds=128),
    Case("Variational", steps=5000, gpu_seeds=2048, cpu_seeds=512),
    Case("Linear Conjugate", steps=5000, gpu_seeds=8192, cpu_seeds=1024),
    Case("Trial", steps=2000, gpu_seeds=65_536, cpu_seeds=16_384),
    Case("One NUTS fit", steps=2000, gpu_seeds=1, cpu_seeds=1),
]


def job_of(case: Case, seeds: int) -> Callable[[], str]:
    """The work to time. It returns a figure, which should be alike on both devices."""
    import plain_loop
    from timing import mean_and_se

    import pp_bandits as pb

    def thompson(model: Callable[..., None], method: pb.Inference, every: int = 10) -> pb.Policy:
        return pb.Bayes(model, method, pb.rules.Thompson(), refit_every=every)

    def study(env: pb.Environment, policy: pb.Policy) -> Callable[[], str]:
        sizes = {"steps": case.steps, "seeds": seeds, "record_every": case.steps}
        return lambda: (
            "regret "
            + mean_and_se(pb.simulate(env, {"it": policy}, **sizes)["regret"].values.ravel())
        )

    ten_arms = pb.envs.Bernoulli(plain_loop.MEANS)
    logistic = pb.models.Logistic(3, 6)
    match case.name:
        case "Beta Thompson":
            return study(ten_arms, thompson(pb.models.BetaBernoulli(10), pb.Conjugate(), 1))
        case "UCB1":
            return study(ten_arms, pb.policies.UCB1())
        case "Ordinal Laplace":
            return study(pb.envs.Dose(), thompson(pb.models.Ordinal(3, 6), pb.Laplace()))
        case "Linear Conjugate":
            return study(pb.envs.Dose(), thompson(pb.models.Linear(3, 6), pb.Conjugate()))
        case "Trial":
            counts = pb.Bayes(pb.models.BetaBernoulli(3), pb.Conjugate(), pb.rules.Proportional())
            trial = pb.Trial(counts, looks=range(400, 2001, 200), control=0)
            return study(pb.envs.Bernoulli([0.25, 0.25, 0.32]), trial)
        case "One NUTS fit":
            import numpy as np

            generator = np.random.default_rng(0)
            x, level, _ = plain_loop.patients(generator, case.steps)
            arm = generator.integers(3, size=case.steps)
            log = pb.as_log(x=x, arm=arm, reward=arm == level, n_arms=3)
            return lambda: f"mean {pb.fit(logistic, pb.NUTS(), log).posterior['w'].mean():.3f}"
    return study(pb.envs.Dose(), thompson(logistic, getattr(pb, case.name)()))


def serve(case: Case, seeds: int, platforms: str, parent: Connection) -> None:
    """Compile, report, and then time the work when the parent asks."""
    os.environ["JAX_PLATFORMS"] = platforms
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{0.8 / SIDE_BY_SIDE}"
    warnings.simplefilter("ignore")
    try:
        if platforms != "cpu" and case.gpu_seeds > 1:  # A lone fit is left to find its own device.
            import jax

            jax.config.update("jax_default_device", "gpu")
        job = job_of(case, seeds)
        # If time runs out, this shows whether it was still compiling or already running.
        faulthandler.dump_traceback_later(SECONDS_TO_COMPILE * 0.8)
        job()
        faulthandler.cancel_dump_traceback_later()
    except Exception as error:
        parent.send(f"failed with {type(error).__name__}: {str(error)[:300]}")
        return
    parent.send(None)
    parent.recv()
    started = time.perf_counter()
    figure = job()
    seconds = time.perf_counter() - started
    speed = seeds * case.steps / seconds
    parent.send(f"{seeds:,} x {case.steps:,} in {seconds:.3f} s, {speed:,.0f} steps/s, {figure}")


class Worker:
    """A process that times one case on one device."""

    def __init__(self, case: Case, device: str, seeds: int, platforms: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.label = f"{case.name}, {device}"
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(case, seeds, platforms, theirs))
        self.process.start()
        theirs.close()

    def answer(self, deadline: float) -> str | None:
        if not self.pipe.poll(max(0, deadline - time.monotonic())):
            return "ran out of time"
        try:
            return self.pipe.recv()
        except EOFError:
            return "its process died"

    def finish(self, outcome: str | None) -> None:
        self.process.kill()
        self.process.join()
        print(f"{self.label}: {outcome}", flush=True)


def time_together(cases: list[Case], is_rehearsal: bool, end: float) -> None:
    workers = []
    for case in cases:
        if is_rehearsal:
            seeds = max(1, case.cpu_seeds // REHEARSAL_SHRINKS_BY)
            workers.append(Worker(case, "CPU", seeds, "cpu"))
        else:
            workers.append(Worker(case, "GPU", case.gpu_seeds, "cuda,cpu"))
            workers.append(Worker(case, "CPU", case.cpu_seeds, "cpu"))
    deadline = min(end, time.monotonic() + SECONDS_TO_COMPILE)
    ready = []
    for worker in workers:
        if trouble := worker.answer(deadline):
            worker.finish(trouble)
        else:
            ready.append(worker)
    for worker in ready:
        worker.pipe.send("time it")
        worker.finish(worker.answer(min(end, time.monotonic() + SECONDS_TO_TIME)))


def run_tests(end: float) -> None:
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-n",
        "3",
        "--tb=short",
        "tests/whole/test_gpu.py",
    ]
    try:
        subprocess.run(command, cwd=ROOT, timeout=end - time.monotonic(), check=False)
    except subprocess.TimeoutExpired:
        print("The tests ran out of time.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["tests", *(case.name for case in CASES)])
    parser.add_argument("--rehearse", action="store_true", help="run small sizes on the CPU alone")
    args = parser.parse_args()
    end = time.monotonic() + SECONDS_IN_ALL
    about = "import jax; print('JAX', jax.__version__, 'on', jax.devices()[0].device_kind)"
    platforms = {"JAX_PLATFORMS": "cpu" if args.rehearse else "cuda"}
    if subprocess.run([sys.executable, "-c", about], env=os.environ | platforms).returncode:
        parser.exit(2, "JAX finds no GPU; use --rehearse to try this command on the CPU.\n")
    print(f"{os.cpu_count()} CPU cores", flush=True)
    if not args.only or "tests" in args.only:
        run_tests(min(end, time.monotonic() + SECONDS_TO_COMPILE))
    cases = [case for case in CASES if not args.only or case.name in args.only]
    for first in range(0, len(cases), SIDE_BY_SIDE):
        time_together(cases[first : first + SIDE_BY_SIDE], args.rehearse, end)


if __name__ == "__main__":
    main()
