"""Runs a `Problem`: pools its statistics across devices, and picks its differentiation rules."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxnorm._autodiff import plain, rules
from jaxnorm._common import pooling, sharding
from jaxnorm._common.dtypes import add_residual
from jaxnorm._dispatch import choice, primitive
from jaxnorm._maths.problem import Arrays, Pass, Problem, ShiftedMoments


def solve(problem: Problem, operands: Arrays) -> Arrays:
    """Returns those of `y`, `x_plus_residual` and `moments` that the problem has."""
    data = (operands.x, operands.pre_residual, operands.mask)
    if problem.devices is not None:
        problem = dataclasses.replace(problem, devices=pooling.varying_axes(problem.devices, data))
    # Under `shard_map`, all results of one pass vary along the same axes. So if a parameter varies
    # where x does not, the moments need a pass of their own.
    separately = problem.returns_moments and sharding.varying(operands) != sharding.varying(data)
    if problem.devices is None and not separately:
        return _solve_locally(problem, operands, None)

    total = y = pooled = None
    if operands.pre_residual is not None:
        total = add_residual(operands.x, operands.pre_residual)
        operands = operands._replace(x=total, pre_residual=None)
    measure = dataclasses.replace(
        problem, output_dtype=None, returns_moments=True, devices=None, activation=None
    )
    measured = Arrays(x=operands.x, mask=operands.mask, epsilon=operands.epsilon)
    shifted = _solve_locally(measure, measured, None).moments
    assert shifted is not None
    if problem.devices is not None:
        shifted = pooled = pooling.pool(problem, shifted, operands.epsilon)
    if problem.output_dtype is not None:
        y = _solve_locally(dataclasses.replace(problem, returns_moments=False), operands, pooled).y
    return Arrays(y=y, x_plus_residual=total, moments=shifted if problem.returns_moments else None)


def _solve_locally(problem: Problem, operands: Arrays, pooled: ShiftedMoments | None) -> Arrays:
    operands, pooled = sharding.vary_together(sharding.shard_like(operands.x, (operands, pooled)))
    is_complex = jnp.issubdtype(problem.compute_dtype, jnp.complexfloating)
    if problem.implementation != "autodiff" and not is_complex:
        return rules.differentiable(problem, operands, pooled)

    reason = "the hand-derived rules are for real numbers" if is_complex else "asked for"
    choice.record_choice(Pass(problem, "forward", ()), operands.x, "autodiff", reason)
    run = functools.partial(
        rules.evaluate, primitive.reference if is_complex else plain.run, problem
    )
    # With `checkpoint`, complex input saves as little for the backward pass as real input does.
    return (run if problem.implementation == "autodiff" else jax.checkpoint(run))(operands, pooled)
