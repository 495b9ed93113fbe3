"""What both kinds of kernel do with a tile."""

from typing import Any

import jax

from jaxnorm._backends.mosaic.elementwise import xp
from jaxnorm._backends.mosaic.tiles import DOWN, Tile
from jaxnorm._maths import formulas
from jaxnorm._maths.formulas import Pulled
from jaxnorm._maths.problem import Arrays, DxCoefficients


def emit_gradients(
    tile: Tile, results: Arrays, arrays: Arrays, pulled: Pulled, coefficients: DxCoefficients | None
) -> None:
    if results.dx is not None:
        dx = formulas.input_gradient(xp, arrays, pulled, coefficients)
        tile.store(results.dx, tile.full(0) if dx is None else dx)
    tile.store(results.dresidual, pulled.dz)


def zeros(tile: Tile, buffers: Any) -> Any:
    return jax.tree.map(lambda _: tile.full(0), buffers)


def add_rows(tile: Tile, totals: Any, terms: Any) -> Any:
    """Adds those of the terms that have a total, but for rows that have been counted before."""
    fresh = tile.fresh(DOWN)
    return jax.tree.map(
        lambda total, term: None if total is None else total + formulas.keep(xp, fresh, term),
        totals,
        terms,
        is_leaf=lambda total: total is None,
    )
