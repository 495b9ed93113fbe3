"""Batch renormalization (Ioffe, 2017), as a correction to the scale and the bias.

    y = (xhat * r + d) * scale + bias       r = clip(batch std / std, 1 / r_max, r_max)
                                            d = clip((batch mean - mean) / std, -d_max, d_max)

r and d count as constants in every derivative, so what is left is a plain batch norm.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxnorm._autodiff.solve import solve
from jaxnorm._common import checks, sharding
from jaxnorm._common.elementwise import xp
from jaxnorm._maths import formulas, moments
from jaxnorm._maths.problem import Arrays, Problem

type Limits = tuple[ArrayLike, ArrayLike]


class Correction(NamedTuple):
    """The statistics to correct towards, and how far."""

    mean: jax.Array
    var: jax.Array
    r_max: ArrayLike
    d_max: ArrayLike


def checked_limits(limits: object) -> Limits:
    """A traced limit can be checked for its shape only."""
    rule = "renorm_limits must be a pair (r_max >= 1, d_max >= 0) such as (3.0, 5.0)"
    if not isinstance(limits, tuple | list) or len(limits) != 2:
        raise checks.InputError(f"{rule}, but is {limits!r}.")

    def checked(value: ArrayLike, lowest: int) -> ArrayLike:
        array = checks.array("each of renorm_limits", value)
        if array.shape == () and not jnp.iscomplexobj(array):
            if isinstance(value, jax.core.Tracer):
                return value
            if (limit := float(np.asarray(value))) >= lowest:
                return limit
        raise checks.InputError(f"{rule}, but is {limits}.")

    return checked(limits[0], 1), checked(limits[1], 0)


def correct(problem: Problem, operands: Arrays, correction: Correction) -> Arrays:
    """The operands, with r and d folded into their scale and bias."""
    data = lax.stop_gradient(Arrays(x=operands.x, mask=operands.mask, epsilon=operands.epsilon))
    batch = solve(dataclasses.replace(problem, output_dtype=None, activation=None), data).moments
    assert batch is not None
    epsilon, correction = data.epsilon, lax.stop_gradient(correction)
    r_max, d_max = (jnp.asarray(limit).astype(epsilon.dtype) for limit in correction[2:])
    mean, var, scale, bias = sharding.shard_like(
        operands.x, (correction.mean, correction.var, operands.scale, operands.bias)
    )
    with jax.numpy_dtype_promotion("standard"):
        rstd = lax.rsqrt(var.astype(epsilon.dtype) + epsilon)
        r = rstd / moments.statistics(xp, problem, batch, epsilon).rstd
        r = jnp.clip(r, 1 / r_max, r_max)
        d = ((batch.pivot - mean) + batch.shift) * rstd
        d = jnp.sign(d) * jnp.minimum(abs(d), d_max)
        # With no member, or no finite statistics to correct towards, this is plain batch norm.
        finite = (batch.count > 0) & jnp.isfinite(mean) & jnp.isfinite(var)
        finite &= jnp.isfinite(r) & jnp.isfinite(d)
        r, d = jnp.where(finite, r, 1), jnp.where(finite, d, 0).astype(problem.compute_dtype)
        if scale is not None:
            r, d = r * scale, d * scale
        return operands._replace(scale=r, bias=formulas.plus(d, bias))
