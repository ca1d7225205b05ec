"""Any part's code as data: the program that it traces to, with its numbers lifted out.

Every call traces the code afresh, so an edit to anything that it reads is seen. Two programs that
differ only in their numbers are the same pytree structure, and so share compiled code.
"""

import functools
import hashlib
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from jax.stages import Compiled
from jax.tree_util import PyTreeDef

from pp_bandits.core.arrays import Floats
from pp_bandits.core.runtime import active_device, full_precision, on_the_host
from pp_bandits.core.trees import pytree, snapshot
from pp_bandits.internals.cache import compile_or_load
from pp_bandits.internals.epochs import new_epoch, trace_epoch
from pp_bandits.internals.fingerprint import fingerprint
from pp_bandits.internals.options import quick_options

P = ParamSpec("P")
T = TypeVar("T")
_OF_THIS_BLOCK = ContextVar[dict[Hashable, object]]("traces")
one_tracer = threading.RLock()
"""NumPyro keeps its handlers and its validation switch in globals, which all threads share."""


@contextmanager
def afresh() -> Iterator[None]:
    """Reuse no trace from before this block, since what a jitted helper reads may have changed.

    Nothing can be edited meanwhile, so a block within another shares its traces.
    """
    if trace_epoch.value:
        yield
        return
    token = _OF_THIS_BLOCK.set({})
    try:
        with trace_epoch(new_epoch()):
            yield
    finally:
        _OF_THIS_BLOCK.reset(token)


def once_afresh(key: Hashable, trace: Callable[[], T]) -> T:
    """Within one block of `afresh`, whatever is traced under one key is traced once."""
    with afresh():
        known = _OF_THIS_BLOCK.get()
        if key not in known:
            known[key] = trace()
        return cast(T, known[key])


KeyPath = tuple[str | int, ...]
"""The keys that lead to one entry of a function's results."""
Pytree = Any
"""Arrays, or facts about them, nested as the traced function nests its arguments or results."""


class Part(NamedTuple):
    """What computes one entry of the results."""

    jaxpr: core.Jaxpr
    reads_input: list[bool]
    structure: PyTreeDef


class Code:
    """A jaxpr whose inputs are lifted scalars, then other constants, then the arguments."""

    def __init__(self, jaxpr: core.Jaxpr, arguments: PyTreeDef, results: Pytree) -> None:
        self.jaxpr = jaxpr
        self.arguments = arguments
        self.results = results
        text = f"{fingerprint(jaxpr)}{jax.tree.structure(results)}"
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        self._parts: dict[KeyPath, Part] = {}

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self.digest == other.digest

    def __repr__(self) -> str:
        return f"Code({self.digest})"

    def part(self, path: KeyPath) -> Part:
        if path not in self._parts:
            n_results = len(self.jaxpr.outvars)
            numbered = jax.tree.unflatten(jax.tree.structure(self.results), range(n_results))
            wanted, structure = jax.tree.flatten(functools.reduce(operator.getitem, path, numbered))
            kept = [at in wanted for at in range(n_results)]
            jaxpr, reads_input = dce_jaxpr(self.jaxpr, kept)
            self._parts[path] = Part(jaxpr=jaxpr, reads_input=reads_input, structure=structure)
        return self._parts[path]


@pytree("scalars", "arrays")
@dataclass(frozen=True, eq=False)
class Program:
    """Call it like the function. `program["a"]` computes only that entry of a dict of results."""

    scalars: Floats | Array
    arrays: list[Array]
    code: Code
    path: KeyPath = ()

    def __getitem__(self, key: str | int) -> "Program":
        return Program(self.scalars, self.arrays, self.code, path=(*self.path, key))

    def __call__(self, *arguments: object) -> Pytree:
        with trace_epoch(None):
            return _evaluate_once(self, jax.tree.leaves(arguments))

    def spelt_out(self, *arguments: object) -> Pytree:
        """The same call, with each of its equations in the caller's own trace."""
        return _evaluate(self, jax.tree.leaves(arguments))

    @property
    def results(self) -> Pytree:
        """The shape and type of each result."""
        return functools.reduce(operator.getitem, self.path, self.code.results)

    @property
    def reads(self) -> Pytree:
        """The arguments' structure, with True for each that the results depend on."""
        reads_input = self.code.part(self.path).reads_input
        n_constants = len(reads_input) - self.code.arguments.num_leaves
        return self.code.arguments.unflatten(reads_input[n_constants:])


