"""Regret on a log axis, the lower bound, and figures that a user goes on to change."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import pp_bandits as pb

POLICIES = {"ucb": pb.policies.UCB1(), "_mine": pb.policies.Greedy(), "$a$": pb.policies.Uniform()}


@pytest.fixture(scope="module")
def runs():
    return pb.simulate(
        pb.envs.Gaussian([0, 1, 1.5], noise=[1, 2, 3]), POLICIES, steps=3000, seeds=8
    )


def test_the_bound_on_a_log_axis(runs):
    figure = pb.plots.regret(runs, log=True, lower_bound=True)
    assert {axes.get_xscale() for axes in figure.axes} == {"log"}
    steps, bound = figure.axes[0].lines[-1].get_data()
    assert np.allclose(bound, (2 * 1 / 1.5 + 2 * 4 / 0.5) * np.log(steps))
    assert set(range(1, 10)) <= set(steps) and 0.5 < figure.axes[0].get_xlim()[0] <= 1
    assert "asymptotic" in figure.axes[0].get_legend().get_texts()[-1].get_text()


def test_there_is_no_bound_for_arms_that_may_drift():
    class Drifting(pb.envs.Bernoulli):
        def step(self, state, t, key):
            return super().step(state, t, key)

    runs = pb.simulate(Drifting([0.2, 0.5]), {"p": pb.policies.Fixed(0)}, steps=5, seeds=2)
    with pytest.raises(ValueError, match="no lower bound"):
        pb.plots.regret(runs, lower_bound=True)


@pytest.mark.parametrize("plot", [pb.plots.regret, pb.plots.best_arm_share, pb.plots.arm_shares])
def test_a_user_may_change_a_scale(runs, plot):
    figure = plot(runs)
    for axes in figure.axes:
        axes.set_yscale("log")
        if plot is not pb.plots.arm_shares:
            axes.set_xscale("log")
    figure.draw_without_rendering()
    for axes in figure.axes:
        assert 1e-4 < axes.get_ylim()[0] < axes.get_ylim()[1]
        assert axes.get_xscale() == "linear" or axes.get_xlim()[0] > 0.5


def test_a_users_labelled_line_joins_the_legend(runs):
    def labels(axes):
        return {text.get_text().strip("\u200b") for text in axes.get_legend().get_texts()}

    wanted = {"UCB", "_mine", r"\$a\$", "mine too"}
    after = pb.plots.regret(runs).axes[0]
    after.axhline(10, label="mine too")
    after.legend()
    before = Figure().subplots()
    before.axhline(10, label="mine too")
    pb.plots.regret(runs, ax=before)
    assert labels(after) == labels(before) == wanted
