"""What policies would have earned on a log."""

import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pp_bandits.analyse import estimators
from pp_bandits.analyse.estimators import Estimate
from pp_bandits.analyse.evidence import Evidence, Valued
from pp_bandits.analyse.propensities import contradiction, require_of_chosen_arm
from pp_bandits.core import validate
from pp_bandits.core.contracts import Policy
from pp_bandits.core.describe import describe
from pp_bandits.core.digits import precisely, require_digits
from pp_bandits.core.errors import HealthWarning
from pp_bandits.core.records import Problem
from pp_bandits.core.runtime import provenance, small_work
from pp_bandits.execute.resources import free_bytes
from pp_bandits.io.logs import bucket, checked_log, require_fixed_arms
from pp_bandits.run.agent import Agent
from pp_bandits.run.rejection import probabilities, replays

ESTIMATORS = ("replay", "ips", "snips", "dr")
MOST_REPLAYS = 100_000


def replay(
    log: xr.Dataset,
    policies: Mapping[str, Policy | Agent],
    *,
    seeds: int | Iterable[int] = 20,
    uniform: bool = False,
    shuffle: bool | None = None,
) -> xr.Dataset:
    """Estimate each policy's mean reward per step from logged decisions: off-policy evaluation.

    A policy is replayed by rejection sampling, and learns as it goes. One that does not learn, or a
    trained `pb.Agent`, gets inverse propensity (`ips`), self-normalised (`snips`) and doubly robust
    (`dr`) estimates. docs/validation.md gives the intervals' coverage.

    Args:
        log: A log with propensities, from `pb.as_log`, `pb.tables.read_log`, an agent or one run.
        policies: Policies or agents, by name. An agent is left unchanged, and is refused if it
            was trained on rows of the log.
        seeds: A count of replays, or their seeds, `[n_seeds]`.
        uniform: Whether to declare that the log chose its arms uniformly, in place of its `prob`.
        shuffle: Whether each seed has its own order of rows. By default the log's order is kept,
            but rows that were sorted by arm or by reward are interleaved again.

    Returns:
        A Dataset. Over (policy, estimator), it has `value`, `se`, a 95% interval from `lower` to
        `upper`, and `ess`; these are NaN where an estimator does not apply. Over policy, it has the
        rows `accepted` in a replay, and `reliable`. Values and intervals stay inside the rewards'
        range.

    Raises:
        ValueError: If `prob` is plainly the chance of one fixed arm, and not of the arm chosen.

    Examples:
        >>> log = pb.as_log(arm=[0, 0, 1, 1] * 100, reward=[0, 1, 1, 1] * 100, prob=0.5, n_arms=2)
        >>> found = pb.replay(log, {"first": pb.policies.Fixed(0)})
        >>> found["value"].sel(policy="first", estimator="snips").item()
        0.5
    """
    log = checked_log(log)
    seed_list = validate.seed_list(seeds, MOST_REPLAYS)
    require_fixed_arms(log, "replay")
    policies = validate.named_policies(policies)
    validate.whole("the number of rows", log.sizes["step"])
    log = log.assign(prob=("step", propensities(log, uniform)))
    # Each replay keeps the positions of the rows that it accepts.
    if 8 * len(seed_list) * log.sizes["step"] * log["prob"].values.min() > free_bytes():
        raise ValueError(f"{len(seed_list):,} replays would not fit in memory; use fewer seeds")
    with small_work():
        found = precisely(lambda: _valued(log, dict(policies), seed_list, shuffle))
    if found.attrs["warning"]:
        warnings.warn(found.attrs["warning"], HealthWarning, stacklevel=2)
    return found


def _valued(log: xr.Dataset, policies: dict[str, Any], seeds: Any, shuffle: Any) -> xr.Dataset:
    n_rows, n_arms = log.sizes["step"], log.sizes["arm_name"]
    x, arm, reward, prob = (log[name].values for name in ("x", "arm", "reward", "prob"))
    require_digits(x, reward)
    names = log["arm_name"].values.tolist()
    if contradicted := contradiction(arm, prob, names):
        require_of_chosen_arm(arm, prob, names)
    problem = Problem(n_arms=n_arms, n_features=x.shape[1], capacity=bucket(n_rows))
    frozen = {name: probabilities(policy, problem, log) for name, policy in policies.items()}
    evidence = Evidence(arm, prob, reward, n_arms)
    predicted = functools.cache(lambda: estimators.predicted_rewards(x, arm, reward, n_arms))

    table, accepted, faults = [], [], {}
    for name, policy in policies.items():
        found: dict[str, Estimate] = {}
        taken: list[NDArray[Any]] = []
        if isinstance(policy, Policy):
            taken, resampled = replays(name, policy, problem, log, seeds, shuffle)
            found["replay"] = estimators.from_replays(taken, resampled, reward)
        accepted.append(np.mean([len(rows) for rows in taken]) if taken else np.nan)
        if (probs := frozen[name]) is None:
            valued, fault = evidence.of_learner(found, float(accepted[-1]))
        else:
            logged = np.arange(n_rows), arm
            weights = probs[logged] / prob
            found["ips"] = estimators.ips(weights, reward, evidence.low)
            found["snips"] = estimators.snips(weights, reward)
            # An agent may favour an arm that the log lacks, of which only the level is known.
            on_policy = reward.mean() + (probs * (predicted() - reward.mean())).sum(1)
            found["dr"] = estimators.doubly_robust(weights, reward, on_policy, predicted()[logged])
            valued, fault = evidence.of_weights(found, weights)
        if fault:
            faults[name] = fault
        table.append([valued.get(estimator, Valued()) for estimator in ESTIMATORS])

    warning = ""
    if contradicted:
        warning = f"no value is reliable, since {contradicted}"
    elif faults:
        causes = "; ".join(f"{name} {fault}" for name, fault in faults.items())
        warning = f"this log is too small to rank policies, or overlaps them too little: {causes}"
    columns = zip(Valued._fields, np.transpose(table, (2, 0, 1)), strict=True)
    data: dict[str, Any] = {name: (("policy", "estimator"), values) for name, values in columns}
    data["accepted"] = "policy", accepted
    data["reliable"] = "policy", [not contradicted and name not in faults for name in policies]
    settings = "policy", [describe(policy) for policy in policies.values()]
    coords = {"policy": list(policies), "estimator": list(ESTIMATORS), "settings": settings}
    attrs = {"rows": n_rows, "seeds": len(seeds), "warning": warning, "note": evidence.note}
    return xr.Dataset(data, coords, provenance() | attrs)


def propensities(log: xr.Dataset, uniform: bool) -> NDArray[Any]:
    prob, even = log["prob"].values, 1 / log.sizes["arm_name"]
    if uniform:
        if (abs(prob / even - 1) > 0.02).any():
            raise ValueError("the log is declared uniform, but its own probabilities are not")
        return np.full(len(prob), even)
    if np.isnan(prob).any():
        raise ValueError(
            f"the log has no propensity at row {np.isnan(prob).argmax()}; give the probability of "
            "each logged arm (for a simulated Thompson run, simulate with propensity_draws=200), "
            "or declare the log uniform if it was (uniform=True)"
        )
    return prob
