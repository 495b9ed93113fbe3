"""Statistics along rows, as in layer norm: one kernel, which reads each array once."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm._backends.mosaic import steps, tiles
from jaxnorm._backends.mosaic.elementwise import xp
from jaxnorm._backends.mosaic.plan import Plan
from jaxnorm._backends.mosaic.tiles import ACROSS, DOWN, Tile
from jaxnorm._maths import formulas, moments
from jaxnorm._maths.namespace import Operand
from jaxnorm._maths.problem import (
    Arrays,
    Origin,
    Pass,
    Problem,
    ShiftedMoments,
    Sums,
)


def run(request: Pass, plan: Plan, inputs: Arrays, results: Arrays) -> Arrays:
    body = _forward if request.direction == "forward" else _backward
    gradients = jax.tree.leaves((results.dscale, results.dbias))
    shape = plan.columns.tiles, plan.rows.tile, plan.columns.tile
    scratch = [] if plan.resident else [plgpu.SMEM(shape, jnp.float32) for _ in gradients]
    body = functools.partial(body, request.problem)
    return tiles.launch(f"rows_{request.direction}", plan, body, inputs, results, scratch)


def _pieces(tile: Tile) -> list[Tile]:
    """The tiles that make up whole rows."""
    return [tile.at(ACROSS, index) for index in range(tile.plan.columns.tiles)]


def _row_sums(terms: Iterable[jax.Array]) -> jax.Array:
    """Each thread adds up its own pieces first, so that threads exchange values only once."""
    return functools.reduce(operator.add, terms).sum(ACROSS)


def _forward(problem: Problem, block: Tile, inputs: Arrays, results: Arrays) -> None:
    def load(piece: Tile) -> Arrays:
        x, pre_residual, mask = piece.load((inputs.x, inputs.pre_residual, inputs.mask))
        if pre_residual is not None:
            x = (x + pre_residual).astype(results.x_plus_residual.dtype).astype(x.dtype)
        return Arrays(x=x, mask=mask)

    def step(tile: Tile, _: None) -> None:
        row = [(piece, load(piece)) for piece in _pieces(tile)]
        if inputs.statistics is None:
            epsilon = inputs.epsilon[0, 0, 0]
            shifted = _measure(problem, row, epsilon)
            statistics = moments.statistics(xp, problem, shifted, epsilon)
            tile.store_per_row((results.moments, results.statistics), (shifted, statistics))
            statistics = tile.spread(statistics, ACROSS)
        else:
            statistics = tile.load(inputs.statistics)
        for piece, arrays in row:
            piece.store(results.x_plus_residual, arrays.x)
            if results.y is not None:
                scale, bias, residual = piece.load((inputs.scale, inputs.bias, inputs.residual))
                arrays = arrays._replace(
                    scale=scale, bias=bias, residual=residual, statistics=statistics
                )
                piece.store(results.y, formulas.output(xp, problem, arrays))

    block.loop(DOWN, step)


def _measure(problem: Problem, row: list[tuple[Tile, Arrays]], epsilon: Operand) -> ShiftedMoments:
    """Two rounds over the registers: for the mean, then for the moments about it.

    Only sums are used, as Mosaic's minimum and maximum need an instruction that a T4 lacks.
    """
    tile, masked = row[0][0], row[0][1].mask is not None

    pieces = []
    for piece, arrays in row:
        conditions = jax.tree.leaves((arrays.mask, piece.fresh(ACROSS)))
        pieces.append(
            (arrays.x, functools.reduce(operator.and_, conditions) if conditions else None)
        )

    def total(term: Callable[[jax.Array], Operand]) -> jax.Array:
        return _row_sums(formulas.keep(xp, counted, term(x)) for x, counted in pieces)

    def per_row(value: float) -> jax.Array:
        full = jnp.full(tile.shape[DOWN], value, jnp.float32)
        return plgpu.layout_cast(full, tile.layout.reduce(ACROSS))

    count = total(lambda _: tile.full(1)) if masked else per_row(tile.plan.columns.size)
    share = tile.spread(1 / count, ACROSS)

    def mean(term: Callable[[jax.Array], Operand], pivot: Operand) -> jax.Array:
        """Of a function of x - pivot. Dividing each term first keeps the sum in range."""
        origin = tile.spread(pivot, ACROSS)
        found = total(lambda x: term(x if pivot is None else x - origin) * share)
        return moments.finite_or_zero(xp, found)

    pivot = mean(lambda x: x, None) if problem.centered else None
    prescale = per_row(moments.usual_prescale(problem))
    if problem.full_range:
        pivot = None if pivot is None else pivot + mean(lambda x: x, pivot)
        prescale = moments.choose_prescale(xp, problem, mean(abs, pivot), epsilon)
    about = tile.spread(Origin(pivot, 1 / prescale), ACROSS)
    sums = _add_up(
        moments.powers(xp, Arrays(x, mask=counted, origin=about)) for x, counted in pieces
    )
    if problem.centered:
        pivot, sums = moments.recentre(xp, problem, pivot, prescale, count, sums)
    return moments.from_sums(xp, pivot, prescale, count, sums)


def _add_up(terms: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *parts: _row_sums(parts), *terms)


def _backward(problem: Problem, block: Tile, inputs: Arrays, results: Arrays, *shared: Any) -> None:
    buffers = results.dscale, results.dbias
    per_element = inputs._replace(
        statistics=None, sums=None, dx_coefficients=None, d_x_plus_residual=None
    )

    def gradients(tile: Tile) -> Iterator[tuple[Operand, Operand]]:
        """Writes dx, and yields each piece's terms of dscale and dbias."""
        statistics, sums, coefficients = tile.load(
            (inputs.statistics, inputs.sums, inputs.dx_coefficients)
        )

        def sweep() -> Iterator[tuple[Tile, Arrays, formulas.Pulled]]:
            for piece in _pieces(tile):
                arrays = piece.load(per_element)._replace(statistics=statistics)
                yield piece, arrays, formulas.pull_back(xp, problem, arrays)

        # A row that does not fit in registers is read again, while it is in the cache.
        held = list(sweep()) if tile.plan.resident else None
        if results.sums is not None:
            found = _sums(problem, held or sweep())
            tile.store_per_row(results.sums, found)
            sums = tile.spread(found, ACROSS)
        coefficients = formulas.dx_coefficients(
            statistics, None if problem.fixed else sums, coefficients
        )
        for piece, arrays, pulled in held or sweep():
            arrays = arrays._replace(d_x_plus_residual=piece.load(inputs.d_x_plus_residual))
            steps.emit_gradients(piece, results, arrays, pulled, coefficients)
            terms = Arrays() if pulled.dz is None else formulas.summands(problem, pulled)
            yield terms.dscale, terms.dbias

    summed = _in_shared_memory if shared else _in_registers
    totals = summed(block, gradients, steps.zeros(block, buffers), *shared)
    for piece, total in zip(_pieces(block), totals, strict=True):
        piece.store_column_sums(buffers, total)


