"""Trials whose control is replaced, with futility and equivalence, against adaptr 1.4.0."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_mean, compilations, counts

import pp_bandits as pb

LOOKS, EQUAL, SOFT = range(400, 2001, 200), pb.rules.Proportional(power=0), pb.rules.Proportional()
NULL, BETTER = pb.envs.Bernoulli([0.25] * 3), pb.envs.Bernoulli([0.25, 0.25, 0.32])
PROMOTING = {"control": 0, "promote": True}
FUTILE = PROMOTING | {"futility": (0.04, 0.9)}
RELAXING = np.linspace(0.999, 0.975, 9)
NORMAL = pb.Bayes(pb.models.Normal(3), pb.Conjugate(), SOFT)
# The shares that end in superiority, and in futility or equivalence; then the size.
ADAPTR = [
    (NULL, counts(3, EQUAL), PROMOTING, (0.0185, 0.003), (0, 0), (1984.7, 2.9)),
    (BETTER, counts(3, EQUAL), PROMOTING, (0.674, 0.011), (0, 0), (1468.5, 12.1)),
    (NULL, counts(3, EQUAL), FUTILE, (0.011, 0.0023), (0.760, 0.010), (1197.6, 13.7)),
    (BETTER, counts(3, EQUAL), FUTILE, (0.411, 0.011), (0.477, 0.011), (1119.5, 12.3)),
    (
        pb.envs.Bernoulli([0.25] * 2),
        counts(2, EQUAL),
        {"equivalence": (0.05, 0.9)},
        (0.069, 0.006),
        (0.852, 0.008),
        (1269.3, 8.6),
    ),
    (
        BETTER,
        counts(3, SOFT),
        {"superiority": RELAXING, "inferiority": 1 - RELAXING},
        (0.768, 0.009),
        (0, 0),
        (1525.5, 9.9),
    ),
    (
        pb.envs.Gaussian([0, 0, 0.2], noise=[1, 1, 2]),
        NORMAL,
        {},
        (0.643, 0.011),
        (0, 0),
        (1487.9, 12.3),
    ),
]


def trials(env, policy, design, seeds, steps=2000):
    trial = pb.Trial(policy, **{"looks": LOOKS} | design)
    return pb.simulate(env, {"t": trial}, steps=steps, seeds=seeds, record_every=steps).squeeze(
        "policy"
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", range(7))
def test_it_agrees_with_adaptr(case):
    *study, superiority, other, size = ADAPTR[case]
    runs = trials(*study, seeds=8192)
    has_won = runs["ending"] == "superiority"
    stopped = runs["ending"].isin(["futility", "equivalence"])
    assert ((runs["winner"] >= 0) == has_won).all()
    if "futility" in study[2]:
        # adaptr also tests an arm that it has just dropped as inferior for futility, which that arm
        # cannot fail to meet. So it counts a trial as futile if the last to go was not the control.
        went = runs["dropped_at"]
        relabelled = has_won & (went[:, 1:].max("arm_name") >= went[:, 0])
        print(f"{float(has_won.mean()):.4f} have a winner before relabelling")
        has_won, stopped = has_won & ~relabelled, stopped | relabelled
    found = has_won, stopped, runs["size"]
    print([round(float(each.mean()), 4) for each in found])
    for values, known in zip(found, (superiority, other, size), strict=True):
        assert_mean(values, *known)


def plain_trial(rng, means):
    """The futility design by its written rules, with draws."""
    wins, losses, active, control = np.ones(3), np.ones(3), {0, 1, 2}, 0
    for more in np.diff([0, *LOOKS]):
        pulls = np.bincount(rng.choice(sorted(active), more), minlength=3)
        won = rng.binomial(pulls, means)
        wins, losses = wins + won, losses + pulls - won
        draws = rng.beta(wins, losses, (4000, 3))
        while True:
            lead = draws - draws[:, [control]]
            better = (lead > 0).mean(0)
            active = {arm for arm in active if arm == control or better[arm] >= 0.01}
            if better[best := max(active, key=better.__getitem__)] <= 0.99:
                break
            active, control = active - {control}, best
        futile = {arm for arm in active - {control} if (lead[:, arm] < 0.04).mean() > 0.9}
        if len(active := active - futile) == 1:
            return "futility" if futile else "superiority"
    return "limit"


@pytest.mark.slow
def test_the_futility_design_ends_as_the_plain_loop_does():
    rng, ours = np.random.default_rng(0), trials(BETTER, counts(3, EQUAL), FUTILE, 8192)["ending"]
    plain = np.array([plain_trial(rng, BETTER.means) for _ in range(1500)])
    for ending in ("superiority", "futility", "limit"):
        assert_mean(plain == ending, float((ours == ending).mean()), 0.5 / 8192**0.5)


def after(wins, **design):
    """An agent after 200 patients on each arm, of whom so many did well."""
    names = ["usual", "a", "b"]
    trial = pb.Trial(counts(3, EQUAL), looks=[600, 900], control="usual", promote=True, **design)
    agent = pb.Agent(trial, n_arms=3, arm_names=names)
    agent.update(None, names * 200, (np.arange(200)[:, None] < wins).ravel())
    return agent


def test_the_rules_of_a_look_come_in_order():
    design = {"futility": (0.1, 0.9), "equivalence": (0.1, 0.9)}
    beaten = after([50, 100, 150], **design)
    assert (beaten.ending, beaten.winner) == ("superiority", 2)
    assert beaten.dropped == {"usual": (600, "inferiority"), "a": (600, "inferiority")}
    # The new control is held against the arm that is left.
    alike = after([50, 150, 149], **design)
    assert (alike.ending, alike.winner, alike.choose().arm) == ("equivalence", -1, 1)
    both = after([100, 100, 88], **design)
    assert both.ending == "futility"
    assert both.dropped == {"a": (600, "equivalence"), "b": (600, "futility")}
    assert after([100, 50, 50], **design).winner == 0
    going = after([100, 50, 115], **design)
    assert going.ending is None and going.choose().probs.tolist() == [0.5, 0, 0.5]
    going.update(None, [0, 2] * 150, (np.arange(150)[:, None] < [75, 86]).ravel())
    assert going.ending == "limit"


@pytest.mark.slow
def test_every_runner_decides_alike(tmp_path):
    names, looks = ["usual", "a", "b"], [30, 60, 90, 120]
    env = pb.envs.Bernoulli(dict(zip(names, [0.4, 0.35, 0.6], strict=True)))
    limits = {"futility": (0.1, [0.95, 0.9, 0.85, 0.8]), "equivalence": (0.2, 0.8)}
    limits |= {"control": "usual", "promote": True, "superiority": 0.95}
    trial = pb.Trial(counts(3, SOFT), looks=looks, **limits)
    runs = pb.simulate(env, {"t": trial}, steps=120, seeds=12).squeeze("policy")
    assert len(set(runs["ending"].values)) >= 3
    for seed in range(12):
        run = runs.sel(seed=seed)
        log = run.isel(step=slice(int(run["size"])))
        single, reloaded = (pb.Agent(trial, n_arms=3, arm_names=names) for _ in range(2))
        for count, row in enumerate(zip(log["arm"].values, log["reward"].values, strict=True), 1):
            single.update(None, *row)
            reloaded.update(None, *row)
            if count in looks:
                reloaded.save(tmp_path / f"{seed}.nc")
                reloaded = pb.Agent.load(tmp_path / f"{seed}.nc", trial)
        drops = zip(names, run["dropped_at"].values, run["dropped_for"].values, strict=True)
        expected = run["ending"], run["winner"], {n: (at, why) for n, at, why in drops if why}
        for agent in (single, reloaded, pb.Agent(trial, n_arms=3, history=log)):
            assert (agent.ending, agent.winner, agent.dropped) == expected
        if seed < 3:
            again = pb.simulate(env, {"t": trial}, steps=120, seeds=1, history=log).squeeze()
            assert (again["dropped_at"] == run["dropped_at"]).all()


def test_a_beaten_control_is_counted_though_the_trial_ends_in_futility():
    design = {"looks": [60], **FUTILE, "futility": (0.2, 0.9)}
    for means, beaten in (([0, 1, 1], 1), ([1, 1, 1], 0)):
        runs = trials(pb.envs.Bernoulli(means), counts(3, EQUAL), design, 4, steps=60)
        found = pb.metrics.trial(runs)["mean"].sel(quantity=["futility", "control beaten"])
        assert found.values.tolist() == [1, beaten]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "least"), [(10, 0.011), (40, 0.025)])
def test_a_small_trial_of_normal_arms_keeps_to_its_nominal_error(size, least):
    """With ten patients, Student's t under a like prior errs in 2.0%; the least is 4 se below."""
    policy = pb.Bayes(pb.models.Normal(2), pb.Conjugate(), EQUAL)
    design = {"looks": [size], "superiority": 0.975}
    won = trials(pb.envs.Gaussian([0, 0]), policy, design, 4000, steps=size)["winner"] >= 0
    assert least < won.mean() < 0.05 + 4 * (0.05 * 0.95 / 4000) ** 0.5


