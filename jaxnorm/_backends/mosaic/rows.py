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
from jaxnorm._maths.problem import Arrays, Pass, Problem, Statistics, Summary, Sums, Value

_REDUCTIONS: dict[str, Any] = {"sum": operator.add, "min": jnp.minimum, "max": jnp.maximum}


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


def _reduce(name: str, terms: Iterable[jax.Array]) -> jax.Array:
    """Threads combine their own pieces first, so that they have to confer only once."""
    return getattr(functools.reduce(_REDUCTIONS[name], terms), name)(ACROSS)


def _forward(problem: Problem, block: Tile, inputs: Arrays, results: Arrays) -> None:
    def load(piece: Tile) -> Arrays:
        x, skip, mask = piece.load((inputs.x, inputs.skip, inputs.mask))
        if skip is not None:
            x = (x + skip).astype(results.total.dtype).astype(x.dtype)
        return Arrays(x=x, mask=mask)

    def step(tile: Tile, _: None) -> None:
        row = [(piece, load(piece)) for piece in _pieces(tile)]
        if inputs.statistics is None:
            epsilon = inputs.epsilon[0, 0, 0]
            summary = _measure(problem, row, epsilon)
            statistics = moments.standardizer(xp, problem, summary, epsilon)
            tile.store_per_row((results.summary, results.statistics), (summary, statistics))
            statistics = tile.spread(statistics, ACROSS)
        else:
            statistics = tile.load(inputs.statistics)
        for piece, arrays in row:
            piece.store(results.total, arrays.x)
            if results.y is not None:
                scale, bias, residual = piece.load((inputs.scale, inputs.bias, inputs.residual))
                arrays = arrays._replace(
                    scale=scale, bias=bias, residual=residual, statistics=statistics
                )
                piece.store(results.y, formulas.output(xp, problem, arrays))

    block.loop(DOWN, step)


def _measure(problem: Problem, row: list[tuple[Tile, Arrays]], epsilon: Value) -> Summary:
    """Two rounds over the registers: for the pivot and the unit, then for the moments."""
    tile, masked = row[0][0], row[0][1].mask is not None

    pieces = []
    for piece, arrays in row:
        conditions = jax.tree.leaves((arrays.mask, piece.fresh(ACROSS)))
        pieces.append(
            (arrays.x, functools.reduce(operator.and_, conditions) if conditions else None)
        )

    def over(name: str, term: Callable[[jax.Array], Value], neutral: float = 0.0) -> jax.Array:
        return _reduce(
            name,
            (
                term(x) if where is None else jnp.where(where, term(x), neutral)
                for x, where in pieces
            ),
        )

    pivot = None
    count = over("sum", lambda _: tile.full(1)) if masked else jnp.float32(tile.plan.columns.size)
    if problem.centered:
        share = tile.spread(1 / count, ACROSS) if masked else 1 / count
        pivot, magnitude = moments.centre(
            xp,
            low=over("min", lambda x: x, jnp.inf),
            mean=over("sum", lambda x: x * share),
            high=over("max", lambda x: x, -jnp.inf),
        )
    else:
        magnitude = over("max", abs)
    unit = moments.choose_unit(xp, problem, magnitude, epsilon)
    origin = tile.spread(Statistics(pivot, rstd=1 / unit), ACROSS)
    terms = (
        moments.powers(xp, Arrays(x, mask=counted, statistics=origin)) for x, counted in pieces
    )
    count = plgpu.layout_cast(count + jnp.zeros_like(unit), tile.layout.reduce(ACROSS))
    return moments.summarize(xp, pivot, unit, count, _add_up(terms))


def _add_up(terms: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *parts: _reduce("sum", parts), *terms)


def _backward(problem: Problem, block: Tile, inputs: Arrays, results: Arrays, *shared: Any) -> None:
    buffers = results.dscale, results.dbias
    per_element = inputs._replace(statistics=None, sums=None, line=None, dtotal=None)

    def gradients(tile: Tile) -> Iterator[tuple[Value, Value]]:
        """Writes dx, and yields each piece's terms of dscale and dbias."""
        statistics, sums, line = tile.load((inputs.statistics, inputs.sums, inputs.line))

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
        line = formulas.full_line(statistics, None if problem.fixed else sums, line)
        for piece, arrays, pulled in held or sweep():
            arrays = arrays._replace(dtotal=piece.load(inputs.dtotal))
            steps.emit_gradients(piece, results, arrays, pulled, line)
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
