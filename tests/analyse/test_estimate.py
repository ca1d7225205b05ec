"""Estimates and replays under drift, and propensities that a log's arms contradict."""

import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_mean
from scipy import stats

import pp_bandits as pb
from pp_bandits.analyse import drift, estimate
from pp_bandits.analyse.propensities import contradiction
from pp_bandits.cli import main
from tests.analyse.test_estimators import CASES, TRIAL, make_logs, thompson

FIRST = {"first": pb.policies.Fixed(0)}


def drawn(seed, means, chances):
    """A log from each row's means and chances, `[row, arm]`."""
    rng = np.random.default_rng(seed)
    rows = np.arange(len(means))
    arm = (rng.random((len(rows), 1)) > chances.cumsum(1)[:, :-1]).sum(1)
    reward = rng.random(len(rows)) < means[rows, arm]
    return pb.as_log(arm=arm, reward=reward, prob=chances[rows, arm], n_arms=means.shape[1])


def two(second):
    return np.column_stack([1 - second, second])


def without_propensities(log):
    return log.assign(prob=log["prob"] * np.nan)


def scenarios(n):
    time = np.linspace(0, 1, n)
    rising = np.column_stack([0.1 + 0.3 * time] * 2)
    crossing = two(0.1 + 0.8 * time**2)
    wave = np.sin(20 * np.pi * time)
    late = time[:, None] > 0.4
    jump = np.where(late, [0.9, 0.5, 0.6], [0.1, 0.3, 0.4])
    sick = np.random.default_rng([0, 1]).random(n) < 0.5
    return {
        "rising share": (rising, two(0.5 + 0.4 * time)),
        "fixed shares": (crossing, two(np.full(n, 0.3))),
        "days and nights": (0.4 + 0.3 * np.column_stack([wave, wave]), two(0.5 + 0.4 * wave)),
        "dropped": (jump, np.where(late, [0, 0.5, 0.5], 1 / 3)),
        "added": (jump, np.where(late, 1 / 3, [0, 0.5, 0.5])),
        "certain": (rising, two(1.0 * late[:, 0])),
        "covariate": (rising + 0.5 * sick[:, None], two(np.where(sick, 0.9, 0.1))),
    }


def misses(found, truth, prefix=""):
    """For each log, arm and pair."""
    gaps = truth[:, None] - truth
    arms = (found[f"{prefix}lower"] > truth) | (found[f"{prefix}upper"] < truth)
    pairs = found[f"{prefix}difference_lower"] > gaps
    return arms.values, (pairs | (found[f"{prefix}difference_upper"] < gaps)).values


def assert_covers(missed):
    for each in missed:
        assert stats.binom.sf(each.sum(0).max() - 1, len(each), 0.05) > 0.001