def test_names_come_from_a_series_and_noises_go_by_name():
    env = pb.envs.Gaussian(pd.Series({"a": 0, "b": 1}), noise={"b": 2, "a": 3})
    assert list(env.arm_names) == ["a", "b"] and env.noise.tolist() == [3, 2]
    with pytest.raises(ValueError, match="the same names"):
        pb.envs.Gaussian([0, 1], noise={"b": 2, "a": 3})


def test_floors_hold_from_the_first_patient():
    rule = pb.rules.Floored(EQUAL, floor=[0.5, 0.1, 0.1])
    agent = pb.Agent(pb.Trial(counts(3, rule), looks=[50]), n_arms=3)
    assert agent.choose().probs == pytest.approx([0.5, 0.25, 0.25])


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"futility": (0.04, 0.9)}, "needs control="),
        ({"superiority": [0.99, 0.98]}, "2 entries, but there are 9 looks"),
        ({"control": 0, "futility": 0.9}, "margin, probability"),
        ({"control": 0, "futility": (0.9, 0.04)}, "the probability of futility"),
        ({"equivalence": (0, 0.9)}, "above 0"),
        ({"control": "placebo"}, "not one of '0', '1', '2'"),
        ({"looks": [400, 2001], "superiority": [0.999, 0.95]}, "last look is at 2,001"),
        ({"floor": {"0": 0.3}}, "as a list"),
        ({"control": 3}, "control must be"),
        ({"floor": [0.5, 0.4, 0.2]}, "add up to 1.1"),
        ({"floor": [0.5, 0.4]}, "2 entries, but there are 3 arms"),
    ],
)
def test_a_design_that_contradicts_itself_is_refused(design, message):
    design = dict(design)
    with pytest.raises(ValueError, match=message):
        trials(NULL, counts(3, pb.rules.Floored(EQUAL, design.pop("floor", 0))), design, seeds=1)


