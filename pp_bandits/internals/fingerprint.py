"""A hash of what a jaxpr computes, the same in every process with the same libraries."""

import hashlib
import inspect
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pp_bandits.core.errors import is_foundation
from pp_bandits.core.trees import numbers_digest

_KNOWN: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: Any, derivatives: bool = True) -> str:
    if known := _KNOWN.get(jaxpr):
        return known
    slots: dict[Any, int] = {}

    def define(variables: Any) -> list[str]:
        slots.update({variable: len(slots) + at for at, variable in enumerate(variables)})
        return [f"{v.aval.dtype}{v.aval.shape}" for v in variables if hasattr(v.aval, "dtype")]

    def read(atom: Any) -> Any:
        is_number = isinstance(atom, core.Literal)
        return (atom.aval.str_short(), np.asarray(atom.val).tobytes()) if is_number else slots[atom]

    def parameter(value: Any) -> Any:
        if _is_jaxpr(value):
            inner = getattr(value, "jaxpr", value)
            found = fingerprint(inner, derivatives)
            return found, numbers_digest(list(getattr(value, "consts", None) or ()))
        if isinstance(value, tuple | list):
            return [parameter(item) for item in value]
        if _is_library_function(value):
            return value.__module__, value.__qualname__
        # Any other function, such as a callback, shows its address, and so matches only itself.
        return numbers_digest(value) if isinstance(value, np.ndarray) else repr(value)

    lines: list[Any] = [define([*jaxpr.constvars, *jaxpr.invars])]
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name.startswith(("custom_jvp", "custom_vjp", "custom_vmap")):
            # Their rules are closures, new at each trace. One that can be edited is known by its
            # result.
            params = {key: value for key, value in params.items() if _is_jaxpr(value)}
            if derivatives and any(_can_be_edited(each.jaxpr) for each in params.values()):
                params["derivative"] = _derivative(equation)
        settings = [(key, parameter(params[key])) for key in sorted(params)]
        lines.append((name, settings, [*map(read, equation.invars)], define(equation.outvars)))
    lines.append([*map(read, jaxpr.outvars)])
    result = hashlib.sha256(repr(lines).encode()).hexdigest()
    _KNOWN[jaxpr] = result
    return result


def _is_library_function(value: Any) -> bool:
    function = inspect.unwrap(value) if callable(value) else None
    if not inspect.isfunction(function):
        return False
    return "<" not in function.__qualname__ and is_foundation(function.__code__.co_filename)


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def _can_be_edited(jaxpr: Any) -> bool:
    return not is_foundation(jaxpr.debug_info.func_filename or "")


def _derivative(equation: Any) -> str:
    primitive, held = equation.primitive, equation.params.get("num_consts", 0)
    inexact = (jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in equation.invars)
    free = [at for at, is_inexact in enumerate(inexact) if at >= held and is_inexact]

    def total(*inputs: Any) -> Any:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
        return sum(jnp.sum(output).astype(float) for output in outputs)

    inputs = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]
    traced = jax.make_jaxpr(jax.grad(total, free))(*inputs)
    return fingerprint(traced.jaxpr, False) + numbers_digest(list(traced.consts))
