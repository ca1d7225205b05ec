"""Can Laplace be trusted here, and if not, what can? Fits on one log, then many runs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

import pp_bandits as pb
from pp_bandits.analyse.fit import checked_checkpoints
from pp_bandits.cli import races
from pp_bandits.cli.dose import Patients
from pp_bandits.cli.options import METHODS, Options, announce, checkpoints
from pp_bandits.cli.report import Report
from pp_bandits.core.contracts import Model
from pp_bandits.core.numerals import counted
from pp_bandits.inference.nested import obstacle
from pp_bandits.model.reading import target_for
from pp_bandits.model.target import Target
from pp_bandits.plots.reports import cost


def on_patients(options: Options, people: Patients, at: Sequence[int] | None) -> Report:
    env = people.env
    model = people.model(options)
    steps = options.steps or people.steps
    at = checked_checkpoints(at or checkpoints(steps), steps)
    target = target_for(model, env.n_arms, env.n_features)
    names = [*_between(target)[:1], "smc"]
    if not target.scales:  # A learned hierarchy's mode says little of its posterior.
        names.insert(0, "laplace")
    racers = {name: replace(options, inference=name).learners(model)["thompson"] for name in names}
    announce("simulating a log")
    log = options.first_run(env, racers[names[0]], steps)
    groups = np.char.add("oracle: ", log["arm_name"].values.astype(str))[log["best_arm"].values]
    stem = "compare" if people.stem == "dose" else f"compare_{people.stem}"
    report = on_log(model, log, at, stem, f"one Thompson run of {steps:,} {people.label}", groups)
    report.heading += f" {people.about} ± is a standard error over runs."

    races.add_errors(report, options, people, {names[0]: racers[names[0]]}, at, stem)
    races.add_race(report, options, people, racers, stem)
    if stem == "compare":
        races.add_rare_rewards(report, options)
    return report


def on_log(
    model: Model,
    log: xr.Dataset,
    at: Sequence[int] | None,
    stem: str,
    source: str,
    groups: ArrayLike | None = None,
) -> Report:
    at = checked_checkpoints(at or checkpoints(log.sizes["step"]), log.sizes["step"])
    others = _between(target_for(model, log.sizes["arm_name"], log.sizes["feature"]))
    every = {}
    for method in (METHODS[name] for name in ("laplace", *others, "nuts")):
        announce(f"fitting with {type(method).__name__}")
        every[type(method).__name__] = pb.fit(model, method, log, at=at)
    fits = {name: every[name] for name in ("Laplace", "NUTS")}
    comparison = pb.compare(fits["Laplace"], reference=fits["NUTS"], by=groups)
    meaning = "A shift is an error of the mean, in NUTS's sds."
    report = Report(f"Laplace against NUTS on {source}. {meaning}")
    _add_tables(report, comparison, stem)
    report.results = {f"{stem}_{name.lower()}": fit for name, fit in every.items()}
    report.results[f"{stem}_report"] = comparison

    verdicts = zip(at, comparison["verdict"].values, comparison["reason"].values, strict=True)
    report.findings = [f"At {counted(n, 'row')}, {verdict}: {why}." for n, verdict, why in verdicts]
    worst_shift = abs(comparison["mean_shift"]).max("parameter")
    kept = "checkpoint", "trusted", "verdict", "reason", "pareto_k", "disagreement"
    facts = {"worst_mean_shift": worst_shift} | {name: comparison[name] for name in kept}
    report.data = {"comparison": {name: values.values for name, values in facts.items()}}

    worst_at = at[int(worst_shift.fillna(0).values.argmax())]
    _add_figures(report, comparison, fits, worst_at, stem, source)
    if others:
        _add_methods(report, every, stem, source)
    return report


def _add_tables(report: Report, comparison: xr.Dataset, stem: str) -> None:
    compiling = " and ".join(f"{seconds:.1f} s" for seconds in comparison["compile_seconds"].values)
    shift = abs(comparison["mean_shift"])
    by_arm: pd.DataFrame = shift.groupby("parameter_arm").max().to_pandas()
    pulls = comparison["pulls"].to_pandas()
    arms = {
        "pulls": pulls.stack(),
        "worst shift": by_arm.reindex(columns=pulls.columns).rename_axis(columns="arm").stack(),
        "P(best) Laplace": comparison["p_best"][0].to_pandas().stack(),
        "P(best) NUTS": comparison["p_best"][1].to_pandas().stack(),
    }
    summary = {
        "worst shift": shift.max("parameter"),
        "sd ratio from": comparison["sd_ratio"].min("parameter"),
        "to": comparison["sd_ratio"].max("parameter"),
        "tail error": abs(comparison["tail_error"]).max("parameter"),
        "Pareto k": comparison["pareto_k"],
        "verdict": comparison["verdict"],
    }
    health = {
        "R-hat": comparison["r_hat"].max("parameter"),
        "ESS": comparison["ess"].min("parameter").fillna(0).astype(int),
        "divergences": comparison["divergences"],
        "Laplace s": comparison["seconds"][0],
        "NUTS s": comparison["seconds"][1],
    }
    differs = comparison["disagreement_by_group"].transpose("checkpoint", ...).to_pandas()
    differs.insert(0, "all rows", comparison["disagreement"].values)
    report.table(f"{stem}_summary", "Laplace's error after each number of rows", _frame(summary))
    report.table(f"{stem}_arms", "By arm", pd.DataFrame(arms).dropna(axis=1, how="all"))
    report.table(f"{stem}_decisions", "How often Thompson would choose differently", differs)
    title = f"NUTS's health, and each fit's time (compiling took {compiling})"
    report.table(f"{stem}_health", title, _frame(health))


def _add_figures(
    report: Report,
    comparison: xr.Dataset,
    fits: dict[str, xr.DataTree],
    worst_at: int,
    stem: str,
    source: str,
) -> None:
    shift = abs(comparison["mean_shift"])
    names = comparison["parameter"].values
    ranked = np.argsort(-shift.sel(checkpoint=worst_at).values, kind="stable")
    title = f"Both posteriors, on {source}"
    report.figures[f"{stem}_evolution"] = pb.plots.evolution(fits, title=title)
    report.figures[f"{stem}_forest"] = pb.plots.forest(fits, checkpoint=worst_at, title=title)
    title = f"Laplace's error against NUTS, on {source}"
    report.figures[f"{stem}_errors"] = pb.plots.errors(comparison, title=title)
    owners = comparison["parameter_arm"].values[ranked]
    of_worst_arm = ranked[owners == owners[0]]
    if len(of_worst_arm) > 1:
        if owners[0]:
            title = f"Where Laplace shifts most: two weights of one arm\non {source}"
        else:
            title = f"The two parameters that Laplace shifts most\non {source}"
        pair = names[of_worst_arm[:2]].tolist()
        figure = pb.plots.pair(fits, title=title, checkpoint=worst_at, parameters=pair)
        report.figures[f"{stem}_pair"] = figure


def _between(target: Target) -> list[str]:
    """The methods between Laplace and NUTS that suit the model, the most accurate first."""
    if target.scales:
        return [] if obstacle(target) else ["nested"]
    return ["ep", "variational"] if target.structure.has_one_predictor else ["variational"]


def _add_methods(report: Report, fits: dict[str, xr.DataTree], stem: str, source: str) -> None:
    approximations = {name: fit for name, fit in fits.items() if name != "NUTS"}
    comparison = pb.compare(approximations, reference=fits["NUTS"])
    columns = {
        "worst shift": abs(comparison["mean_shift"]).max("parameter"),
        "worst sd error": abs(comparison["sd_ratio"] - 1).max("parameter"),
        "Pareto k": comparison["pareto_k"],
        "seconds": comparison["seconds"],
        "verdict": comparison["verdict"],
        "same choices": comparison["trusted_for_decisions"],
    }
    title = "Every method that suits the model, against NUTS"
    report.table(f"{stem}_methods", title, _frame(columns))
    report.results[f"{stem}_methods_report"] = comparison
    report.figures[f"{stem}_cost"] = cost(comparison, f"Error against time, on {source}")
    kept = "trusted", "trusted_for_decisions", "verdict", "seconds"
    facts = {"worst_mean_shift": columns["worst shift"]} | {name: comparison[name] for name in kept}
    report.data["methods"] = {
        name.lower(): {fact: values.values[row] for fact, values in facts.items()}
        for row, name in enumerate(approximations)
    }
    trusted = comparison["method"].values[comparison["trusted"].all("checkpoint").values]
    none = "No method short of NUTS is trusted at every checkpoint."
    some = f"Trusted at every checkpoint: {', '.join(trusted)}."
    report.findings.append(some if len(trusted) else none)


def _frame(columns: dict[str, xr.DataArray]) -> pd.DataFrame:
    return pd.DataFrame({name: values.to_series() for name, values in columns.items()})
