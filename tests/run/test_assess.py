"""`assess` judges the loop's own posterior, and its ranks tell a right one from a wrong one."""

import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from helpers import assert_mean, counts, long, thompson
from scipy import stats

import pp_bandits as pb

BETA, ARMS = pb.models.BetaBernoulli(2), pb.envs.Bernoulli({"old": 0.3, "new": 0.6})
EXACT = {"reference": pb.Conjugate(), "steps": 30, "seeds": 6}


class Narrow(pb.Conjugate):
    """Half as wide as it should be."""

    def draw(self, target, state, key):
        centre = jnp.log(state.alpha / state.beta)
        return centre + (super().draw(target, state, key) - centre) / 2


@pytest.fixture(scope="module")
def judged():
    policies = {"stale": counts(2, refit_every=20), "ucb": pb.policies.UCB1()}
    return policies, pb.assess(ARMS, policies, at=[0, 19, 20, 30], delay=2, **EXACT)


def test_the_runs_are_those_of_simulate(judged):
    plain = pb.simulate(ARMS, judged[0], steps=30, seeds=6, delay=2)
    xr.testing.assert_equal(judged[1][list(plain.data_vars)], plain.drop_vars("arm_name"))


def test_it_judges_the_state_that_was_acted_on_and_not_a_fresh_fit(judged):
    runs = judged[1].sel(policy="stale")
    assert runs["parameter"].values.tolist() == ["p[old]", "p[new]"]
    # After 19 rows the loop still holds the uniform prior, and the truth is a Beta.
    first = runs.isel(step=slice(19))
    wins, losses = (((first["arm"] == 1) & (first["reward"] == r)).sum("step") for r in (1, 0))
    exact, stale = stats.beta(1 + wins, 1 + losses), runs.sel(checkpoint=19, parameter="p[new]")
    assert stale["mean_shift"].values == pytest.approx((0.5 - exact.mean()) / exact.std(), abs=0.17)
    assert stale["sd_ratio"].values == pytest.approx(12**-0.5 / exact.std(), rel=0.06)
    assert (runs["trusted"].values == [True, False, True, True]).all()
    assert judged[1]["mean_shift"].sel(policy="ucb").isnull().all()


def test_the_table_is_tidy(judged):
    table = pb.metrics.table(judged[1], baseline="ucb")
    assert list(table) == ["policy", "checkpoint", "quantity", "mean", "se"]
    found = table.set_index(["policy", "checkpoint", "quantity"])
    worst = abs(judged[1]["mean_shift"].sel(policy="stale", checkpoint=19)).max("parameter")
    expected = worst.mean().item(), stats.sem(worst)
    assert found.loc["stale", 19, "worst shift"].tolist() == pytest.approx(expected, rel=1e-5)
    assert set(table[table["policy"] == "ucb"]["quantity"]) == {"regret", "extra regret"}


def test_its_figures_show_its_numbers(judged):
    runs = judged[1]
    curve = pb.plots.paired_regret(runs, baseline="ucb").axes[0].lines[0].get_ydata()
    assert curve[-1] == pytest.approx(runs["regret"][..., -1].diff("policy").mean() * -1)
    shifts = pb.plots.errors(runs).axes[0].containers[0][0].get_ydata()
    expected = abs(runs["mean_shift"].sel(policy="stale", parameter="p[old]")).mean("seed")
    assert np.asarray(shifts, float) == pytest.approx(expected.values, rel=1e-5)
    assert len(pb.plots.p_best(runs).axes) == 2
    with pytest.raises(ValueError, match="true parameters"):
        pb.plots.ranks(runs)


@pytest.mark.slow
def test_it_saves_loads_and_resumes(tmp_path):
    def run(**more):
        env = pb.envs.FromPrior(BETA, n_arms=2)
        options = {"checkpoint": tmp_path / "c", "batch_size": 2, "at": [10, 30]} | EXACT | more
        return pb.assess(env, {"ts": counts(2)}, **options)

    runs = run()
    pb.save(runs, tmp_path / "runs.nc")
    xr.testing.assert_identical(pb.load(tmp_path / "runs.nc"), runs)
    (tmp_path / "c" / "batch-0-2-4.nc").unlink()
    xr.testing.assert_equal(pb.load(tmp_path / "c"), runs.sel(seed=[0, 1, 4, 5]))
    xr.testing.assert_identical(run(), runs)
    with pytest.raises(ValueError, match="reference differs"):
        run(reference=pb.Laplace())


@pytest.mark.slow
def test_an_unhealthy_reference_is_counted_and_left_out():
    class Failing(pb.Conjugate):
        def health(self, state):
            return {"failed_fits": (state.tally.wins.sum() % 2).astype(int)}

    with pytest.warns(pb.HealthWarning, match="unhealthy references"):
        runs = pb.assess(ARMS, {"ts": counts(2)}, steps=30, seeds=16, reference=Failing())
    is_odd = runs["total_reward"].values[0, :, -1] % 2 == 1
    assert (runs["unhealthy_references"].values[0] == is_odd).all()
    assert (runs["disagreement"].isnull().values.ravel() == is_odd).all()
    assert pb.metrics.errors(runs)["mean"].sel(quantity="trusted") == 1


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (pb.policies.UCB1(), {}, "no policy has a posterior"),
        (counts(2), {"at": [31]}, "checkpoint"),
        (counts(2), {"at": []}, "checkpoints"),
        (counts(2), {"reference": pb.NUTS}, "call it"),
        (counts(2), {"chains": 1}, "chains"),
    ],
)
def test_bad_input_is_refused(policy, options, message):
    with pytest.raises(ValueError, match=message):
        pb.assess(ARMS, {"p": policy}, **EXACT | options)


