import csv
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import data_file
from hypothesis import given
from hypothesis import strategies as st

import pp_bandits as pb
from pp_bandits.io.tables import grid
from pp_bandits.tables import Format, read_labelled, read_log

TABLE = pd.DataFrame(
    {
        "Größe": [1.5, 2.25, 1200.5, -4.0, 3.0, 2.5],
        "Town": ["Malmö", "東京", "Malmö", "Bad Ems", "東京", "Bad Ems"],
        "Won": [1, 0, 0, 1, 1, 0],
        "Chance": [0.5, 0.25, 0.25, 0.5, 0.25, 0.25],
        "Kind": ["None", "=1+1", "$x$", "None", "$x$", "=1+1"],
    }
)


def text(frame=TABLE, **options):
    return frame.to_csv(index=False, **options)


SAVINGS = {
    "semicolons and decimal commas": text(sep=";", decimal=","),
    "quoted decimal commas": text(decimal=","),
    "tabs": text(sep="\t"),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "byte-order mark and CRLF": "\ufeff" + text(lineterminator="\r\n"),
    "CR": text(lineterminator="\r"),
    "empty rows": "\n" + text().replace("\n", "\n\n,,,,\n"),
    "empty columns": "".join(f",{line},,\n" for line in text().splitlines()),
    "title": "Trial, second week\n\n" + text(),
    "padded title": "Exported;today;by us;;\n;;;;\n" + text(sep=";", decimal=","),
    "sep line": "sep=;\n" + text(sep=";"),
    "spaces": text().replace(",", " , "),
    "header case": text(TABLE.rename(columns=str.upper)),
    "label case": text(TABLE.assign(Kind=["None", "=1+1", "$x$", " NONE", "$X$", "=1+1"])),
    "decomposed accents": text(TABLE.assign(Town=["Malmo\u0308", *TABLE["Town"][1:]])),
    "thousands": text().replace("1200.5", '"1,200.5"'),
    "yes and no": text(TABLE.assign(Won=["yes", "No", "no", "YES", "yes", "no"])),
    "TRUE and FALSE": text(TABLE.assign(Won=TABLE["Won"].astype(bool))).upper(),
    "percent": text(TABLE.assign(Chance=[f"{p:.0%}" for p in TABLE["Chance"]])),
}


def assert_reads_as_the_table(source, format=None):
    env = read_labelled(source, label="kind", format=format)
    assert env.labels.tolist() == [2, 1, 0, 2, 0, 1]
    assert [name.lower() for name in env.arm_names] == ["$x$", "=1+1", "none"]
    size, chance = (((c - c.mean()) / c.std(ddof=0)) for c in (TABLE["Größe"], TABLE["Chance"]))
    towns = np.eye(3)[[1, 2, 1, 0, 2, 0]] - 1 / 3
    assert np.allclose(
        env.x, np.column_stack([np.ones(6), size, towns, TABLE["Won"] - 0.5, chance])
    )
    log = read_log(source, arm="Kind", reward="won", propensity="chance", format=format)
    assert (log["arm"] == env.labels).all()
    assert (log["reward"].values == TABLE["Won"]).all() and (
        log["prob"].values == TABLE["Chance"]
    ).all()


def written(folder, content, name="table.csv", encoding="utf-8"):
    (folder / name).write_bytes(content.encode(encoding))
    return folder / name


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_as_people_save_it_reads_as_a_clean_one(saving, tmp_path):
    assert_reads_as_the_table(written(tmp_path, SAVINGS[saving]))


