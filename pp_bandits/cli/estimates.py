"""Estimate the arms' values from a log."""

import pandas as pd
import xarray as xr

import pp_bandits as pb
from pp_bandits.cli.report import Report
from pp_bandits.core import validate
from pp_bandits.core.numerals import counted
from pp_bandits.plots.studies import arm_values


def study(log: xr.Dataset, source: str, bounds: list[float]) -> Report:
    estimate = pb.estimate(log, bounds=tuple(bounds))  # type: ignore[arg-type]
    interval = {"lower": "95% from", "upper": "to"}
    arms = estimate[["pulls", "value", "lower", "upper"]].to_dataframe()
    # After a drift, a dropped arm's value and an open arm's are of different times.
    is_open = (
        estimate["open_rows"] == estimate["open_rows"].where(estimate["pulls"] > 0).max()
    ).values
    leader = str(arms["value"][is_open].idxmax())
    lead = estimate.sel(arm=leader, drop=True).drop_sel(versus=leader)
    leads = _leads(lead, "difference")
    open_leads = _leads(lead, "open_difference")
    dropped = estimate["open_rows"].to_pandas() < estimate.attrs["rows"]
    beaten = open_leads["lower"] > 0
    findings = []
    for start, which in (
        (f"Arm {leader!r} is clearly ahead of", beaten),
        (f"This log does not separate arm {leader!r} from", ~beaten),
    ):
        if others := leads.index[which].tolist():
            noun = "arms" if len(others) > 1 else "arm"
            findings.append(f"{start} {noun} {validate.listing(others)}.")
    if dropped.any():
        findings.append(
            f"The log stops choosing {validate.listing(arms.index[dropped].tolist())}. An arm may "
            "have earned anything after that, so these findings compare two arms over the rows in "
            "which both were open."
        )
    findings += ["Each interval is at 95% by itself, with no allowance for the number of them."]
    report = Report(
        f"{source}: {counted(estimate.attrs['rows'], 'decision')}. Each interval holds under "
        "adaptive allocation and at any stopping time, provided that "
        f"{estimate.attrs['assumes']}.",
        figures={"estimate_arms": arm_values(estimate, f"Arms valued on {source}")},
        results={"estimate": estimate},
        findings=findings,
        data={"arms": arms.to_dict("index"), "leader": leader, "leads": leads.to_dict("index")},
    )
    report.data["assumes"] = estimate.attrs["assumes"]
    report.table("estimate_arms", "Mean reward", arms.rename(columns=interval))
    title = f"The lead of arm {leader!r} over each other arm"
    report.table("estimate_differences", title, leads.rename(columns=interval))
    if dropped.any():
        names = {f"open_{name}": name for name in ("rows", "value", "lower", "upper")}
        while_open = estimate[list(names)].to_dataframe().rename(columns=names)
        report.data["open_arms"] = while_open.to_dict("index")
        report.data["open_leads"] = open_leads.to_dict("index")
        while_open = while_open.rename(columns=interval)
        report.table("estimate_open_arms", "Mean reward while open", while_open)
        open_leads = open_leads.rename(columns=interval)
        report.table("estimate_open_differences", f"{title}, while both were open", open_leads)
    return report


def _leads(lead: xr.Dataset, variable: str) -> pd.DataFrame:
    ends = {"difference": "", "lower": "_lower", "upper": "_upper"}
    return pd.DataFrame({name: lead[variable + end].to_pandas() for name, end in ends.items()})
