"""The limits behind `trusted`, and the reason in words."""

import math
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import special

from pp_bandits.analyse.draws import TAIL, Summary
from pp_bandits.analyse.pareto import pareto_limit

MAX_SHIFT, MAX_SD_FACTOR, MAX_TAIL_ERROR, MAX_DISAGREEMENT = 0.25, 1.25, 0.05, 0.05
FALSE_ALARMS = 0.01
MORE_NUTS = "more warm-up and draws or a higher target_accept"


class Verdict(NamedTuple):
    trusted: bool
    trusted_for_decisions: bool
    verdict: str
    reason: str


class Finding(NamedTuple):
    """One kind of error against its limit. At most one of `fails` and `passes` holds."""

    worst: int
    fails: bool
    passes: bool
    close: bool


def judge(report: xr.Dataset, at: int, approx: Summary, reference: Summary) -> Verdict:
    """The verdict at the checkpoint in position `at`."""
    if faults := reference.unmixed(at) + reference.too_few(at) + reference.troubles(at):
        reason = f"the reference is unhealthy ({'; '.join(faults)}); give it {MORE_NUTS}"
        return Verdict(False, False, "no verdict", f"{reason}, or look for a second mode")

    own = {name: values.values for name, values in report.isel(checkpoint=at).variables.items()}
    shift, width, tail, choices = findings = findings_of(own)

    few, names = approx.too_few(at), own["parameter"]
    # Independent draws fail these two checks only by being few, which is no fault of the method.
    ill = approx.troubles(at) + (approx.unmixed(at) + few if approx.is_markov(at) else [])
    off, ratio = abs(own["mean_shift"][shift.worst]), own["sd_ratio"][width.worst]
    mass, k = TAIL + own["tail_error"][tail.worst], own["pareto_k"]
    tests = [
        (ill, f"the approximation is unhealthy ({'; '.join(ill)})"),
        (approx.fit.attrs["caveat"], approx.fit.attrs["caveat"]),
        (shift.fails, f"the mean of {names[shift.worst]} is off by {off:.2f} sd"),
        (width.fails, f"the sd of {names[width.worst]} is {ratio:.2f} times the reference's"),
        (tail.fails, f"a 5% tail of {names[tail.worst]} holds {mass:.0%}"),
        (k > pareto_limit(approx.n_draws), f"Pareto k is {k:.2f}"),
    ]
    faults = [text for failed, text in tests if failed]
    differs = f"{own['disagreement']:.1%} of the time (standard error {own['disagreement_se']:.1%})"
    remarks = [f"Thompson would choose differently {differs}"]
    failures = len(faults) + choices.fails
    if any(each.close and failures == each.fails for each in findings):
        remarks.append("the verdict is within Monte Carlo error of a limit")
    alike = choices.passes and not ill and not few

    if failures:
        advice = _advice(approx, bool(few))
        return Verdict(False, alike, "not trusted", "; ".join([*faults, *remarks, advice]))
    if few or not all(each.passes for each in findings):
        reason = "Monte Carlo error is too large to tell; give both fits more draws"
        return Verdict(False, alike, "no verdict", "; ".join([reason, *few, remarks[0]]))
    within = f"means are within {off:.2f} sd and sds within {abs(ratio - 1):.0%}"
    return Verdict(True, True, "trusted", "; ".join([within, *remarks]))


def findings_of(errors: dict[Any, Any]) -> tuple[Finding, ...]:
    """Of the means, the widths, the tails and the choices, at one checkpoint."""
    with np.errstate(divide="ignore", invalid="ignore"):
        widths = np.log(errors["sd_ratio"]), errors["sd_ratio_se"] / errors["sd_ratio"]
    return (
        _finding(errors["mean_shift"], errors["mean_shift_se"], MAX_SHIFT),
        _finding(*widths, math.log(MAX_SD_FACTOR)),
        _finding(errors["tail_error"], errors["tail_error_se"], MAX_TAIL_ERROR),
        _finding(errors["disagreement"], errors["disagreement_se"], MAX_DISAGREEMENT),
    )


def _finding(errors: Any, se: Any, limit: float) -> Finding:
    """An error fails if it is over the limit and noise cannot explain it, among so many.

    All pass if they are within the limit and, by two standard errors, within twice the limit.
    """
    size = np.nan_to_num(abs(np.ravel(errors)), posinf=np.inf)
    se = np.nan_to_num(np.ravel(se), posinf=0)
    failing = (size > limit) & (size > -special.ndtri(FALSE_ALARMS / len(size)) * se)
    passes = ((size <= limit) & (size + 2 * se < 2 * limit)).all()
    worst = int(np.where(failing | ~failing.any(), size, -1).argmax())
    close = abs(size[worst] - limit) < 2 * se[worst]
    return Finding(worst, bool(failing.any()), bool(passes), bool(close))


def _advice(approx: Summary, has_few_draws: bool) -> str:
    if has_few_draws:
        return "it needs more different draws before another method is worth trying"
    if method := approx.fit.attrs.get("try_next"):
        return f"try {method}"
    return f"give it {MORE_NUTS}" if approx.fit.attrs["path"].startswith("nuts") else "try NUTS()"
