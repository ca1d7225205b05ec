"""Have XLA compile a whole program or loop into one CPU kernel.

XLA runs a loop as a list of small kernels, and in one run of a bandit starting them costs more than
they do. It makes one kernel of a tiny loop, by moving it into a marked call that takes one tuple.
This does the same for a program that needs nothing from XLA's runtime, whatever its size, or else
for each such loop in it.

From JAX 0.12, XLA may decline a marked call in silence. Two of its reasons are taken away here. To
see any other, set `TF_CPP_MIN_LOG_LEVEL=0` and `TF_CPP_VMODULE=thunk_emitter=3`.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from pp_bandits.internals.products import is_large_product, keep_from_eigen

_KEPT = {"inlineable": "false"}
_FUSED = {"xla_cpu_small_call": "true"} | _KEPT
_TOUCHES_A_PART = ("dynamic_slice", "dynamic_update_slice", "gather", "scatter")
LARGE_BUFFER = 2**14
"""In entries. Four of these make the 256 KiB from which XLA counts a kernel as heavy."""
_NEEDS_THE_RUNTIME = (
    *("custom_call", "select_and_scatter", "sort", "top_k", "fft", "convolution"),
    *("cholesky", "triangular_solve", "ragged_dot", "rng", "composite"),
    *("infeed", "outfeed", "send", "recv", "all_", "collective_", "reduce_scatter"),
    *("partition_id", "replica_id"),
)

Fits = Callable[[ir.Operation], bool]
"""Whether an operation, with all that it holds or calls, can be part of one kernel."""


class _Use(NamedTuple):
    """A place where a value is read."""

    operation: ir.Operation
    position: int

    def read_instead(self, value: ir.Value) -> None:
        self.operation.operands[self.position] = value


def all_loops_fit(module: ir.Module) -> bool:
    """Whether every loop could be fused, if scatters could."""
    fits = _fitting(module, _NEEDS_THE_RUNTIME)
    return all(map(fits, _outermost(module.operation, "stablehlo.while")))


def fuse_loops(module: ir.Module, *, scatters: bool, may_decline: bool) -> None:
    """Rewrite a StableHLO module in place: as a whole, or else its outermost such loops.

    `scatters` says that the compiler can have a scatter within a kernel, and `may_decline` that it
    is one that looks for reasons not to fuse.
    """
    refused = _NEEDS_THE_RUNTIME if scatters else (*_NEEDS_THE_RUNTIME, "scatter")
    parts = _parts_to_fuse(module, _fitting(module, refused))
    within = _reached_from([step for part in parts for step in part], module) if may_decline else []
    with module.context:
        for number, part in enumerate(parts):
            _outline(part, module, f"fused_loop{number}")
        for number, operation in enumerate(within):
            if operation.name == "stablehlo.dot_general":
                keep_from_eigen(operation)
            elif _touches_a_large_buffer(operation):
                _set_apart(operation, module, f"set_apart{number}")


def _parts_to_fuse(module: ir.Module, fits: Fits) -> list[list[ir.Operation]]:
    functions = ir.SymbolTable(module.operation)
    *steps, _return = _children(functions["main"].operation)
    if steps and all(map(fits, steps)):
        return [steps]
    loops = []

    @functools.cache
    def search_function(name: str) -> None:
        search(functions[name].operation)

    def search(operation: ir.Operation) -> None:
        if operation.name == "func.call":
            search_function(_callee(operation))
        elif operation.name == "stablehlo.while" and fits(operation):
            loops.append([operation])
        else:
            for child in _children(operation):
                search(child)

    search_function("main")
    return loops


def _fitting(module: ir.Module, refused: tuple[str, ...]) -> Fits:
    functions = ir.SymbolTable(module.operation)

    @functools.cache
    def function_fits(name: str) -> bool:
        return fits(functions[name].operation)

    def fits(operation: ir.Operation) -> bool:
        kind = operation.name.partition(".")[2]
        if kind == "call":
            return function_fits(_callee(operation))
        if kind == "dot_general":
            return not is_large_product(operation)
        return not kind.startswith(refused) and all(map(fits, _children(operation)))

    return fits


def _outline(steps: list[ir.Operation], module: ir.Module, name: str) -> None:
    """Move the steps into a function of this name, and leave a marked call to it.

    XLA aborts on a kernel with a parameter that it has optimised away. So there is one parameter, a
    tuple, and its last entry is a spare that is passed straight back.
    """
    inputs = _inputs(steps)
    outputs = _outputs(steps)
    with steps[-1].location:
        with ir.InsertionPoint(steps[-1]):
            spare = stablehlo.constant(ir.Attribute.parse("dense<0> : tensor<i32>"))
            types = [value.type for value in (*outputs, spare)]
            packed = stablehlo.tuple([*inputs, spare])
            call = func.CallOp(types, name, [packed])
        _mark(call, _FUSED)
        for index, uses in enumerate(outputs.values()):
            for use in uses:
                use.read_instead(call.results[index])

        body = _define(module, name, [packed.type], types)
        with ir.InsertionPoint(body):
            parameter = body.arguments[0]
            for index, uses in enumerate(inputs.values()):
                value = stablehlo.get_tuple_element(parameter, index)
                for use in uses:
                    use.read_instead(value)
            for step in steps:
                body.append(step)
            func.ReturnOp([*outputs, stablehlo.get_tuple_element(parameter, len(inputs))])


def _touches_a_large_buffer(operation: ir.Operation) -> bool:
    if operation.name.removeprefix("stablehlo.") not in _TOUCHES_A_PART:
        return False
    return math.prod(ir.RankedTensorType(operation.operands[0].type).shape) >= LARGE_BUFFER


def _set_apart(operation: ir.Operation, module: ir.Module, name: str) -> None:
    """Move it into a call of its own, which is still fused with the rest.

    XLA declines to fuse a loop with two heavy kernels that could run side by side. It weighs a
    kernel by its whole buffers, even one that writes a single row, but it does not weigh a call.
    """
    operands = list(operation.operands)
    results = list(operation.results)
    types = [result.type for result in results]
    with operation.location:
        with ir.InsertionPoint(operation):
            call = func.CallOp(types, name, operands)
        _mark(call, _KEPT)
        for old, new in zip(results, call.results, strict=True):
            old.replace_all_uses_with(new)

        body = _define(module, name, [operand.type for operand in operands], types)
        for position, parameter in enumerate(body.arguments):
            operation.operands[position] = parameter
        with ir.InsertionPoint(body):
            body.append(operation)
            func.ReturnOp(results)


def _define(
    module: ir.Module, name: str, parameters: list[ir.Type], results: list[ir.Type]
) -> ir.Block:
    """The empty body of a new function."""
    function: Any = func.FuncOp  # Its type stub is that of another class.
    with ir.InsertionPoint(module.body):
        return function(name, (parameters, results), visibility="private").add_entry_block()


def _mark(call: func.CallOp, marks: dict[str, str]) -> None:
    attributes: dict[str, ir.Attribute] = {key: ir.StringAttr.get(marks[key]) for key in marks}
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(attributes)


def _inputs(steps: list[ir.Operation]) -> dict[ir.Value, list[_Use]]:
    """The values that the steps read and do not make, with the places that read them."""
    made: set[ir.Value] = set()
    inputs: dict[ir.Value, list[_Use]] = {}

    def visit(operation: ir.Operation) -> None:
        for position, value in enumerate(operation.operands):
            if value not in made:
                inputs.setdefault(value, []).append(_Use(operation, position))
        for block in _blocks(operation):
            made.update(block.arguments)
        for child in _children(operation):
            visit(child)
        made.update(operation.results)

    for step in steps:
        visit(step)
    return inputs


def _outputs(steps: list[ir.Operation]) -> dict[ir.Value, list[_Use]]:
    """The values that the steps make for others, with the places that read them."""
    within = set(steps)

    def is_outside(operation: ir.Operation | None) -> bool:
        while operation is not None and operation not in within:
            operation = operation.parent
        return operation is None

    outputs: dict[ir.Value, list[_Use]] = {}
    for step in steps:
        for result in step.results:
            uses = (_Use(use.owner.operation, use.operand_number) for use in result.uses)
            if outer := [use for use in uses if is_outside(use.operation)]:
                outputs[result] = outer
    return outputs


def _reached_from(steps: list[ir.Operation], module: ir.Module) -> list[ir.Operation]:
    """The steps, and every operation that they hold or call, once each."""
    functions = ir.SymbolTable(module.operation)
    reached = []

    @functools.cache
    def visit_function(name: str) -> None:
        visit(functions[name].operation)

    def visit(operation: ir.Operation) -> None:
        reached.append(operation)
        if operation.name == "func.call":
            visit_function(_callee(operation))
        for child in _children(operation):
            visit(child)

    for step in steps:
        visit(step)
    return reached


def _outermost(parent: ir.Operation, name: str) -> Iterator[ir.Operation]:
    """The operations of this name that are not within another."""
    for child in _children(parent):
        if child.name == name:
            yield child
        else:
            yield from _outermost(child, name)


def _blocks(parent: ir.Operation) -> Iterator[ir.Block]:
    for region in parent.regions:
        yield from region.blocks


def _children(parent: ir.Operation) -> Iterator[ir.Operation]:
    for block in _blocks(parent):
        yield from (each.operation for each in block.operations)


def _callee(call: ir.Operation) -> str:
    return ir.FlatSymbolRefAttr(call.attributes["callee"]).value
