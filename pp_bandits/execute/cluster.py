"""Share batches between the processes of a `jax.distributed` job."""

import io
import itertools
import json
from typing import Any

import jax
import numpy as np

from pp_bandits.io.checkpoints import Batch, flatten, nest

_WAIT_MS = 7 * 24 * 3600 * 1000
_PIECE_BYTES = 2**21
_exchanges = itertools.count()


def agree(settings: str) -> None:
    """Wait for every process, and refuse to go on unless all have the same settings."""
    if set(_from_the_others(settings.encode())) - {settings.encode()}:
        raise ValueError(
            "the processes of this job differ in their settings, or in the batches that their "
            "checkpoint folders hold; give all the same arguments and one shared folder"
        )


def least_of_all(numbers: list[int]) -> list[int]:
    """Each number's least value in any process, as long as all give as many."""
    others = (json.loads(each) for each in _from_the_others(json.dumps(numbers).encode()))
    return list(map(min, zip(numbers, *others, strict=False)))


def exchange(batches: dict[int, Batch]) -> dict[int, Batch]:
    """Give this process's batches, by the numbers of their jobs, and take the others'."""
    buffer, found = io.BytesIO(), dict[int, Any]()
    np.savez(buffer, **{f"{n} {k}": v for n in batches for k, v in flatten(batches[n]).items()})
    for data in _from_the_others(buffer.getvalue()):
        for name, array in np.load(io.BytesIO(data)).items():
            job, label = name.split(" ", 1)
            found.setdefault(int(job), {})[label] = array
    return {job: nest(flat) for job, flat in found.items()}


def _from_the_others(data: bytes) -> list[bytes]:
    """Through the coordinator's store, which needs no port or disk of its own.

    Every process must make the same calls in the same order. The coordinator ends the job if one
    of them dies, which is why waits can be long.
    """
    if jax.process_count() == 1:
        return []
    # JAX has no public way to its store, so a change there must break clusters alone.
    from jax._src.distributed import global_state

    store: Any = global_state.client
    name, rank, found = f"pp_bandits/{next(_exchanges)}", jax.process_index(), []
    starts = range(0, len(data), _PIECE_BYTES)
    for piece, start in enumerate(starts):
        store.key_value_set_bytes(f"{name}/{rank}/{piece}", data[start : start + _PIECE_BYTES])
    store.key_value_set(f"{name}/{rank}/pieces", str(len(starts)))
    for other in {*range(jax.process_count())} - {rank}:
        pieces = int(store.blocking_key_value_get(f"{name}/{other}/pieces", _WAIT_MS))
        keys = (f"{name}/{other}/{piece}" for piece in range(pieces))
        found.append(b"".join(store.blocking_key_value_get_bytes(key, _WAIT_MS) for key in keys))
    store.wait_at_barrier(name, _WAIT_MS)
    store.key_value_delete(f"{name}/{rank}/")
    return found
