"""The benchmark's rows for sweeps, users' own models, trials, delays, masks and discounts."""

import functools
import subprocess
import sys
import tempfile
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import plain_loop
from scipy import special
from timing import Row, best_times, limit, timed

import pp_bandits as pb

SWEEP = """
import time, pp_bandits as pb
def study(scale, c):
    model = pb.models.Logistic(3, 6, prior_scale=scale)
    policy = pb.Bayes(model, pb.Laplace(), pb.rules.UCB(c=c), refit_every=10)
    return pb.envs.Dose(), {{"ucb": policy}}
sweep, started = pb.sweep, time.perf_counter()
sweep(study, {grid}, steps=500, seeds=16)
print(time.perf_counter() - started)
"""
TRIAL_MEANS, LOOKS = [0.25, 0.25, 0.32], range(300, 2001, 100)


def cold_sweep() -> Row:
    def seconds(grid: dict[str, list[float]]) -> float:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", SWEEP.format(grid=grid)]
            return float(subprocess.check_output(command, cwd=folder))

    one = seconds({"scale": [1], "c": [1]})
    many = seconds({"scale": [0.1, 0.3, 1, 3, 10], "c": [0.5, 1, 2]})
    detail = f"{many:.1f} s against {one:.1f} s"
    return limit("A 5 by 3 sweep from cold, over one point", many / one, 1.5, detail)


def own_logistic(x: Any, arm: Any, reward: Any = None) -> None:
    w = numpyro.sample("w", dist.Normal().expand([3, 6]).to_event())
    logit = numpyro.deterministic("value", (w[arm] * x).sum(-1))
    numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


def laplace(model: Any = None, **options: Any) -> pb.Policy:
    model = model or pb.models.Logistic(3, 6)
    return pb.Bayes(model, pb.Laplace(), pb.rules.Thompson(), refit_every=10, **options)


def simulation(env: pb.Environment, policy: pb.Policy, steps: int, seeds: int, **more: Any) -> Any:
    def run() -> Any:
        return pb.simulate(env, {"p": policy}, steps=steps, seeds=seeds, record_every=steps, **more)

    run()
    return run


def own_model() -> Row:
    models = own_logistic, None
    own, builtin = best_times(*(simulation(pb.envs.Dose(), laplace(m), 5000, 512) for m in models))
    what = "Laplace Thompson with one's own model, traced and audited: seconds more"
    return limit(what, own - builtin, 1, f"{own:.2f} s against {builtin:.2f} s")


def own_agent() -> Row:
    agent = pb.Agent(laplace(own_logistic), n_arms=3, n_features=6)
    x, level, _ = plain_loop.patients(np.random.default_rng(0), 500)

    def play(rows: range) -> None:
        for row in rows:
            arm = agent.choose(x[row]).arm
            agent.update(x[row], arm, arm == level[row])

    play(range(300))
    milliseconds = timed(lambda: play(range(300, 500)))[0] * 5
    return limit("Agent with one's own model, ms", milliseconds, np.inf, "mean of 200 patients")


def masked(env: Any, mask: bool) -> pb.Environment:
    """The same environment as a user's, so that only the mask differs between the two."""

    class Offers(pb.Environment):
        n_arms, n_features = env.n_arms, env.n_features

        def step(self, state: Any, t: Any, key: Any) -> Any:
            now = env.step(state, t, key)[1]
            luck = pb.envs.Bernoulli([0.5]).step(state, t, key)[1].rewards > 0
            closed = (jnp.arange(self.n_arms) % 2 == t % 2) & luck
            return state, replace(now, available=~closed) if mask else now

    return Offers()


def overhead(feature: str, work: str) -> Row:
    env, policy, size = pb.envs.Dose(), laplace(), (5000, 64)
    if work == "Beta Thompson":
        env, size = pb.envs.Bernoulli(plain_loop.MEANS), (2000, 4096)
        policy = pb.Bayes(pb.models.BetaBernoulli(10), pb.Conjugate(), pb.rules.Thompson())
    changed, usual = best_times(
        simulation(
            masked(env, True) if feature == "mask" else env,
            replace(policy, discount=0.99) if feature == "discount" else policy,
            *size,
            delay=100 * (feature == "delay"),
        ),
        simulation(masked(env, False) if feature == "mask" else env, policy, *size),
    )
    detail = f"{changed:.2f} s against {usual:.2f} s"
    return limit(f"{work} with a {feature}, over the time without", changed / usual, 1.5, detail)


