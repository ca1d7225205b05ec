"""Find a function's polynomial degree by reading its jaxpr.

Probing at a few points would miss a term that is nonlinear only far from them.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

# An index or a predicate that depends on the argument already has infinite degree.
_LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "copy", "copy_p"),
    *("reshape", "broadcast_in_dim", "transpose", "squeeze", "rev", "pad", "tile"),
    *("slice", "split", "concatenate", "stack", "unstack", "gather", "dynamic_slice"),
    *("scatter", "scatter-add", "dynamic_update_slice"),
}


_Atom = core.Var | core.Literal
Degrees = dict[_Atom, float]


def _equation_degree(equation: core.JaxprEqn, inputs: list[float]) -> float:
    name = equation.primitive.name
    params = equation.params
    if not any(inputs) or name in _LINEAR:
        return max(inputs, default=0)
    if name in ("mul", "dot_general"):
        return sum(inputs)
    if name == "square" or (name == "integer_pow" and params["y"] > 0):
        return inputs[0] * params.get("y", 2)
    if (name == "div" and inputs[1] == 0) or (name == "triangular_solve" and inputs[0] == 0):
        return max(inputs)
    if name == "convert_element_type" and jnp.issubdtype(params["new_dtype"], jnp.floating):
        return inputs[0]
    return math.inf


def _read(known: Degrees, atoms: Sequence[_Atom]) -> list[float]:
    return [0 if isinstance(atom, core.Literal) else known.get(atom, 0) for atom in atoms]


def degrees(jaxpr: core.Jaxpr, given: Degrees) -> Degrees:
    """Each variable's degree, from those `given`. Other inputs are constants."""
    known = dict(given)
    for equation in jaxpr.eqns:
        inputs = _read(known, equation.invars)
        if equation.primitive.name == "jit":
            outputs = _output_degrees(equation.params["jaxpr"].jaxpr, inputs)
        else:
            outputs = [_equation_degree(equation, inputs)] * len(equation.outvars)
        known.update(zip(equation.outvars, outputs, strict=True))
    return known


def _output_degrees(jaxpr: core.Jaxpr, input_degrees: Sequence[float]) -> list[float]:
    given: Degrees = dict(zip(jaxpr.invars, input_degrees, strict=True))
    return _read(degrees(jaxpr, given), jaxpr.outvars)


def degree(function: Callable[..., object], first: object, *others: object) -> float:
    """An upper bound on the degree in the array `first`: 0 if constant, inf if no polynomial."""
    jaxpr = jax.make_jaxpr(lambda *args: function(*args))(first, *others).jaxpr
    return max(_output_degrees(jaxpr, [1] + [0] * (len(jaxpr.invars) - 1)), default=0)
