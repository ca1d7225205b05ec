"""A user's Gaussian method writes `fit`, and gets the schedule."""

import re
import runpy
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import thompson
from pages import ROOT
from scipy import optimize, special

import pp_bandits as pb
from pp_bandits.model.reading import target_for
from tests.inference.test_laplace import dose_log

EXAMPLE = ROOT / "scripts" / "examples" / "diagonal_laplace.py"
LOGISTIC = pb.models.Logistic(3, 6)
KEY = jax.random.key(0)


def rows_of(log, count):
    return pb.Rows(**{name: log[name].values for name in ("x", "arm", "reward")}, count=count)


def algorithm_3(mean, precision, x, reward):
    """One batch of Chapelle and Li's regularised logistic regression, in float64."""

    def objective(w):
        misfit = np.logaddexp(0, -(2 * reward - 1) * (x @ w)).sum()
        return (precision * (w - mean) ** 2).sum() / 2 + misfit

    w = optimize.minimize(objective, mean, method="BFGS").x
    p = special.expit(x @ w)
    return w, precision + (p * (1 - p)) @ x**2


def test_the_example_is_short_and_on_public_names():
    text = EXAMPLE.read_text()
    assert text.count("\n") < 30 and not re.search(r"from pp_bandits|\._[a-z]", text)
    assert set(re.findall(r"\bpb\.(\w+)", text)) <= set(pb.__all__)


@pytest.mark.parametrize("form", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_diagonal_laplace_is_the_papers_and_a_fold_reads_only_new_rows(form, request):
    if form == "gpu":
        request.getfixturevalue("as_on_a_gpu")
    method = runpy.run_path(str(EXAMPLE))["DiagonalLaplace"]()
    target = replace(target_for(LOGISTIC, 3, 6), refit_every=20)
    log = dose_log(1520)
    x, arm, reward = (log[name].values.astype(float) for name in ("x", "arm", "reward"))
    is_old = np.arange(1520) < 1500

    extend = jax.jit(method.extend)
    before = extend(target, method.init(target, KEY), rows_of(log, 1500), 0, KEY)
    before = before._replace(counters=before.counters._replace(**settled_counts(arm[is_old])))
    spoilt = replace(rows_of(log, 1520), reward=np.where(is_old, 1 - reward, reward))
    after = extend(target, before, spoilt, 1500, KEY)

    for k in range(3):
        mean, precision = np.zeros(6), np.ones(6)
        for state, rows in ((before, is_old & (arm == k)), (after, ~is_old & (arm == k))):
            mean, precision = algorithm_3(mean, precision, x[rows], reward[rows])
            assert abs((state.gaussian.mean[k] - mean) * np.sqrt(precision)).max() < 0.02
            assert np.allclose(state.gaussian.covariance[k], np.diag(1 / precision), 0.01, 0)
    assert abs((after.gaussian.centre - before.gaussian.centre) / before.gaussian.sd).max() > 0.1


def settled_counts(arm):
    """As after a run. A GPU does not count rows that arrive all at once, and refits again soon."""
    pulls = jnp.bincount(arm.astype(int))
    return {"pulls": pulls, "pulls_at_full_fit": pulls}


@pytest.mark.long
def test_the_example_runs_and_learns():
    runs = runpy.run_path(str(EXAMPLE), run_name="__main__")["runs"]
    regret = runs["regret"].sel(policy="diagonal").mean("seed")
    assert regret.sel(step=2000) - regret.sel(step=1000) < 0.7 * regret.sel(step=1000)
    assert not runs["failed_fits"].any()


class Returning(pb.GaussianMethod):
    answer = None

    def fit(self, block):
        return type(self).answer(block)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda block: (block.mean, block.covariance), r"Returning.fit must return block.fitted"),
        (lambda block: block.fitted(block.mean, block.mean), r"covariance of shape \(6, 6\)"),
    ],
)
def test_a_wrong_answer_is_refused(answer, message, monkeypatch):
    monkeypatch.setattr(Returning, "answer", answer)
    with pytest.raises(ValueError, match=message):
        pb.simulate(pb.envs.Dose(), {"p": thompson(LOGISTIC, Returning())}, steps=10, seeds=1)


def test_an_improper_gaussian_is_a_failed_fit_and_an_edit_to_fit_is_seen(monkeypatch):
    target, method = target_for(LOGISTIC, 3, 6), Returning()

    def refit_with(factor):
        def answer(block):
            return block.fitted(block.mean, factor * block.covariance)

        monkeypatch.setattr(Returning, "answer", answer)
        return method.refit(target, method.init(target, KEY), rows_of(dose_log(20), 20), KEY)

    improper = refit_with(-1)
    assert improper.health()["failed_fits"] == 1 and np.allclose(improper.gaussian.sd, 1)
    wider = refit_with(4)
    assert wider.health()["failed_fits"] == 0 and np.allclose(wider.gaussian.sd, 2)
