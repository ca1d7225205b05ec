"""The scorecard catches each kind of error, leaves exact methods alone, and survives bad ones."""

import runpy
import warnings

import jax.numpy as jnp
import pandas as pd
import pytest
import xarray as xr
from helpers import Forwarding, assert_mean, thompson
from pages import ROOT

import pp_bandits as pb
from pp_bandits.cli import main
from pp_bandits.cli.card import _passage

DIAGONAL = ROOT / "scripts" / "examples" / "diagonal_laplace.py"


class Biased(pb.GaussianMethod):
    """Every mean is half an sd too high."""

    def fit(self, block):
        return pb.Laplace().fit(block)

    def posterior(self, target, state):
        right = super().posterior(target, state)
        sd = jnp.sqrt(jnp.diagonal(right.covariance, axis1=-2, axis2=-1))
        return pb.posteriors.Gaussian(right.mean + sd / 2, right.covariance)


class Spoilt(Forwarding):
    def draw(self, target, state, key):
        return super().draw(target, state, key) * jnp.nan


class Broken(Forwarding):
    def init(self, target, key):
        raise KeyError("no such setting")


def caught(card, method):
    marks = card["caught"].sel({"method": method}).any("problem")
    return set(card["quantity"].values[marks.values])


@pytest.fixture(scope="module")
def card():
    methods = {
        "conjugate": pb.Conjugate(),
        "diagonal": runpy.run_path(str(DIAGONAL))["DiagonalLaplace"](),
        "overconfident": pb.Scaled(pb.Conjugate(), sd=0.5),
        "biased": Biased(),
        "$spoilt$": Spoilt(pb.Conjugate()),
        "broken": Broken(pb.Conjugate()),
        "nested": pb.NestedLaplace(),
    }
    return pb.scorecard(methods, problems=["Correlated"], seeds=32, judged=8)


def test_each_kind_of_error_is_caught_and_an_exact_method_is_not(card):
    print(pb.metrics.table(card, wide=True).to_string())
    assert not caught(card, "exact") and not caught(card, "conjugate")
    assert "width error" in caught(card, "diagonal") & caught(card, "overconfident")
    assert "worst shift" in caught(card, "biased") - caught(card, "overconfident")
    halved = card.sel({"method": "overconfident", "quantity": "width error"})
    # The worst of 32 sds, each known to about 1%.
    assert 0.5 < halved["mean"].item() < 0.54


def test_a_method_in_trouble_gets_a_cell_that_says_so(card):
    status = card["status"].isel(problem=0).to_series()
    assert status[["$spoilt$", "broken", "nested"]].tolist() == ["NaN", "failed", "refused"]
    assert "no such setting" in card["reason"].sel({"method": "broken"}).item()
    assert card["mean"].where(card["status"] != "ok").isnull().all()
    assert set(pb.metrics.table(card, wide=True).loc["correlated", "nested"]) == {"refused"}


def test_it_saves_loads_and_draws(card, tmp_path):
    pb.save(card, tmp_path / "card.nc")
    xr.testing.assert_identical(pb.load(tmp_path / "card.nc"), card)
    assert card.attrs["problem_set"] == pb.problems.VERSION
    figure = pb.plots.scorecard(card)
    figure.draw_without_rendering()
    assert r"\$spoilt\$" in [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert [len(axes.texts) for axes in figure.axes] == [5] * 4


MINE = """
import pp_bandits as pb

method = pb.Scaled(pb.Laplace(), sd=0.3)


def coins():
    return pb.envs.Bernoulli([0.2, 0.6]), pb.models.Logistic(2, 0), 50
"""


def test_the_command_scores_a_file_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "mine.py").write_text(MINE)
    command = "scorecard --method mine.py:method --problems mine.py:coins --seeds 4 --judged 4"
    command = [*command.split(), "--checkpoint", "kept"]
    assert main(command) == 0
    printed = capsys.readouterr()
    lines = printed.out.splitlines()
    assert max(map(len, lines)) <= 80
    assert any(line.startswith("method") and "*" in line for line in lines)
    assert "2 of 2: method on coins" in printed.err
    rows = pd.read_csv("results/scorecard.csv").set_index(["method", "quantity"])
    assert rows.loc[("method", "width error"), "mean"] == pytest.approx(0.7, abs=0.05)
    assert r"coins & method & " in (tmp_path / "results" / "scorecard.tex").read_text()
    assert (tmp_path / "results" / "scorecard.png").exists()

    first = pb.load("results/scorecard.nc")
    assert main(command) == 0
    xr.testing.assert_identical(pb.load("results/scorecard.nc"), first)
    file.write_text(MINE.replace("0.3", "0.4"))
    assert main(command) == 2 and "other settings" in capsys.readouterr().err

    # The table keeps its width however many digits its cells have.
    coins = first.sel(problem="coins")
    cells = pb.metrics.table(first, wide=True).loc["coins"].assign(seconds="0.07461 ± 0.00001")
    for digits in range(1, 20):
        cells["choices changed"] = "0." + "1" * digits
        passage = _passage(coins, cells)
        assert max(map(len, passage.splitlines())) <= 80
        assert passage.count("0.07461±0.00001") == 2