def ranked(model, method, n_features=0):
    env = pb.envs.FromPrior(model, n_arms=2, n_features=n_features)
    options = {"steps": 100, "seeds": 400, "at": [20, 100], "draws": 250}
    return pb.assess(env, {"p": thompson(model, method)}, reference=None, **options)


class FiveDraws(pb.Conjugate):
    def posterior(self, target, state):
        exact = super().posterior(target, state)
        seed = (1000 * state.alpha[0] + 31 * state.beta[0] + 7 * state.alpha[1]).astype(int)
        return pb.posteriors.Particles(exact.draws(jax.random.key(seed), 5))


WIDE = pb.models.Logistic(2, 2, prior_scale=3)
CALIBRATED = {
    "Conjugate": (BETA, pb.Conjugate()),
    "normal arms": (pb.models.Linear(2, 0, prior_scale=1, noise=1), pb.Conjugate()),
    "SMC": (WIDE, pb.SMC(), 2),
    "NUTS": (WIDE, pb.NUTS(draws_per_refit=400), 2),
    "five exact draws": (BETA, FiveDraws()),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Conjugate", *long("normal arms", "five exact draws", "SMC", "NUTS")]
)
def test_ranks_are_uniform(name):
    runs = ranked(*CALIBRATED[name])
    ranks = runs["rank"].values[0].reshape(400, -1).T
    assert min(stats.kstest(each, "uniform").pvalue for each in ranks) > 1e-3 / len(ranks)
    found = pb.metrics.coverage(runs)
    assert (abs(found["mean"] - 0.9) < 4 * found["se"]).all()


@pytest.mark.slow
def test_a_posterior_half_as_wide_is_caught():
    runs = ranked(BETA, Narrow())
    assert (pb.metrics.coverage(runs)["upper"] < 0.7).all()
    axes = pb.plots.ranks(runs).axes[0]
    band = abs(axes.collections[0].get_paths()[0].vertices[:, 1]).max()
    assert all(abs(line.get_ydata()).max() > band for line in axes.lines)


def test_it_leaves_the_warning_filters_alone_and_one_parameter_can_be_selected():
    def run(seeds):
        options = EXACT | {"seeds": seeds, "batch_size": 2, "at": [10, 20, 30]}
        return pb.assess(pb.envs.FromPrior(BETA, n_arms=2), {"ts": counts(2)}, **options)

    run(2)  # Imports add filters of their own.
    before = list(warnings.filters)
    runs = run(32)
    assert warnings.filters == before
    for metric in (pb.metrics.errors, pb.metrics.coverage):
        one, listed = (metric(runs.sel(parameter=each)) for each in ("p[0]", ["p[0]"]))
        assert one["mean"].values == pytest.approx(listed["mean"].values)


def test_arrays_in_a_rounds_info_and_true_parameters_are_recorded():
    class Telling(pb.envs.FromPrior):
        def step(self, state, t, key):
            now = super().step(state, t, key)[1]
            return state, replace(now, info={"means": now.means, "grid": t * jnp.ones((2, 3))})

    runs = pb.simulate(Telling(BETA, n_arms=2), {"p": pb.policies.Uniform()}, steps=4, seeds=3)
    assert runs["means"].values[:, -1] == pytest.approx(runs["true_p"].values)
    assert runs["grid"].shape == (3, 4, 2, 3) and (runs["grid"].values[:, 2] == 2).all()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*unhealthy references")
def test_laplaces_shifts_on_the_dose_are_the_known_ones():
    known = [[0.21, 0.23, 0.29], [0.24, 0.19, 0.39], [0.19, 0.10, 0.39], [0.11, 0.05, 0.29]]
    policies = {"laplace": thompson(pb.models.Logistic(3, 6))}
    runs = pb.assess(pb.envs.Dose(), policies, steps=5000, seeds=40, at=[50, 200, 1000, 5000])
    found = pb.metrics.errors(runs, by_arm=True).sel(policy="laplace", quantity="worst shift")
    print(found["mean"].values.T.round(3))
    # The known values have our own errors, and two decimals.
    assert (abs(found["mean"].values.T - known) < 4 * 2**0.5 * found["se"].values.T + 0.005).all()
    assert_mean(runs["regret"][..., -1], 246.8, 1.3)


@pytest.mark.long
def test_history_units_and_a_stopped_trial_are_honoured():
    env, rng = pb.envs.Gaussian([1000, 1020], noise=[10, 20]), np.random.default_rng(0)
    history = pb.as_log(arm=[0, 1] * 5, reward=rng.normal(1000, 10, 10), n_arms=2)
    trial = pb.Trial(thompson(pb.models.Normal(2), pb.Conjugate()), looks=[30, 200, 400])
    runs = pb.assess(env, {"t": trial}, steps=390, seeds=4, at=[20, 390], history=history)
    assert (runs["judged"].values[0] == [True, False]).all()
    assert (abs(runs["mean_shift"].sel(checkpoint=20)) < 0.12).all()


def test_ranks_are_uniform_where_draws_round_to_the_edge():
    model = pb.models.BetaBernoulli(2, alpha=0.05, beta=0.05)
    policies = {"p": pb.Bayes(model, pb.Conjugate(), pb.rules.Thompson())}
    options = {"steps": 20, "seeds": 2000, "reference": None, "draws": 250}
    runs = pb.assess(pb.envs.FromPrior(model, n_arms=2), policies, **options)
    ranks = runs["rank"].values.ravel()
    ranks = ranks[~np.isnan(ranks)]
    assert len(ranks) > 3900 and stats.kstest(ranks, "uniform").pvalue > 1e-4
    assert_mean(abs(ranks - 0.5) < 0.45, 0.9)
