"""Every entry of a small Jacobian against differences."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxnorm.testing._differences import differentiate, input_scale
from jaxnorm.testing._flatten import argument_name, flatten
from jaxnorm.testing._function import Function
from jaxnorm.testing._layout import Vector, epsilon, join
from jaxnorm.testing._rounding import with_reference

_LONGEST_SIDE = 5_000
_MOST_ENTRIES = 1_000_000


@np.errstate(all="ignore")
def jacobian_error(f: Callable, args: Sequence[object], argnum: int = 0) -> float:
    """The largest absolute error in any entry of the reverse-mode Jacobian of `f`.

    The Jacobian is computed in the dtype of `args`, and compared with extrapolated differences.

    Args:
        f: A function of pytrees that returns a pytree.
        args: Its positional arguments.
        argnum: The argument to differentiate with respect to, with all its floating-point leaves.

    Returns:
        The error; NaN if the rule gives NaN, or if f has a kink or a pole at `args`.

    Raises:
        ValueError: If the Jacobian has over 1,000,000 entries, or over 5,000 to a side.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> with jax.enable_x64(True), jax.default_device("cpu"):
        ...     jacobian_error(jax.nn.softmax, (jnp.arange(4.0),)) < 1e-12
        True
    """
    function, point, arguments = flatten(f, args)
    if not isinstance(argnum, int) or not -len(args) <= argnum < len(args):
        raise ValueError(f"argnum must pick one of the {len(args)} arguments, but is {argnum!r}.")
    argnum %= len(args)
    if argnum not in arguments:
        raise ValueError(f"Argument {argument_name(f, argnum)} holds no floating-point value.")
    active = arguments[argnum]
    columns, rows = function.inputs[active].size, function.outputs.size
    if max(rows, columns) > _LONGEST_SIDE or rows * columns > _MOST_ENTRIES:
        raise ValueError(
            f"The Jacobian is {rows:,} x {columns:,}, and jacobian_error takes at most "
            f"{_MOST_ENTRIES:,} entries and {_LONGEST_SIDE:,} to a side. Use smaller arrays, or "
            f"check_gradients, which has no limit."
        )

    rule = function.reverse(active, function.outputs.all)
    shifted = rule.shift_each(range(len(function.inputs.leaves), len(rule.inputs.leaves)))
    analytic = _matrix(shifted, shifted(join([point, np.zeros(rows), np.ones(rows)]), wide=False))
    numeric = with_reference(
        function, point, lambda wide: _differences(function, point, active, wide)
    )
    return float(np.abs(analytic - numeric.T).max())


def _differences(function: Function, point: Vector, active: range, wide: bool) -> Vector:
    # Powers of two, so that the steps are exact. None is below the typical size, because the
    # error of a difference is absolute and grows as the step shrinks.
    scale = function.inputs.map(lambda _, values: input_scale(values, floor=1.0), point)
    scale = np.ldexp(1.0, np.frexp(scale[function.inputs.entries(active)])[1])
    shifted = function.shift_each(active)
    slope = differentiate(
        lambda step: shifted(join([point, step * scale]), wide),
        shifted.outputs,
        epsilon(function.precision(point, wide)),
        thorough=True,
    )
    return _matrix(shifted, np.where(slope.singular, np.nan, slope.value)) / scale[:, None]


def _matrix(shifted: Function, vector: Vector) -> Vector:
    count = shifted.outputs.leaves[0].shape[0]
    return np.hstack([values.reshape(count, -1) for values in shifted.outputs.split(vector)])
