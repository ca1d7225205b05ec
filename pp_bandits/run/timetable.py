"""What is known of a run's turns before it starts.

A turn plays one round and observes one reward, so with a delay the first turns only play and the
last only observe. A block is the turns up to a refit, and a leg the turns up to an inspection.

A GPU waits for the host at every turn of a loop whose length is not known, so there the timetable
is spelt out. A CPU is told little, and so compiles one turn and one refit for any `refit_every`.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pp_bandits.core.runtime import on_cpu
from pp_bandits.core.trees import pytree

MOST_REFITS_SPELT_OUT = 12
"""Each is compiled anew. Beyond this many, waiting for the host costs less."""


class Blocks(NamedTuple):
    """Blocks in a row that are alike. None is for the run to find out."""

    n_blocks: int | None = None
    turns: int | None = None
    end_in_a_refit: bool | None = None


class Leg(NamedTuple):
    """What holds throughout a leg. None is for the run to find out."""

    blocks: tuple[Blocks, ...]
    plays: bool | None
    observes: bool | None
    is_inspected: bool


@pytree("ends")
@dataclass(frozen=True, eq=False)
class Legs:
    """Legs in a row that are alike, and the number of turns taken by the end of each."""

    leg: Leg
    ends: NDArray[np.int32]


def timetable(
    *, steps: int, delay: int, refit_every: int, earlier_rows: int, stops: Sequence[int]
) -> list[Legs]:
    """`stops` are the numbers of outcomes at which to inspect. If there are any, `steps` is one."""
    run = _Run(steps, delay, refit_every, earlier_rows, [stop + delay for stop in stops])
    if on_cpu():
        return run.left_open()
    spelt_out = run.spelt_out()
    n_refits = sum(bool(blocks.end_in_a_refit) for legs in spelt_out for blocks in legs.leg.blocks)
    return spelt_out if n_refits <= MOST_REFITS_SPELT_OUT else run.left_open()


class _Run(NamedTuple):
    steps: int
    delay: int
    refit_every: int
    earlier_rows: int
    inspections: list[int]
    """The number of turns before each."""

    @property
    def turns(self) -> int:
        return self.steps + self.delay

    def left_open(self) -> list[Legs]:
        always = None if self.delay else True
        leg = Leg((Blocks(),), plays=always, observes=always, is_inspected=bool(self.inspections))
        return [Legs(leg, np.array(self.inspections or [self.turns], np.int32))]

    def spelt_out(self) -> list[Legs]:
        """Legs also end where the turns begin to observe, and where they cease to play."""
        ends = sorted({0, self.delay, self.steps, self.turns, *self.inspections})
        legs = {end: self._leg(start, end) for start, end in itertools.pairwise([0, *ends])}
        alike = itertools.groupby(ends, key=legs.__getitem__)
        return [Legs(leg, np.array(list(their_ends), np.int32)) for leg, their_ends in alike]

    def _leg(self, start: int, end: int) -> Leg:
        return Leg(
            blocks=self._blocks(start, end),
            plays=end <= self.steps,
            observes=start >= self.delay,
            is_inspected=end in self.inspections,
        )

    def _blocks(self, start: int, end: int) -> tuple[Blocks, ...]:
        if end == 0:  # The refit before the first choice.
            return (Blocks(n_blocks=1, turns=0, end_in_a_refit=True),)
        if end <= self.delay:
            return (Blocks(n_blocks=1, turns=end - start, end_in_a_refit=False),)
        n_rows = self.earlier_rows + start - self.delay
        lead = -n_rows % self.refit_every
        is_last = end == self.turns
        if lead > end - start:
            return (Blocks(n_blocks=1, turns=end - start, end_in_a_refit=is_last),)
        whole, tail = divmod(end - start - lead, self.refit_every)
        blocks = (
            Blocks(n_blocks=1, turns=lead, end_in_a_refit=True),
            Blocks(n_blocks=whole, turns=self.refit_every, end_in_a_refit=True),
            Blocks(n_blocks=1, turns=tail, end_in_a_refit=is_last),
        )
        return tuple(each for each in blocks if each.n_blocks and each.turns)
