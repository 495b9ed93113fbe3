"""Statistics along rows, as in layer norm: one kernel a pass, which reads each array once."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm._backends.mosaic import steps, tiles
from jaxnorm._backends.mosaic.elementwise import xp
from jaxnorm._backends.mosaic.plan import Plan
from jaxnorm._backends.mosaic.tiles import ACROSS, DOWN, Tile
from jaxnorm._maths import formulas, moments
from jaxnorm._maths.problem import Arrays, Origin, Pass, Problem, ShiftedMoments, Sums


def run(request: Pass, plan: Plan, inputs: Arrays, results: Arrays) -> Arrays:
    body = _forward if request.direction == "forward" else _backward
    gradients = jax.tree.leaves((results.dscale, results.dbias))
    shape = plan.columns.tiles, plan.rows.tile, plan.columns.tile
    scratch = [] if plan.fits_in_registers else [plgpu.SMEM(shape, jnp.float32) for _ in gradients]
    body = functools.partial(body, request.problem)
    return tiles.launch(f"rows_{request.direction}", plan, body, inputs, results, scratch)


def _row_tiles(tile: Tile) -> list[Tile]:
    """The tiles that lie side by side across the whole width."""
    return [tile.at(ACROSS, index) for index in range(tile.plan.columns.tiles)]


def _row_sums(terms: Iterable[jax.Array]) -> jax.Array:
    """Adds the tiles element-wise first, so that only one reduction crosses threads."""
    return functools.reduce(operator.add, terms).sum(ACROSS)


def _forward(problem: Problem, block: Tile, inputs: Arrays, results: Arrays) -> None:
    def load(part: Tile) -> Arrays:
        x, pre_residual, mask = part.load((inputs.x, inputs.pre_residual, inputs.mask))
        if pre_residual is not None:
            x = (x + pre_residual).astype(results.x_plus_residual.dtype).astype(x.dtype)
        return Arrays(x=x, mask=mask)

    def step(tile: Tile, _: None) -> None:
        row = [(part, load(part)) for part in _row_tiles(tile)]
        if inputs.statistics is None:
            epsilon = inputs.epsilon[0, 0, 0]
            shifted = _moments(problem, row, epsilon)
            statistics = moments.statistics(xp, problem, shifted, epsilon)
            tile.store_per_row((results.moments, results.statistics), (shifted, statistics))
            statistics = tile.broadcast(statistics, ACROSS)
        else:
            statistics = tile.load(inputs.statistics)
        for part, arrays in row:
            part.store(results.x_plus_residual, arrays.x)
            if results.y is not None:
                scale, bias, residual = part.load((inputs.scale, inputs.bias, inputs.residual))
                arrays = arrays._replace(
                    scale=scale, bias=bias, residual=residual, statistics=statistics
                )
                part.store(results.y, formulas.output(xp, problem, arrays))

    block.loop(DOWN, step, None)


def _moments(
    problem: Problem, row: list[tuple[Tile, Arrays]], epsilon: jax.Array
) -> ShiftedMoments:
    """The two-pass algorithm, on rows held in registers: the mean, then the moments about it.

    Only sums are used, as Mosaic's minimum and maximum need an instruction that a T4 lacks.
    """
    tile, masked = row[0][0], row[0][1].mask is not None

    members = []
    for part, arrays in row:
        conditions = jax.tree.leaves((arrays.mask, part.unseen(ACROSS)))
        members.append(
            (arrays.x, functools.reduce(operator.and_, conditions) if conditions else None)
        )

    def total(term: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return _row_sums(formulas.keep(xp, counted, term(x)) for x, counted in members)

    def per_row(value: float) -> jax.Array:
        full = jnp.full(tile.shape[DOWN], value, jnp.float32)
        return plgpu.layout_cast(full, tile.layout.reduce(ACROSS))

    count = total(lambda _: tile.full(1)) if masked else per_row(tile.plan.columns.size)
    inverse_count = tile.broadcast(1 / count, ACROSS)

    def mean(centre: jax.Array | float) -> jax.Array:
        """The mean of x - centre. Dividing before summing avoids overflow."""
        return moments.finite_or_zero(xp, total(lambda x: (x - centre) * inverse_count))

    pivot = mean(0.0) if problem.centered else None
    prescale = per_row(moments.usual_prescale(problem))
    if problem.full_range:
        pivot = None if pivot is None else pivot + mean(tile.broadcast(pivot, ACROSS))
        centre = 0.0 if pivot is None else tile.broadcast(pivot, ACROSS)
        # A sum stands in for the maximum. A mean could underflow where the row is sparse.
        prescale = moments.choose_prescale(xp, problem, total(lambda x: abs(x - centre)), epsilon)
    origin = tile.broadcast(Origin(pivot, 1 / prescale), ACROSS)
    sums = _tree_row_sums(
        moments.powers(xp, Arrays(x, mask=counted, origin=origin)) for x, counted in members
    )
    if problem.centered:
        pivot, sums = moments.recentre(xp, problem, pivot, prescale, count, sums)
    return moments.from_sums(xp, pivot, prescale, count, sums)


def _tree_row_sums[Tree](terms: Iterable[Tree]) -> Tree:
    return jax.tree.map(lambda *parts: _row_sums(parts), *terms)


def _backward(
    problem: Problem, block: Tile, inputs: Arrays, results: Arrays, *shared: jax.Ref
) -> None:
    buffers = results.dscale, results.dbias
    per_element = inputs._replace(
        statistics=None, sums=None, dx_coefficients=None, d_x_plus_residual=None
    )

    def gradients(tile: Tile) -> Iterator[tuple[jax.Array | None, jax.Array | None]]:
        """Writes dx, and yields the terms of dscale and dbias for each tile across the row."""
        statistics, sums, coefficients = tile.load(
            (inputs.statistics, inputs.sums, inputs.dx_coefficients)
        )
        assert statistics is not None

        def sweep() -> Iterator[tuple[Tile, Arrays, formulas.Pulled]]:
            for part in _row_tiles(tile):
                arrays = part.load(per_element)._replace(statistics=statistics)
                yield part, arrays, formulas.pull_back(xp, problem, arrays)

        # A row that does not fit in registers is read again, while it is in the cache.
        cached = list(sweep()) if tile.plan.fits_in_registers else None
        if results.sums is not None:
            found = _sums(problem, cached or sweep())
            tile.store_per_row(results.sums, found)
            sums = tile.broadcast(found, ACROSS)
        coefficients = formulas.dx_coefficients(
            statistics, None if problem.fixed else sums, coefficients
        )
        for part, arrays, pulled in cached or sweep():
            arrays = arrays._replace(d_x_plus_residual=part.load(inputs.d_x_plus_residual))
            steps.store_gradients(part, results, arrays, pulled, coefficients)
            terms = Arrays() if pulled.dz is None else formulas.summands(problem, pulled)
            yield terms.dscale, terms.dbias

    sum_down = _sum_in_shared_memory if shared else _sum_in_registers
    totals = sum_down(block, gradients, steps.zeros(block, buffers), *shared)
    for part, total in zip(_row_tiles(block), totals, strict=True):
        part.store_column_sums(buffers, total)


def _sums(problem: Problem, row: Iterable[tuple[Tile, Arrays, formulas.Pulled]]) -> Sums:
    def terms(part: Tile, arrays: Arrays, pulled: formulas.Pulled) -> Sums:
        sums = formulas.scaled(formulas.summands(problem, pulled).sums, arrays.scale)
        return Sums(*(formulas.keep(xp, part.unseen(ACROSS), term) for term in sums))

    return _tree_row_sums(terms(*each) for each in row)


def _sum_in_registers[Tree](
    block: Tile, terms: Callable[[Tile], Iterable[Tree]], zeros: Tree
) -> Iterable[Tree]:
    """Sums the terms down the block's rows, with one total for each tile across the width."""

    def step(tile: Tile, totals: list[Tree]) -> list[Tree]:
        return [steps.accumulate(tile, *pair) for pair in zip(totals, terms(tile), strict=True)]

    return block.loop(DOWN, step, [zeros] * block.plan.columns.tiles)


def _sum_in_shared_memory[Tree](
    block: Tile, terms: Callable[[Tile], Iterable[Tree]], zeros: Tree, *shared: jax.Ref
) -> Iterable[Tree]:
    """The same for wide rows. Only one thread touches each element of `shared`, so none race."""
    buffers = jax.tree.unflatten(jax.tree.structure(zeros), shared)
    indices = range(block.plan.columns.tiles)

    def read(part: int) -> Tree:
        return jax.tree.map(lambda buffer: tiles.read(buffer.at[part], block.layout), buffers)

    def write(part: int, totals: Tree) -> None:
        jax.tree.map(lambda buffer, total: tiles.write(buffer.at[part], total), buffers, totals)

    def step(tile: Tile, _: None) -> None:
        for part, term in enumerate(terms(tile)):
            write(part, steps.accumulate(tile, read(part), term))

    for part in indices:
        write(part, zeros)
    block.loop(DOWN, step, None)
    return map(read, indices)
