"""The benchmark's rows for SMC, Auto, assess, and the rules that use quadrature."""

import functools
from typing import Any

import numpy as np
from benchmark_designs import simulation
from scipy import special
from timing import Row, best_times, limit, mean_and_se, timed

import pp_bandits as pb

DOSE, LOGISTIC, AT = pb.envs.Dose(), pb.models.Logistic(3, 6), [50, 200, 1000, 5000]
ARMS, STEPS, GRID = 10, 1000, (np.arange(1000) + 0.5) / 1000


def thompson(method: pb.Inference) -> pb.Policy:
    return pb.Bayes(LOGISTIC, method, pb.rules.Thompson(), refit_every=10)


def time_over(name: str, other: str, seeds: int, most: float) -> Row:
    jobs = (simulation(DOSE, thompson(getattr(pb, each)()), 5000, seeds) for each in (name, other))
    ours, theirs = best_times(*jobs)
    detail = f"{ours:.2f} s against {theirs:.2f} s, for {seeds} runs"
    return limit(f"{name} on the dose, over the time of {other}", ours / theirs, most, detail)


def ten_times_the_rows() -> Row:
    short, long = best_times(*(simulation(DOSE, thompson(pb.SMC()), n, 16) for n in (2000, 20_000)))
    detail = f"{long:.2f} s for 20,000 steps, {short:.2f} s for 2,000"
    return limit("SMC: ten times the steps, time ratio", long / short, 13, detail)


def assess(seeds: int = 100, looped: int = 10) -> Row:
    """The Python loop's time is that of a few seeds, scaled."""
    policies = {"laplace": thompson(pb.Laplace())}
    run = functools.partial(pb.assess, DOSE, policies, steps=5000, at=AT)

    def loop(count: int) -> None:
        runs = pb.simulate(DOSE, policies, steps=5000, seeds=count)
        for log in (runs.sel(seed=seed) for seed in range(count)):
            fits = [pb.fit(LOGISTIC, method, log, at=AT) for method in (pb.Laplace(), pb.NUTS())]
            pb.compare(fits[0], reference=fits[1])

    run(seeds=2), loop(1)
    half = functools.partial(loop, looped // 2)
    before, ours, after = (timed(job)[0] for job in (half, lambda: run(seeds=seeds), half))
    theirs = (before + after) * seeds / looped
    what = "assess, 100 seeds by four checkpoints, over fit and compare in a loop"
    return limit(what, ours / theirs, 1 / 3, f"{ours:.0f} s against {theirs:.0f} s")


def numpy_rule(name: str, seeds: int) -> Any:
    """All runs at once. IDS keeps each arm's density on a grid, and redoes only the arm pulled."""
    rng, runs = np.random.default_rng(0), np.arange(seeds)
    means, (alpha, beta) = rng.random((seeds, ARMS)), np.ones((2, seeds, ARMS))
    mass = np.full((seeds, ARMS, len(GRID)), 1 / len(GRID))

    def tables(own: Any) -> tuple[Any, Any]:
        below = (own.cumsum(-1) - own / 2).clip(1e-30)
        return below, ((own * GRID).cumsum(-1) - own * GRID / 2) / below

    below, mean_below = tables(mass)
    for t in range(STEPS):
        if name == "BayesUCB":
            scores = special.betaincinv(alpha, beta, 1 - 1 / max(2, t + 1))
            arm = (scores + 1e-12 * rng.random(scores.shape)).argmax(1)
        else:
            arm = _by_information(mass / below * below.prod(1, keepdims=True), mean_below, rng)
        won = rng.random(seeds) < means[runs, arm]
        alpha[runs, arm] += won
        beta[runs, arm] += ~won
        if name == "IDS":
            own = mass[runs, arm] * np.where(won[:, None], GRID, 1 - GRID)
            mass[runs, arm] = own = (own / own.sum(1, keepdims=True)).clip(1e-30)
            below[runs, arm], mean_below[runs, arm] = tables(own)
    return ((alpha + beta - 2) * (means.max(1, keepdims=True) - means)).sum(1)


def _by_information(wins: Any, mean_below: Any, rng: np.random.Generator) -> Any:
    p_best, totals, arms = wins.sum(-1)[..., None], wins @ mean_below.mT, np.arange(ARMS)
    totals[:, arms, arms] = wins @ GRID
    mean = totals.sum(1, keepdims=True) / p_best.sum(1, keepdims=True)
    regret = (totals[:, arms, arms, None] - totals).sum(1)[:, None]
    gain = ((totals - p_best * mean) ** 2 / p_best.clip(1e-200)).sum(1)[:, None] + 1e-200
    with np.errstate(all="ignore"):
        share = np.nan_to_num(regret / (regret.mT - regret) - 2 * gain / (gain.mT - gain)).clip(
            0, 1
        )
        ratio = (regret + share * (regret.mT - regret)) ** 2 / (
            share * gain.mT + (1 - share) * gain
        )
    first, second = np.divmod(ratio.reshape(len(wins), -1).argmin(1), ARMS)
    return np.where(
        rng.random(len(wins)) < share[np.arange(len(wins)), first, second], first, second
    )


def rule(name: str, seeds: int, plain_seeds: int, speed: float) -> Row:
    model, found = pb.models.BetaBernoulli(ARMS), []
    policy = pb.Bayes(model, pb.Conjugate(), getattr(pb.rules, name)())
    run = simulation(pb.envs.FromPrior(model, n_arms=ARMS), policy, STEPS, seeds)
    ours, theirs = best_times(run, lambda: found.append(numpy_rule(name, plain_seeds)))
    ours, theirs = ours / seeds, theirs / plain_seeds
    detail = f"{STEPS / ours:,.0f} steps/s against {STEPS / theirs:,.0f}; regret "
    detail += f"{mean_and_se(run()['regret'].values.ravel())} and {mean_and_se(found[0])}"
    return limit(f"{name}, over the time of vectorised NumPy", ours / theirs, 1 / speed, detail)


ROWS: list[tuple[Any, ...]] = [
    (time_over, "SMC", "NUTS", 16, 1 / 1.5),
    (ten_times_the_rows,),
    (time_over, "Auto", "Laplace", 256, 3),
    (rule, "BayesUCB", 1024, 128, 10),
    (rule, "IDS", 128, 32, 3),
    (assess,),
]
