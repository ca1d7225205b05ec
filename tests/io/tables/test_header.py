"""Files that invite a wrong guess. Each is read rightly, or refused with its cause."""

import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pp_bandits.tables import Format, read_labelled, read_log
from tests.io.tables.test_table import written

FAULTS = Path(__file__).parents[2] / "faults"
SIZES = np.array([3.1, 5.4, 2.2, 6.8, 4.9, 7.3, 1.6, 8.5, 3.7, 6.1, 2.9, 7.7])


@pytest.fixture
def edited(tmp_path):
    """A file of faults/, with each pattern replaced."""

    def edit(name, changes):
        content = (FAULTS / name).read_text()
        for pattern, replacement in changes.items():
            content, count = re.subn(pattern, replacement, content)
            assert count
        return written(tmp_path, content, name)

    return edit


def log(source, **options):
    return read_log(source, arm="arm", reward="reward", **options)


def table(source, **options):
    return read_labelled(source, label="label", **options)


def pulls(found):
    return np.bincount(found["arm"], minlength=found.sizes["arm_name"]).tolist()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"\t": ","},
        {'"blue': "blue"},
        {'"blue coat': 'coat 15"'},
        {'"blue coat': 'coat 15"', "\t": ", "},
        {'"blue': "blue", "shoes\t0\nb\that": 'shoes\t0\nb\t15"'},
    ],
)
def test_a_stray_quote_is_refused_at_its_line(edited, changes):
    with pytest.raises(ValueError, match="line 4 .* opens a quote"):
        log(edited("leading_quotes.tsv", changes))


def test_a_cell_of_several_lines_is_read_and_later_lines_keep_their_numbers(tmp_path):
    content = 'arm,note,reward\na,"Hello, you\nand, me" ,1\nb,"say ""hi""",0\n'
    assert log(written(tmp_path, content))["reward"].values.tolist() == [1, 0]
    with pytest.raises(ValueError, match="line 5 .* 'x'"):
        log(written(tmp_path, content + "a,,x\n"))


@pytest.mark.parametrize("separator", "\t,;| ")
def test_points_that_may_group_thousands_are_asked_about(edited, separator):
    path = edited("thousands_points.tsv", {"\t": separator})
    with pytest.raises(ValueError, match=r"line 2 .* '1.200'.*Format\(decimal=\)"):
        log(path)
    assert log(path, format=Format(decimal=","))["reward"][:2].values.tolist() == [1200, 950]
    assert log(path, format=Format(decimal="."))["reward"][0] == 1.2


def test_three_decimals_between_commas_need_no_question(tmp_path):
    found = log(written(tmp_path, "arm,reward\na,1.125\nb,2\n"))
    assert found["reward"].values.tolist() == [1.125, 2]


@pytest.mark.parametrize("row", ["Total,4", "Yhteensä,4", "Average:,0.33", "b Total,2\na,1"])
def test_a_row_of_totals_is_refused_unless_declared(edited, row):
    path = edited("total_row.csv", {"Total,4": row})
    for arms in (None, ["a", "b"]):
        with pytest.raises(ValueError, match="line 14"):
            log(path, arms=arms)
    assert pulls(log(path, arms=["a", "b", row.split(",")[0]]))[2] == 1


def test_a_rare_last_arm_and_a_common_one_named_total_are_data(edited):
    assert pulls(log(edited("total_row.csv", {"Total,4": "c,1"}))) == [6, 6, 1]
    assert pulls(log(edited("total_row.csv", {"b,": "Total,"}))) == [6, 7]


@pytest.mark.parametrize("answers", ["T F N", "Y T N", "yes no none"])
def test_three_answers_are_three_categories(edited, answers):
    changes = dict(zip(["T,", "F,", "N,"], (f"{a} ," for a in answers.split()), strict=True))
    env = table(edited("tfn_categories.csv", changes))
    assert env.feature_names[1:4] == [f"answer={each}" for each in sorted(answers.split())]


def test_three_answers_are_no_reward():
    with pytest.raises(ValueError, match="not a number"):
        read_log(FAULTS / "tfn_categories.csv", arm="label", reward="answer")


def test_letter_case_is_kept_when_declared_and_else_reported(caplog):
    path = FAULTS / "genotypes.csv"
    env = table(path, categorical=["genotype"])
    assert env.feature_names[1:4] == ["genotype=AA", "genotype=Aa", "genotype=aa"]
    env = read_labelled(path, label="genotype", arms=["aa", "Aa", "AA"])
    assert env.labels.tolist() == [2, 1, 0] * 4 and not caplog.text
    with pytest.raises(ValueError, match="arms= lacks 'aa'"):
        read_labelled(path, label="genotype", arms=["Aa", "AA"])
    table(path)
    assert re.search("'AA', 'Aa', 'aa' in 'genotype' as one value.*categorical=", caplog.text)


@pytest.mark.parametrize("header", [None, False])
@pytest.mark.parametrize("title", ["", "Plants\n"])
def test_sparse_first_rows_are_data(edited, caplog, header, title):
    path = edited("sparse_first_rows.csv", {r"\A": title})
    assert read_labelled(path, label=-1, format=Format(header=header)).labels.tolist() == [0, 1] * 6
    assert caplog.text.count("filled 2 gaps") == 3 and ("title" in caplog.text) == bool(title)


def test_a_first_row_of_only_a_new_label_is_data(edited):
    env = read_labelled(edited("sparse_first_rows.csv", {r"\A": ",,,,c\n"}), label=-1)
    assert env.labels.tolist() == [2] + [0, 1] * 6


