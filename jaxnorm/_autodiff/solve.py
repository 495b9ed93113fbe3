"""The way in from the functions: solves a `Problem` under any JAX transformation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxnorm._autodiff import devices, rules, sharding
from jaxnorm._backends import xla
from jaxnorm._backends.rounding import add_skip
from jaxnorm._dispatch import choice
from jaxnorm._maths.problem import Arrays, Pass, Problem, Summary


def solve(problem: Problem, operands: Arrays) -> Arrays:
    """Returns those of `y`, `total` and `summary` that the problem has."""
    data = (operands.x, operands.skip, operands.mask)
    if problem.devices is not None:
        problem = dataclasses.replace(problem, devices=devices.distinct(problem.devices, data))
    # Under `shard_map`, moments must not seem to vary just because a parameter does.
    apart = problem.summarize and sharding.varying(operands) != sharding.varying(data)
    if problem.devices is None and not apart:
        return _solve_locally(problem, operands, None)

    total = y = pooled = None
    if operands.skip is not None:
        total = add_skip(operands.x, operands.skip)
        operands = operands._replace(x=total, skip=None)
    measure = dataclasses.replace(
        problem, output_dtype=None, summarize=True, devices=None, activation=None
    )
    measured = Arrays(x=operands.x, mask=operands.mask, epsilon=operands.epsilon)
    summary = _solve_locally(measure, measured, None).summary
    if problem.devices is not None:
        summary = pooled = devices.pool(problem, summary, operands.epsilon)
    if problem.output_dtype is not None:
        y = _solve_locally(dataclasses.replace(problem, summarize=False), operands, pooled).y
    return Arrays(y=y, total=total, summary=summary if problem.summarize else None)


def _solve_locally(problem: Problem, operands: Arrays, pooled: Summary | None) -> Arrays:
    operands, pooled = sharding.vary_together(sharding.shard_like(operands.x, (operands, pooled)))
    is_complex = jnp.issubdtype(problem.compute_dtype, jnp.complexfloating)
    if problem.implementation != "autodiff" and not is_complex:
        return rules.differentiable(problem, operands, pooled)

    reason = "the hand-derived rules are for real numbers" if is_complex else "asked for"
    choice.note(Pass(problem, "forward", ()), operands.x, "autodiff", reason)
    plain = functools.partial(rules.evaluate, xla.run, problem)
    # Recomputing keeps as little for the backward pass as the hand-derived rules do.
    return (plain if problem.implementation == "autodiff" else jax.checkpoint(plain))(
        operands, pooled
    )
