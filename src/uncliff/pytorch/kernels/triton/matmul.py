"""Plans mm, addmm, bmm and baddbmm. Only the layouts are compiled in, and none of the sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from uncliff.operators.problem import FLOAT_DTYPES, MATRIX_PRODUCTS, Operand, Problem, item_bytes
from uncliff.operators.sizes import Sizes
from uncliff.pytorch.kernels.triton.arithmetic import (
    Arithmetic,
    product_for,
    products_use_tf32,
    tile_family,
    usual_arithmetic,
)
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.launch import (
    Launch,
    TooLargeError,
    hidden,
    hidden64,
    load_unit,
    on_device_of,
)
from uncliff.pytorch.kernels.triton.layer import MOST_INDICES, blocks
from uncliff.pytorch.kernels.triton.tiles import GEMM_TILES, GemmTile
from uncliff.pytorch.tensors import Kernel

MATMUL_OPERATORS = (*MATRIX_PRODUCTS, "baddbmm")
_SPLIT = "-split"
_ROW, _THIN, _SQUARE = "matmul-row", "matmul-16x64", "matmul-64x64"
_WIDE = ("matmul-256x128", "matmul-128x128", "matmul-128x64", _SQUARE)
MATMUL_NAMES = (*_WIDE, _THIN, _ROW, *(each + _SPLIT for each in (_SQUARE, _THIN, _ROW)))

_MOST_SINGLE_ROWS, _MOST_THIN_ROWS = 2, 32
_FEWEST_STEPS = 4  # Of a span.
_MOST_SPLITS = 64
_JOINED_COLUMNS = 256


class _Layout(NamedTuple):
    adjacent: int  # The axis whose elements are neighbours, or -1.
    unit: int  # The elements of one load.


class _Constants(NamedTuple):
    rows: int
    columns: int
    depth: int
    arithmetic: Arithmetic
    left: _Layout
    right: _Layout
    addend: _Layout
    target: _Layout
    adds_one_row: bool


class _Matrix(NamedTuple):
    """A batch of matrices. An axis of one element has a stride of zero."""

    shape: Sizes
    strides: Sizes

    @staticmethod
    def of(operand: Operand, shape: Sizes) -> _Matrix:
        strides = (stride * (size > 1) for size, stride in zip(operand.shape, operand.strides, strict=True))
        return _Matrix(shape, (0,) * (3 - len(operand.shape)) + tuple(strides))

    @staticmethod
    def dense(shape: Sizes) -> _Matrix:
        return _Matrix(shape, (shape[1] * shape[2], shape[2], 1))

    @property
    def transposed(self) -> _Matrix:
        return _Matrix(*((each[0], each[2], each[1]) for each in self))

    @property
    def reach(self) -> int:
        return sum((self.shape[axis] - 1) * self.strides[axis] for axis in (1, 2))

    def layout(self, dtype: str) -> _Layout:
        """Gives the layout. Loads are full or single, so that a length that varies makes only two kernels."""
        if 1 not in self.strides[1:]:
            return _Layout(-1, 1)
        axis, unit = 2 if self.strides[2] == 1 else 1, load_unit(dtype)
        whole = math.gcd(unit, self.shape[axis], self.strides[0], self.strides[3 - axis]) == unit
        return _Layout(axis - 1, unit if whole else 1)


class _Product(NamedTuple):
    dtype: str
    shape: Sizes  # Of the result, as stock gives it.
    left: _Matrix
    right: _Matrix
    addend: _Matrix | None
    factors: tuple[float, float]
    swapped: bool  # A single column is worked out as the transposed product's single row.

    @staticmethod
    def of(problem: Problem) -> _Product | None:
        if problem.operator not in MATMUL_OPERATORS or problem.dtype not in FLOAT_DTYPES:
            return None
        *terms, left, right = operands = [each for each in problem.operands if each]
        if any(each.dtype != problem.dtype or not each.elements for each in operands):
            return None
        if not len(left.shape) == len(right.shape) == 2 + problem.operator.startswith("b"):
            return None
        *batch, rows, depth = left.shape
        shape = (*batch, rows, right.shape[-1])
        alpha, beta = (problem.options.get(name, 1) for name in ("alpha", "beta"))
        # With alpha zero, stock leaves a NaN of the product out.
        if right.shape[:-1] != (*batch, depth) or not (_is_factor(alpha) and _is_factor(beta) and alpha):
            return None
        if terms and not _broadcasts(terms[0].shape, shape):
            return None
        matrices = [_Matrix.of(each, (1, *each.shape)[-3:]) for each in (left, right)]
        if terms and beta:
            matrices.append(_Matrix.of(terms[0], (1, *shape)[-3:]))
        if max(rows * shape[-1], depth, *(each.reach for each in matrices)) > MOST_INDICES:
            return None
        if swapped := shape[-1] == 1:
            matrices = [each.transposed for each in (matrices[1], matrices[0], *matrices[2:])]
        addend = matrices[2] if len(matrices) > 2 else None
        factors = (float(alpha), float(beta))
        return _Product(problem.dtype, shape, matrices[0], matrices[1], addend, factors, swapped)

    @property
    def target(self) -> _Matrix:
        return _Matrix.dense((*self.left.shape[:2], self.right.shape[2]))

    def tile(self, name: str, chip: Chip, arithmetic: Arithmetic) -> _Tile:
        layouts = [each.layout(self.dtype) for each in (self.left, self.right)]
        unit, name = layouts[1].unit, name.removesuffix(_SPLIT)
        if name == _ROW:  # Each thread loads a few vectors of the right factor in a step.
            long, short = (64 * unit, 8) if layouts[1].adjacent == 0 else (16 * unit, 32)
            if unit == 1:
                long, short = 128, 8
            depth, columns = (long, short) if layouts[1].adjacent == 0 else (short, long)
            return _Tile(1, columns, depth, 128 // chip.wave, 1)
        family = tile_family(chip, self.dtype, arithmetic)
        tiles = GEMM_TILES[family]
        # The last stands in for a missing one, as when TF32 is switched off under a plan.
        tile = next((each for each in tiles if f"matmul-{each.name}" == name), tiles[-1])
        if name == _THIN:
            tile = GemmTile(16, 64, tile.depth_bytes, warps=4, stages=1 if family == "plain" else tile.stages)
        rows, warps, stages = tile.rows, tile.warps, tile.stages
        depth = tile.depth_bytes // (4 if arithmetic == "widened" else item_bytes(self.dtype))
        # An element that moves by itself takes registers for its own address.
        if any(each.unit == 1 for each in layouts):
            depth, stages = min(depth, 32), min(stages, 2)
        if any(each.unit == 1 for each in (*layouts, self.target.layout(self.dtype))) or arithmetic == "tf32":
            rows, warps = min(rows, 128), 8 if tile.columns == 128 else warps
        return _Tile(rows, tile.columns, depth, warps, stages)

    def tile_count(self, tile: _Tile) -> int:
        batch, rows, columns = self.target.shape
        return batch * blocks(rows, tile.rows) * blocks(columns, tile.columns)

    def splits(self, tile: _Tile, chip: Chip) -> int:
        """Gives the spans of the depth that would fill the chip."""
        most = self.left.shape[2] // (tile.depth * _FEWEST_STEPS)
        return max(1, min(4 * chip.processors // self.tile_count(tile), most, _MOST_SPLITS))


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def _is_factor(number: object) -> TypeGuard[float]:
    return isinstance(number, int | float) and (number == 0 or 2.0**-100 < abs(number) < 2.0**100)


def _broadcasts(shape: Sizes, whole: Sizes) -> bool:
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(size in (1, full) for size, full in pairs)


def matmul_kernel(problem: Problem, name: str, chip: Chip) -> Kernel | None:
    if (product := _Product.of(problem)) is None:
        return None
    if name in _WIDE and all(f"matmul-{each.name}" != name for each in GEMM_TILES[chip.family]):
        return None
    try:
        run = _plan(product, name, chip)
    except TooLargeError:
        return None

    def kernel(*operands: Tensor) -> Tensor:
        left, right = operands[:-3:-1] if product.swapped else operands[-2:]
        with on_device_of(left):
            target = left.new_empty(product.shape)
            run(left, right, operands[0] if product.addend else None, target)
        return target

    return kernel


def _plan(product: _Product, name: str, chip: Chip) -> Callable[..., None]:
    dtype, (batch, rows, columns) = product.dtype, product.target.shape
    usual = product.tile(name, chip, usual_arithmetic(chip, dtype, products_use_tf32))
    if not name.endswith(_SPLIT):
        return _multiplication(product, name, chip, product.target, 1)
    splits = product.splits(usual, chip)
    partials = _Matrix.dense((batch * splits, rows, columns))
    multiply = _multiplication(
        product._replace(addend=None, factors=(1.0, 0.0)), name, chip, partials, splits
    )
    grid, joined = (batch, rows, blocks(columns, _JOINED_COLUMNS)), _Tile(1, _JOINED_COLUMNS, 1, 1, 1)
    numbers = (hidden((rows, columns, splits)), hidden(grid), *product.factors)
    matrices = (partials, product.addend, product.target)
    constants = _constants(product, joined, "native", (partials, None, *matrices[1:]))
    join = Launch(
        "matmul.uncliff_matmul_join", chip, math.prod(grid), (*numbers, *_sides(matrices)), constants, 1
    )

    def run(left: Tensor, right: Tensor, addend: Tensor | None, target: Tensor) -> None:
        sums = left.new_empty(partials.shape, dtype=torch.float32)
        multiply(left, right, None, sums)
        join(sums, addend, target)

    return run


def _multiplication(
    product: _Product, name: str, chip: Chip, target: _Matrix, splits: int
) -> Callable[..., None]:
    (batch, rows, depth), columns = product.left.shape, target.shape[2]
    matrices = (product.left, product.right, product.addend, target)

    def launch_with(arithmetic: Arithmetic) -> Launch:
        tile = product.tile(name, chip, arithmetic)
        grid = (batch, splits, blocks(rows, tile.rows), blocks(columns, tile.columns))
        extents = hidden((rows, columns, depth, blocks(depth, tile.depth * splits)))
        numbers = (extents, hidden(grid), *product.factors, *_sides(matrices))
        constants = _constants(product, tile, arithmetic, matrices)
        return Launch(
            "matmul.uncliff_matmul", chip, math.prod(grid), numbers, constants, tile.warps, tile.stages
        )

    if name.startswith(_ROW):
        launch = launch_with("native")
        return lambda *tensors: launch(*tensors, None, None)
    return product_for(chip, product.dtype, launch_with, products_use_tf32)


def _sides(matrices: tuple[_Matrix | None, ...]) -> list[Sizes]:
    return [hidden64(each.strides if each else (0, 0, 0)) for each in matrices]


def _constants(
    product: _Product, tile: _Tile, arithmetic: Arithmetic, matrices: tuple[_Matrix | None, ...]
) -> _Constants:
    left, right, addend, target = (
        each.layout(product.dtype) if each else _Layout(-1, 1) for each in matrices
    )
    one_row = product.addend is not None and product.addend.strides[1] == 0
    return _Constants(*tile[:3], arithmetic, left, right, addend, target, one_row)


@functools.lru_cache(maxsize=16)
def matmul_shortlist(problem: Problem, chip: Chip) -> list[str]:
    """Names the kernels worth racing: at most three, since each costs a compilation."""
    if (product := _Product.of(problem)) is None:
        return []
    arithmetic, rows = usual_arithmetic(chip, product.dtype, products_use_tf32), product.left.shape[1]

    def cost(name: str) -> int:
        """Estimates the busiest processor's work for one step: its products, and loads at 32 products each."""
        tile = product.tile(name, chip, arithmetic)
        work = tile.rows * tile.columns + 32 * (tile.rows + tile.columns)
        return blocks(product.tile_count(tile), chip.processors) * work

    if rows <= _MOST_THIN_ROWS:
        names = [_ROW, _THIN] if rows <= _MOST_SINGLE_ROWS else [_THIN]
        splittable = names[0]
    else:
        offered = (f"matmul-{each.name}" for each in GEMM_TILES[tile_family(chip, product.dtype, arithmetic)])
        distinct = {product.tile(name, chip, arithmetic)[:2]: name for name in offered}
        names, splittable = sorted(distinct.values(), key=cost), _SQUARE
    tile = product.tile(splittable, chip, arithmetic)
    idle = product.tile_count(tile) < 2 * chip.processors and product.splits(tile, chip) > 1
    return [*[splittable + _SPLIT] * idle, *names][:3]
