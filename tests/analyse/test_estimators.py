"""Coverage of replay's intervals, on logs that plain NumPy makes and whose truth is known."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtr

from pp_bandits.analyse import estimators
from pp_bandits.analyse.evidence import Evidence, changes_over_time

TRIAL = np.array([0.25, 0.25, 0.32])


def clicks(rng, means):
    return 1.0 * (rng.random(means.shape) < means)


def lognormal(sigma):
    return lambda rng, means: means * rng.lognormal(-(sigma**2) / 2, sigma, means.shape)


def purchases(rng, means):
    return clicks(rng, means) * rng.lognormal(-0.5, 1, means.shape)


def normal(rng, means):
    return rng.normal(means)


def even(wins, pulls, last, rng):
    return last


def floored(probs, floor):
    return floor + (1 - floor * probs.shape[-1]) * probs


def p_best(wins, pulls, among=1.0):
    """By quadrature, for normal approximations to the beta posteriors."""
    mean = (wins + 1) / (pulls + 2)
    sd = np.sqrt(mean * (1 - mean) / (pulls + 3))
    mean = np.where(among > 0, mean, -9)
    nodes, weights = np.polynomial.hermite_e.hermegauss(12)
    at = mean[..., None] + sd[..., None] * nodes
    below = ndtr((at[:, :, None] - mean[:, None, :, None]) / sd[:, None, :, None])
    found = (below.prod(2) / ndtr(nodes)) @ weights * (among > 0)
    return found / found.sum(1, keepdims=True)


def thompson(floor):
    return lambda wins, pulls, last, rng: floored(p_best(wins, pulls), floor)


def epsilon_greedy(wins, pulls, last, rng):
    scores = (wins + 1) / (pulls + 2) + 1e-9 * rng.random(wins.shape)
    return floored(scores == scores.max(1, keepdims=True), 0.1 / wins.shape[1])


def dropping(wins, pulls, last, rng):
    """Equal allocation; every 100 patients from 300, arms with under 5% of being best go."""
    if pulls[0].sum() < 300 or pulls[0].sum() % 100:
        return last
    kept = p_best(wins, pulls, last) >= 0.05
    return kept / kept.sum(1, keepdims=True)


def make_logs(n_logs, means, n, logger=even, pay=clicks, start=None, block=20):
    """Arms, propensities and rewards, each `[log, row]`."""
    rng, means = np.random.default_rng(0), np.array(means)
    arms, block = np.arange(len(means)), n if logger is even else block
    probs = np.tile(start or np.full(len(means), 1 / len(means)), (n_logs, 1))
    wins, pulls, blocks = np.zeros(probs.shape), np.zeros(probs.shape), []
    for _ in range(n // block):
        probs = logger(wins, pulls, probs, rng)
        arm = (rng.random((n_logs, block, 1)) > probs.cumsum(1)[:, None, :-1]).sum(-1)
        reward, chosen = pay(rng, means[arm]), arm[..., None] == arms
        wins, pulls = wins + (chosen * reward[..., None]).sum(1), pulls + chosen.sum(1)
        blocks.append((arm, np.take_along_axis(probs, arm, 1), reward))
    return [np.concatenate(column, 1) for column in zip(*blocks, strict=True)]


def measure(n_logs, means, *args, **options):
    """`reliable[log, policy]` and `covers[log, policy, estimator]`, for three fixed policies."""
    n_arms = len(means)
    policies = [np.eye(n_arms)[0], np.eye(n_arms)[-1], np.full(n_arms, 1 / n_arms)]
    reliable, covers = np.zeros((n_logs, 3), bool), np.zeros((n_logs, 3, 3), bool)
    logs = zip(*make_logs(n_logs, means, *args, **options), strict=True)
    for at, (arm, prob, reward) in enumerate(logs):
        evidence = Evidence(arm, prob, reward, n_arms)
        predicted = estimators.predicted_rewards(np.zeros((len(arm), 0)), arm, reward, n_arms)
        on_log = predicted[np.arange(len(arm)), arm]
        low, high = (0, 1) if set(reward) <= {0, 1} else (reward.min(), reward.max())
        for number, policy in enumerate(policies):
            weights = policy[arm] / prob
            found = {
                "ips": estimators.ips(weights, reward),
                "snips": estimators.snips(weights, reward),
                "dr": estimators.doubly_robust(weights, reward, predicted @ policy, on_log),
            }
            valued, fault = evidence.of_weights(found, weights)
            reliable[at, number] = not fault
            for which, each in enumerate(valued.values()):
                assert not each.ess or low <= each.lower <= each.value <= each.upper <= high
                covers[at, number, which] = each.lower <= policy @ means <= each.upper
    return reliable, covers


# The log, and the least share of logs on which each of the three policies must be reliable.
CASES = {
    "uniform": ({"means": [0.3, 0.5, 0.6], "n": 1000}, 0.99),
    "fixed propensities": ({"means": [0.3, 0.5, 0.6], "n": 2000, "start": [0.1, 0.2, 0.7]}, 0.99),
    "one rare arm": ({"means": [0.2, 0.005], "n": 420}, 0.99),
    "rare, 1,500 rows": ({"means": [0.005, 0.005], "n": 1500}, 0),
    "rare, 3,000 rows": ({"means": [0.005, 0.005], "n": 3000}, 0),
    "rare, 10,000 rows": ({"means": [0.005, 0.005], "n": 10_000}, 0.99),
    "nearly always 1": ({"means": [0.995, 0.8], "n": 600}, 0.99),
    "normal round 100": ({"means": [100, 101], "n": 600, "pay": normal}, 0.99),
    "lognormal 1": ({"means": [1, 2], "n": 600, "pay": lognormal(1)}, 0.98),
    "lognormal 2": ({"means": [1, 2], "n": 2000, "pay": lognormal(2)}, 0.9),
    "purchases": ({"means": [0.02, 0.03], "n": 4000, "pay": purchases}, 0.9),
    "thompson": ({"means": TRIAL, "n": 1000, "logger": thompson(0)}, 0.15),
    "thompson, equal arms": ({"means": [0.3, 0.3], "n": 2000, "logger": thompson(0)}, 0.5),
    "thompson, floor 0.01": ({"means": TRIAL, "n": 2000, "logger": thompson(0.01)}, 0.2),
    "thompson, floor 0.05": ({"means": TRIAL, "n": 2000, "logger": thompson(0.05)}, 0.95),
    "thompson, rare": ({"means": [0.005, 0.01], "n": 6000, "logger": thompson(0.05)}, 0.15),
    "epsilon-greedy": ({"means": TRIAL, "n": 3000, "logger": epsilon_greedy}, 0.3),
    "dropped arms": ({"means": TRIAL, "n": 2000, "logger": dropping}, 0),
    "dropped, equal arms": ({"means": [0.25] * 3, "n": 2000, "logger": dropping}, 0.15),
    "dropped, far apart": ({"means": [0.1, 0.45, 0.5], "n": 1000, "logger": dropping}, 0),
}


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_reliable_intervals_cover(name):
    options, least = CASES[name]
    reliable, covers = measure(1000, **options)
    assert (reliable.mean(0) >= least).all() and reliable.any()
    trusted = [covers[reliable[:, at], at] for at in range(3)]
    found = np.ravel([each.mean(0) for each in trusted if len(each) >= 50])
    print(f"| {name} | reliable {reliable.mean(0)} | covers {found.min():.3f} {found.max():.3f} |")
    for each in trusted:
        assert stats.binom.cdf(each.sum(0).min(), len(each), 0.95) > 0.001


@pytest.mark.parametrize("name", ["one rare arm", "lognormal 2", "thompson", "dropped arms"])
def test_reliable_intervals_cover_on_a_few_logs(name):
    reliable, covers = measure(150, **CASES[name][0])
    assert reliable.sum() > 100
    assert stats.binom.cdf(covers[reliable].sum(0).min(), reliable.sum(), 0.95) > 0.001


@pytest.mark.parametrize(("wins", "n"), [(0, 220), (3, 150), (60, 200), (149, 150)])
def test_equal_weights_give_at_least_clopper_and_pearsons_interval(wins, n):
    reward, ones = 1.0 * (np.arange(n) < wins), np.ones(n)
    evidence = Evidence(np.zeros(n, int), ones, reward, 1)
    found = evidence.of_weights({"snips": estimators.snips(ones, reward)}, ones)[0]["snips"]
    exact = stats.binomtest(wins, n).proportion_ci()
    assert found.lower <= exact.low + 1e-4 and found.upper >= exact.high - 1e-4
    assert found.upper - found.lower < 1.1 * (exact.high - exact.low)


def test_loggers_that_learn_are_told_from_fixed_ones_that_read_a_context():
    for logger in (thompson(0), thompson(0.1), epsilon_greedy):
        arms, probs, _ = make_logs(50, TRIAL, 1000, logger)
        assert np.mean(list(map(changes_over_time, arms, probs))) > 0.9
    rng = np.random.default_rng(0)
    first = rng.uniform(0.1, 0.9, (300, 1000))
    arms = 1 * (rng.random(first.shape) > first)
    assert sum(map(changes_over_time, arms, np.where(arms, 1 - first, first))) <= 4
