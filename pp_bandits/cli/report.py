"""What a study found, as text, CSV files, figures and JSON."""

import math
import textwrap
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from pp_bandits import plots
from pp_bandits.analyse import metrics
from pp_bandits.core.numerals import last_place, measured
from pp_bandits.io import netcdf
from pp_bandits.io.files import atomic

Json = dict[str, Any]
"""What `--json` prints, nested to any depth. `plain_json` converts the arrays in it."""
# Columns in the unit of the one before them, whose digits they share.
COMPANIONS = ("95% from", "to", "median", "worst run")
OF_A_TRIAL = (
    "size",
    "winner",
    "right_winner",
    "ending",
    "chosen",
    "control",
    "control_beaten",
    "false_success",
    "estimate",
    "estimate_error",
)


@dataclass
class Report:
    """Tables, figures and saved results are keyed by file name. Column `a se` belongs to `a`."""

    heading: str
    tables: dict[str, tuple[str, pd.DataFrame]] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)
    results: dict[str, xr.Dataset | xr.DataTree] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    data: Json = field(default_factory=dict)
    passages: list[str] = field(default_factory=list)
    """Printed as they are."""
    unshown_tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    """Files, by their whole names."""
    width: int = 100

    def table(self, name: str, title: str, rows: pd.DataFrame) -> None:
        self.tables[name] = title, rows

    def write(self, folder: Path) -> None:
        shown = {name: table for name, (_, table) in self.tables.items()}
        for name, table in (shown | self.unshown_tables).items():
            safe = table.reset_index().apply(_as_texts).rename(columns=_as_text)
            with atomic(folder / f"{name}.csv") as scratch:
                safe.to_csv(scratch, index=False)
        for name, text in self.texts.items():
            with atomic(folder / name) as scratch:
                scratch.write_text(text, encoding="utf-8")
        for name, result in self.results.items():
            netcdf.save(result, folder / f"{name}.nc")
        for name, figure in self.figures.items():
            plots.save(figure, folder / name)

    def text(self) -> str:
        tables = [f"{title}\n{_readable(table)}" for title, table in self.tables.values()]
        findings = (
            textwrap.fill(f"- {each}", self.width, subsequent_indent="  ") for each in self.findings
        )
        heading = textwrap.fill(self.heading, self.width)
        return "\n\n".join([heading, *self.passages, *tables, "\n".join(findings)]).strip()


def columns(summary: xr.Dataset, name: str = "", rows: str = "policy") -> pd.DataFrame:
    """A metric as a table: one column, or one for each entry of its other dimension."""
    parts = {"": summary}
    for other in set(summary["mean"].dims) - {rows}:
        parts = {str(at): summary.sel({other: at}) for at in summary[other].values}
    table = {}
    for label, part in parts.items():
        title = f"{name} {label}".strip()
        table[title] = part["mean"].to_pandas()
        table[f"{title} se"] = part["se"].to_pandas()
    return pd.DataFrame(table)


def reward_table(runs: xr.Dataset, edges: list[int]) -> pd.DataFrame:
    return columns(metrics.reward(runs, edges=edges)).join(columns(metrics.reward(runs), "all"))


def regret_table(runs: xr.Dataset) -> pd.DataFrame:
    regret = metrics.regret(runs)
    spread = {"95% from": "lower", "to": "upper", "median": "median"}
    return columns(regret, "expected").assign(**{k: regret[v].values for k, v in spread.items()})


def policy_data(runs: xr.Dataset) -> Json:
    summaries = {"regret": metrics.regret(runs), "reward": metrics.reward(runs)}
    counts = [name for name in runs.data_vars if runs[name].dims == ("policy", "seed")]
    health = [name for name in counts if name not in OF_A_TRIAL]
    policies = {}
    for name in runs["policy"].values.tolist():
        of_policy = runs.sel(policy=name)
        facts: Json = {}
        for metric, summary in summaries.items():
            facts[metric] = {key: float(value) for key, value in summary.sel(policy=name).items()}
        facts["path"] = str(of_policy["path"].values)
        facts["health"] = {kind: int(of_policy[kind].sum()) for kind in health}
        policies[name] = facts
    return {"policies": policies, "seeds": runs.sizes["seed"], **runs.attrs}


def ranking(runs: xr.Dataset, contenders: list[str]) -> list[str]:
    """Each policy against the next best, from their paired difference."""
    order = metrics.regret(runs)["mean"].to_pandas()[contenders].sort_values().index.tolist()
    if runs.sizes["seed"] < 2:
        return ["One run cannot rank policies; use more seeds."]

    def sentence(better: str, worse: str) -> str:
        gap = metrics.paired_regret(runs, baseline=better).sel(policy=worse)
        amount = measured(float(gap["mean"]), float(gap["se"]))
        if gap["lower"] > 0:
            return f"{better} has less regret than {worse}, by {amount}."
        return f"These runs do not separate {better} from {worse} (difference {amount})."

    return [sentence(*pair) for pair in pairwise(order)]


def plain_json(value: object) -> object:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {str(key): plain_json(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return plain_json(value.tolist())
    if isinstance(value, list):
        return [plain_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def _as_texts(column: pd.Series) -> pd.Series:
    """Mapping would widen float32, and write digits that it never had."""
    return column if column.dtype.kind == "f" else column.map(_as_text)


def _readable(table: pd.DataFrame) -> str:
    shown = {}
    place = 0
    names = [name for name in table if name not in {f"{each} se" for each in table}]
    for name, following in pairwise([*names, None]):
        values = shown[name] = table[name]
        if values.dtype.kind != "f":
            continue
        errors = scale = table.get(f"{name} se", values * math.nan)
        if following == "95% from" and errors.isna().all():
            scale = (table["to"] - table["95% from"]) / 4
        if name not in COMPANIONS:
            place = last_place(values, scale)
        texts = map(measured, values.fillna(0), errors, [place] * len(values))
        shown[name] = np.where(values.isna(), "-", [f" {text}" for text in texts])
    return str(pd.DataFrame(shown, table.index).reset_index().to_string(index=False))
