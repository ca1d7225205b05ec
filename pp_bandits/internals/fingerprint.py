"""A hash of what a jaxpr computes, the same in every process with the same libraries."""

import hashlib
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from pp_bandits.core.errors import is_foundation
from pp_bandits.core.trees import numbers_digest

_KNOWN: weakref.WeakKeyDictionary[core.Jaxpr, str] = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: core.Jaxpr, derivatives: bool = True) -> str:
    """Variables are known by the order in which they are defined, so their names do not matter."""
    if known := _KNOWN.get(jaxpr):
        return known
    slots: dict[core.Var, int] = {}

    def define(variables: Sequence[core.Var]) -> list[str]:
        slots.update({variable: len(slots) + at for at, variable in enumerate(variables)})
        types = (cast(jax.core.ShapedArray, variable.aval) for variable in variables)
        return [f"{aval.dtype}{aval.shape}" for aval in types if hasattr(aval, "dtype")]

    def read(atom: core.Var | core.Literal) -> int | tuple[str, bytes]:
        if isinstance(atom, core.Literal):
            return atom.aval.str_short(), np.asarray(atom.val).tobytes()
        return slots[atom]

    lines: list[object] = [define([*jaxpr.constvars, *jaxpr.invars])]
    for equation in jaxpr.eqns:
        settings = _settings(equation, derivatives)
        inputs = [read(atom) for atom in equation.invars]
        lines.append((equation.primitive.name, settings, inputs, define(equation.outvars)))
    lines.append([read(atom) for atom in jaxpr.outvars])
    result = hashlib.sha256(repr(lines).encode()).hexdigest()
    _KNOWN[jaxpr] = result
    return result


def _settings(equation: core.JaxprEqn, derivatives: bool) -> list[tuple[str, object]]:
    params = equation.params
    if equation.primitive.name.startswith(("custom_jvp", "custom_vjp", "custom_vmap")):
        # Their rules are closures, new at each trace. One that can be edited is known by its
        # result.
        params = {key: value for key, value in params.items() if _is_jaxpr(value)}
        if derivatives and any(_can_be_edited(closed.jaxpr) for closed in params.values()):
            params["derivative"] = _derivative(equation)
    return [(key, _printable(params[key], derivatives)) for key in sorted(params)]


def _printable(value: object, derivatives: bool) -> object:
    """Something whose `repr` identifies this setting of an equation."""
    if _is_jaxpr(value):
        inner = cast(core.Jaxpr, getattr(value, "jaxpr", value))
        constants = list(getattr(value, "consts", None) or ())
        return fingerprint(inner, derivatives), numbers_digest(constants)
    if isinstance(value, tuple | list):
        return [_printable(item, derivatives) for item in value]
    if _is_library_function(value):
        return value.__module__, value.__qualname__
    # Any other function, such as a callback, shows its address, and so matches only itself.
    return numbers_digest(value) if isinstance(value, np.ndarray) else repr(value)


def _is_library_function(value: object) -> TypeGuard[Callable[..., object]]:
    function = inspect.unwrap(value) if callable(value) else None
    if not inspect.isfunction(function):
        return False
    return "<" not in function.__qualname__ and is_foundation(function.__code__.co_filename)


def _is_jaxpr(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def _can_be_edited(jaxpr: core.Jaxpr) -> bool:
    return not is_foundation(jaxpr.debug_info.func_filename or "")


def _derivative(equation: core.JaxprEqn) -> str:
    """The fingerprint of the equation's gradient, in which its custom rule shows."""
    primitive = equation.primitive
    n_constants = equation.params.get("num_consts", 0)
    types = [cast(jax.core.ShapedArray, atom.aval) for atom in equation.invars]
    free = [
        at
        for at, aval in enumerate(types)
        if at >= n_constants and jnp.issubdtype(aval.dtype, jnp.floating)
    ]

    def total(*inputs: Array) -> Array | int:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
        return sum(jnp.sum(output).astype(float) for output in outputs)

    inputs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in types]
    traced = jax.make_jaxpr(jax.grad(total, free))(*inputs)
    return fingerprint(traced.jaxpr, derivatives=False) + numbers_digest(list(traced.consts))
