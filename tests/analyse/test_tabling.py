"""Wide tables, on runs that are written out by hand."""

import numpy as np
import pytest
import xarray as xr

import pp_bandits as pb
from pp_bandits.core.numerals import with_error


@pytest.fixture
def runs():
    regret = np.array([[[10, 12, 14, 16], [5, 5, 5, 5]], [[30.5, 30.7, 30.4, 30.8], [1, 2, 3, 4]]])
    coords = {"prior_sd": [0.5, 2], "policy": ["a_b & 5%", "$x$"], "seed": range(4), "step": [100]}
    return xr.Dataset({"regret": (list(coords), regret[..., None])}, coords)


@pytest.mark.parametrize(
    ("value", "error", "cell"),
    [
        (30.6012, 0.112, "30.6 ± 0.1"),
        (30.6012, 0.096, "30.6 ± 0.1"),
        (1264.5, 26.2, "1264 ± 26"),
        (0.00672, 0.00021, "0.0067 ± 0.0002"),
        (-0.001, 0.3, "0.0 ± 0.3"),
        (50, 0, "50.0"),
        (0.8781, np.nan, "0.878"),
    ],
)
def test_a_cell_has_the_digits_that_its_error_supports(value, error, cell):
    assert with_error(value, error) == cell


def test_a_sweep_has_a_row_for_each_point_and_policy(runs):
    table = pb.metrics.table(runs, baseline="$x$", wide=True)
    assert table.index.names == ["prior_sd", "policy"] and list(table) == ["regret", "extra regret"]
    assert table.loc[0.5, "a_b & 5%"].tolist() == ["13 ± 1", "8 ± 1"]
    assert table.loc[(2, "a_b & 5%"), "regret"] == "30.60 ± 0.09"


def test_latex_keeps_names_as_text(runs):
    table = pb.metrics.table(runs, wide=True)
    for text in (table.to_latex(), table.to_latex(escape=True), table[["regret"]].to_latex()):
        assert r"prior\_sd & policy & regret" in text
        assert r"0.5 & a\_b \& 5\% & 13 ± 1" in text and r"\$x\$" in text


def test_it_takes_any_metric(runs):
    runs = runs.sel(prior_sd=0.5).assign(total_reward=lambda runs: runs["regret"])
    regret, reward = pb.metrics.regret(runs), pb.metrics.reward(runs, edges=[0, 100])
    assert pb.metrics.table(regret, wide=True)["mean"].tolist() == ["13 ± 1", "5.00"]
    both = pb.metrics.table({"loss": regret, "gain": reward}, wide=True)
    assert both.iloc[0].to_dict() == {"loss": "13 ± 1", "gain": "0.13 ± 0.01"}
    assert pb.metrics.table({"loss": regret})["mean"].tolist() == [13, 5]
    for wrong in (runs["regret"], {"loss": runs}, {}):
        with pytest.raises(ValueError, match="table takes"):
            pb.metrics.table(wrong)
