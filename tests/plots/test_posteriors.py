"""What the figures draw, against SciPy and numbers worked out by hand."""

import itertools
from dataclasses import replace
from pathlib import Path

import matplotlib as mpl
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from scipy import stats

import pp_bandits as pb
from pp_bandits.plots import reports, studies
from pp_bandits.plots.palette import arm_looks

pytestmark = pytest.mark.every_python

FORMATS = Path(__file__).parents[1] / "formats"
COMMANDS_POLICIES = ["greedy", "epsilon", "decaying", "ucb", "thompson"]
X = np.array([[1, 0.5], [1, 1.5], [1, 2.0], [1, 0.0], [1, 1.0]])
REWARDS = np.array([0.3, 1.2, 2.5, -0.4, 0.8])


def made_runs(policies, seeds=12, steps=40):
    """Two arms, of which the second pays 1 and the first nothing."""
    rng = np.random.default_rng(0)
    chance = np.linspace(0.2, 0.8, len(policies))[:, None, None]
    arm = (rng.random((len(policies), seeds, steps)) < chance).astype(int)
    arm[np.array(policies) == "oracle"] = 1
    totals = {"arm": arm, "regret": (1 - arm).cumsum(-1), "total_reward": arm.cumsum(-1)}
    coords = {"policy": policies, "seed": range(seeds), "step": range(1, steps + 1)}
    runs = xr.Dataset({name: (list(coords), values) for name, values in totals.items()}, coords)
    return runs.assign(best_pulls=runs["total_reward"]).assign_coords(arm_name=["$a$", "b"])


def made_report(sd_ratio, arms=None):
    """One checkpoint, at which arm `a`, or `arms`, have these ratios and nothing else is amiss."""
    arms = arms or ["a"] * len(sd_ratio)
    each = ("checkpoint", "parameter")
    report = xr.Dataset(
        {"sd_ratio": (each, [sd_ratio]), "verdict": ("checkpoint", ["not trusted"])},
        {"checkpoint": [10], "arm": [*dict.fromkeys(arms)], "parameter_arm": ("parameter", arms)},
    )
    for name in ("mean_shift", "mean_shift_se", "sd_ratio_se", "tail_error", "tail_error_se"):
        report[name] = xr.full_like(report["sd_ratio"], 0.01)
    return report.assign(disagreement=("checkpoint", [0.0]), disagreement_se=("checkpoint", [0.01]))


def made_fit(draws):
    """`draws` is `[draw, 2]`."""
    posterior = xr.Dataset(
        {"w": (("chain", "draw", "checkpoint", "feature"), draws[None, :, None])},
        {"checkpoint": [5], "feature": ["a", "b"]},
    )
    return xr.DataTree.from_dict({"posterior": posterior})


def wide_fit(means, sds=1.0):
    """Normal draws of `w[0]`, `w[1]` and so on. `means` is `[checkpoint, parameter]`."""
    draws = means + sds * stats.norm.ppf(np.linspace(0.005, 0.995, 100))[:, None, None]
    coords = {"checkpoint": 5 + np.arange(len(means)), "feature": np.arange(means.shape[1])}
    posterior = xr.Dataset({"w": (("chain", "draw", *coords), draws[None])}, coords)
    return xr.DataTree.from_dict({"posterior": posterior})


def said(figure):
    return " ".join(" ".join(texts(figure)).split())


def texts(figure):
    return [text.get_text() for text in figure.findobj(mpl.text.Text) if text.get_text()]


def band(axes, at, step):
    x, y = axes.collections[at].get_paths()[0].vertices.T
    return y[x == step].min(), y[x == step].max()


def contours(axes):
    (found,) = (each for each in axes.collections if isinstance(each, ContourSet))
    return found.get_paths()


@pytest.fixture(scope="module")
def beta_fit():
    log = pb.as_log(arm=[0, 1, 1, 1], reward=[0, 1, 1, 0], n_arms=2)
    return pb.fit(pb.models.BetaBernoulli(2), pb.Conjugate(), log, at=[1, 4], draws=25)


