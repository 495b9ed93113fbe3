"""Statistics down columns, as in channels-last group norm: one kernel sums, and one writes.

A statistic spans many blocks, so XLA settles it in between, on arrays of one row a block.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxnorm._backends.mosaic import steps, tiles
from jaxnorm._backends.mosaic.elementwise import xp
from jaxnorm._backends.mosaic.plan import Plan
from jaxnorm._backends.mosaic.tiles import ACROSS, DOWN, Tile
from jaxnorm._maths import formulas
from jaxnorm._maths.problem import Arrays, Pass


def _loader(tile: Tile, inputs: Arrays) -> Callable[[Tile], Arrays]:
    """Loads what is the same in every row now, and the rest for each tile."""
    buffers, tree = jax.tree.flatten(inputs)
    held = [tile.load(buffer) if buffer.shape[1] == 1 else None for buffer in buffers]

    def load(tile: Tile) -> Arrays:
        pairs = zip(buffers, held, strict=True)
        return jax.tree.unflatten(tree, [tile.load(b) if v is None else v for b, v in pairs])

    return load


def gather(
    request: Pass, plan: Plan, terms: Callable[[Any, Arrays], Any], inputs: Arrays, results: Any
) -> Any:
    """Each block's sums of `terms(xp, arrays)` down its columns."""

    def body(block: Tile, inputs: Arrays, results: Any) -> None:
        def band(top: Tile, _: None) -> None:
            load = _loader(top, inputs)

            def step(tile: Tile, totals: Any) -> Any:
                return steps.add_rows(tile, totals, terms(xp, load(tile)))

            top.store_column_sums(results, top.loop(DOWN, step, steps.zeros(top, results)))

        block.loop(ACROSS, band)

    return tiles.launch(f"columns_{request.direction}_sums", plan, body, inputs, results)


def emit(request: Pass, plan: Plan, inputs: Arrays, results: Arrays) -> Arrays:
    """Writes y from the statistics, or dx from them and the whole coefficients."""
    problem = request.problem

    def body(block: Tile, inputs: Arrays, results: Arrays) -> None:
        def band(top: Tile, _: None) -> None:
            load = _loader(top, inputs)

            def step(tile: Tile, _: None) -> None:
                arrays = load(tile)
                if request.direction == "forward":
                    tile.store(results.y, formulas.output(xp, problem, arrays))
                else:
                    pulled = formulas.pull_back(xp, problem, arrays)
                    steps.emit_gradients(tile, results, arrays, pulled, arrays.dx_coefficients)

            top.loop(DOWN, step)

        block.loop(ACROSS, band)

    return tiles.launch(f"columns_{request.direction}", plan, body, inputs, results)