def test_frames_parquet_and_workbooks(tmp_path):
    assert_reads_as_the_table(TABLE)
    TABLE.astype({"Town": "category"}).to_parquet(tmp_path / "t.parquet")
    assert_reads_as_the_table(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.XLSX", engine="openpyxl") as book:
        pd.DataFrame({"About": ["notes"]}).to_excel(book, sheet_name="Read me")
        TABLE.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
        book.sheets["Data"]["A1"] = "A title"
        for cell in book.sheets["Data"]["F"][3:]:
            cell.data_type = "s"
    assert_reads_as_the_table(tmp_path / "t.XLSX")


@pytest.mark.parametrize("encoding", ["utf-16", "gb18030"])
def test_another_encoding_is_named_not_guessed(encoding, tmp_path):
    path = written(tmp_path, text(), encoding=encoding)
    with pytest.raises(ValueError, match=r"Format\(encoding=\)"):
        read_labelled(path, label="kind")
    assert_reads_as_the_table(path, Format(encoding=encoding))


@given(
    st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=8),
    st.sampled_from([",.", ";,", "\t,", "|."]),
)
def test_numbers_survive_any_separator_and_decimal_mark(tmp_path_factory, values, marks):
    frame = pd.DataFrame({"arm": np.arange(len(values)) % 2, "reward": values, "p": 0.5})
    path = written(tmp_path_factory.mktemp("numbers"), text(frame, sep=marks[0], decimal=marks[1]))
    assert read_log(path, arm="arm", reward="reward")["reward"].values.tolist() == values


def test_headerless_files_go_by_position_and_lose_no_row(tmp_path):
    path = written(tmp_path, "  1.5  7 b\n 2.5  9 a\n 3.5 7 b\n")
    for label in (3, -1, "3"):
        env = read_labelled(path, label=label, drop=[2])
        assert env.labels.tolist() == [1, 0, 1] and env.feature_names == ["intercept", "column 1"]


def test_arms_numbered_from_one_keep_their_names_and_sort_as_numbers(tmp_path):
    log = read_log(
        written(tmp_path, "arm,reward\n10,1\n1,0\n2.0,1\n2,0\n"), arm="arm", reward="reward"
    )
    assert log["arm_name"].values.tolist() == ["1", "2", "10"] and log["arm"].values.tolist() == [
        2,
        0,
        1,
        1,
    ]


def test_gaps_are_filled_or_dropped_and_reported(tmp_path, caplog):
    path = written(tmp_path, "size,y\n1,low\nNA,high\n9,low\n2,high\n5,\n")
    env = read_labelled(path, label="y", arms=["LOW", "High"])
    assert abs(env.x[1, 1] - env.x[3, 1]) < 1e-15 and env.labels.tolist() == [0, 1, 0, 1]
    assert (
        "filled 1 gaps in 'size' with its median, 2" in caplog.text
        and "dropped 1 of 5" in caplog.text
    )


