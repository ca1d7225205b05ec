"""An agent's file, which never loses another agent's rows, nor loads as another policy."""

import hashlib
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pp_bandits.core.contracts import Policy
from pp_bandits.core.describe import describe
from pp_bandits.core.errors import HealthWarning
from pp_bandits.core.memo import contents
from pp_bandits.core.records import COLUMNS
from pp_bandits.core.runtime import provenance
from pp_bandits.core.trees import identity
from pp_bandits.decide.trial import Trial
from pp_bandits.decide.wrapper import bayes_within, layers
from pp_bandits.io import netcdf
from pp_bandits.io.files import PathLike, sole_writer
from pp_bandits.model.target import same_signature, signature
from pp_bandits.run.learner import Learner
from pp_bandits.units.regression import asks_for_units


def write_agent(
    log: xr.Dataset, path: PathLike, shared: dict[Path | None, int], *, overwrite: bool
) -> None:
    """`shared` has how many of the log's rows each file may hold; under None, any other file.

    Rows that merely look like ours prove nothing: two patients can have one arm and one outcome.
    """
    with sole_writer(path) as file:
        if not overwrite and (stored := _agent_in(file)) is not None:
            ours = log.isel(step=slice(shared.get(file, shared[None])))
            if (common := _common_rows(stored, ours)) < stored.sizes["step"]:
                raise ValueError(
                    f"{path} holds {stored.sizes['step'] - common:,} rows of another agent's, "
                    "which saving would lose. To merge, read the file again with Agent.load, "
                    "update that agent with the rows of "
                    f"agent.log.isel(step=slice({common}, None)), "
                    "and save it. To discard them, pass overwrite=True"
                )
            # A seed must not repeat the draws that another agent has used.
            most = max(each.attrs["choices_made"] for each in (log, stored))
            same_seed = log.attrs["seed"] == stored.attrs["seed"]
            log = log.assign_attrs(choices_made=most) if same_seed and common else log
        netcdf.save(log, file)
        shared[file] = log.sizes["step"]


def _agent_in(file: Path) -> xr.Dataset | None:
    if not file.is_file() or not file.stat().st_size:
        return None
    try:
        found = netcdf.load(file)
    except ValueError as error:
        raise ValueError(f"{error}. To replace it, pass overwrite=True") from None
    return found if isinstance(found, xr.Dataset) and "agent_policy" in found.attrs else None


def _common_rows(one: xr.Dataset, other: xr.Dataset) -> int:
    n = min(one.sizes["step"], other.sizes["step"])
    if one["x"].shape[1:] != other["x"].shape[1:]:
        return 0
    a, b = (np.column_stack([each[name].values[:n] for name in COLUMNS]) for each in (one, other))
    return int(np.append(((a == b) | (np.isnan(a) & np.isnan(b))).all(1), False).argmin())


def policy_record(policy: Policy, learner: Learner) -> dict[str, Any]:
    model = np.zeros(1)
    asking_model = ""
    if bayes := bayes_within(policy):
        target = bayes.target(learner.problem)
        model = signature(target)
        asking_model = describe(bayes.model) if asks_for_units(target) else ""
    digest = hashlib.sha256(repr(identity(learner)).encode()).hexdigest()
    return provenance() | {
        "agent_policy": describe(policy),
        "policy_class": type(policy).__name__,
        "model_signature": model,
        "model_with_units": asking_model,
        "control_rule": _control_rule(policy, learner.problem.n_arms),
        "policy_program": "" if contents(policy) else digest,
    }


def _control_rule(policy: Policy, n_arms: int) -> str:
    """What becomes of a trial's beaten control, where that can change a decision."""
    for layer in layers(policy):
        if isinstance(layer, Trial) and layer.control is not None and n_arms > 2:
            return "promote" if layer.promote else "stay"
    return ""


def _under_same_control_rule(
    path: PathLike, saved: Mapping[Any, Any], now: Mapping[str, Any]
) -> Mapping[str, Any]:
    """`now`, described as the file would have it. Past looks must not be decided anew."""
    is_unmarked = "control_rule" not in saved  # Then a control was always replaced.
    had_control = re.search(r"\bcontrol=", saved["agent_policy"])
    was = ("promote" if had_control else "") if is_unmarked else saved["control_rule"]
    if was and now["control_rule"] not in (was, ""):
        step = "pass promote=True to" if was == "promote" else "leave promote=True out of"
        rule = (
            "an arm that beats the control takes its place"
            if was == "promote"
            else "its control stays"
        )
        raise ValueError(
            f"{path} is a trial in which {rule}, and another rule would decide its past looks "
            f"anew; {step} pb.Trial, and it goes on under its own"
        )
    if not is_unmarked:
        return now
    return {**now, "agent_policy": now["agent_policy"].replace(", promote=True", "")}


def compare_records(path: PathLike, saved: Mapping[Any, Any], now: Mapping[str, Any]) -> None:
    """Refuse another model or prior. Other changes may be meant, so they get a warning."""
    now = _under_same_control_rule(path, saved, now)
    if "model_with_units" not in saved and now["model_with_units"]:
        return _compare_with_earlier_defaults(path, saved, now)
    same_model = same_signature(np.atleast_1d(saved["model_signature"]), now["model_signature"])
    if saved["policy_class"] != now["policy_class"] or not same_model:
        raise _another_policy(path, saved)
    program = saved.get("policy_program", "")
    # A built-in's description is complete. A user's code is known only by its program.
    if program and program == now["policy_program"]:
        return
    same_libraries = all(saved.get(name) == now[name] for name in provenance())
    if _plain(saved["agent_policy"]) != _plain(now["agent_policy"]):
        doubt = f"was saved under {saved['agent_policy']}, and goes on as {now['agent_policy']}"
    elif program and same_libraries:
        doubt = "was saved before a change to the policy's code or to something that it reads"
    elif program or now["policy_program"]:
        doubt = (
            "was saved with other library versions, so it cannot be told whether the policy's own "
            "code has changed; save it again if it has not"
        )
    else:
        return
    warnings.warn(f"{path} {doubt}", HealthWarning, stacklevel=3)


def _compare_with_earlier_defaults(
    path: PathLike, saved: Mapping[Any, Any], now: Mapping[str, Any]
) -> None:
    """The file's signature is of defaults that are gone, so its description must tell."""

    def as_saved(description: str) -> str:
        if saved.get("fixed_units", True):  # Formats 1 and 2 wrote 1 for what was left out.
            description = description.replace("prior_scale=None", "prior_scale=1")
            description = description.replace("noise=Estimated()", "noise=1")
        return _plain(description)

    was = _plain(saved["agent_policy"])
    if saved["policy_class"] != now["policy_class"] or as_saved(now["model_with_units"]) not in was:
        raise _another_policy(path, saved)
    news = (
        f"{path} was saved under earlier defaults for the model's prior and noise. It keeps its "
        "rows and the settings that you give, and goes on under today's; save it again to end this "
        "notice"
    )
    if as_saved(now["agent_policy"]) != was:
        news += f". It was also {saved['agent_policy']}, and goes on as {now['agent_policy']}"
    warnings.warn(news, HealthWarning, stacklevel=4)


def _another_policy(path: PathLike, saved: Mapping[Any, Any]) -> ValueError:
    was = saved["agent_policy"]
    return ValueError(f"{path} was saved under another policy, model or prior: {was}")


def _plain(description: str) -> str:
    """`c=1` and `c=1.0` are one setting."""
    return re.sub(r"(?<=[0-9])\.0\b", "", description)
