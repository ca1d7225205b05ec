"""Products of matrices in StableHLO: which are large, and a form in which small ones can be fused.

From JAX 0.12, XLA refuses to fuse a loop, in silence, if it hands any product in it to Eigen. It
writes a product's code itself only for `[m, k] @ [k, n]`, in that order of axes and within the
sizes below.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

LARGEST_PRODUCT = 2**16
"""In multiplications. Within a kernel, a larger product of matrices loses its tuned library."""
SHORTER_SIDE = 32
LONGER_SIDE = 128
LONGEST_SUM = 128
"""The limits of `CanEmitTiledLlvmIrGemm` in XLA: on the lesser of m and n, the greater, and k."""
LONG_VECTOR = 32
"""In any other form, XLA takes a product with a vector one term at a time."""


class _Factor(NamedTuple):
    """One operand of a product, with its axes sorted by their part in it."""

    value: ir.Value
    stacked: list[int]
    kept: list[int]
    summed: list[int]

    @classmethod
    def of(cls, value: ir.Value, stacked: list[int], summed: list[int]) -> "_Factor":
        kept = [axis for axis in range(len(_shape(value))) if axis not in stacked + summed]
        return cls(value, stacked, kept, summed)

    def size(self, axes: list[int]) -> int:
        return math.prod(_shape(self.value)[axis] for axis in axes)

    def as_stack(self, rows: list[int], columns: list[int]) -> ir.Value:
        """`[stack, rows, columns]`."""
        ordered = stablehlo.transpose(self.value, self.stacked + rows + columns)
        return _reshape(ordered, [self.size(axes) for axes in (self.stacked, rows, columns)])


class _Tiling(NamedTuple):
    """An axis, padded and cut into equal tiles."""

    n_tiles: int
    size: int

    @classmethod
    def of(cls, length: int, longest: int) -> "_Tiling":
        count = math.ceil(length / longest)
        return cls(count, math.ceil(length / count))

    @property
    def padded(self) -> int:
        return self.n_tiles * self.size


def is_large_product(product: ir.Operation) -> bool:
    left, right = _factors(product)
    m, k, n = _sizes(left, right)
    # A product with a vector does no more work than reading the matrix.
    largest_matrix = max(m * k, k * n, m * n)
    return m * k * n > max(LARGEST_PRODUCT, 2 * largest_matrix)


def keep_from_eigen(product: ir.Operation) -> None:
    """Replace a product by the same one in a form for which XLA writes vectorised code itself."""
    left, right = _factors(product)
    m, k, n = _sizes(left, right)
    stack = left.size(left.stacked)
    kinds = {str(_element(each)) for each in (left.value, right.value, product.result)}
    is_of_matrices = min(m, k, n) > 1 and stack > 0
    is_with_a_vector = stack == 1 and k > 1 and m * n > 1 and max(m, k, n) >= LONG_VECTOR
    if not (is_of_matrices or is_with_a_vector) or kinds not in ({"f32"}, {"f64"}):
        return
    with product.location, ir.InsertionPoint(product):
        lefts = left.as_stack(left.kept, left.summed)
        rights = right.as_stack(right.summed, right.kept)
        if is_of_matrices:
            result = _tiled_product(lefts, rights)
        else:
            result = _plain_product(_reshape(lefts, [m, k]), _reshape(rights, [k, n]))
        result = _reshape(result, _shape(product.result))
    product.result.replace_all_uses_with(result)
    product.erase()


def _factors(product: ir.Operation) -> tuple[_Factor, _Factor]:
    axes = stablehlo.DotDimensionNumbers(product.attributes["dot_dimension_numbers"])
    left = product.operands[0]
    right = product.operands[1]
    return (
        _Factor.of(left, axes.lhs_batching_dimensions, axes.lhs_contracting_dimensions),
        _Factor.of(right, axes.rhs_batching_dimensions, axes.rhs_contracting_dimensions),
    )


def _sizes(left: _Factor, right: _Factor) -> tuple[int, int, int]:
    """The m, k and n of `[m, k] @ [k, n]`."""
    return left.size(left.kept), left.size(left.summed), right.size(right.kept)


def _tiled_product(lefts: ir.Value, rights: ir.Value) -> ir.Value:
    """`[stack, m, k] @ [stack, k, n]`, as a stack of products of tiles and their sum."""
    stack, m, k = _shape(lefts)
    n = _shape(rights)[2]
    rows = _Tiling.of(m, SHORTER_SIDE if m <= n else LONGER_SIDE)
    terms = _Tiling.of(k, LONGEST_SUM)
    columns = _Tiling.of(n, LONGER_SIDE if m <= n else SHORTER_SIDE)

    # There is one product for each place in this grid.
    grid = [stack, rows.n_tiles, terms.n_tiles, columns.n_tiles]
    left_tiles = _tiles(lefts, rows, terms, grid, grid_axes=(1, 2))
    right_tiles = _tiles(rights, terms, columns, grid, grid_axes=(2, 3))
    products = _reshape(_plain_product(left_tiles, right_tiles), [*grid, rows.size, columns.size])

    tiles = _sum(products, axis=2)
    side_by_side = stablehlo.transpose(tiles, [0, 1, 3, 2, 4])
    padded = _reshape(side_by_side, [stack, rows.padded, columns.padded])
    return stablehlo.slice(padded, [0, 0, 0], [stack, m, n], [1, 1, 1])


def _tiles(
    matrices: ir.Value, rows: _Tiling, columns: _Tiling, grid: list[int], grid_axes: tuple[int, int]
) -> ir.Value:
    """The tile for each place in the grid, as a stack; or a matrix, if there is one place."""
    stack, height, width = _shape(matrices)
    padding = [0, rows.padded - height, columns.padded - width]
    padded = stablehlo.pad(matrices, _zero(matrices), [0, 0, 0], padding, [0, 0, 0])
    cut = _reshape(padded, [stack, rows.n_tiles, rows.size, columns.n_tiles, columns.size])
    ordered = stablehlo.transpose(cut, [0, 1, 3, 2, 4])
    tile = [rows.size, columns.size]
    spread = stablehlo.broadcast_in_dim(_like(cut, grid + tile), ordered, [0, *grid_axes, 4, 5])
    places = math.prod(grid)
    return _reshape(spread, [places, *tile] if places > 1 else tile)


def _plain_product(left: ir.Value, right: ir.Value) -> ir.Value:
    """Behind barriers, or XLA would fold the transposes on either side back into it."""
    *stack, m, _ = _shape(left)
    n = _shape(right)[-1]
    stacked = list(range(len(stack)))
    axes = stablehlo.DotDimensionNumbers.get(
        lhs_batching_dimensions=stacked,
        rhs_batching_dimensions=stacked,
        lhs_contracting_dimensions=[len(stack) + 1],
        rhs_contracting_dimensions=[len(stack)],
    )
    kind = _like(left, [*stack, m, n])
    # JAX 0.12 supplies an argument that the stubs ask of the caller.
    multiply = cast(Callable[..., ir.Value], stablehlo.dot_general)
    return _barrier(multiply(kind, _barrier(left), _barrier(right), axes))


def _sum(value: ir.Value, axis: int) -> ir.Value:
    shape = _shape(value)
    del shape[axis]
    total = stablehlo.ReduceOp([_like(value, shape)], [value], [_zero(value)], [axis])
    scalar = _like(value, [])
    adding = total.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(adding):
        stablehlo.return_([stablehlo.add(adding.arguments[0], adding.arguments[1])])
    return total.results[0]


def _barrier(value: ir.Value) -> ir.Value:
    return stablehlo.OptimizationBarrierOp([value]).results[0]


def _zero(like: ir.Value) -> ir.Value:
    return stablehlo.constant(ir.Attribute.parse(f"dense<0.0> : tensor<{_element(like)}>"))


def _reshape(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    return stablehlo.reshape(_like(value, shape), value)


def _like(value: ir.Value, shape: Sequence[int]) -> ir.Type:
    return ir.RankedTensorType.get(list(shape), _element(value))


def _shape(value: ir.Value) -> list[int]:
    return list(ir.RankedTensorType(value.type).shape)


def _element(value: ir.Value) -> ir.Type:
    return ir.RankedTensorType(value.type).element_type
