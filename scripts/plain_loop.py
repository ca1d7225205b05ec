"""Both experiments as a careful person writes them in float64 NumPy: one run, one step at a time.

Nothing here imports pp_bandits. The tests use it as an oracle and the benchmark as its baseline.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
MEANS = np.array([0.60, 0.20, 0.40, 0.15, 0.30, 0.50, 0.25, 0.45, 0.35, 0.90])


def bernoulli_run(policy: str, seed: int, steps: int = 2000, means: Floats = MEANS) -> float:
    """Expected regret of one run of greedy, epsilon, decaying, ucb or thompson."""
    rng = np.random.default_rng(seed)
    n_arms, best = len(means), means.max()
    wins, pulls, regret = np.zeros(n_arms), np.zeros(n_arms), 0.0
    for t in range(steps):
        if policy == "thompson":
            arm = int(rng.beta(1 + wins, 1 + pulls - wins).argmax())
        elif t < n_arms:
            arm = t
        elif policy == "ucb":
            arm = int((wins / pulls + np.sqrt(math.log(t + 1) / (2 * pulls))).argmax())
        elif rng.random() < {"greedy": 0, "epsilon": 0.1}.get(policy, max(0.02, 1 / (t + 1))):
            arm = int(rng.integers(n_arms))
        else:
            arm = int((wins / pulls).argmax())
        wins[arm] += rng.random() < means[arm]
        pulls[arm] += 1
        regret += best - means[arm]
    return float(regret)


def patients(rng: np.random.Generator, n: int) -> tuple[Floats, NDArray[np.int64], Floats]:
    """Features, right dose level, and each level's probability, for n simulated patients."""
    age, weight = rng.integers(2, 10, n), rng.normal(75, 15, n)
    vkorc1 = rng.choice(3, n, p=[0.35, 0.45, 0.20])
    cyp2c9, amiodarone = rng.random(n) < 0.2, rng.random(n) < 0.08
    centre = 55 - 2.2 * age + 0.4 * (weight - 75) - 10 * vkorc1 - 9 * cyp2c9 - 9 * amiodarone
    dose = centre + rng.normal(0, 7, n)
    erfc = np.vectorize(math.erfc)
    low, high = erfc((centre - 21) / 7 / 2**0.5) / 2, erfc((49 - centre) / 7 / 2**0.5) / 2
    measured = [np.ones(n), (age - 5.5) / 2.3, (weight - 75) / 15]
    x = np.column_stack([*measured, vkorc1 - 0.85, cyp2c9 - 0.2, amiodarone - 0.08])
    level = (dose >= 21).astype(np.int64) + (dose > 49)
    return x, level, np.column_stack([low, 1 - low - high, high])


def newton(x: Floats, y: Floats, start: Floats, prior_scale: float = 1.0) -> tuple[Floats, Floats]:
    """Mode and precision of a logistic regression with a Normal(0, prior_scale) prior."""
    w, prior = start, np.eye(len(start)) / prior_scale**2
    for _ in range(100):
        p = 1 / (1 + np.exp(-x @ w))
        precision = (x.T * (p * (1 - p))) @ x + prior
        gradient = x.T @ (y - p) - prior @ w
        step = np.linalg.solve(precision, gradient)
        decrement = step @ gradient
        w = w + (step if decrement < 4 else step * 2 / math.sqrt(decrement))
        if decrement < 1e-6:
            return w, precision
    raise ArithmeticError("Newton's method did not converge")


def dose_run(policy: str, seed: int, steps: int = 5000, refit_every: int = 10) -> float:
    """Expected regret of one run of fixed, greedy, epsilon, ucb or thompson."""
    rng = np.random.default_rng(seed)
    return logistic_run(policy, rng, *patients(rng, steps), refit_every)


def wide_table(n_arms: int, d: int, n_rows: int = 5000) -> tuple[Floats, NDArray[np.int64]]:
    """Features and labels: an intercept and d - 1 normals, and a multinomial logit of them."""
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(n_rows), rng.normal(0, math.sqrt(6 / d), (n_rows, d - 1))])
    return x, (x @ rng.normal(size=(d, n_arms)) + rng.gumbel(size=(n_rows, n_arms))).argmax(1)


def table_run(x: Floats, labels: NDArray[np.int64], n_arms: int, seed: int) -> float:
    """The mistakes of Thompson on one shuffle of a table."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(x))
    return logistic_run("thompson", rng, x[order], labels[order], np.eye(n_arms)[labels[order]])


def logistic_run(
    policy: str,
    rng: np.random.Generator,
    x: Floats,
    level: NDArray[np.int64],
    chances: Floats,
    refit_every: int = 10,
) -> float:
    (steps, d), k, best = x.shape, chances.shape[1], chances.max(axis=1)
    rows, rewards = np.empty((k, steps, d)), np.empty((k, steps))
    count, fitted = [0] * k, [0] * k
    mode, root, regret = np.zeros((k, d)), np.tile(np.eye(d), (k, 1, 1)), 0.0
    for t in range(steps):
        if policy == "fixed":
            arm = 1
        elif policy == "epsilon" and rng.random() < 0.1:
            arm = int(rng.integers(k))
        else:
            score = mode @ x[t]
            if policy in ("ucb", "thompson"):
                sd = np.sqrt(((x[t] @ root) ** 2).sum(axis=1))
                score = score + sd * (1 if policy == "ucb" else rng.standard_normal(k))
            arm = int((score + 1e-12 * rng.random(k)).argmax())
        rows[arm, count[arm]], rewards[arm, count[arm]] = x[t], level[t] == arm
        count[arm] += 1
        regret += best[t] - chances[t, arm]
        if policy != "fixed" and (t + 1) % refit_every == 0:
            for a, n in enumerate(count):
                if n > fitted[a]:
                    mode[a], precision = newton(rows[a, :n], rewards[a, :n], mode[a])
                    root[a], fitted[a] = np.linalg.cholesky(np.linalg.inv(precision)), n
    return float(regret)
