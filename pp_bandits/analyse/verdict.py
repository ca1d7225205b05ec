"""The limits behind `trusted`, and the reason in words."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import special

from pp_bandits.analyse.draws import TAIL, Summary
from pp_bandits.analyse.pareto import pareto_limit
from pp_bandits.core.arrays import Floats

MAX_SHIFT = 0.25
MAX_SD_FACTOR = 1.25
MAX_TAIL_ERROR = 0.05
MAX_DISAGREEMENT = 0.05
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


class Findings(NamedTuple):
    """At one checkpoint."""

    shift: Finding
    width: Finding
    tail: Finding
    choices: Finding


def judge(report: xr.Dataset, at: int, approx: Summary, reference: Summary) -> Verdict:
    """The verdict at the checkpoint in position `at`."""
    if faults := reference.unmixed(at) + reference.too_few(at) + reference.troubles(at):
        reason = f"the reference is unhealthy ({'; '.join(faults)}); give it {MORE_NUTS}"
        return _untrusted("no verdict", [f"{reason}, or look for a second mode"], alike=False)

    here = report.isel(checkpoint=at).variables
    errors = {str(name): variable.values for name, variable in here.items()}
    findings = findings_of(errors)

    few = approx.too_few(at)
    ill = approx.troubles(at)
    # Independent draws fail these two checks only by being few, which is no fault of the method.
    if approx.is_markov(at):
        ill += approx.unmixed(at) + few
    faults = _faults(approx, ill, errors, findings)

    se = errors["disagreement_se"]
    differs = f"{errors['disagreement']:.1%} of the time (standard error {se:.1%})"
    remarks = [f"Thompson would choose differently {differs}"]
    failures = len(faults) + findings.choices.fails
    # A close call matters only if no other failure settles the verdict.
    if any(finding.close and failures == int(finding.fails) for finding in findings):
        remarks.append("the verdict is within Monte Carlo error of a limit")
    alike = findings.choices.passes and not ill and not few

    if failures:
        advice = _advice(approx, has_few_draws=bool(few))
        return _untrusted("not trusted", [*faults, *remarks, advice], alike=alike)
    if few or not all(finding.passes for finding in findings):
        reason = "Monte Carlo error is too large to tell; give both fits more draws"
        return _untrusted("no verdict", [reason, *few, remarks[0]], alike=alike)
    shift = abs(errors["mean_shift"][findings.shift.worst])
    ratio = errors["sd_ratio"][findings.width.worst]
    within = f"means are within {shift:.2f} sd and sds within {abs(ratio - 1):.0%}"
    reason = "; ".join([within, *remarks])
    return Verdict(trusted=True, trusted_for_decisions=True, verdict="trusted", reason=reason)


def _untrusted(verdict: str, reasons: list[str], *, alike: bool) -> Verdict:
    reason = "; ".join(reasons)
    return Verdict(trusted=False, trusted_for_decisions=alike, verdict=verdict, reason=reason)


def _faults(
    approx: Summary, ill: list[str], errors: Mapping[str, Floats], findings: Findings
) -> list[str]:
    """In words, each reason not to trust the posterior itself."""
    names = errors["parameter"]
    faults = []
    if ill:
        faults.append(f"the approximation is unhealthy ({'; '.join(ill)})")
    if caveat := approx.fit.attrs["caveat"]:
        faults.append(caveat)
    if findings.shift.fails:
        worst = findings.shift.worst
        shift = abs(errors["mean_shift"][worst])
        faults.append(f"the mean of {names[worst]} is off by {shift:.2f} sd")
    if findings.width.fails:
        worst = findings.width.worst
        ratio = errors["sd_ratio"][worst]
        faults.append(f"the sd of {names[worst]} is {ratio:.2f} times the reference's")
    if findings.tail.fails:
        worst = findings.tail.worst
        mass = TAIL + errors["tail_error"][worst]
        faults.append(f"a 5% tail of {names[worst]} holds {mass:.0%}")
    if errors["pareto_k"] > pareto_limit(approx.n_draws):
        faults.append(f"Pareto k is {errors['pareto_k']:.2f}")
    return faults


def findings_of(errors: Mapping[str, Floats]) -> Findings:
    with np.errstate(divide="ignore", invalid="ignore"):
        log_ratio = np.log(errors["sd_ratio"])
        log_ratio_se = errors["sd_ratio_se"] / errors["sd_ratio"]
    return Findings(
        shift=_finding(errors["mean_shift"], errors["mean_shift_se"], MAX_SHIFT),
        width=_finding(log_ratio, log_ratio_se, math.log(MAX_SD_FACTOR)),
        tail=_finding(errors["tail_error"], errors["tail_error_se"], MAX_TAIL_ERROR),
        choices=_finding(errors["disagreement"], errors["disagreement_se"], MAX_DISAGREEMENT),
    )


def _finding(errors: Floats, se: Floats, limit: float) -> Finding:
    """An error fails if it is over the limit and noise cannot explain it, among so many.

    All pass if they are within the limit and, by two standard errors, within twice the limit.
    """
    size = np.nan_to_num(abs(np.ravel(errors)), posinf=np.inf)
    se = np.nan_to_num(np.ravel(se), posinf=0)
    failing = (size > limit) & (size > -special.ndtri(FALSE_ALARMS / len(size)) * se)
    passes = ((size <= limit) & (size + 2 * se < 2 * limit)).all()
    worst = int(np.where(failing | ~failing.any(), size, -1).argmax())
    close = abs(size[worst] - limit) < 2 * se[worst]
    return Finding(worst=worst, fails=bool(failing.any()), passes=bool(passes), close=bool(close))


def _advice(approx: Summary, has_few_draws: bool) -> str:
    if has_few_draws:
        return "it needs more different draws before another method is worth trying"
    if method := approx.fit.attrs.get("try_next"):
        return f"try {method}"
    return f"give it {MORE_NUTS}" if approx.fit.attrs["path"].startswith("nuts") else "try NUTS()"
