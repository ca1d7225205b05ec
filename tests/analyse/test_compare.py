import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from helpers import assert_mean, one_arm_log, scalar_model, thompson
from scipy import signal, stats

import pp_bandits as pb
from pp_bandits.analyse.draws import of_chains
from pp_bandits.analyse.pareto import pareto_k

pytestmark = pytest.mark.every_python

LINEAR = pb.models.Linear(3, 2, prior_scale=1)


def both(model, log, **options):
    return [pb.fit(model, method, log, **options) for method in (pb.Laplace(), pb.NUTS())]


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    x, arm = np.c_[np.ones(200), rng.normal(size=200)], rng.integers(2, size=200)
    names = {"arm_names": ["$a$", "_b", "unpulled"], "feature_names": ["one", "age"]}
    return pb.as_log(x=x, arm=arm, reward=rng.normal(arm * x[:, 1]), n_arms=3, **names)


@pytest.fixture(scope="module")
def fits(log):
    return both(LINEAR, log, at=[20, 200])


@pytest.mark.parametrize("k", [0.2, 0.5, 0.9])
def test_pareto_k_recovers_a_known_tail(k):
    rng = np.random.default_rng(0)
    assert_mean([pareto_k(-k * np.log(rng.random(100_000))) for _ in range(10)], k, 0.005)


def test_constant_weights_have_no_tail():
    assert pareto_k(np.full(4000, -3.0)) == 0


def test_laplace_is_trusted_where_it_is_exact(fits):
    report = pb.compare(fits[0], reference=fits[1])
    assert report["trusted"].values.tolist() == [True, True]
    assert (report["pareto_k"] == 0).all() and (report["pulls"].sel(arm="unpulled") == 0).all()


def test_where_laplace_is_exact_its_errors_are_the_size_of_their_standard_errors(log):
    pairs = (both(LINEAR, log, at=[20, 200], seed=seed) for seed in range(8))
    reports = [pb.compare(laplace, reference=nuts) for laplace, nuts in pairs]
    for name, ideal in (("mean_shift", 0), ("sd_ratio", 1), ("tail_error", 0)):
        errors = np.array([(report[name] - ideal) / report[f"{name}_se"] for report in reports])
        # The checkpoints share a seed, so 48 squares are independent: their mean's se is 0.2.
        # A tail error is the worse of two, which raises its square by up to 2 / pi.
        excess = (errors**2).mean() - 1
        assert abs(errors).max() < 4.5 and -0.6 < excess < 0.6 + (name == "tail_error") * 2 / np.pi


@pytest.mark.parametrize("rho", [-0.7, 0, 0.7])
def test_the_errors_of_a_chains_mean_and_sd_have_their_closed_forms(rho):
    noise = np.random.default_rng(0).normal(size=(1, 30, 4, 5000)) * np.sqrt(1 - rho**2)
    found = of_chains(signal.lfilter([1], [1, -rho], noise))
    # ArviZ caps an ESS at n log10(n).
    variance = max((1 + rho) / (1 - rho), 1 / np.log10(20_000))
    assert found.mean_se.mean() == pytest.approx(np.sqrt(variance / 20_000), rel=0.05)
    assert found.sd_se.mean() == pytest.approx(
        np.sqrt((1 + rho**2) / (1 - rho**2) / 40_000), rel=0.05
    )


def test_chances_of_being_best_match_the_closed_form():
    log = pb.as_log(arm=[0, 1], reward=[1, 0], n_arms=2)
    p_best = pb.fit(pb.models.BetaBernoulli(2), pb.Conjugate(), log)["decisions"]["p_best"]
    assert abs(p_best[0, 0, 0] - 5 / 6) < 4 * (5 / 36 / 4000) ** 0.5


def test_a_known_shift_is_measured_in_posteriors_and_in_decisions(fits, log):
    moved = fits[0].copy(deep=True)
    moved["posterior"]["w"].values[:, :, :, 2, 0] += 0.5
    moved["decisions"]["p_best"].values[:, :50] = [0, 0, 1]
    report = pb.compare(moved, reference=fits[1], by=np.arange(200) < 50).sel(checkpoint=200)
    own = report.sel(parameter="w[unpulled, one]")
    assert abs(own["mean_shift"] - 0.5) < 4 * own["mean_shift_se"]
    assert abs(own["tail_error"] - (stats.norm.sf(1.645 - 0.5) - 0.05)) < 4 * own["tail_error_se"]
    unchanged, changed = report["disagreement_by_group"].values
    assert unchanged < 0.04 and changed == pytest.approx(
        1 - float(fits[1]["decisions"]["p_best"][1, :50, 2].mean())
    )
    assert "w[unpulled, one]" in report["reason"].item() and not report["trusted"]


def test_an_unhealthy_reference_gives_no_verdict(fits):
    split = fits[1].copy(deep=True)
    split["posterior"]["w"].values[0] += 1
    report = pb.compare(fits[0], reference=split)
    assert (report["verdict"] == "no verdict").all() and not report["trusted"].any()
    assert "R-hat" in report["reason"].values[0]


