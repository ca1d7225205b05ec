"""Estimate the arms' values from a log."""

import pandas as pd
import xarray as xr

import pp_bandits as pb
from pp_bandits.cli.report import Report
from pp_bandits.core import validate
from pp_bandits.plots.digits import counted
from pp_bandits.plots.studies import arm_values


def study(log: xr.Dataset, source: str, bounds: list[float]) -> Report:
    found = pb.estimate(log, bounds=tuple(bounds))  # type: ignore[arg-type]
    interval = {"lower": "95% from", "upper": "to"}
    arms = found[["pulls", "value", "lower", "upper"]].to_dataframe()
    leader = str(arms["value"].idxmax())
    lead = found.sel(arm=leader, drop=True).drop_sel(versus=leader)
    ends = {"difference": "", "lower": "_lower", "upper": "_upper"}
    leads = pd.DataFrame({name: lead[f"difference{end}"].to_pandas() for name, end in ends.items()})
    beaten = leads["lower"] > 0
    findings, ahead = [], f"Arm {leader!r} is clearly ahead of"
    level = f"This log does not separate arm {leader!r} from"
    for start, which in ((ahead, beaten), (level, ~beaten)):
        if others := leads.index[which].tolist():
            findings.append(f"{start} arm{'s' * (len(others) > 1)} {validate.listing(others)}.")
    findings += ["Each interval is at 95% by itself, with no allowance for the number of them."]
    report = Report(
        f"{source}: {counted(found.attrs['rows'], 'decision')}. Each interval holds under adaptive "
        f"allocation and at any stopping time, provided that {found.attrs['assumes']}.",
        figures={"estimate_arms": arm_values(found, f"Arms valued on {source}")},
        results={"estimate": found},
        findings=findings,
        data={"arms": arms.to_dict("index"), "leader": leader, "leads": leads.to_dict("index")},
    )
    report.data["assumes"] = found.attrs["assumes"]
    report.table("estimate_arms", "Mean reward", arms.rename(columns=interval))
    title = f"The lead of arm {leader!r} over each other arm"
    report.table("estimate_differences", title, leads.rename(columns=interval))
    return report
