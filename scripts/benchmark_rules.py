"""The benchmark's rows for each rule's regret, and for the time of those that need chances."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from timing import Row, best_times, limit, mean_and_se

import pp_bandits as pb

RULES = "Greedy", "EpsilonGreedy", "UCB", "BayesUCB", "Thompson", "IDS"


def regrets(name: str) -> Row:
    rule, arms, row = getattr(pb.rules, name)(), pb.models.BetaBernoulli(10), {"rule": name}
    studies = {
        "ten arms": (
            pb.envs.FromPrior(arms, n_arms=10),
            pb.Bayes(arms, pb.Conjugate(), rule),
            1000,
            1000,
        )
    }
    for model in (pb.models.Logistic(3, 6), pb.models.Ordinal(3, 6)):
        policy = pb.Bayes(model, pb.Laplace(), rule, refit_every=10)
        studies[f"{type(model).__name__} dose"] = pb.envs.Dose(), policy, 5000, 128
    for label, (env, policy, steps, seeds) in studies.items():
        runs = pb.simulate(env, {name: policy}, steps=steps, seeds=seeds, record_every=steps)
        final = runs["regret"].values.ravel()
        row[label] = f"{mean_and_se(final)} ({final.max():.0f})"
    return row


def random_effects(x: jax.Array, arm: jax.Array, reward: jax.Array | None = None) -> None:
    """Three arms, 15 shared slopes, and each arm's own departure from them: 63 parameters."""
    levels = numpyro.sample("levels", dist.Normal().expand([3]).to_event(1))
    slopes = numpyro.sample("slopes", dist.Normal(0, 0.3).expand([15]).to_event(1))
    effects = numpyro.sample("effects", dist.Normal(0, 0.1).expand([3, 15]).to_event(2))
    logit = levels[arm] + jnp.sum((slopes + effects[arm]) * x, -1)
    numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


def over_thompson(what: str, env: pb.Environment, policy: pb.Bayes, seeds: int, most: float) -> Row:
    sizes = {"steps": 1000, "seeds": seeds, "record_every": 1000}
    policies = policy, dataclasses.replace(policy, rule=pb.rules.Thompson())
    jobs = [functools.partial(pb.simulate, env, {"it": each}, **sizes) for each in policies]
    for job in jobs:
        job()
    theirs, thompsons = best_times(*jobs)
    detail = f"{theirs:.2f} s against {thompsons:.2f} s, for {seeds:,} runs of 1,000 steps"
    return limit(f"{what}, over Thompson's time", theirs / thompsons, most, detail)


def floored() -> Row:
    env = pb.envs.FromPrior(random_effects, n_arms=3, n_features=15)
    rule = pb.rules.Floored(pb.rules.Thompson(), floor=0.05)
    policy = pb.Bayes(random_effects, pb.Laplace(), rule, refit_every=10)
    return over_thompson("A floor, with 63 linked parameters", env, policy, seeds=64, most=3)


def top_two() -> Row:
    env = pb.envs.Bernoulli([0.5, 0.45, 0.4, 0.4, 0.3])
    policy = pb.Bayes(pb.models.BetaBernoulli(5), pb.Conjugate(), pb.rules.TopTwo())
    return over_thompson("TopTwo on five Beta arms", env, policy, seeds=2048, most=50)


CHANCES = [(floored,), (top_two,)]
ROWS = [(regrets, name) for name in RULES]