def _evaluate(program: Program, arguments: list[Array]) -> Pytree:
    part = program.code.part(program.path)
    n_scalars = len(program.scalars)
    scalars = [program.scalars[at] for at in range(n_scalars) if part.reads_input[at]]
    others = itertools.compress([*program.arrays, *arguments], part.reads_input[n_scalars:])
    results = jax.core.eval_jaxpr(part.jaxpr, [], *scalars, *others)
    return jax.tree.unflatten(part.structure, results)


_evaluate_once = jax.jit(_evaluate, inline=True)


def traced(function: Callable[..., object], *arguments: object) -> Program:
    """What `function` computes at this moment, on arguments of these shapes and types."""
    # A new lambda, or JAX would return the trace that it has cached.
    with one_tracer, full_precision(), afresh():
        trace = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)
        closed, results = trace(*arguments)

    working = jax.dtypes.canonicalize_dtype(float)
    scalars: dict[core.Var, float] = {}

    def lifted(atom: core.Var | core.Literal) -> core.Var | core.Literal:
        """A new input in place of a float that is written into the program."""
        if not isinstance(atom, core.Literal) or getattr(atom.aval, "dtype", None) != working:
            return atom
        # An infinity is never a setting, and XLA does more with one that it can see.
        if np.ndim(atom.val) or not np.isfinite(atom.val):
            return atom
        variable = core.Var(atom.aval)
        scalars[variable] = atom.val
        return variable

    jaxpr = closed.jaxpr
    equations = [old.replace(invars=list(map(lifted, old.invars))) for old in jaxpr.eqns]
    outputs = list(map(lifted, jaxpr.outvars))
    inputs = [*scalars, *jaxpr.constvars, *jaxpr.invars]
    about = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    with_inputs = core.Jaxpr([], inputs, outputs, equations, jaxpr.effects, about)
    code = Code(with_inputs, jax.tree.structure(arguments), results)
    return Program(
        scalars=np.array(list(scalars.values()), working),
        arrays=snapshot(list(closed.consts)),
        code=code,
    )


def kernel(*static: str, inline: bool = False) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Trace a heavy function once for every part that calls it. Its constants stay constants.

    With `inline`, its equations are copied into the caller, as if it had been traced there.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        jitted = jax.jit(function, static_argnames=static, inline=inline)

        @functools.wraps(function)
        def call(*arguments: P.args, **options: P.kwargs) -> T:
            with trace_epoch(None):
                return cast(T, jitted(*arguments, **options))

        return call

    return decorate


def run_now(function: Callable[..., object]) -> Callable[..., Pytree]:
    """For small checks: compiled quickly, once for each structure, and run even within a trace."""
    jitted = jax.jit(function)
    # JAX makes a new jaxpr when anything that shapes the trace changes.
    machine_code = weakref.WeakKeyDictionary[object, Compiled]()

    @functools.wraps(function)
    def run(*arguments: object) -> Pytree:
        with jax.core.eval_context(), trace_epoch(None), full_precision(), on_the_host():
            arguments = jax.device_put(arguments, active_device())
            trace = jitted.trace(*arguments)
            if trace.jaxpr not in machine_code:
                machine_code[trace.jaxpr] = compile_or_load(trace.lower(), quick_options())
            return jax.device_get(machine_code[trace.jaxpr](*arguments))

    return run
