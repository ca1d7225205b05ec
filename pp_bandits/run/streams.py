"""A seed's random streams, by name. Renumbering one would change every seeded run."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pp_bandits.kernels.random import fork, seed_key

# Refits take the streams under `refits` from 0 up, and a policy those under a choice's key. So the
# runners' own are numbered from the other end.
_LAST_STREAM = int(np.iinfo(np.int32).max)
_CLOSING_CHECKS = _LAST_STREAM
_INSPECTIONS = _LAST_STREAM - 1
_RECOMMENDATIONS = _LAST_STREAM - 2
_REPEATS = _LAST_STREAM
_FRESH_ROUNDS = _LAST_STREAM
_SCATTER = np.uint32(0x9E3779B1)
"""Knuth's multiplier, which sends small numbers far apart."""


class Streams(NamedTuple):
    """A seed's keys. They do not depend on the policy, so policies meet the same rounds."""

    env_init: Array
    rounds: Array
    policy_init: Array
    choices: Array
    refits: Array

    @classmethod
    def of(cls, seed: ArrayLike, *, replaying: bool = False) -> "Streams":
        """A replay has streams of its own, or it would repeat the luck of a simulated logger."""
        root = fork(seed_key(seed), len(cls._fields)) if replaying else seed_key(seed)
        return cls(*(fork(root, index) for index in range(len(cls._fields))))

    def round(self, number: Array) -> Array:
        return fork(self.rounds, number)

    def choice(self, number: Array, n_rows: Array) -> Array:
        """It follows the rows too, in case choices were made and not saved."""
        number = number.astype(jnp.uint32)
        unanswered = number - n_rows.astype(jnp.uint32)
        return fork(self.choices, number + unanswered * _SCATTER)

    def refit(self, n_rows: Array) -> Array:
        return fork(self.refits, n_rows)

    def inspection(self, n_outcomes: Array) -> Array:
        return fork(fork(self.refits, _INSPECTIONS), n_outcomes)

    def recommendation(self, n_outcomes: Array) -> Array:
        return fork(fork(self.refits, _RECOMMENDATIONS), n_outcomes)

    def fresh_round(self, number: Array) -> Array:
        """For a round that no policy learns from."""
        return fork(fork(self.rounds, _FRESH_ROUNDS), number)

    def closing_checks(self) -> Array:
        return fork(self.refits, _CLOSING_CHECKS)

    def with_entropy(self, entropy: Array) -> "Streams":
        """With choices that no seed foretells, unless both of the two words are 0."""
        words = jax.random.key_data(self.choices) ^ entropy
        return self._replace(choices=jax.random.wrap_key_data(words, impl="threefry2x32"))


def repeat_of(choice_key: Array, number: Array) -> Array:
    """The key for one of the repeats of a choice from which its probabilities are estimated."""
    return fork(fork(choice_key, _REPEATS), number)