def linear_fit(method):
    def model(x, arm, reward=None):
        w = numpyro.sample("w", dist.Normal().expand([2]).to_event(1))
        numpyro.sample("reward", dist.Normal(x @ w), obs=reward)

    return pb.fit(model, method, pb.as_log(x=X, arm=[0] * 5, reward=REWARDS, n_arms=1), draws=25)


def test_a_beta_is_drawn_from_its_formula_even_after_saving(beta_fit, tmp_path):
    pb.save(beta_fit, tmp_path / "fit.nc")
    fit = pb.load(tmp_path / "fit.nc")
    first, _, second = (
        a for a in pb.plots.pair(fit, parameters=["p[0]", "p[1]"]).axes if a.get_visible()
    )
    for axes, truth in ((first, stats.beta(1, 2)), (second, stats.beta(3, 2))):
        x, y = axes.lines[0].get_data()
        assert y == pytest.approx(truth.pdf(x)) and np.ptp(truth.cdf(x)) > 0.999
    early, late = pb.plots.evolution(fit).axes[1].lines
    assert np.ptp(early.get_ydata()) < 1e-9
    assert np.ptp(late.get_ydata() / stats.beta(3, 2).pdf(late.get_xdata())) < 1e-9
    drawn = [line.get_xdata() for line in pb.plots.forest(fit, parameters=["p[1]"]).axes[0].lines]
    expected = [stats.beta(3, 2).interval(mass) for mass in (0.95, 0.5)]
    assert np.allclose(drawn, expected, atol=0.002)


def test_a_gaussian_is_drawn_from_its_mean_and_covariance():
    covariance = np.linalg.inv(np.eye(2) + X.T @ X)
    mean = covariance @ X.T @ REWARDS
    figure = pb.plots.pair(linear_fit(pb.Conjugate()), parameters=["w[0]", "w[1]"])
    x, y = figure.axes[0].lines[0].get_data()
    assert y == pytest.approx(stats.norm(mean[0], covariance[0, 0] ** 0.5).pdf(x), rel=1e-3)
    for path, mass in zip(contours(figure.axes[2]), (0.5, 0.95), strict=True):
        away = path.vertices - mean
        distance = np.einsum("ni,ij,nj->n", away, np.linalg.inv(covariance), away)
        assert stats.chi2(2).cdf(distance) == pytest.approx(mass, abs=0.002)


@pytest.mark.long
def test_a_constrained_site_has_a_formula_only_if_it_is_a_function_of_one_gaussian():
    def model(x, arm, reward=None):
        rate = numpyro.sample("rate", dist.LogNormal(0.5, 0.3))
        numpyro.sample("mix", dist.Dirichlet(np.full(3, 5.0)))
        numpyro.sample("share", dist.Beta(4.0, 4.0))
        numpyro.sample("reward", dist.Poisson(rate + 0 * arm), obs=reward)

    fit = pb.fit(model, pb.Laplace(), pb.as_log(arm=[0], reward=[1], n_arms=1), at=[0], draws=25)
    assert fit["density"]["parameter"].values.tolist() == ["rate", "share"]
    rate, _, _, share = pb.plots.pair(fit, parameters=["rate", "share"]).axes
    x, y = rate.lines[0].get_data()
    assert y == pytest.approx(stats.lognorm(0.3, scale=np.exp(0.5)).pdf(x), rel=0.02)
    x, y = share.lines[0].get_data()
    assert np.trapezoid(y, x) == pytest.approx(1, abs=0.002)


@pytest.mark.slow
def test_a_formula_outlasts_the_checks_but_not_a_subclass_that_changes_the_draws():
    class Shifted(pb.Laplace):
        def sample(self, *args, **sizes):
            sample = super().sample(*args, **sizes)
            return replace(sample, theta=sample.theta + 1)

    assert "density" not in linear_fit(Shifted()).children
    log = pb.as_log(x=X[[0, 1] * 100], arm=[0] * 200, reward=[0, 1, 1, 0] * 50, n_arms=1)
    fit = pb.fit(pb.models.Logistic(1, 2), pb.Auto(), log)
    draws, known = fit["posterior"]["w"].values.reshape(-1, 2), fit["density"].isel(checkpoint=0)
    assert np.allclose(np.cov(draws.T), known["covariance"], rtol=0.1)