@pytest.mark.slow
def test_an_estimate_that_nothing_selects_has_its_known_error():
    design = {"looks": [400], "control": 0, "superiority": 1, "inferiority": 0}
    runs = trials(pb.envs.Bernoulli([0.2, 0.2]), counts(2, EQUAL), design, 4096, steps=400)
    found = pb.metrics.trial(runs).to_pandas()
    # The mean of a Beta(1 + wins, 1 + losses), from about 200 patients.
    bias, sd = 0.6 / 202, (200 * 0.16) ** 0.5 / 202
    for name, known in {
        "bias": bias,
        "rmse": np.hypot(bias, sd),
        "limit": 1,
        "size 10%": 400,
    }.items():
        assert abs(found.at[name, "mean"] - known) <= 4 * found.at[name, "se"]


def controlled(value):
    return NULL, {
        "t": pb.Trial(
            counts(3, EQUAL), looks=LOOKS, superiority=value, inferiority=1 - value, **FUTILE
        )
    }


@pytest.mark.slow
def test_calibration_compiles_once_and_refuses_a_target_out_of_range():
    options = {"target": 0.05, "steps": 2000, "seeds": 4096}
    with pytest.raises(ValueError, match="lies outside that range"):
        pb.calibrate(controlled, between=(0.999, 0.9999), **options)
    with compilations() as names:
        found = pb.calibrate(controlled, between=(0.9, 0.9999), **options)
    assert not names and abs(found["rate"] - 0.05) < 4 * 2**0.5 * found["se"]
    assert (np.diff(found["search"]) <= 0.002).all()