@pytest.mark.parametrize("n_logs", [30, pytest.param(500, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", scenarios(2))
def test_intervals_hold_the_average_under_drift(name, n_logs):
    means, chances = scenarios(2000)[name]
    found = xr.concat([pb.estimate(drawn(seed, means, chances)) for seed in range(n_logs)], "log")
    missed = misses(found, means.mean(0))
    print(name, [1 - each.mean(0).max() for each in missed])
    assert_covers(missed)
    for arm in np.flatnonzero(chances.all(0)):
        assert_mean(found["value"][:, arm], means[:, arm].mean())
        assert (found["upper"] - found["lower"])[:, arm].mean() < 0.25


def test_an_interval_holds_when_the_reader_stops_at_the_worst_row():
    means, chances = scenarios(1500)["rising share"]
    missed = []
    for seed in range(60):
        log = drawn(seed, means, chances)
        terms = ((log["arm"] == 0) * (log["reward"] - means[:, 0]) / log["prob"]).values
        stop = 20 + (abs(terms.cumsum()) / np.sqrt((terms**2).cumsum() + 1))[20:].argmax() + 1
        missed.append(misses(pb.estimate(log.isel(step=slice(stop))), means[:stop].mean(0)))
    assert_covers(map(np.array, zip(*missed, strict=True)))


def test_a_dropped_arm_is_compared_over_the_rows_in_which_it_was_open(tmp_path, capsys):
    means, chances = scenarios(4000)["dropped"]
    log = drawn(0, means, chances)
    found = pb.estimate(log)
    assert 1550 < found["open_rows"][0] <= 1600 and (found["open_rows"][1:] == 4000).all()
    assert found["open_lower"][0] < 0.1 < found["open_upper"][0] < 0.2 < 0.6 < found["upper"][0]
    assert 0 < found["open_difference_lower"][2, 0] < 0.3 < found["open_difference_upper"][2, 0]
    assert abs(found["open_difference"][2, 0] - 0.3) < 4 * np.sqrt(0.33 / 533)
    log[["arm", "reward", "prob"]].to_dataframe().to_csv(tmp_path / "log.csv")
    flags = "--arm arm --reward reward --propensity prob --quiet --out"
    assert main(["estimate", str(tmp_path / "log.csv"), *flags.split(), str(tmp_path)]) == 0
    assert "stops choosing '0'" in " ".join(capsys.readouterr().out.split())
    assert (pd.read_csv(tmp_path / "estimate_open_differences.csv")["95% from"] > 0).any()


@pytest.mark.parametrize("means", [[0.3, 0.4], [0.005, 0.01], [0.99, 0.98], [0.02] * 8])
def test_fixed_shares_cost_little_width(means):
    """Against the normal interval, which a confidence sequence exceeds by about 1.7 times."""
    shape = 6000 * len(means), len(means)
    found = pb.estimate(drawn(0, np.broadcast_to(means, shape), np.full(shape, 1 / len(means))))
    variance = (found["value"] * (1 - found["value"]) / found["pulls"]).values
    assert (found["upper"] - found["lower"] < 2.2 * 3.92 * np.sqrt(variance)).all()
    width = (found["difference_upper"] - found["difference_lower"])[0, 1]
    assert width < 2.2 * 3.92 * np.sqrt(variance[:2].sum())


@pytest.mark.parametrize("name", ["rising share", "fixed shares", "dropped"])
@pytest.mark.parametrize("keys", [["arm"], ["reward"], ["reward", "arm"], ["prob"]])
def test_a_sorted_file_is_estimated_too(name, keys):
    means, chances = scenarios(6000)[name]
    logs = (drawn(seed, means, chances) for seed in range(4))
    found = [pb.estimate(log.isel(step=np.lexsort([log[key] for key in keys]))) for log in logs]
    assert_covers(misses(xr.concat(found, "log"), means.mean(0)))
    assert all((each["upper"] - each["lower"])[1] < 0.15 for each in found)


def test_rounded_propensities_and_a_log_of_only_some_arms():
    log = drawn(0, np.tile([0.2, 0.5, 0.9], (3000, 1)), np.full((3000, 3), 1 / 3))
    xr.testing.assert_allclose(pb.estimate(log.assign(prob=log["prob"].round(2))), pb.estimate(log))
    some = log.isel(step=log["arm"] < 2, arm_name=[0, 1])
    xr.testing.assert_allclose(pb.estimate(some), pb.estimate(some.assign(prob=some["prob"] * 1.5)))


def test_many_arms_take_their_differences_from_their_own_limits(monkeypatch):
    monkeypatch.setattr(estimate, "MOST_PAIRED_ROWS", 0)
    found = pb.estimate(drawn(0, np.full((900, 4), 0.3), np.full((900, 4), 0.25)))
    assert found["difference_lower"][0, 1] == found["lower"][0] - found["upper"][1]


@pytest.mark.parametrize("name", ["rising share", "days and nights", "dropped", "certain"])
def test_without_propensities_drift_that_could_fake_a_difference_is_refused(name):
    with pytest.raises(ValueError, match="rewards drift .* shares change"):
        pb.estimate(without_propensities(drawn(0, *scenarios(2000)[name])))


@pytest.mark.parametrize("n_logs", [60, pytest.param(500, marks=pytest.mark.long)])
@pytest.mark.parametrize("rise", [0.06, 0.12, 0.2])
def test_without_propensities_a_drift_too_slight_to_prove_fakes_no_difference(rise, n_logs):
    late = np.arange(2000) >= 1020
    means = np.column_stack([0.2 + rise * late] * 2)
    logs = [drawn(seed, means, two(np.where(late, 0.9, 0.1))) for seed in range(n_logs)]
    kept = [log for log in logs if not is_refused(log["arm"].values, log["reward"].values)]
    false = sum(
        (pb.estimate(without_propensities(log))["difference_lower"] > 0).any() for log in kept
    )
    print(rise, len(kept) / n_logs, float(false) / n_logs)
    assert stats.binom.sf(false - 1, n_logs, 0.05) > 0.001


def is_refused(arm, reward):
    return drift.could_confound(arm, reward) and drift.is_plain(arm, reward)


def test_without_propensities_drift_alone_or_adaptation_alone_is_not_refused():
    arms, _, rewards = make_logs(200, TRIAL, 1000, thompson(0))
    assert sum(map(is_refused, arms, rewards)) <= 1
    logs = [drawn(seed, *scenarios(2000)["fixed shares"]) for seed in range(100)]
    refused = [is_refused(log["arm"].values, log["reward"].values) for log in logs]
    assert stats.binom.sf(sum(refused) - 1, 100, 0.01) > 0.001
    counts = pb.as_log(arm=[0] * 400 + [1] * 400, reward=([1] * 100 + [0] * 300) * 2, n_arms=2)
    assert pb.estimate(counts)["value"].values.tolist() == [0.25, 0.25]


@pytest.mark.filterwarnings("ignore::pp_bandits.HealthWarning")
@pytest.mark.parametrize("n_logs", [10, pytest.param(200, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ["rising share", "fixed shares", "days and nights", "dropped"])
def test_replay_holds_the_average_under_drift(name, n_logs):
    means, chances = scenarios(2000)[name]
    logs = (drawn(seed, means, chances) for seed in range(n_logs))
    found = xr.concat([pb.replay(log, FIRST, seeds=5) for log in logs], "log")
    missed = ((found["lower"] > means[:, 0].mean()) | (found["upper"] < means[:, 0].mean())).values
    print(name, 1 - missed.mean(0))
    assert_covers([missed])


COLUMNS = {
    "low": np.full(1500, 0.3),
    "high": np.full(1500, 0.8),
    "rising": np.linspace(0.5, 0.9, 1500),
    "round a half": np.random.default_rng(1).uniform(0.3, 0.7, 1500),
}


# Among three arms, chances round a half could be those of arms that were not always on offer.
@pytest.mark.parametrize(
    ("name", "n_arms"), [*((name, 2) for name in COLUMNS), ("low", 3), ("high", 3), ("rising", 3)]
)
@pytest.mark.parametrize("fixed", [0, 1])
def test_the_chance_of_a_fixed_arm_is_named(name, fixed, n_arms):
    column = COLUMNS[name]
    chances = np.outer(1 - column, {2: [1], 3: [0.2, 0.8]}[n_arms])
    log = drawn(0, np.full((1500, n_arms), 0.3), np.insert(chances, fixed, column, axis=1))
    log = log.assign(prob=("step", column))
    for use in (pb.estimate, lambda log: pb.replay(log, FIRST)):
        with pytest.raises(ValueError, match=f"chance of arm '{fixed}' in every row"):
            use(log)


@pytest.mark.parametrize("command", ["estimate", "replay"])
def test_the_commands_name_it_too(command, tmp_path, capsys):
    arm = np.where(np.random.default_rng(0).random(500) < 0.8, "new", "old")
    pd.DataFrame({"a": arm, "r": [0, 1] * 250, "p": 0.8}).to_csv(tmp_path / "log.csv", index=False)
    flags = "--arm a --reward r --propensity p --out"
    assert main([command, str(tmp_path / "log.csv"), *flags.split(), str(tmp_path)]) == 2
    assert "chance of arm 'new' in every row" in capsys.readouterr().err


@pytest.mark.parametrize("wrong", [lambda p: 0 * p + 0.5, lambda p: 1 - p, lambda p: p**2])
def test_other_contradictions_are_not_blamed_on_the_logs_size(wrong):
    log = drawn(0, np.full((2000, 2), 0.3), two(np.linspace(0.6, 0.9, 2000)))
    log = log.assign(prob=wrong(log["prob"]))
    with pytest.raises(ValueError, match="arms contradict its propensities"):
        pb.estimate(log)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not pb.replay(log, FIRST, seeds=2)["reliable"]
    (message,) = (str(each.message) for each in caught if each.category is pb.HealthWarning)
    assert "arms contradict its propensities" in message and "small" not in message


@pytest.mark.parametrize("name", CASES)
def test_honest_propensities_are_never_contradicted(name):
    options = CASES[name][0]
    names = list("abc")[: len(options["means"])]
    for arm, prob, _ in zip(*make_logs(20, **options), strict=True):
        for rows in (3, 30, len(arm)):
            assert not contradiction(arm[:rows], prob[:rows], names)
        assert not contradiction(arm, prob.round(2).clip(0.005), names)
