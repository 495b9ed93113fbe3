"""Statistics down columns, as in channels-last group norm: one kernel reduces, and one applies.

A statistic spans many blocks. Each writes a row of partial sums, from which XLA computes the
statistics between the two kernels.
"""

from collections.abc import Callable

import jax

from jaxnorm._backends.mosaic import steps, tiles
from jaxnorm._backends.mosaic.elementwise import xp
from jaxnorm._backends.mosaic.plan import Plan
from jaxnorm._backends.mosaic.tiles import ACROSS, DOWN, Tile
from jaxnorm._maths import formulas
from jaxnorm._maths.namespace import Namespace
from jaxnorm._maths.problem import Arrays, Pass


def _loader(tile: Tile, inputs: Arrays) -> Callable[[Tile], Arrays]:
    """A function that loads a tile. Arrays that are the same in every row are loaded once, here."""
    buffers, tree = jax.tree.flatten(inputs)
    hoisted = [tile.load(buffer) if buffer.shape[1] == 1 else None for buffer in buffers]

    def load(tile: Tile) -> Arrays:
        pairs = zip(buffers, hoisted, strict=True)
        return jax.tree.unflatten(tree, [tile.load(b) if v is None else v for b, v in pairs])

    return load


def reduce[Tree](
    request: Pass,
    plan: Plan,
    terms: Callable[[Namespace, Arrays], Tree],
    inputs: Arrays,
    results: Tree,
) -> Tree:
    """Each block's sums of `terms(xp, arrays)` down its columns."""

    def body(block: Tile, inputs: Arrays, results: Tree) -> None:
        def run_down(top: Tile, _: None) -> None:
            load = _loader(top, inputs)

            def step(tile: Tile, totals: Tree) -> Tree:
                return steps.accumulate(tile, totals, terms(xp, load(tile)))

            top.store_column_sums(results, top.loop(DOWN, step, steps.zeros(top, results)))

        block.loop(ACROSS, run_down, None)

    return tiles.launch(f"columns_{request.direction}_sums", plan, body, inputs, results)


def apply(request: Pass, plan: Plan, inputs: Arrays, results: Arrays) -> Arrays:
    """Writes y from the statistics, or dx from them and the finished `dx_coefficients`."""
    problem = request.problem

    def body(block: Tile, inputs: Arrays, results: Arrays) -> None:
        def run_down(top: Tile, _: None) -> None:
            load = _loader(top, inputs)

            def step(tile: Tile, _: None) -> None:
                arrays = load(tile)
                if request.direction == "forward":
                    tile.store(results.y, formulas.output(xp, problem, arrays))
                else:
                    pulled = formulas.pull_back(xp, problem, arrays)
                    steps.store_gradients(tile, results, arrays, pulled, arrays.dx_coefficients)

            top.loop(DOWN, step, None)

        block.loop(ACROSS, run_down, None)

    return tiles.launch(f"columns_{request.direction}", plan, body, inputs, results)