def test_contours_from_draws_hold_their_mass_and_no_fits_dots_hide_the_others():
    truth = stats.multivariate_normal([3, -100], [[1, 18], [18, 400]], seed=0)
    fits = {name: made_fit(truth.rvs(4000)) for name in ("one", "two")}
    axes = Figure().subplots()
    pb.plots.pair(fits["one"], parameters=["w[a]", "w[b]"], ax=axes)
    held = [path.contains_points(truth.rvs(20_000)).mean() for path in contours(axes)]
    assert held == pytest.approx([0.5, 0.95], abs=0.025)
    dots = pb.plots.pair(fits, parameters=["w[a]", "w[b]"]).axes[2].collections[-1]
    on_top = dots.get_facecolors()[-200:]
    assert 0.3 < (on_top == on_top[0]).all(1).mean() < 0.7


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_bare_fit_of_an_earlier_format_is_drawn(version):
    fit = pb.load(FORMATS / version / "fit.nc")
    draws = next(iter(fit["posterior"].data_vars.values())).values[..., 0].ravel().astype(float)
    x, y = pb.plots.evolution(fit).axes[0].lines[0].get_data()
    assert np.average(x, weights=y) == pytest.approx(draws.mean(), abs=0.1 * draws.std())
    widest = pb.plots.forest(fit.sel(checkpoint=5)).axes[0].lines[0].get_xdata()
    assert widest == pytest.approx(np.quantile(draws, [0.025, 0.975]), abs=0.05 * draws.std())


@pytest.mark.parametrize("plot", [pb.plots.reward, pb.plots.best_arm_share])
def test_a_learning_curve_has_the_t_interval_over_runs(plot):
    runs = made_runs(["one", "two"])
    shares = runs["arm"].values[1, :, 20:30].mean(1)
    expected = stats.ttest_1samp(shares, 0).confidence_interval()
    assert band(plot(runs, window=10).axes[0], 1, step=30) == pytest.approx(expected)
    assert not plot(runs, bands=False).axes[0].collections


def test_many_bands_of_regret_get_a_lettered_panel_each_and_the_oracle_shows():
    runs = made_runs([*COMMANDS_POLICIES, "oracle"])
    main, *apart = pb.plots.regret(runs).axes
    for axes, final in zip(apart, runs["regret"].values[:5, :, -1], strict=True):
        sd = final.std(ddof=1)
        assert band(axes, 0, step=40) == pytest.approx((final.mean() - sd, final.mean() + sd))
        assert band(axes, 0, step=1)[0] >= 0
    assert apart[2].get_title("left").split() == ["(d)", "Decaying", "ε-greedy"]
    assert main.get_ylim()[0] < -0.02 * main.get_ylim()[1]


def test_an_error_that_fails_a_verdict_is_drawn_outside_its_limits():
    # 1.24 is further from 1, but only 0.78 is past a limit.
    figure = pb.plots.errors(made_report([1.24, 0.78]))
    limits = [[0.25], [0.8, 1.25], [0.05], [0.05]]
    for axes, expected in zip(figure.axes, limits, strict=True):
        low, high = axes.get_ylim()
        drawn = [line.get_ydata()[0] for line in axes.lines[1:]]
        assert drawn == pytest.approx(expected) and low < min(drawn) <= max(drawn) < high
    assert figure.axes[1].lines[0].get_ydata() == [0.78] and "Not trusted" in texts(figure)


@pytest.mark.parametrize(("plot", "panels"), [(pb.plots.evolution, 24), (pb.plots.forest, 1)])
@pytest.mark.parametrize("own_axes", [False, True])
def test_of_many_parameters_those_that_differ_are_drawn_and_the_rest_counted(
    plot, panels, own_axes
):
    means, sds = np.zeros((1, 36)), np.ones(36)
    # In its small unit, the shift of w[35] is the least of all.
    unit = np.append(np.ones(35), 1e-6)
    shifted, wider = means + np.append(np.full(35, 0.1), 2), np.where(np.arange(36) == 30, 3, sds)
    fits = {"a": wide_fit(means, unit), "b": wide_fit(shifted * unit, wider * unit)}
    ax = Figure().subplots(panels) if own_axes else None
    figure = plot(fits, title=None, ax=ax)
    left_out = 30 if plot is pb.plots.evolution and not own_axes else 12
    assert all(each in said(figure) for each in ("w[30]", "w[35]", f"Left out: {left_out} of 36"))


