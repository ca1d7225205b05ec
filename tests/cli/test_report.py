"""What the commands say and write, in any unit, and the workbooks that they must not misread."""

import re
import zipfile

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import xlsxwriter

import pp_bandits as pb
from pp_bandits.cli import main
from pp_bandits.cli.estimates import study as estimates
from pp_bandits.cli.report import Report, ranking

NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"
SCALES = [(1, 0), (6e-4, 0), (1e-14, 0), (1e6, 0), (1e20, 0), (1, 1e7), (1e-3, -1e7)]


def printed(**columns):
    return Report("", {"t": ("", pd.DataFrame(columns).rename_axis("row"))}).text()


def numbers(text):
    return np.array(re.findall(NUMBER, text), float)


@pytest.mark.parametrize(("unit", "origin"), SCALES)
def test_a_tables_digits_follow_the_standard_error(unit, origin):
    mean, se = origin + unit * np.array([0.41234567, 0.7654321]), unit * np.array([0.0123, 0.0456])
    interval = {"95% from": mean - 2 * se, "to": mean + 2 * se}
    for errors in ({"mean se": se}, {}):
        text = printed(mean=mean, **errors, **interval).split("\n", 1)[1]
        expected = np.column_stack([mean, *errors.values(), *interval.values()])
        lost = abs(numbers(text).reshape(2, -1)[:, 1:] - expected).max()
        assert se[0] / 1000 < lost < se[0] / 10, text


def test_rounding_error_and_gross_diagnostics_do_not_set_a_columns_digits():
    text = printed(**{"a": [0.3, 0.41234], "a se": [1e-9, 0.012], "k": [0.68, np.inf]})
    assert " ".join(text.split()[3:]) == "0 0.300 ± 0.000 0.680 1 0.412 ± 0.012 inf"
    assert printed(k=[0.68, 41.0, 1e300]).split()[3::2] == ["0.680", "41.000", "1e+300"]
    alone = printed(**{"a": [1e7 + 0.1, 1e7 + 0.4], "a se": [np.nan] * 2})
    assert alone.split()[3::2] == ["10000000.1", "10000000.4"]


@pytest.mark.parametrize("unit", [1, 6e-4, 1e-14, 1e9])
def test_a_ranking_gives_its_gap_in_any_unit(unit):
    regret = unit * np.array([[1, 2, 3, 4], [2.1, 3.2, 4.4, 5.2]])
    coords = {"policy": ["a", "b"], "seed": range(4), "step": [1]}
    runs = xr.Dataset({"regret": (list(coords), regret[..., None])}, coords)
    (sentence,) = ranking(runs, ["a", "b"])
    assert numbers(sentence) / unit == pytest.approx([1.225, 0.0629], rel=0.02)


def test_a_csv_file_keeps_every_digit_and_invents_none(tmp_path):
    table = pd.DataFrame({"a": [10000000.4], "b": np.float32([0.1])}, pd.Index(["=x"], name="arm"))
    Report("", {"t": ("", table)}).write(tmp_path)
    assert (tmp_path / "t.csv").read_text().split() == ["arm,a,b", "'=x,10000000.4,0.1"]


@pytest.mark.parametrize(
    ("successes", "findings"),
    [
        ([50, 52], ["This log does not separate arm '1' from arm '0'."]),
        ([5, 95, 9], ["Arm '1' is clearly ahead of arms '0', '2'."]),
        (
            [5, 95, 94],
            [
                "Arm '1' is clearly ahead of arm '0'.",
                "This log does not separate arm '1' from arm '2'.",
            ],
        ),
    ],
)
def test_an_estimate_names_arms_and_never_counts_them(successes, findings):
    reward = (np.arange(100)[:, None] < successes).ravel().astype(int)
    log = pb.as_log(arm=[*range(len(successes))] * 100, reward=reward, n_arms=len(successes))
    assert estimates(log, "log.csv", [0, 1]).findings[:-1] == findings


def test_a_heading_repeats_the_numbers_that_were_given(tmp_path, capsys):
    design = "--means 0.5,0.5000001 --looks 20 --superiority 0.9999999 --seeds 2 --quiet"
    assert main(["trial", *design.split(), "--out", str(tmp_path)]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert all(each in said for each in ("0.5, 0.5000001:", "over 0.9999999.", "1 look from"))
    assert "share of arm 0" in said


def rewards(path, name="reward"):
    return pb.tables.read_log(path, arm="arm", reward=name, features=())["reward"].values.tolist()


@pytest.fixture
def formulas(tmp_path):
    frame = pd.DataFrame({"arm": list("aba"), "plain": 0, "reward": [0, "=1-1", "=2-2"]})
    frame.to_excel(tmp_path / "log.xlsx", index=False, engine="xlsxwriter")
    return tmp_path / "log.xlsx"


def test_the_zeros_that_xlsxwriter_stores_for_formulas_are_refused(formulas):
    with pytest.raises(ValueError, match="line 3 .* formula with no stored value in 'reward'"):
        rewards(formulas)
    assert rewards(formulas, "plain") == [0, 0, 0]


def test_zeros_are_read_once_a_spreadsheet_has_calculated_them(formulas, tmp_path):
    with zipfile.ZipFile(formulas) as old, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b' fullCalcOnLoad="1"', b""))
    assert rewards(tmp_path / "saved.xlsx") == [0, 0, 0]


@pytest.mark.parametrize("mode", ["auto", "manual"])
def test_results_given_to_xlsxwriter_are_read_column_by_column(mode, tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "log.xlsx") as book:
        book.set_calc_mode(mode)
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["arm", "reward", "zero", "blank"])
        for row, value in enumerate([0, 1, 0], 1):
            sheet.write(row, 0, "ab"[value])
            for column, stored in enumerate([value, 0, ""], 1):
                sheet.write_formula(row, column, f"={value}", None, stored)
    assert rewards(path) == [0, 1, 0]
    for name in ("zero", "blank"):
        with pytest.raises(ValueError, match="no stored value"):
            rewards(path, name)
