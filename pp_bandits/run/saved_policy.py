"""What a saved agent records of its policy, so that it never loads as another in silence."""

import hashlib
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from pp_bandits.core.contracts import Policy
from pp_bandits.core.describe import describe
from pp_bandits.core.errors import HealthWarning
from pp_bandits.core.runtime import provenance
from pp_bandits.core.settings import identity, is_data
from pp_bandits.decide.wrapper import bayes_within
from pp_bandits.io.files import PathLike
from pp_bandits.model.reading import target_for
from pp_bandits.model.target import same_signature, signature
from pp_bandits.run.learner import Learner


def policy_record(policy: Policy, learner: Learner) -> dict[str, Any]:
    problem, model = learner.problem, np.zeros(1)
    if bayes := bayes_within(policy):
        model = signature(target_for(bayes.model, problem.n_arms, problem.n_features))
    program = (
        "" if is_data(policy) else hashlib.sha256(repr(identity(learner)).encode()).hexdigest()
    )
    return provenance() | {
        "agent_policy": describe(policy),
        "policy_class": type(policy).__name__,
        "model_signature": model,
        "policy_program": program,
    }


def compare_records(path: PathLike, saved: Mapping[Any, Any], now: Mapping[str, Any]) -> None:
    """Refuse another model or prior. Other changes may be meant, so they get a warning."""
    if saved["policy_class"] != now["policy_class"] or not same_signature(
        np.atleast_1d(saved["model_signature"]), now["model_signature"]
    ):
        raise ValueError(
            f"{path} was saved under another policy, model or prior: {saved['agent_policy']}"
        )
    program = saved.get("policy_program", "")
    # A built-in's description is complete. A user's code is known only by its program.
    if program and program == now["policy_program"]:
        return
    same_libraries = all(saved.get(name) == value for name, value in provenance().items())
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


def _plain(description: str) -> str:
    """`c=1` and `c=1.0` are one setting."""
    return re.sub(r"(?<=[0-9])\.0\b", "", description)
