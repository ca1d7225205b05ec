"""Read a lowered program, or copy it with another module or another compiler."""

import copy
import io
from typing import Any, cast

from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.stages import Lowered


def module_of(lowered: Lowered) -> ir.Module:
    return cast(ir.Module, lowered.compiler_ir())


def copy_of(module: ir.Module) -> ir.Module:
    stored = io.BytesIO()
    module.operation.write_bytecode(stored)
    return ir.Module.parse(stored.getvalue(), context=mlir.make_ir_context())


def with_module(lowered: Lowered, module: ir.Module) -> Lowered:
    return _with(lowered, _hlo=module)


def backend_of(lowered: Lowered) -> Any:
    return _arguments(lowered)["backend"]


def with_backend(lowered: Lowered, backend: object) -> Lowered:
    return _with(lowered, compile_args=_arguments(lowered) | {"backend": backend})


def _arguments(lowered: Lowered) -> dict[str, Any]:
    return dict(vars(lowered._lowering)["compile_args"])


def _with(lowered: Lowered, **attributes: object) -> Lowered:
    """JAX keeps the original for other callers, so it is left as it is."""
    twin = copy.copy(lowered)
    twin._lowering = copy.copy(lowered._lowering)
    vars(twin._lowering).update(attributes, _executable=None)
    return twin