def numpy_trials(n: int, delay: int = 100, floor: float = 0.2) -> float:
    """The share of trials with a winner: all trials at once, and a block of patients at a time."""
    rng, grid = np.random.default_rng(0), (np.arange(400) + 0.5) / 400
    counts, shares = np.zeros((20, 2, n, 3)), np.full((n, 3), 1 / 3)
    active, running = np.ones((n, 3), bool), np.ones(n, bool)
    enrolled = 0
    for look in LOOKS:
        while enrolled < min(look + delay, 2000):
            pulls = rng.multinomial(100, shares)
            wins = rng.binomial(pulls, TRIAL_MEANS)
            counts[enrolled // 100], enrolled = (wins, pulls - wins), enrolled + 100
        a, b = 1 + counts[: look // 100, :, running].sum(0)[..., None]
        mass = special.softmax((a - 1) * np.log(grid) + (b - 1) * np.log1p(-grid), -1)
        cdf, kept = (mass.cumsum(-1) - mass / 2).clip(1e-300), active[running]
        for _ in range(2):
            own = np.where(kept[..., None], cdf, 1)
            best = (mass / own * own.prod(1, keepdims=True)).sum(-1) * kept
            best /= best.sum(1, keepdims=True)
            kept &= best >= 0.01
        raised, stops = np.zeros_like(kept), best.max(1) > 0.99
        for _ in range(3):
            rest = best * (kept & ~raised)
            room = 1 - floor * raised.sum(1, keepdims=True)
            chances = np.where(raised, floor, rest * room / rest.sum(1, keepdims=True))
            raised |= kept & (chances < floor)
        active[running], shares[running] = kept, chances
        running[running] = ~stops
    return float(1 - running.mean())


def trial(n: int = 4096) -> Row:
    rule = pb.rules.Floored(pb.rules.Thompson(), floor=0.2)
    design = pb.Trial(pb.Bayes(pb.models.BetaBernoulli(3), pb.Conjugate(), rule), looks=LOOKS)
    run = simulation(pb.envs.Bernoulli(TRIAL_MEANS), design, 2000, n, delay=100)
    ours, theirs = best_times(run, lambda: numpy_trials(n))
    winners = f"{float((run()['winner'] >= 0).mean()):.3f} and {numpy_trials(n):.3f} have a winner"
    detail = f"{n / ours:,.0f} trials/s against {n / theirs:,.0f}; {winners}"
    return limit("The three-arm trial, over the time of vectorised NumPy", ours / theirs, 1, detail)


def numpy_futility(n: int, looks: range) -> float:
    """The share of futile trials: all at once, a block of patients at a time, on a grid."""
    rng, grid, margin = np.random.default_rng(0), (np.arange(400) + 0.5) / 400, 16
    counts, active, control = np.ones((2, n, 3)), np.ones((n, 3), bool), np.zeros(n, int)
    running, futile = np.ones(n, bool), np.zeros(n, bool)
    for more in np.diff([0, *looks]):
        kept, own, runs = active[running], control[running], np.arange(running.sum())
        pulls = rng.multinomial(more, kept / kept.sum(1, keepdims=True))
        wins = rng.binomial(pulls, TRIAL_MEANS)
        counts[:, running] += wins, pulls - wins
        a, b = counts[:, running, :, None]
        mass = special.softmax((a - 1) * np.log(grid) + (b - 1) * np.log1p(-grid), -1)
        cdf = mass.cumsum(-1) - mass / 2
        ahead, far_ahead = mass @ cdf.mT, mass[..., margin:] @ cdf[..., :-margin].mT
        for _ in range(3):
            better = np.where(kept, ahead[runs, :, own], 0)
            kept &= better >= 0.01
            kept[runs, own] = better.max(1) <= 0.99
            own = np.where(better.max(1) > 0.99, better.argmax(1), own)
        dropped = kept & (far_ahead[runs, :, own] < 0.1) & (np.arange(3) != own[:, None])
        kept &= ~dropped
        active[running], control[running], goes_on = kept, own, kept.sum(1) > 1
        futile[running] = dropped.any(1) & ~goes_on
        running[running] = goes_on
    return float(futile.mean())


def futility(against: str, n: int = 8192) -> Row:
    looks, env = range(400, 2001, 200), pb.envs.Bernoulli(TRIAL_MEANS)
    policy = pb.Bayes(pb.models.BetaBernoulli(3), pb.Conjugate(), pb.rules.Proportional(power=0))
    design = pb.Trial(policy, looks=looks, control=0, futility=(0.04, 0.9), promote=True)
    run = simulation(env, design, 2000, n)
    if against == "vectorised NumPy":
        other, most = functools.partial(numpy_futility, n, looks), 1
    else:
        other, most = simulation(env, pb.Trial(policy, looks=looks), 2000, n), 2
    ours, theirs = best_times(run, other)
    futile = float((run()["ending"] == "futility").mean()), numpy_futility(n, looks)
    detail = f"{n / ours:,.0f} trials/s against {n / theirs:,.0f}; "
    detail += "{:.3f} are futile, and {:.3f} of NumPy's".format(*futile)
    return limit(f"The futility design, over the time of {against}", ours / theirs, most, detail)


def with_a_control(n: int = 8192) -> Row:
    policy = pb.Bayes(pb.models.BetaBernoulli(3), pb.Conjugate(), pb.rules.Proportional(power=0))
    design = pb.Trial(policy, looks=range(400, 2001, 200), control=0, futility=(0.04, 0.9))
    (seconds,) = best_times(simulation(pb.envs.Bernoulli(TRIAL_MEANS), design, 2000, n))
    return {"work": "A control and futility", "trials/s": f"{n / seconds:,.0f}", "cost": seconds}


ROWS: list[tuple[Any, ...]] = [
    (cold_sweep,),
    (own_model,),
    (own_agent,),
    (trial,),
    (futility, "vectorised NumPy"),
    (futility, "one with no control"),
    *(
        (overhead, feature, work)
        for work in ("Beta Thompson", "Laplace Thompson")
        for feature in ("delay", "mask", "discount")
    ),
]
