"""Pass bytes between the processes of a `jax.distributed` job, through its coordinator's store.

That needs no port or disk of its own.
"""

import itertools
from typing import Any

import jax

_WAIT_MS = 7 * 24 * 3600 * 1000
"""The coordinator ends the job if a process dies, so a wait can be long."""
_PIECE_BYTES = 2**21
_exchanges = itertools.count()


def from_the_others(data: bytes) -> list[bytes]:
    """Give this process's data, and take the others'. All must make the same calls in order."""
    if jax.process_count() == 1:
        return []
    # JAX has no public way to its store, so a change there must break clusters alone.
    from jax._src.distributed import global_state

    store: Any = global_state.client
    exchange = f"pp_bandits/{next(_exchanges)}"

    def give(folder: str) -> None:
        starts = range(0, len(data), _PIECE_BYTES)
        for piece, start in enumerate(starts):
            store.key_value_set_bytes(f"{folder}/{piece}", data[start : start + _PIECE_BYTES])
        store.key_value_set(f"{folder}/pieces", str(len(starts)))

    def take(folder: str) -> bytes:
        n_pieces = int(store.blocking_key_value_get(f"{folder}/pieces", _WAIT_MS))
        keys = (f"{folder}/{piece}" for piece in range(n_pieces))
        return b"".join(store.blocking_key_value_get_bytes(key, _WAIT_MS) for key in keys)

    rank = jax.process_index()
    give(f"{exchange}/{rank}")
    taken = [take(f"{exchange}/{other}") for other in range(jax.process_count()) if other != rank]
    store.wait_at_barrier(exchange, _WAIT_MS)
    store.key_value_delete(f"{exchange}/{rank}/")
    return taken