def test_declared_arms_may_mix_words_and_numbers(edited):
    found = log(edited("arms_as_decimals.csv", {"0.5": "control"}), arms=["control", "1", "2"])
    assert pulls(found) == [4, 4, 4]


@pytest.mark.parametrize(
    ("name", "arms"),
    [
        ("arm_named_na.csv", ["NA", "EU", "APAC"]),
        ("arm_named_na.csv", ["na", "eu", "apac"]),
        ("arms_1.1_and_1.10.csv", ["1.1", "1.10", "1.2"]),
        ("arms_as_decimals.csv", ["0.5", "1.0", "2.0"]),
        ("arms_as_decimals.csv", [0.5, 1, 2]),
        ("arms_as_decimals.csv", ["0,5", "1,00", "2"]),
    ],
)
def test_declared_arms_win(name, arms):
    found = log(FAULTS / name, arms=arms)
    assert found["arm"].values.tolist() == [0, 1, 2] * 4
    assert found["arm_name"].values.tolist() == list(map(str, arms))


@pytest.mark.parametrize("name", ["arm_named_na.csv", "arms_1.1_and_1.10.csv"])
def test_an_undeclared_arm_that_is_lost_is_reported_with_the_way_round(name, caplog):
    assert len(pulls(log(FAULTS / name))) == 2 and "arms=" in caplog.text


def test_a_declared_feature_is_not_taken_for_an_id():
    frame = pd.DataFrame({"day": range(30), "label": ["a", "b"] * 15})
    assert table(frame, features=["day"]).feature_names == ["intercept", "day"]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"\t": " "},
        {"\t": ","},
        {'"': ""},
        {r'"(\d+)"': r'"plant \1"'},
        {r"\A": '""\t'},
    ],
)
def test_r_row_names_are_left_out(edited, changes):
    env = table(edited("r_write_table.tsv", changes))
    assert env.feature_names == ["intercept", "size"] and env.labels.tolist() == [0, 1] * 6
    assert np.allclose(env.x[:, 1], (SIZES - SIZES.mean()) / SIZES.std())


@pytest.mark.parametrize(
    "content",
    ["size,label\n1,5,a\n2,5,b\n", "id;label;\n1;a;x\n2;b;y\n", "size;label\n1.5;a;x\n2.5;b;y\n"],
)
def test_other_extra_cells_are_no_row_names(content, tmp_path):
    with pytest.raises(ValueError, match="line 2 .* more cells than the header"):
        table(written(tmp_path, content))


@pytest.mark.parametrize("changes", [{}, {r"\Z": "\n" * 300 + "," * 5000 + "\n"}])
def test_a_wide_empty_line_is_ignored(edited, changes):
    env = table(edited("wide_comma_line.csv", changes))
    assert env.feature_names == ["intercept", "size", "weight"]
    assert np.allclose(env.x[:, 1], (SIZES - SIZES.mean()) / SIZES.std())


def workbook(folder, cells, sheet_xml=lambda xml: xml):
    """Rows with these cells in `size`, and with the sheet's XML changed."""
    book = openpyxl.Workbook()
    for row in [("label", "size"), *zip("abab", cells, strict=False)]:
        book.active.append(row)
    book.save(folder / "first.xlsx")
    with (
        zipfile.ZipFile(folder / "first.xlsx") as old,
        zipfile.ZipFile(folder / "t.xlsx", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, sheet_xml(old.read(name)) if "sheet1" in name else old.read(name))
    return folder / "t.xlsx"


@pytest.mark.parametrize("decimal", [",", None])
def test_the_decimal_mark_applies_to_text_only(decimal, tmp_path):
    cells = [1.125, "2,5", "1.000,5", 0.5]
    frame = pd.DataFrame({"label": list("abab"), "size": [1.125, 2.5, 1000.5, 0.5]})
    frame.to_parquet(tmp_path / "t.parquet")
    sources = workbook(tmp_path, cells), frame, frame.assign(size=cells), tmp_path / "t.parquet"
    for source in sources:
        found = read_log(source, arm="label", reward="size", format=Format(decimal=decimal))
        assert found["reward"].values.tolist() == [1.125, 2.5, 1000.5, 0.5]
        env = read_labelled(source, label="size", format=Format(decimal=decimal))
        assert env.arm_names == ["0.5", "1.125", "2.5", "1000.5"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["=1+1", "=2+2"], "line 2 .* formula with no stored value in 'size'"),
        ([1, 2, "=2+2"], "line 4 .* formula with no stored value"),
        ([1, "#DIV/0!", 3], "line 3 .* '#DIV/0!' in 'size', a formula's error"),
        (["big", "#REF!", "small"], "line 3 .* '#REF!'"),
    ],
)
def test_a_formula_without_a_value_is_refused_where_it_is_used(cells, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        table(workbook(tmp_path, cells))
    assert table(workbook(tmp_path, cells), drop=["size"]).feature_names == ["intercept"]


def test_a_formula_that_gave_empty_text_is_a_gap(tmp_path, caplog):
    table(workbook(tmp_path, [1, 2, '=""'], lambda xml: xml.replace(b'"B4"', b'"B4" t="str"')))
    assert "filled 1 gaps" in caplog.text


def test_a_cut_off_workbook_is_named_as_such(tmp_path):
    path = workbook(tmp_path, [1, 2, 3], lambda xml: xml[: xml.index(b'r="B3"')])
    for content in (path.read_bytes(), path.read_bytes()[:2000]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut off"):
            table(path)
