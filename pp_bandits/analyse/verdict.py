"""The thresholds behind `trusted`, and the reason in words."""

import math
from typing import Any

import numpy as np
import xarray as xr

MAX_R_HAT, MIN_ESS, MAX_DIVERGENT = 1.02, 200, 0.0025
MAX_SHIFT, MAX_SD_FACTOR, MAX_TAIL_ERROR = 0.25, 1.25, 0.05
MAX_PARETO_K, MAX_DISAGREEMENT = 0.7, 0.05


def judge(report: xr.Dataset, caveat: str) -> tuple[str, str]:
    """The verdict and its reason, from one checkpoint of a report."""
    if faults := _reference_faults(report):
        return "no verdict", (
            f"the reference is unhealthy ({'; '.join(faults)}); give it more warm-up and draws or "
            "a higher target_accept, or look for a second mode"
        )
    shift, shifted = _worst(report["mean_shift"], abs(report["mean_shift"]))
    ratio, scaled = _worst(report["sd_ratio"], abs(np.log(report["sd_ratio"].clip(1e-30))))
    tail, tailed = _worst(report["tail_error"], abs(report["tail_error"]))
    k, differs = float(report["pareto_k"]), float(report["disagreement"])
    tests = [
        (bool(caveat), caveat),
        (bool(report["failed_fits"]), "the approximation did not converge"),
        (not abs(shift) <= MAX_SHIFT, f"the mean of {shifted} is off by {abs(shift):.2f} sd"),
        (
            not 1 / MAX_SD_FACTOR <= ratio <= MAX_SD_FACTOR,
            f"the sd of {scaled} is {ratio:.2f} times the reference's",
        ),
        (abs(tail) > MAX_TAIL_ERROR, f"a 5% tail of {tailed} holds {0.05 + tail:.0%}"),
        (k > MAX_PARETO_K, f"Pareto k is {k:.2f}"),
    ]
    decisions = f"Thompson would choose differently {differs:.1%} of the time"
    faults = [text for failed, text in tests if failed]
    error = float(report["mean_shift_se"].sel(parameter=shifted))
    if abs(abs(shift) - MAX_SHIFT) < 2 * error and len(faults) == (abs(shift) > MAX_SHIFT):
        decisions += "; the shift is within Monte Carlo error of its limit"
    if faults or differs > MAX_DISAGREEMENT:
        return "not trusted", "; ".join([*faults, decisions])
    return "trusted", (
        f"means are within {abs(shift):.2f} sd and sds within {abs(ratio - 1):.0%}; {decisions}"
    )


def _reference_faults(report: xr.Dataset) -> list[str]:
    r_hat, ess = float(report["r_hat"].max()), float(report["ess"].min())
    divergences = int(report["divergences"])
    tests = [
        (not r_hat <= MAX_R_HAT, f"R-hat {r_hat:.3f}"),
        (not ess >= MIN_ESS, f"ESS {ess:.0f}"),
        (
            divergences > MAX_DIVERGENT * report.attrs["reference_draws"],
            f"{divergences} divergences",
        ),
        (bool(report["reference_failed_fits"]), "it did not converge"),
    ]
    return [text for failed, text in tests if failed]


def _worst(values: xr.DataArray, badness: Any) -> tuple[float, str]:
    at = badness.fillna(-math.inf).values.argmax()
    return float(values[at]), str(values["parameter"].values[at])