@pytest.mark.long
def test_a_calibrated_design_errs_in_5_percent_of_fresh_trials():
    found = pb.calibrate(controlled, between=(0.9, 0.9999), target=0.05, steps=2000, seeds=100_000)
    env, policies = controlled(found["value"].item())
    fresh = range(10**6, 10**6 + 20_000)
    runs = pb.simulate(env, policies, steps=2000, seeds=fresh, record_every=2000)
    rate = pb.metrics.trial(runs).sel(quantity="false success").squeeze()
    print(found["value"].item(), rate.reset_coords(drop=True).to_pandas())
    assert rate["lower"] < 0.05 < rate["upper"]


class Patients(pb.Environment):
    """An intercept and one covariate, with an effect that is the same at every age."""

    n_arms, n_features, arm_names = 2, 2, ("usual", "new")

    def __init__(self, effect):
        self.effect = effect

    def step(self, state, t, key):
        age_key, luck_key = jax.random.split(key)
        x = jnp.array([1.0, jax.random.normal(age_key)])
        means = jax.nn.sigmoid(jnp.array([-1.1, -1.1 + self.effect]) + 0.8 * x[1])
        return state, pb.Round(
            x=x, rewards=1.0 * (jax.random.uniform(luck_key) < means), means=means
        )


@pytest.mark.long
def test_a_trial_with_covariates_errs_alike_under_laplace_and_smc():
    def study(effect):
        design = {"looks": [100, 200, 300, 400], "control": "usual", "futility": (0.04, 0.9)}
        methods = {"laplace": pb.Laplace(), "smc": pb.SMC()}
        policies = {n: pb.Bayes(pb.models.Logistic(2, 2), m, EQUAL) for n, m in methods.items()}
        return Patients(effect), {n: pb.Trial(each, **design) for n, each in policies.items()}

    runs = pb.sweep(study, {"effect": [0.0, 0.6]}, steps=400, seeds=1000, record_every=400)
    found = pb.metrics.trial(runs).sel(quantity=["winner", "futility", "size", "bias", "rmse"])
    print(found[["mean", "se"]].reset_coords(drop=True).to_dataframe().round(4))
    gap = pb.metrics.over_seeds((1.0 * (runs["winner"] >= 0)).diff("policy"))
    print(gap.reset_coords(drop=True).to_dataframe().round(4))
    assert (abs(gap["mean"]) < 0.01 + 2 * gap["se"]).all() and not runs["blind_looks"].any()


@pytest.mark.long
def test_with_covariates_the_estimate_is_the_mean_over_patients():
    policy = pb.Bayes(pb.models.Logistic(2, 2, prior_scale=10), pb.Laplace(), EQUAL)
    design = {"looks": [2000], "control": 0, "superiority": 1, "inferiority": 0}
    # A patient of the mean age has 0.25, and patients have 0.275 on average.
    runs = trials(Patients(0.0), policy, design, 256)
    assert_mean(runs["estimate_error"], 0, 0.0005)
    assert runs["estimate"].mean() > 0.265
