"""How many runs advance together, and whether a study fits in memory at all."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from pp_bandits.core.records import blank_rows
from pp_bandits.core.runtime import Device, precision
from pp_bandits.execute import batches
from pp_bandits.execute.resources import free_bytes
from pp_bandits.internals.reading import largest_intermediate
from pp_bandits.run.loop import Loop

FIELDS_A_POLICY = 7
"""`arm`, `reward`, `prob` and four running totals."""
FIELDS_A_ROUND = 2
"""Besides the features and the environment's `info`."""
HEAVY = 16
"""A choice with so many numbers for each arm, as in quadrature, fills a vector by itself."""
HEAVY_LANES = 16
"""More runs of it would overflow a CPU's cache."""


class Sizing(NamedTuple):
    """A study's sizes. There is a loop for each policy at each point."""

    loops: Sequence[Loop]
    n_points: int
    n_seeds: int
    n_features: int
    batch_size: int | None
    workers: list[Device]

    def require_room_for_results(self) -> None:
        fields = FIELDS_A_POLICY * len(self.loops) + self._shared_fields() * self.n_points
        needed = self.n_seeds * self._bytes_a_field() * fields
        free = free_bytes()
        if needed <= batches.USABLE_SHARE * free:
            return
        recorder = self.loops[0].recorder
        enough = -(-recorder.record_every * needed * 2 // free)
        spacing = f"record_every={enough:,}, or " if enough < recorder.steps else ""
        raise ValueError(
            f"the results would need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free; "
            f"use {spacing}fewer seeds"
        )

    def lanes(self, loop: Loop, most_lanes: int) -> int:
        """How many of this loop's runs advance in lockstep. Raises ValueError if none fit."""
        records = self._bytes_a_field() * (FIELDS_A_POLICY + self._shared_fields())
        bytes_a_run = _bytes_carried(loop) + records
        seeds_a_worker = -(-self.n_seeds // (len(self.workers) * jax.process_count()))
        if largest_intermediate(loop.learner.policy.choose) > HEAVY * loop.learner.problem.n_arms:
            most_lanes = min(most_lanes, HEAVY_LANES)
        lanes = batches.choose_lanes(most_lanes, seeds_a_worker, bytes_a_run, self.batch_size)

        device = self.workers[0]
        n_batches = -(-self.n_seeds // lanes) * len(self.loops)
        at_once = min(self.workers.count(device), n_batches)
        needed = batches.WORKING_COPIES * bytes_a_run * lanes * at_once
        if needed > free_bytes(device):
            raise ValueError(
                f"runs of {loop.steps:,} steps would need {needed / 1e9:,.1f} GB of working "
                "memory, which is not free; use fewer steps, or a larger record_every"
            )
        return lanes

    def _bytes_a_field(self) -> int:
        recorder = self.loops[0].recorder
        return recorder.n_entries * np.dtype(precision()).itemsize

    def _shared_fields(self) -> int:
        infos = (jax.tree.leaves(loop.env.round.info) for loop in self.loops)
        largest_info = max(sum(entry.size for entry in info) for info in infos)
        return self.n_features + FIELDS_A_ROUND + largest_info


def _bytes_carried(loop: Loop) -> int:
    """By one run, besides its records."""
    policy = loop.learner.policy
    states = batches.size_in_bytes([loop.env.init.results, policy.init.results])
    pending = loop.delay * batches.size_in_bytes(blank_rows(loop.learner.problem.n_features))
    seen = batches.size_in_bytes(policy.inspect.results) if policy.inspect else 0
    return states + pending + seen * len(loop.recorder.stops)
