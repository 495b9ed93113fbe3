"""Steps that the rows kernels and the columns kernels share."""

import jax

from jaxnorm._backends.mosaic.elementwise import xp
from jaxnorm._backends.mosaic.tiles import DOWN, Tile
from jaxnorm._maths import formulas
from jaxnorm._maths.formulas import Pulled
from jaxnorm._maths.problem import Arrays, DxCoefficients


def store_gradients(
    tile: Tile, results: Arrays, arrays: Arrays, pulled: Pulled, coefficients: DxCoefficients | None
) -> None:
    if results.dx is not None:
        dx = formulas.input_gradient(xp, arrays, pulled, coefficients)
        tile.store(results.dx, tile.full(0) if dx is None else dx)
    tile.store(results.dresidual, pulled.dz)


def zeros[Tree](tile: Tile, buffers: Tree) -> Tree:
    return jax.tree.map(lambda _: tile.full(0), buffers)


def accumulate[Tree](tile: Tile, totals: Tree, terms: Tree) -> Tree:
    """Adds each term to its total, if it has one, skipping rows that the previous tile covered."""
    unseen = tile.unseen(DOWN)
    return jax.tree.map(
        lambda total, term: None if total is None else total + formulas.keep(xp, unseen, term),
        totals,
        terms,
        is_leaf=lambda total: total is None,
    )
