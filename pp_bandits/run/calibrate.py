"""Find the setting that gives a design its error rate."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from scipy import optimize

from pp_bandits.analyse.metrics import over_seeds
from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, Policy
from pp_bandits.core.errors import explained
from pp_bandits.run.simulate import simulate

NEAR_ENOUGH, MOST_TRIES = 0.1, 40
"""In standard errors of the rate."""


def calibrate(
    study: Callable[[float], tuple[Environment, Mapping[str, Policy]]],
    *,
    between: tuple[float, float],
    target: float,
    steps: int,
    seeds: int,
    rate: Callable[[xr.Dataset], xr.DataArray] | None = None,
    **options: Any,
) -> xr.Dataset:
    """Find the value of a setting, such as a threshold, at which an error rate meets a target.

    Every value is tried on the same seeds, and shares one compiled program. The value found is
    then run on as many fresh seeds, which give its rate and that rate's interval.

    Args:
        study: A function from the value to `env, policies`, with one policy. For a type I error,
            the environment's arms are equal.
        between: The least and the greatest value to try.
        target: The rate to reach, between 0 and 1.
        steps: The number of rounds in each run.
        seeds: The number of runs for each value, and for the confirmation.
        rate: A function from the runs to whether each seed erred. By default, that is whether its
            trial had a `false_success`; or without a control, whether it declared a winner.
        **options: For `pb.simulate`: `delay`, `history`, `batch_size` or `progress`.

    Returns:
        The `value`; and from the fresh seeds its `rate`, with `se`, `lower` and `upper`. Over the
        values `tried`, `search` has the rates that the search saw.

    Raises:
        ValueError: If the rates at the two ends do not lie on either side of the target.

    Examples:
        >>> policy = pb.Bayes(pb.models.BetaBernoulli(2), pb.Conjugate(), pb.rules.Thompson())
        >>> def study(value):
        ...     trial = pb.Trial(policy, looks=[50, 100], superiority=value)
        ...     return pb.envs.Bernoulli([0.3, 0.3]), {"trial": trial}
        >>> found = pb.calibrate(study, between=(0.8, 0.999), target=0.1, steps=100, seeds=2000)
        >>> round(found["value"].item(), 1), round(found["rate"].item(), 1)
        (1.0, 0.1)
    """
    ends = validate.numbers("between", between, 1).tolist()
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError(f"between must be a lower and a higher number, not {between!r}")
    validate.between("target", target, 1e-9, 1 - 1e-9)
    if validate.whole("seeds", seeds, high=validate.MOST_SEEDS) * min(target, 1 - target) < 10:
        least = int(np.ceil(10 / min(target, 1 - target)))
        raise ValueError(f"a rate of {target:g} needs at least {least:,} seeds to be measured")
    if unknown := options.keys() - {"delay", "history", "batch_size", "progress"}:
        raise ValueError(f"calibrate does not take {min(unknown)}=")

    def errs(value: float, first: int) -> xr.DataArray:
        with explained(f"the study, at {value:g},"):
            env, policies = study(value)
        if len(validate.named_policies(policies)) > 1:
            raise ValueError("calibrate takes a study of one policy")
        own = range(first, first + seeds)
        runs = simulate(env, policies, steps=steps, seeds=own, record_every=steps, **options)
        if not rate and "winner" not in runs:
            raise ValueError(
                "the study's policy is no pb.Trial, so say what an error is with rate="
            )
        return (rate or _has_erred)(runs).squeeze(drop=True)

    tried: dict[float, float] = {}
    near = NEAR_ENOUGH * np.sqrt(target * (1 - target) / seeds)

    @functools.cache
    def excess(value: float) -> float:
        tried[value] = float(errs(value, 0).mean())
        return 0 if abs(tried[value] - target) <= near else tried[value] - target

    if excess(ends[0]) * excess(ends[1]) > 0:
        raise ValueError(
            f"the rate is {tried[ends[0]]:.3g} at {ends[0]:g} and {tried[ends[1]]:.3g} at "
            f"{ends[1]:g}, so the target {target:g} lies outside that range; either it is too "
            "narrow, or another rule makes the errors"
        )
    # A protocol must be able to quote the value, so it has no more digits than it needs.
    digits = 4 - int(np.floor(np.log10(ends[1] - ends[0])))

    def rounded(value: float) -> float:
        return excess(value if value in ends else float(np.clip(round(value, digits), *ends)))

    optimize.brentq(rounded, *ends, xtol=10.0**-digits, maxiter=MOST_TRIES, disp=False)
    value = min(tried, key=lambda each: abs(tried[each] - target))
    # Few patients give few possible posteriors, so a rate can jump past its target.
    if abs(tried[value] - target) > near / NEAR_ENOUGH:
        under = [each for each in tried if tried[each] <= target]
        value = max(under, key=tried.__getitem__)
    found = over_seeds(errs(value, seeds)).reset_coords(drop=True).rename(mean="rate")
    search = xr.DataArray(list(tried.values()), {"tried": list(tried)}).sortby("tried")
    return found.assign(value=value, search=search).assign_attrs(target=target, seeds=seeds)


def _has_erred(runs: xr.Dataset) -> xr.DataArray:
    return runs["false_success"] if "false_success" in runs else runs["winner"] >= 0
