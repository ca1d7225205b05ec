"""Epochs, which keep JAX from reusing a trace, and the clearing of the traces that they leave."""

import itertools
import logging

import jax

EPOCHS_BETWEEN_CLEARINGS = 64

# JAX keys its caches of traces on this, so under a new value nothing traced earlier is reused.
trace_epoch = jax.make_user_context(None)
_BEGUN = itertools.count(1)
_LOG = logging.getLogger("pp_bandits")


class Epoch:
    """Equal only to itself."""


def new_epoch() -> Epoch:
    if next(_BEGUN) % EPOCHS_BETWEEN_CLEARINGS == 0:
        try:
            _forget_their_traces()
        except (AttributeError, ImportError, TypeError, ValueError) as error:
            _LOG.debug("this JAX's old traces cannot be cleared: %r", error)
    return Epoch()


def _forget_their_traces() -> None:
    """JAX keeps a function's traces for as long as the function lives: for `jnp.add`, for ever.

    `jax.clear_caches` would also throw away all compiled code, the user's included.
    """
    from jax._src.interpreters.partial_eval import trace_to_jaxpr

    keys = trace_to_jaxpr.cache_keys()
    functions = {reference() for reference, context, *_ in keys if Epoch in map(type, context)}
    for function in functions - {None}:
        trace_to_jaxpr.evict_weakref(function)