def rows(header, row, n=300):
    return header + "\n" + "".join(row.format(i=i, y=i % 2, m=i % 7) + "\n" for i in range(n))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "size,y\n1,a\n2,b\nbig,a\n4,b\n",
            "line 4 of table.csv has 'big' in 'size', which is not a number",
        ),
        ("size,y\n1,a\n2,b\n1e99,a\n", "too large"),
        ("size;y\n1.234;a\n2.500;b\n", r"Format\(decimal=\)"),
        ("size,y\n1,a\n2,5,b\n3,a\n", "line 3.*more cells than the header"),
        ("size,Size,y\n1,2,a\n", "two columns named"),
        ("size,z\n1,a\n", "no column 'y'; it has 'size', 'z'"),
        ("size,y\n1,a\n2,a\n", "only the value 'a'"),
        ("size,y\n", "no rows"),
        ("", "no rows"),
        (rows("name,y", "n{i},{y}"), "'name' has 300 different values"),
        (rows("patient,y", "{i},{y}"), "'patient' looks like an ID"),
        (rows("size,y", "{m},v{i}", 3000), "'y' has 3,000 different values, and the limit is 200"),
        (",".join(["1"] * 2001), "limit of 2,000 columns"),
    ],
    ids=range(13),
)
def test_what_cannot_be_read_safely_is_refused(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_labelled(written(tmp_path, content), label="y")


def test_limits_and_wrong_files(tmp_path, monkeypatch):
    for name in ("t.xlsx", "t.parquet"):
        with pytest.raises(ValueError, match="not a readable"):
            read_labelled(written(tmp_path, text(), name), label="kind")
    with pytest.raises(ValueError, match="no such file"):
        read_labelled(tmp_path / "absent.csv", label="kind")
    with pytest.raises(ValueError, match="line 3.*fill that gap"):
        read_log(written(tmp_path, "a,r\n0,1\n1,\n"), arm="a", reward="r")
    monkeypatch.setattr(grid, "MAX_ROWS", 3)
    with pytest.raises(ValueError, match="limit of 3 rows"):
        read_labelled(written(tmp_path, text()), label="kind")


@pytest.mark.long
def test_memory_is_proportional_to_the_rows_up_to_a_million(tmp_path):
    peaks = []
    for n in (100_000, 1_000_000):
        path = written(tmp_path, rows("a,b,c,y", "{i}.5,{m},t{m},{y}", n))
        tracemalloc.start()
        assert read_labelled(path, label="y").x.shape == (n, 10)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 12 * peaks[0]


def test_the_iwpc_file_saved_another_way(tmp_path):
    frame = pd.read_csv(data_file("warfarin.csv")).head(400).iloc[:, :-3]
    clean = pb.envs.IWPC(written(tmp_path, text(frame)))
    shouted = (
        "IWPC export\r\n\r\n" + text(frame, sep=";", decimal=",", lineterminator="\r\n").upper()
    )
    other = pb.envs.IWPC(written(tmp_path, shouted))
    xr.testing.assert_equal(*(xr.DataArray(np.c_[env.x, env.labels]) for env in (clean, other)))
    frame.loc[2, "Age"] = "Oct-19"
    with pytest.raises(ValueError, match="line 4.*'Oct-19' in 'Age'"):
        pb.envs.IWPC(written(tmp_path, text(frame)))
    with pytest.raises(ValueError, match="no column 'Therapeutic Dose of Warfarin'"):
        pb.envs.IWPC(written(tmp_path, text()))


def test_a_full_stop_or_full_width_letters_make_no_new_label():
    labels = ["plus", "plus", "Plus.", "\uff50\uff4c\uff55\uff53", "pro"]
    env = pb.tables.read_labelled(pd.DataFrame({"plan": labels}), label="plan")
    assert list(env.arm_names) == ["plus", "pro"] and env.labels.tolist() == [0, 0, 0, 0, 1]


def test_a_shuffled_index_is_no_feature_and_percentages_keep_their_spelling(tmp_path):
    frame = pd.DataFrame({"v": ["1.1", "1.10", "1.2"] * 40, "off": ["5%", "10%"] * 60})
    frame.sample(40, random_state=0).to_csv(tmp_path / "sample.csv")
    env = pb.tables.read_labelled(tmp_path / "sample.csv", label="off", categorical=["v"])
    assert env.feature_names == ["intercept", "v=1.1", "v=1.10", "v=1.2"]
    assert env.arm_names == ["5%", "10%"]


def test_a_few_columns_of_a_wide_file_read_as_they_do_of_a_frame(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(80, 120)).round(2)).add_prefix("c")
    frame["c70"], frame["c119"] = rng.choice(["a", "b"], 80), rng.integers(2, size=80)
    text = "A title\n" + frame.to_csv(index=False, sep=";", decimal=",")
    (path := tmp_path / "wide.csv").write_text(text)
    for options in ({"arm": "C70", "features": ["c90", "c3"]}, {"arm": 71, "features": ["c90"]}):
        logs = (pb.tables.read_log(each, reward="c119", **options) for each in (path, frame))
        assert next(logs).equals(next(logs))
    path.write_text(text + "1;" * 120 + "1\n")
    with pytest.raises(ValueError, match="line 83 .* more cells than the header"):
        pb.tables.read_log(path, arm="c70", reward="c119", features=())