def test_no_successes_under_a_wide_prior_is_not_trusted():
    laplace, nuts = both(
        scalar_model(dist.Normal(0, 5), lambda t: dist.Bernoulli(logits=t)), one_arm_log([0] * 20)
    )
    report = pb.compare(laplace, reference=nuts).squeeze()
    assert report["verdict"] == "not trusted"
    assert abs(report["mean_shift"] - (6.218 - 4.665) / 2.632) < 4 * report["mean_shift_se"]


@pytest.mark.long
@pytest.mark.parametrize("width", [1, 0.001])
def test_two_modes_show_even_where_no_chain_can_cross(width):
    model = scalar_model(dist.Normal(0, 10), lambda t: dist.StudentT(3, t, width))
    laplace, nuts = both(model, one_arm_log([-5, 5]))
    assert 0.1 < (nuts["posterior"]["theta"] > 0).mean() < 0.9
    assert not pb.compare(laplace, reference=nuts)["trusted"].any()


def test_mismatches_are_refused(fits, log):
    def laplace(model=LINEAR, data=log, at=(20, 200)):
        return pb.fit(model, pb.Laplace(), data, at=at)

    for other, cause in (
        (laplace(model=pb.models.Linear(3, 2, prior_scale=1.1)), "different models or priors"),
        (laplace(data=log.assign(reward=-log["reward"])), "different logs"),
        (laplace(at=[200]), "different checkpoints"),
    ):
        with pytest.raises(ValueError, match=cause):
            pb.compare(other, reference=fits[1])
    with pytest.raises(ValueError, match="201 is past the end of the log, which has 200 rows"):
        laplace(at=[201])


def test_saved_fits_open_in_plain_arviz_and_still_compare(fits, tmp_path):
    import arviz_stats

    pb.save(fits[1], tmp_path / "nuts.nc")
    with xr.open_datatree(tmp_path / "nuts.nc") as plain:
        assert arviz_stats.rhat(plain)["w"].max() < 1.01
    assert pb.compare(fits[0], reference=pb.load(tmp_path / "nuts.nc"))["trusted"].all()


def test_figures_keep_names_as_text_and_leave_global_style_alone(fits, tmp_path):
    import matplotlib as mpl
    from matplotlib import pyplot

    before, named = (
        dict(mpl.rcParams),
        {"Laplace": fits[0], "NUTS": fits[1].isel(draw=slice(300), missing_dims="ignore")},
    )
    figures = [
        pb.plots.evolution(named),
        pb.plots.forest(named),
        pb.plots.pair(named, parameters=["w[$a$, one]", "w[_b, age]"]),
        pb.plots.errors(pb.compare(fits[0], reference=fits[1])),
    ]
    for figure in figures:
        pb.plots.save(figure, tmp_path / "figure")
        assert any(r"\$a\$" in text.get_text() for text in figure.findobj(mpl.text.Text))
        assert any(
            np.isfinite(line.get_xdata()).any() for axes in figure.axes for line in axes.lines
        )
    assert b"FontFile2" in (tmp_path / "figure.pdf").read_bytes()
    assert {**mpl.rcParams, "backend": 0} == {**before, "backend": 0} and not pyplot.get_fignums()


@pytest.mark.long
def test_the_error_table_on_thompsons_own_logs():
    table = np.array(
        [[0.21, 0.18, 0.31], [0.22, 0.18, 0.41], [0.19, 0.10, 0.41], [0.12, 0.05, 0.28]]
    )
    model = pb.models.Logistic(3, 6)
    runs, worst = pb.simulate(pb.envs.Dose(), {"ts": thompson(model)}, steps=5000, seeds=8), []
    for seed in range(8):
        laplace, nuts = both(model, runs.sel(seed=seed), at=[50, 200, 1000, 5000], draws=3000)
        shift = abs(pb.compare(laplace, reference=nuts)["mean_shift"])
        worst.append(shift.values.reshape(4, 3, 6).max(-1))
    worst = np.array(worst)
    print(worst.mean(0).round(2))
    for cell in np.ndindex(4, 3):
        # The table is a mean of 8 runs too, given to two digits.
        assert_mean(worst[:, *cell], table[cell], np.hypot(stats.sem(worst[:, *cell]), 0.005))
    assert (worst.mean(0).argmax(1) == 2).all()


@pytest.mark.long
def test_exact_laplace_on_many_arms_is_trusted_against_real_chains():
    rng, n_arms, n, model = np.random.default_rng(0), 50, 1000, pb.models.Linear(50, 1)
    log = pb.as_log(
        x=np.ones((n, 1)), arm=np.arange(n) % n_arms, reward=rng.normal(0, 0.3, n), n_arms=n_arms
    )
    laplace = {str(seed): pb.fit(model, pb.Laplace(), log, seed=seed) for seed in range(3)}
    report = pb.compare(laplace, reference=pb.fit(model, pb.NUTS(), log, seed=20))
    print(report[["trusted", "disagreement", "disagreement_se"]].mean())
    assert report["trusted"].all()
