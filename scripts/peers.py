"""Thompson sampling on both experiments in other libraries, and in NumPy vectorised over seeds.

Each function plays `seeds` runs and returns their expected regrets. A library is imported only when
used; the `peers` extra installs them. On the dose, libraries choose for ten patients in one call,
which is the fastest way to use them at this refit interval.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from plain_loop import MEANS, Floats, patients

BLOCK = 10
Choose = Callable[..., Any]
Learn = Callable[..., Any]
Player = Callable[[int], tuple[Choose, Learn]]


def _bernoulli(player: Player, seeds: int, steps: int) -> Floats:
    regret = np.zeros(seeds)
    for seed in range(seeds):
        rng, (choose, learn) = np.random.default_rng([seed, 1]), player(seed)
        for _ in range(steps):
            arm = choose()
            learn(arm, int(rng.random() < MEANS[arm]))
            regret[seed] += MEANS.max() - MEANS[arm]
    return regret


def _dose(player: Player, seeds: int, steps: int) -> Floats:
    regret = np.zeros(seeds)
    for seed in range(seeds):
        x, level, chances = patients(np.random.default_rng([seed, 1]), steps)
        choose, learn = player(seed)
        for rows in np.arange(steps).reshape(-1, BLOCK):
            arms = np.asarray(choose(x[rows]))
            learn(x[rows], arms, (arms == level[rows]).astype(float))
            regret[seed] += (chances[rows].max(1) - chances[rows, arms]).sum()
    return regret


def numpy_bernoulli(seeds: int, steps: int) -> Floats:
    rng, runs = np.random.default_rng(0), np.arange(seeds)
    alpha, beta = np.ones((2, seeds, len(MEANS)))
    for _ in range(steps):
        arm = rng.beta(alpha, beta).argmax(1)
        won = rng.random(seeds) < MEANS[arm]
        alpha[runs, arm] += won
        beta[runs, arm] += ~won
    return (alpha + beta - 2) @ (MEANS.max() - MEANS)


def numpy_ucb(seeds: int, steps: int) -> Floats:
    rng, runs = np.random.default_rng(0), np.arange(seeds)
    wins, pulls = np.zeros((2, seeds, len(MEANS)))
    for t in range(steps):
        if t < len(MEANS):
            arm = np.full(seeds, t)
        else:
            arm = (wins / pulls + np.sqrt(np.log(t + 1) / 2 / pulls)).argmax(1)
        wins[runs, arm] += rng.random(seeds) < MEANS[arm]
        pulls[runs, arm] += 1
    return pulls @ (MEANS.max() - MEANS)


def numpy_klucb(seeds: int, steps: int) -> Floats:
    """By bisection, to a thousandth of the distance from the sample mean to Pinsker's bound."""
    rng, runs = np.random.default_rng(0), np.arange(seeds)
    wins, pulls = np.zeros((2, seeds, len(MEANS)))
    for t in range(steps):
        arm = np.full(seeds, t)
        if t >= len(MEANS):
            mean = (wins / pulls).clip(1e-12, 1 - 1e-12)
            level = np.log(t + 1) / pulls
            least = mean * np.log(mean) + (1 - mean) * np.log(1 - mean) - level
            low, high = mean, np.minimum(mean + np.sqrt(level / 2), 1 - 1e-12)
            for _ in range(10):
                middle = (low + high) / 2
                is_near = mean * np.log(middle) + (1 - mean) * np.log(1 - middle) >= least
                low, high = np.where(is_near, middle, low), np.where(is_near, high, middle)
            arm = low.argmax(1)
        wins[runs, arm] += rng.random(seeds) < MEANS[arm]
        pulls[runs, arm] += 1
    return pulls @ (MEANS.max() - MEANS)


def bayesianbandits_bernoulli(seeds: int, steps: int) -> Floats:
    import bayesianbandits as bb

    def player(seed: int) -> tuple[Choose, Learn]:
        arms = [
            bb.Arm(arm, lambda p: p[..., 1], bb.DirichletClassifier({0: 1.0, 1: 1.0}))
            for arm in range(len(MEANS))
        ]
        agent = bb.Agent(arms, bb.ThompsonSampling(), random_seed=seed)
        return lambda: agent.pull()[0], lambda _, reward: agent.update(np.array([reward]))

    return _bernoulli(player, seeds, steps)


def mabwiser_bernoulli(seeds: int, steps: int) -> Floats:
    from mabwiser.mab import MAB, LearningPolicy

    def player(seed: int) -> tuple[Choose, Learn]:
        agent = MAB(list(range(len(MEANS))), LearningPolicy.ThompsonSampling(), seed=seed)
        agent.fit([], [])
        return agent.predict, lambda arm, reward: agent.partial_fit([arm], [reward])

    return _bernoulli(player, seeds, steps)


def bayesianbandits_dose(seeds: int, steps: int) -> Floats:
    import bayesianbandits as bb

    def player(seed: int) -> tuple[Choose, Learn]:
        arms = [bb.Arm(arm, learner=bb.BayesianGLM(alpha=1.0, link="logit")) for arm in range(3)]
        agent = bb.ContextualAgent(arms, bb.ThompsonSampling(), random_seed=seed)

        def learn(x: Floats, chosen: Any, reward: Floats) -> None:
            for arm in np.unique(chosen).tolist():
                agent.select_for_update(arm).update(x[chosen == arm], reward[chosen == arm])

        return agent.pull, learn

    return _dose(player, seeds, steps)


def mabwiser_dose(seeds: int, steps: int) -> Floats:
    """MABWiser has no logistic model, so this is linear Thompson."""
    from mabwiser.mab import MAB, LearningPolicy

    def player(seed: int) -> tuple[Choose, Learn]:
        agent = MAB([0, 1, 2], LearningPolicy.LinTS(alpha=0.5), seed=seed)
        agent.fit([], [], np.zeros((0, 6)))
        return agent.predict, lambda x, arms, reward: agent.partial_fit(arms, reward, x)

    return _dose(player, seeds, steps)


def contextualbandits_dose(seeds: int, steps: int) -> Floats:
    """Its logistic Thompson has no partial fit, so each block refits all rows."""
    from contextualbandits.online import LogisticTS

    def player(seed: int) -> tuple[Choose, Learn]:
        agent = LogisticTS(3, multiplier=1.0, fit_intercept=False, random_state=seed + 1, njobs=1)
        history: list[tuple[Any, ...]] = []

        def learn(*block: Any) -> None:
            history.append(block)
            agent.fit(*map(np.concatenate, zip(*history, strict=True)))

        return agent.predict, learn

    return _dose(player, seeds, steps)
