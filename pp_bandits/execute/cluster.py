"""Share batches between the processes of a `jax.distributed` job."""

import io
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from pp_bandits.io.checkpoints import Batch, flatten, nest

_WAIT_MS = 7 * 24 * 3600 * 1000
_PIECE_BYTES = 2**21
_simulations = itertools.count()


class Cluster:
    """Exchanges go through the coordinator's store, so they need no port or disk of their own.

    Every process must make the same calls in the same order. The coordinator ends the job if one
    of them dies, which is why waits can be long.
    """

    def __init__(self) -> None:
        # JAX has no public way to its store, so a change there must break clusters alone.
        from jax._src.distributed import global_state

        self.rank, self.size = jax.process_index(), jax.process_count()
        self._prefix = f"pp_bandits/{next(_simulations)}"
        self._client: Any = global_state.client

    def agree(self, settings: str) -> None:
        """Wait for every process, and refuse to go on unless all have the same settings."""
        self._put(f"settings/{self.rank}", settings.encode())
        if len({self._get(f"settings/{rank}") for rank in range(self.size)}) > 1:
            raise ValueError(
                "the processes of this job differ in their settings, or in the batches that their "
                "checkpoint folders hold; give all the same arguments and one shared folder"
            )

    def publish(self, job: int, batch: Batch) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, **flatten(batch))
        self._put(f"batch/{job}", buffer.getvalue())

    def collect(self, n_jobs: int) -> Iterator[tuple[int, Batch]]:
        """The batches that other processes ran."""
        for job in range(n_jobs):
            if job % self.size != self.rank:
                yield job, nest(np.load(io.BytesIO(self._get(f"batch/{job}"))))
        self._client.wait_at_barrier(f"{self._prefix}/collected", _WAIT_MS)
        if self.rank == 0:
            self._client.key_value_delete(f"{self._prefix}/batch/")

    def _put(self, name: str, data: bytes) -> None:
        starts = range(0, len(data), _PIECE_BYTES)
        for piece, start in enumerate(starts):
            key = f"{self._prefix}/{name}/{piece}"
            self._client.key_value_set_bytes(key, data[start : start + _PIECE_BYTES])
        self._client.key_value_set(f"{self._prefix}/{name}/pieces", str(len(starts)))

    def _get(self, name: str) -> bytes:
        pieces = int(self._client.blocking_key_value_get(f"{self._prefix}/{name}/pieces", _WAIT_MS))
        keys = (f"{self._prefix}/{name}/{piece}" for piece in range(pieces))
        return b"".join(self._client.blocking_key_value_get_bytes(key, _WAIT_MS) for key in keys)
