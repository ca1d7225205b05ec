"""Share batches between the processes of a `jax.distributed` job."""

import io
import json
from collections import defaultdict

import numpy as np

from pp_bandits.internals.coordinator import from_the_others
from pp_bandits.io.checkpoints import flatten, nest
from pp_bandits.io.runs import Batch


def agree(settings: str) -> None:
    """Wait for every process, and refuse to go on unless all have the same settings."""
    if set(from_the_others(settings.encode())) - {settings.encode()}:
        raise ValueError(
            "the processes of this job differ in their settings, or in the batches that their "
            "checkpoint folders hold; give all the same arguments and one shared folder"
        )


def least_of_all(numbers: list[int]) -> list[int]:
    """Each number's least value in any process, as long as all give as many."""
    others = (json.loads(each) for each in from_the_others(json.dumps(numbers).encode()))
    return list(map(min, zip(numbers, *others, strict=False)))


def exchange(batches: dict[int, Batch]) -> dict[int, Batch]:
    """Give this process's batches, by the numbers of their jobs, and take the others'."""
    given = {
        f"{job} {label}": array
        for job, batch in batches.items()
        for label, array in flatten(batch).items()
    }
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **given)

    taken: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    for data in from_the_others(archive.getvalue()):
        for name, array in np.load(io.BytesIO(data)).items():
            job, label = name.split(" ", 1)
            taken[int(job)][label] = array
    return {job: nest(arrays) for job, arrays in taken.items()}