def test_of_one_fit_the_parameters_that_the_data_moved_are_drawn():
    means = np.zeros((2, 26))
    means[1, 25] = 4
    for plot, left_out in ((pb.plots.evolution, 20), (pb.plots.forest, 2)):
        shown = said(plot(wide_fit(means), title="Mine"))
        assert "w[25]" in shown and f"Left out: {left_out} of 26 parameters" in shown
    assert "Left out" not in said(pb.plots.forest(wide_fit(means), parameters=["w[0]"]))


def test_what_cannot_be_drawn_is_counted():
    fits = {"a": wide_fit(np.zeros((2, 3))), "b": wide_fit(np.array([[0, np.nan]]))}
    shown = said(pb.plots.evolution(fits))
    assert "1 parameter that not every" in shown and "1 checkpoint that not every" in shown
    for plot in (pb.plots.evolution, pb.plots.forest, pb.plots.pair):
        assert "not finite: 1 distribution" in said(plot(fits, parameters=["w[0]", "w[1]"]))


@pytest.mark.parametrize("own_axes", [False, True])
def test_errors_of_many_arms_show_the_worst_and_count_the_rest(own_axes):
    report = made_report(np.linspace(1, 2, 34), list(map(str, range(34))))
    figure = pb.plots.errors(report, title=None, ax=Figure().subplots(4) if own_axes else None)
    assert {t for t in texts(figure) if t[:4] == "Arm:"} == {f"Arm: {n}" for n in range(28, 34)}
    assert "28 of 34 arms" in said(figure)


def test_an_infinite_error_is_marked_and_a_huge_one_leaves_the_limits_legible():
    report = made_report([np.inf, 1e4, 1.0], list("abc"))
    figure = pb.plots.errors(report)
    axes = figure.axes[1]
    to_panel = axes.transData + axes.transAxes.inverted()
    low, high, huge = to_panel.transform([(0, 0.8), (0, 1.25), (0, 1e4)])[:, 1]
    assert low > 0 and high - low > 0.05 and huge < 1 and "Infinite or undefined" in texts(figure)
    timed = report.expand_dims(method=["EP"]).assign(
        seconds=(("method", "checkpoint"), [[1.0]]), reference_seconds=("checkpoint", [9.0])
    )
    assert "Infinite or undefined" in texts(reports.cost(timed, ""))


def test_small_shares_and_close_ticks_stay_apart():
    runs = made_runs([f"mine {i}" for i in range(26)])
    (image,) = pb.plots.arm_shares(runs).axes[0].images
    assert image.get_clim() == (0, image.get_array().max())
    values = xr.DataArray([1.0, 2.0], {"level": [0.99998, 0.99999]})
    swept = pb.plots.sweep(xr.Dataset({"mean": values, "lower": values, "upper": values}))
    assert {"0.99998", "0.99999"} <= set(texts(swept))


def test_the_commands_figures_hide_nothing(beta_fit):
    assert "1 of 2 arms" in said(studies.beta_posteriors(beta_fit, [1], [0.2, 0.6]))
    x, right = np.linspace(0, 1, 60)[:, None], np.eye(3).repeat(20, 1)
    figure = studies.calibration(x, right, {"linear": 2 * right - 0.5}, "")
    assert all(axes.get_ylim()[0] < -0.5 and axes.get_ylim()[1] > 1.5 for axes in figure.axes)
    coords = {"policy": ["a", "b"], "estimator": ["replay", "ips"]}
    value = xr.DataArray([[np.nan, 1], [np.nan, np.nan]], coords)
    result = xr.Dataset({"value": value, "lower": value - 1, "upper": value + np.inf})
    labels = studies.estimates(result, "").axes[0].get_yticklabels()
    assert [each.get_text() for each in labels] == [
        "a (inverse propensity): no finite interval",
        "b (replay): no finite interval",
    ]