def _sums(problem: Problem, row: Iterable[tuple[Tile, Arrays, formulas.Pulled]]) -> Sums:
    def terms(piece: Tile, arrays: Arrays, pulled: formulas.Pulled) -> Sums:
        sums = formulas.scaled(formulas.summands(problem, pulled).sums, arrays.scale)
        return Sums(*(formulas.keep(xp, piece.fresh(ACROSS), part) for part in sums))

    return _add_up(terms(*each) for each in row)


def _in_registers(block: Tile, terms: Callable[[Tile], Iterable[Any]], zeros: Any) -> Iterable[Any]:
    """Each piece's terms, summed over the block's tiles."""

    def step(tile: Tile, totals: list[Any]) -> list[Any]:
        return [steps.add_rows(tile, *pair) for pair in zip(totals, terms(tile), strict=True)]

    return block.loop(DOWN, step, [zeros] * block.plan.columns.tiles)


def _in_shared_memory(
    block: Tile, terms: Callable[[Tile], Iterable[Any]], zeros: Any, *shared: Any
) -> Iterable[Any]:
    """`_in_registers` for wide rows. Each element of `shared` belongs to one thread."""
    buffers = jax.tree.unflatten(jax.tree.structure(zeros), shared)
    pieces = range(block.plan.columns.tiles)

    def read(piece: int) -> Any:
        return jax.tree.map(lambda buffer: tiles.read(buffer.at[piece], block.layout), buffers)

    def write(piece: int, totals: Any) -> None:
        jax.tree.map(lambda buffer, total: tiles.write(buffer.at[piece], total), buffers, totals)

    def step(tile: Tile, _: None) -> None:
        for piece, term in enumerate(terms(tile)):
            write(piece, steps.add_rows(tile, read(piece), term))

    for piece in pieces:
        write(piece, zeros)
    block.loop(DOWN, step)
    return map(read, pieces)