@pytest.mark.parametrize(
    ("methods", "problems", "message"),
    [
        ([pb.Laplace()], None, "must be a dict"),
        ({"m": pb.Laplace}, None, "call it"),
        ({"exact": pb.NUTS()}, None, "choose another"),
        ({"m": pb.Laplace()}, ["rarer"], "unknown problem"),
        ({"m": pb.Laplace()}, ["rare", "RARE"], "twice"),
        ({"m": pb.Laplace()}, {"mine": pb.envs.Dose()}, "env, model"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(methods, problems, message):
    with pytest.raises(ValueError, match=message):
        pb.scorecard(methods, problems=problems)


@pytest.mark.slow
def test_a_single_start_is_caught():
    methods = {"one start": pb.Laplace(restarts=0), "laplace": pb.Laplace()}
    card = pb.scorecard(methods, problems=["ordinal"], seeds=512, judged=2)
    print(pb.metrics.table(card, wide=True).to_string())
    assert "regret ratio" in caught(card, "one start") - caught(card, "laplace")


@pytest.mark.slow
def test_an_exact_sampler_is_not_caught_for_keeping_few_draws():
    methods = {"nuts": pb.NUTS(), "wide": pb.Scaled(pb.NUTS(), sd=3)}
    coins = pb.envs.Bernoulli([0.4, 0.5, 0.5]), pb.models.Logistic(3, 0), 100
    card = pb.scorecard(methods, problems={"coins": coins}, seeds=32, judged=32)
    shift = card.sel({"method": "nuts", "quantity": "worst shift"})
    assert abs(shift["mean"] - shift["of_few_draws"]) < 4 * shift["se"]
    assert not caught(card, "nuts") and "width error" in caught(card, "wide")


REGRETS = {
    "rare": {"smc": (27.9, 1.4), "laplace": (50.9, 1.4)},
    "correlated": {"smc": (53.5, 1.2), "laplace": (56.3, 1.5)},
    "ordinal": {"smc": (21.8, 0.7), "laplace": (20.5, 0.6)},
    "outliers": {"smc": (27.5, 1.2), "laplace": (30, 7)},
    "hierarchy": {"smc": (38.4, 3.4), "nested": (38.8, 3.7)},
}


@pytest.mark.long
@pytest.mark.parametrize("name", pb.problems.__all__)
def test_the_problems_have_their_known_regrets_and_a_healthy_exact_posterior(name):
    env, model, steps = getattr(pb.problems, name)()
    methods = {"smc": pb.SMC(), "laplace": pb.Laplace(), "nested": pb.NestedLaplace()}
    known = REGRETS.get(name, {})
    policies = {each: thompson(model, methods[each]) for each in {"smc", *known}}
    with warnings.catch_warnings(action="ignore", category=pb.HealthWarning):
        runs = pb.simulate(env, policies, steps=steps, seeds=64, record_every=steps)
    for each, value in known.items():
        assert_mean(runs["regret"].sel(policy=each), *value)
    exact = runs.sel(policy="smc")
    assert not exact["unmixed_fits"].any() and not exact["failed_fits"].any()
