"""Count how often a program would make a GPU wait for the host, by running it on the CPU.

A GPU waits whenever it must learn a predicate: at each test of a `while` whose length is not
known beforehand, and at each `cond`.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.extend import core

from pp_bandits.core import runtime

PLUMBING = ("lockstep.py", "programs.py")


@contextlib.contextmanager
def in_a_gpus_form() -> Iterator[None]:
    """Programs take the form that they have for a GPU, and run on the CPU."""
    # JAX keys its traces on the default device, so none made for the CPU is reused.
    with (
        mock.patch.object(runtime, "active_platform", lambda: "gpu"),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield


def count_waits(function: Callable[..., Any], *arguments: Any) -> Counter[str]:
    """By the line of the loop or the branch."""
    waits: Counter[str] = Counter()
    closed = jax.make_jaxpr(function)(*arguments)
    jax.block_until_ready(
        jax.jit(functools.partial(_run, closed, waits))(*jax.tree.leaves(arguments))
    )
    jax.effects_barrier()
    return waits


def _run(closed: Any, waits: Counter[str], *inputs: Any) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _apply(equation, waits, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: Any, waits: Counter[str], inputs: list[Any]) -> list[Any]:
    primitive = equation.primitive
    params = dict(equation.params)
    if not _may_wait(equation):
        pass
    elif primitive.name == "while":
        params["cond_jaxpr"] = _counted(params["cond_jaxpr"], waits, _line(equation))
        params["body_jaxpr"] = _counted(params["body_jaxpr"], waits)
    elif primitive.name == "cond":
        line = None if _is_settled(equation) else _line(equation)
        params["branches"] = tuple(_counted(each, waits, line) for each in params["branches"])
    elif primitive.name == "scan":
        params["jaxpr"] = _counted(params["jaxpr"], waits)
    else:
        called = next(params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in params)
        return _run(called, waits, *inputs)
    results = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _counted(closed: Any, waits: Counter[str], line: str | None = None) -> Any:
    """The same jaxpr, which adds a wait at `line` each time that it runs."""

    def run(*inputs: Any) -> list[Any]:
        if line:
            jax.debug.callback(lambda: waits.update([line]))
        return _run(closed, waits, *inputs)

    return jax.make_jaxpr(run)(*closed.in_avals)


def _is_settled(equation: Any) -> bool:
    """A choice between platforms is made before the program runs."""
    return bool(equation.params.get("branches_platforms"))


def _may_wait(equation: Any) -> bool:
    if equation.primitive.name in ("while", "cond") and not _is_settled(equation):
        return True
    inner = core.jaxprs_in_params(equation.params)
    return any(_may_wait(each) for jaxpr in inner for each in jaxpr.eqns)


def _line(equation: Any) -> str:
    traceback = equation.source_info.traceback
    for frame in traceback.frames if traceback else ():
        file = Path(frame.file_name)
        if {"pp_bandits", "numpyro"} & set(file.parts) and file.name not in PLUMBING:
            return f"{file.name}:{frame.line_num}"
    return equation.primitive.name