def test_a_colour_has_one_meaning():
    policies = [*COMMANDS_POLICIES, "ordinal", "oracle", "fixed", "uniform", "clinical"]
    methods = ["Laplace", "EP", "Variational", "NestedLaplace", "SVI", "NUTS", "Conjugate"]
    names = [*policies, *methods, "logistic model", "ordinal model", *"abcdefghijk"]
    every = pb.plots.looks(names) | arm_looks(["low", "medium", "high"])
    colours = [look["color"].upper() for look in every.values()]
    assert colours[:5] == ["#888888", "#D6604D", "#762A83", "#2166AC", "#4DAC26"]
    assert len(set(colours)) == len(names) + 3
    assert len({look["color"] for look in pb.plots.looks(["ucb", "UCB"]).values()}) == 2


def test_fifteen_policies_differ_in_greyscale_and_their_legend_fits():
    figure = pb.plots.reward(made_runs([*COMMANDS_POLICIES, *(f"mine {i}" for i in range(10))]))
    (axes,) = figure.axes
    in_grey = {(repr(line._unscaled_dash_pattern), line.get_marker()) for line in axes.lines}
    assert len(in_grey) == len({line.get_color() for line in axes.lines}) == 15
    figure.draw_without_rendering()
    assert all(figure.bbox.contains(*at) for at in axes.get_legend().get_window_extent().corners())


def test_too_many_bars_become_a_grid():
    runs = made_runs([f"mine {i}" for i in range(26)])
    (image,) = pb.plots.arm_shares(runs).axes[0].images
    assert np.allclose(image.get_array()[:, 1], runs["arm"].mean(["seed", "step"]))


def test_every_plot_draws_on_given_axes_and_leaves_the_rest_alone(beta_fit):
    runs, plots = made_runs(["$x$", "ucb", "greedy"]), pb.plots
    trials = pb.load(FORMATS / "2" / "checkpoint_runs.nc")
    cases = [
        *((plot, runs, 1, {}) for plot in (plots.regret, plots.reward, plots.best_arm_share)),
        (plots.arm_shares, runs, 1, {}),
        (plots.sweep, trials, 1, {}),
        (plots.trial, trials.isel(worse=0), 3, {}),
        (plots.evolution, beta_fit, 2, {}),
        (plots.forest, beta_fit, 1, {}),
        (plots.pair, beta_fit, 4, {"parameters": ["p[0]", "p[1]"]}),
        (plots.errors, made_report([1.0]), 4, {}),
    ]
    before = {**mpl.rcParams, "backend": 0}
    for (plot, data, count, options), title in itertools.product(cases, ["$5 or $6", None]):
        figure = Figure(figsize=(20, 3))
        other, *panels = figure.subfigures(1, 1).subplots(1, count + 1)
        assert plot(data, ax=panels if count > 1 else panels[0], title=title, **options) is figure
        assert all(axes.has_data() for axes in panels if axes.get_visible())
        assert not (other.has_data() or figure.legends or figure.texts)
        assert len(figure.axes) == count + 1 and figure.get_figheight() == 3
        assert panels[0].get_title().startswith(r"\$5 or \$6") == bool(title)
    assert {**mpl.rcParams, "backend": 0} == before and not pyplot.get_fignums()
    with pytest.raises(ValueError, match="ax must be 4 matplotlib Axes"):
        plots.errors(made_report([1.0]), ax=other)
    with pytest.raises(ValueError, match="result of pb.fit"):
        plots.forest(runs)


def test_a_users_figure_takes_the_house_style_and_keeps_its_layout_when_saved(tmp_path):
    with pb.plots.house_style():
        figure = Figure(layout="constrained")
        pb.plots.regret(made_runs(["ucb"]), ax=(axes := figure.subplots()), title=None)
    assert not axes.spines["top"].get_visible() and mpl.rcParams["axes.spines.top"]
    engine = figure.get_layout_engine()
    pb.plots.save(figure, tmp_path / "figure")
    assert b"DejaVuSerif" in (tmp_path / "figure.pdf").read_bytes()
    assert figure.get_layout_engine() is engine
