"""The benchmark's rows for wide tables, first runs, single seeds, replays and growth."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import plain_loop
from threadpoolctl import threadpool_limits
from timing import Row, best_times, limit, timed

import pp_bandits as pb
from pp_bandits.execute.compiled import executable


def logistic(n_arms: int = 3, n_features: int = 6) -> dict[str, pb.Policy]:
    model = pb.models.Logistic(n_arms, n_features)
    return {"ts": pb.Bayes(model, pb.Laplace(), pb.rules.Thompson(), refit_every=10)}


def wide_table(n_arms: int, n_features: int, seeds: int, target: float) -> Row:
    x, labels = plain_loop.wide_table(n_arms, n_features)
    env = pb.envs.Labelled(x, labels, arm_names=list(map(str, range(n_arms))))
    policies, mistakes = logistic(n_arms, n_features), []

    def run() -> Any:
        return pb.simulate(env, policies, steps=len(x), seeds=seeds, record_every=len(x))

    def plain() -> None:
        with threadpool_limits(1, "blas"):
            mistakes.append(plain_loop.table_run(x, labels, n_arms, len(mistakes)))

    regret = float(run()["regret"].mean())
    ours, theirs = best_times(run, plain)
    ratio = seeds * theirs / ours
    return {
        "arms × features": f"{n_arms} × {n_features}",
        "runs": seeds,
        "steps/s": f"{seeds * len(x) / ours:,.0f}",
        "plain loop": f"{len(x) / theirs:,.0f}",
        "ratio": f"{ratio:.3g}",
        "target": f"{target:g}" + " MISSED" * (ratio < target),
        "share right": f"{1 - regret / len(x):.3f} and {1 - np.mean(mistakes) / len(x):.3f}",
        "cost": ours,
    }


def _seconds(work: str, seconds: float) -> Row:
    return {"work": work, "seconds": f"{seconds:.3g}", "cost": seconds}


def _dose(seeds: int) -> Callable[[], Any]:
    env, policies = pb.envs.Dose(), logistic()
    return functools.partial(pb.simulate, env, policies, steps=5000, seeds=seeds)


def first_simulate() -> Row:
    """The row has a new process to itself."""
    return _seconds("The first simulate of the dose, 16 seeds", timed(_dose(16))[0])


def one_seed() -> Row:
    run = _dose(1)
    run()
    return _seconds("One seed of the dose", best_times(run)[0])


def replay_of_a_learner() -> Row:
    rng = np.random.default_rng(0)
    (x, level, _), arm = plain_loop.patients(rng, 15_000), rng.integers(3, size=15_000)
    log = pb.as_log(x=x, arm=arm, reward=arm == level, prob=np.full(len(x), 1 / 3), n_arms=3)
    run = functools.partial(pb.replay, log, logistic())
    run(seeds=1)
    (seconds,) = best_times(run)
    return _seconds("Replay of Laplace Thompson on 15,000 rows", seconds)


def ten_times(what: str, *sizes: tuple[int, int, int, int]) -> Row:
    """Each size is seeds, steps, arms and features."""

    def job(seeds: int, steps: int, n_arms: int, n_features: int) -> Any:
        """A run, and the bytes of its results and, by the compiler's account, of its program."""
        x, labels = plain_loop.wide_table(n_arms, n_features, steps)
        env = pb.envs.Labelled(x, labels, arm_names=list(map(str, range(n_arms))))
        policies = logistic(n_arms, n_features)
        run = functools.partial(pb.simulate, env, policies, steps=steps, seeds=seeds)
        # Imported here, since this file is also loaded beside a release's package.
        from pp_bandits.run.learner import prepare
        from pp_bandits.run.loop import Loop
        from pp_bandits.run.recording import Recorder
        from pp_bandits.run.tracing import prepare_environment

        data, problem = prepare_environment(env, steps)
        loop = Loop(data, prepare(policies["ts"], problem).learner, Recorder(steps))
        return run, run().nbytes + executable(loop, np.zeros(1, np.uint32)).bytes_needed()

    (small, before), (large, after) = (job(*size) for size in sizes)
    times = best_times(small, large)
    ratios = times[1] / times[0], after / before
    detail = f"{ratios[0]:.1f} of {times[0]:.2f} s, {ratios[1]:.1f} of {before / 1e6:.1f} MB"
    return limit(f"Ten times the {what}, ratio of time or of memory", max(ratios), 13, detail)
