"""Measure speed, as ratios within one run, and print the tables of the docs.

Each row runs in a process of its own, so that its compilation and peak memory are its own. Sides
of a ratio take turns, and each keeps its best time. With --release, the rows that an earlier commit
can run are also run on it, from git and in turns, and show our speed over its.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import platform
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import benchmark_designs
import benchmark_exact
import benchmark_methods
import benchmark_rules
import benchmark_waits
import numpy as np
import pandas as pd
import peers
import plain_loop
from benchmark_sizes import (
    first_simulate,
    one_seed,
    replay_of_a_learner,
    ten_times,
    wide_table,
)
from timing import Row, best_times, in_turns, limit, mean_and_se, peak_gb, share_machine, timed

import pp_bandits as pb

DOSE_POLICIES = ("fixed", "greedy", "epsilon", "ucb", "thompson")


def thompson(model: Any, inference: pb.Inference, refit_every: int = 10) -> pb.Policy:
    return pb.Bayes(model, inference, pb.rules.Thompson(), refit_every=refit_every)


def work(name: str, n_arms: int = 0, n_features: int = 0) -> tuple[pb.Environment, pb.Policy]:
    if name in ("Beta Thompson", "UCB1", "KLUCB"):
        env = pb.envs.Bernoulli(np.resize(plain_loop.MEANS, n_arms or 10))
        beta = thompson(pb.models.BetaBernoulli(env.n_arms), pb.Conjugate(), 1)
        return env, beta if name == "Beta Thompson" else getattr(pb.policies, name)()
    kind = pb.models.Ordinal if name == "Ordinal Thompson" else pb.models.Logistic
    model = kind(n_arms or 3, n_features or 6)
    method = name.split()[0].replace("Ordinal", "Laplace")
    policy = thompson(model, getattr(pb, method)())
    if n_arms:
        return pb.envs.FromPrior(model, n_arms=n_arms, n_features=n_features), policy
    return pb.envs.Dose(), policy


def ours(name: str, seeds: int, steps: int, *sizes: int, every: int = 0) -> Callable[[], Any]:
    env, policy = work(name, *sizes)
    options = {"steps": steps, "seeds": seeds, "record_every": every or steps}
    return lambda: pb.simulate(env, {name: policy}, **options)["regret"].values[0, :, -1]


def plain(name: str, seeds: int, steps: int) -> Callable[[], Any]:
    run = plain_loop.bernoulli_run if name in ("Beta Thompson", "UCB1") else plain_loop.dose_run
    return lambda: [run("ucb" if name == "UCB1" else "thompson", s, steps) for s in range(seeds)]


def against_plain(name: str, seeds: int, plain_seeds: int, steps: int, target: float) -> Row:
    run, baseline = ours(name, seeds, steps), plain(name, plain_seeds, steps)
    cold, regret = timed(run)
    warm, theirs = best_times(run, baseline)
    ratio = (seeds / warm) / (plain_seeds / theirs)
    return {
        "work": name,
        "runs": f"{seeds:,}",
        "steps/s": f"{seeds * steps / warm:,.0f}",
        "plain loop": f"{plain_seeds * steps / theirs:,.0f}",
        "ratio": f"{ratio:.3g}",
        "target": f"{target:g}" + ("" if ratio >= target else " MISSED"),
        "regret": mean_and_se(regret),
        "compile s": f"{cold - warm:.1f}",
        "cost": warm,
        "peak GB": peak_gb(),
    }


def ten_times_the_steps(name: str, seeds: int, steps: int) -> Row:
    short, long = ours(name, seeds, steps), ours(name, seeds, 10 * steps)
    short(), long()
    times = best_times(short, long)
    detail = f"{times[0]:.2f} s for {steps:,} steps, {times[1]:.2f} s for {10 * steps:,}"
    return limit(
        f"{name}: ten times the steps, time ratio", times[1] / times[0], 13, detail, times[1]
    )


def whole_process(warm: bool) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pp_bandits", "dose", "--seeds", "10", "--out", folder]

        def run() -> None:
            cache = folder if warm else tempfile.mkdtemp(dir=folder)
            env = benchmark_waits.with_a_cache_in(cache)
            policies = ["--policies", ",".join(DOSE_POLICIES)]
            subprocess.run(
                [*command, *policies], env=env, cwd=folder, capture_output=True, check=True
            )

        def baseline() -> None:
            code = f"import plain_loop as p\nfor n in {DOSE_POLICIES * 10}: p.dose_run(n, 0)"
            subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)

        if warm:
            run()
        mine, theirs = best_times(run, baseline)
    what = f"dose --seeds 10, {'warm cache' if warm else 'from cold'}, over the plain loop's time"
    return limit(
        what, mine / theirs, 1.5 if warm else 3, f"{mine:.1f} s against {theirs:.1f} s", mine
    )


def many_seeds() -> Row:
    seconds = timed(ours("Beta Thompson", 100_000, 2000, every=100))[0]
    what = "100,000 Bernoulli seeds, record_every=100, peak GB"
    return limit(what, float(peak_gb()), 1, f"{seconds:.1f} s with compilation", seconds)


def one_long_run() -> Row:
    seconds = timed(ours("Beta Thompson", 1, 2_000_000, every=1))[0]
    return limit("One seed of 2,000,000 steps, peak GB", float(peak_gb()), 0.8, f"{seconds:.1f} s")


def wide_file() -> Row:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder) / "log.csv").open("w") as file:
            print("arm,reward", *(f"c{at}" for at in range(998)), sep=",", file=file)
            for _ in range(16_000):
                print(
                    *rng.integers(2, size=2),
                    *rng.normal(size=998).round(3).tolist(),
                    sep=",",
                    file=file,
                )
        command = [sys.executable, "-m", "pp_bandits", "estimate", path, "--out", folder]
        command += ["--arm", "arm", "--reward", "reward"]
        seconds = timed(lambda: subprocess.run(command, capture_output=True, check=True))[0]
        what = f"estimate on two columns of 1,000, in {path.stat().st_size / 1e6:.0f} MB, peak GB"
    return limit(what, float(peak_gb(resource.RUSAGE_CHILDREN)), 0.6, f"{seconds:.1f} s")


def agent_latency() -> Row:
    agent = pb.Agent(work("Laplace Thompson")[1], n_arms=3, n_features=6)
    x, level, _ = plain_loop.patients(np.random.default_rng(0), 5000)

    def play(rows: range) -> None:
        for row in rows:
            choice = agent.choose(x[row])
            agent.update(x[row], choice.arm, choice.arm == level[row], prob=choice.prob)

    play(range(100))
    spans = (range(first, first + 490) for first in range(100, 5000, 490))
    milliseconds = sum(timed(functools.partial(play, span))[0] for span in spans) / 4.9
    return limit(
        "Agent: one choice and its update, ms",
        milliseconds,
        2,
        "mean of 4,900 patients",
        milliseconds,
    )


def rival(name: str, label: str, play: Callable[[int, int], Any], seeds: int, steps: int) -> Row:
    row = {"work": name, "with": label}
    try:
        play(1, 100)
    except ModuleNotFoundError as error:
        return row | {"runs": f"needs {error.name}: install the peers extra"}
    seconds, regret = timed(lambda: play(seeds, steps))
    our_seeds = 8192 if steps == 2000 else 256
    (mine,) = best_times(ours(name, our_seeds, steps))
    return row | {
        "runs": f"{seeds:,}",
        "steps/s": f"{seeds * steps / seconds:,.0f}",
        "our speed over its": f"{our_seeds / mine / (seeds / seconds):,.0f}",
        "regret": mean_and_se(regret),
    }


def scaling(name: str, seeds: int, steps: int, n_arms: int = 0, n_features: int = 0) -> Row:
    run = ours(name, seeds, steps, n_arms, n_features)
    cold, warm = timed(run)[0], best_times(run)[0]
    env = work(name, n_arms, n_features)[0]
    return {
        "work": name,
        "runs": f"{seeds:,}",
        "steps": f"{steps:,}",
        "arms": env.n_arms,
        "features": env.n_features,
        "seconds": f"{warm:.3f}",
        "cost": warm,
        "steps/s": f"{seeds * steps / warm:,.0f}",
        "compile s": f"{cold - warm:.1f}",
        "peak GB": peak_gb(),
    }


def table_read(n_rows: int) -> Row:
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(size=(n_rows, 8)).round(4), columns=list("abcdefgh"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        words = rng.choice(["red", "green", "blue"], (2, n_rows))
        numbers.assign(colour=words[0], label=words[1]).to_csv(path, index=False)
        seconds = timed(lambda: pb.tables.read_labelled(path, label="label"))[0]
        size = path.stat().st_size / 1e6
    return {
        "rows": f"{n_rows:,}",
        "MB": f"{size:.0f}",
        "s": f"{seconds:.1f}",
        "peak GB": peak_gb(),
        "cost": seconds,
    }


BETA, LAPLACE = "Beta Thompson", "Laplace Thompson"
SECTIONS: dict[str, list[tuple[Any, ...]]] = {
    "targets": [
        (against_plain, BETA, 8192, 40, 2000, 80),
        (against_plain, "UCB1", 32768, 150, 2000, 120),
        (against_plain, LAPLACE, 512, 8, 5000, 30),
        (against_plain, "Ordinal Thompson", 128, 8, 5000, 5),
        (against_plain, "NUTS Thompson", 16, 8, 5000, 1 / 8),
    ],
    "particles": [(against_plain, "SMC Thompson", 32, 8, 5000, 3)],
    "limits": [
        (ten_times_the_steps, BETA, 2048, 2000),
        (ten_times_the_steps, LAPLACE, 64, 5000),
        (whole_process, False),
        (whole_process, True),
        (many_seeds,),
        (agent_latency,),
    ],
    "peers": [
        (rival, BETA, "NumPy over seeds", peers.numpy_bernoulli, 2048, 2000),
        (rival, BETA, "bayesianbandits", peers.bayesianbandits_bernoulli, 8, 2000),
        (rival, BETA, "MABWiser", peers.mabwiser_bernoulli, 8, 2000),
        (rival, "UCB1", "NumPy over seeds", peers.numpy_ucb, 2048, 2000),
        (rival, "KLUCB", "NumPy over seeds", peers.numpy_klucb, 512, 2000),
        (rival, LAPLACE, "bayesianbandits", peers.bayesianbandits_dose, 16, 5000),
        (rival, LAPLACE, "MABWiser (linear)", peers.mabwiser_dose, 16, 5000),
        (rival, LAPLACE, "contextualbandits", peers.contextualbandits_dose, 4, 5000),
    ],
    "scaling": [
        *((scaling, BETA, seeds, 2000) for seeds in (1, 100, 10_000)),
        (scaling, BETA, 2048, 2000, 100),
        *((scaling, LAPLACE, seeds, 5000) for seeds in (1, 100, 1000)),
        (scaling, LAPLACE, 100, 50_000),
        *((scaling, LAPLACE, 64, 5000, *sizes) for sizes in ((3, 6), (10, 6), (3, 20), (3, 60))),
    ],
    "reading": [(table_read, 100_000), (table_read, 1_000_000)],
    "rules": benchmark_rules.ROWS,
    "chances": benchmark_rules.CHANCES,
    "exact": benchmark_exact.ROWS,
    "memory": [(one_long_run,), (wide_file,)],
    "designs": benchmark_designs.ROWS,
    "trials": [(benchmark_designs.with_a_control,)],
    "wide": [
        (wide_table, 3, 20, 32, 15),
        (wide_table, 3, 60, 32, 20),
        (wide_table, 2, 120, 32, 25),
        (wide_table, 50, 10, 32, 10),
        (wide_table, 3, 60, 4, 8),
        (wide_table, 3, 60, 1, 4),
    ],
    "starts": [
        (first_simulate,),
        (one_seed,),
        (replay_of_a_learner,),
    ],
    "cache": [(benchmark_waits.second_run,)],
    "demo": [(benchmark_waits.cold_example,), (benchmark_waits.cold_demo,)],
    "growth": [
        (ten_times, "rows", (32, 2000, 3, 6), (32, 20_000, 3, 6)),
        (ten_times, "arms", (32, 5000, 5, 6), (32, 5000, 50, 6)),
        (ten_times, "seeds", (32, 5000, 3, 6), (320, 5000, 3, 6)),
    ],
    "fits": benchmark_methods.FITS,
    "loops": benchmark_methods.LOOPS,
}
IN_THE_RELEASE = (
    *("targets", "particles", "limits", "scaling", "reading"),
    *("trials", "wide", "starts", "demo"),
)
IN_ONE_PROCESS = ("fits", "loops")
"""Their rows share the measurements of a baseline."""
LEAST_OVER_THE_RELEASE = 0.95
NO_CACHE = {"JAX_ENABLE_COMPILATION_CACHE": "false"}


def measured(row: tuple[Any, ...], *others: str) -> list[Any]:
    """Run a row in a new process; and in turns with it, on the pp_bandits in each other folder."""
    context = multiprocessing.get_context("spawn")
    lock, results = context.Lock(), []
    with contextlib.ExitStack() as pools:
        with lock:
            for source in (str(Path(__file__).parents[1]), *others):
                with (
                    mock.patch.object(sys, "path", [source, *sys.path]),
                    mock.patch.dict(os.environ, PYTHONPATH=source),
                ):
                    pool = ProcessPoolExecutor(1, context, share_machine, (lock,))
                    started = pools.enter_context(pool).submit(os.getpid)
                results.append((started, pool.submit(in_turns, *row)))
            # No one is timed while another process is still importing.
            for started, _ in results:
                started.result()
        return [result.result() for _, result in results]


def each_of(jobs: list[tuple[Any, ...]]) -> list[Row]:
    return [function(*arguments) for function, *arguments in jobs]


def check_out(commit: str, folder: str) -> None:
    root = Path(__file__).parents[1]
    archive = subprocess.check_output(
        ["git", "archive", commit, "pp_bandits", "README.md"], cwd=root
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def machine() -> str:
    import jax

    found = f"{jax.device_count()} x {jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    return f"Python {platform.python_version()}, JAX {metadata.version('jax')}, {found}"


def beside_the_release(row: Row, theirs: Row | None = None) -> Row:
    cost = row.pop("cost", None)
    if theirs:
        ratio = theirs["cost"] / cost
        row["over the release"] = f"{ratio:.2f}" + " SLOWER" * (ratio < LEAST_OVER_THE_RELEASE)
    if theirs and "compile s" in row:
        row["the release's compile s"] = theirs["compile s"]
    return row


def print_table(rows: Iterable[Row]) -> None:
    """Each row as soon as it is known."""
    for number, row in enumerate(rows):
        if not number:
            print("|", " | ".join(row), "|\n|" + "---|" * len(row))
        print("|", " | ".join(map(str, row.values())), "|", flush=True)


def main() -> None:
    import benchmark_gpu  # Not at the top, which is also run beside a release's package.

    sections = SECTIONS | {"gpu": benchmark_gpu.ROWS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--release", metavar="COMMIT")
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if args.device == "gpu" else "cpu"
    os.environ.update(NO_CACHE)
    try:
        print(*measured((machine,)))
    except RuntimeError as error:
        parser.exit(2, f"{parser.prog}: JAX finds no {args.device.upper()}: {error}\n")
    with tempfile.TemporaryDirectory() as release:
        if args.release:
            check_out(args.release, release)
        for section in args.only:
            print(f"\n## {section}\n")
            jobs = sections[section]
            others = [release] if args.release and section in IN_THE_RELEASE else []
            found: Any = (measured(job, *others) for job in jobs)
            if section in IN_ONE_PROCESS:
                found = zip(measured((each_of, jobs))[0])
            print_table(beside_the_release(*rows) for rows in found)


if __name__ == "__main__":
    main()
