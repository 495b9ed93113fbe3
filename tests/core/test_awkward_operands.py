"""Every implementation, fused and unfused, against float64 on values that other tests never draw.

Each case is compiled once and run on many seeded draws. An element has to be right wherever the
composition in float64 is finite and its terms fit the dtype. Statistics with members beyond the
promised range may give results that are not finite, but none that are finite and wrong.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.helpers.support import batch_norm, in_float64, with_gradients

SEEDS = range(60)
FLOAT32 = np.finfo("float32")
NON_FINITE = [np.nan, np.inf, -np.inf]
KINKS = {"relu": [0], "relu6": [0, 6], "leaky_relu": [0]}


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    call: Callable
    shape: tuple
    parameter_shape: tuple
    axes: tuple
    activation: str
    dtype: str = "float32"
    parameter_dtype: str = "float32"
    centered: bool = True
    epsilon: float = 1e-5
    masked: bool = True
    given: tuple | None = None
    """The mean and the variance, where they do not come from x."""

    def __str__(self):
        return self.name


def _group_norm(x, scale, bias, mask=None, residual=None, **options):
    """Takes and returns arrays whose channels are split into groups."""
    x, scale, bias, mask, residual = jax.tree.map(
        lambda array: array.reshape(*array.shape[:2], -1), (x, scale, bias, mask, residual)
    )
    y = jaxnorm.group_norm(x, scale, bias, num_groups=4, mask=mask, residual=residual, **options)
    return y.reshape(*y.shape[:2], 4, -1)


def _inference(x, **options):
    mean, var = (jnp.full(64, value, "bfloat16") for value in (3, 0.25))
    return jaxnorm.batch_norm_inference(x, mean, var, **options)


_ROWS, _FEW_ROWS = ((9, 70), (1, 70), (1,)), ((7, 64), (1, 64), (1,))
_COLUMNS, _FEW_COLUMNS = ((33, 64), (1, 64), (0,)), ((7, 64), (1, 64), (0,))
_GROUPS = (3, 17, 4, 16), (1, 1, 4, 16), (1, 3)
CASES = [
    Case("layer", jaxnorm.layer_norm, *_ROWS, "gelu"),
    Case("small layer", jaxnorm.layer_norm, *_FEW_ROWS, "tanh", "float16", "float16"),
    Case("rms", jaxnorm.rms_norm, *_ROWS, "elu", "bfloat16", "bfloat16", centered=False),
    Case("no epsilon", jaxnorm.rms_norm, *_ROWS, "relu6", centered=False, epsilon=0, masked=False),
    Case("batch", batch_norm, *_COLUMNS, "relu"),
    Case("small batch", batch_norm, *_FEW_COLUMNS, "leaky_relu", "bfloat16", masked=False),
    Case("group", _group_norm, *_GROUPS, "silu", "float32", "bfloat16"),
    Case("inference", _inference, *_COLUMNS, "sigmoid", given=(3, 0.25)),
]


def _draw(case, seed):
    """The operands, dy and the mask. Each is ordinary, or awkward in one way of its own."""
    random = np.random.default_rng(seed)
    largest = float(jnp.finfo(case.dtype).max)

    def pick(*options):
        return options[random.integers(len(options))]

    def sprinkle(array, values, share):
        chosen = random.random(array.shape) < share
        return np.where(chosen, random.choice(values, array.shape), array)

    def awkward(shape):
        array = random.standard_normal(shape)
        return pick(
            array,
            array,
            sprinkle(array, [0.0, -0.0], 0.5),
            sprinkle(array, NON_FINITE, 2 / array.size),
            sprinkle(array, [1e24, -1e24, 1e-30], 2 / array.size),
            sprinkle(array, [6, -6, 20, -20, 100, -100], 0.5),
        )

    x = random.standard_normal(case.shape)
    changed = pick(
        x * 0,
        x * 0 + pick(0.1, -1e20),
        x + pick(100, -1e4),
        x * pick(1e-30, 1e-15, 1e-3, 1e15, 2e23, 2e29),
        sprinkle(x * pick(0, 1e-15, 1), [1e-20, 2e4, -9e23], 0.03),
        sprinkle(x, [largest, -largest], 0.01),
        sprinkle(x, NON_FINITE, 0.01),
    )
    per_statistic = [1 if axis in case.axes else size for axis, size in enumerate(case.shape)]
    x = np.where(random.random(per_statistic) < 0.4, changed, x)
    residual, dy = awkward(case.shape), awkward(case.shape)
    scale, bias = random.standard_normal((2, *case.parameter_shape))
    scale, bias = sprinkle(scale, [0, 9, -9], 0.2), sprinkle(bias, [0, 6, -30, 30], 0.2)

    mask = None
    if case.masked:
        mask = random.random(case.shape) < pick(0.1, 0.7, 0.7, 1)
        mask &= random.random(per_statistic) < pick(0.7, 1)
        paddings = [0.0], NON_FINITE, [-largest], [largest, -largest, 1e12]
        x, residual = (
            np.where(mask, array, sprinkle(array, pick(*paddings), 0.8)) for array in (x, residual)
        )
        dy = pick(dy, np.where(mask, dy, 0))
        mask = (mask * random.choice([1, 2, 128, 255], case.shape)).astype("uint8").view(bool)

    def narrow(array, dtype):
        limit = float(jnp.finfo(dtype).max)
        return np.where(np.isinf(array), array, array.clip(-limit, limit)).astype(jnp.dtype(dtype))

    arrays = {"x": narrow(x, case.dtype), "residual": narrow(residual, case.dtype)}
    arrays |= {"scale": narrow(scale, case.parameter_dtype)}
    arrays |= {"bias": narrow(bias, case.parameter_dtype)}
    return arrays, narrow(dy, case.dtype), mask


def _standardize(case, x, mask):
    """xhat and rstd, as the contract defines them under a mask."""
    count = mask.sum(case.axes, "float64", keepdims=True)

    def mean(values):
        return jnp.where(mask, values, 0).sum(case.axes, keepdims=True) / jnp.maximum(count, 1)

    live = mask | jnp.isfinite(x)
    x = jnp.where(live, x, 0)
    if case.given:
        x, rstd = x - case.given[0], jnp.full_like(count, (case.given[1] + case.epsilon) ** -0.5)
    else:
        if case.centered:
            x -= jax.lax.stop_gradient(mean(x))
            x -= mean(x)
        square = mean(x * x) + case.epsilon
        void = (count == 0) | (square == 0)
        rstd = jnp.where(void, 0, jax.lax.rsqrt(jnp.where(void, 1, square)))
    # Padding that overflows float32 on its way to xhat counts as not finite.
    live &= mask | jnp.isfinite((x * jnp.maximum(rstd, 1)).astype("float32"))
    return jnp.where(live, x, 0) * rstd, rstd


@functools.partial(jax.jit, static_argnums=(0, 1))
def _reference(case, activation, arrays, dy, mask):
    """The results of the plain composition, and the intermediates that size their errors."""
    mask = mask > 0
    activate = getattr(jax.nn, activation) if activation else lambda z: z

    def preactivation(x, scale, bias, residual=0.0):
        residual = jnp.where(mask | jnp.isfinite(residual), residual, 0)
        return _standardize(case, x, mask)[0] * scale + bias + residual

    z = preactivation(**arrays)
    results = with_gradients(lambda **arrays: activate(preactivation(**arrays)), arrays, dy)
    return results, (*_standardize(case, arrays["x"], mask), z, jax.vjp(activate, z)[1](dy)[0])


def _term_sizes(case, activation, arrays, dy, mask, intermediates, precision):
    """For each element of each result, the size of the terms whose rounding it may show."""
    xhat, rstd, z, dz = map(np.abs, intermediates)
    scale, bias, residual = (abs(arrays.get(name, 0)) for name in ("scale", "bias", "residual"))
    reach = np.maximum(xhat, xhat.max(case.axes, keepdims=True, where=mask, initial=1))
    z = reach * scale + bias + np.where(np.isfinite(residual), residual, 0)
    if activation and activation not in KINKS:
        # An error in z moves the derivative by no more than that error, nor by more than about 1.
        dz = dz + abs(dy) * np.fmin(z, 1 / precision)
    flushed = float(FLOAT32.tiny) / precision  # XLA turns subnormal terms into 0.
    dz = dz + flushed

    def mean(terms):
        count = np.maximum(mask.sum(case.axes, keepdims=True), 1)
        return terms.sum(case.axes, keepdims=True) / count

    def per_parameter(terms):
        return terms.sum(tuple(np.flatnonzero(np.equal(case.parameter_shape, 1))), keepdims=True)

    g = dz * scale
    through_statistics = 0 if case.given else np.where(mask, reach * mean(g * reach), 0)
    dx = rstd * (g + through_statistics) + flushed * (2 + reach)
    # The sums behind dx are float32, before a small scale or rstd brings them back into range.
    overflows = (np.maximum(g, dz) * reach).sum(case.axes, keepdims=True) > FLOAT32.max
    return {
        "y": z + 1 if activation == "sigmoid" else z,
        "x": np.where(overflows & mask & (not case.given), np.inf, dx),
        "residual": dz,
        "scale": per_parameter(dz * reach),
        "bias": per_parameter(dz),
    }


def _compare(case, activation, run, arrays, dy, mask, limit):
    """Asserts that `run` is right. Returns dz, and the share of each result that had to be."""
    flags = np.ones(case.shape, bool) if mask is None else mask.view("uint8") > 0
    wide = {name: array.astype("float64") for name, array in arrays.items()}
    reference = functools.partial(_reference, case, activation)
    precision = max(1e-6, float(jnp.finfo(case.dtype).eps))

    def expect(dy):
        expected, intermediates = in_float64(reference, wide, dy, flags)
        dy = dy.astype("float64")
        sizes = _term_sizes(case, activation, wide, dy, flags, intermediates, precision)
        return expected, sizes, *intermediates[2:]

    expected, sizes, z, dz = expect(dy)
    # Rounding may put an element on either side of a kink, so those take no part in the loss.
    for kink in KINKS.get(activation, []):
        dy = np.where(abs(z - kink) <= precision * sizes["y"], np.zeros_like(dy), dy)
        expected, sizes, z, dz = expect(dy)

    beyond = (flags & ~(abs(wide["x"]) <= limit)).any(case.axes, keepdims=True)
    excused = dict.fromkeys(["y", "x", "residual"], beyond)
    shares = {}
    for name, found in run(arrays, dy, mask).items():
        kind, right = jnp.finfo(found.dtype), expected[name]
        found = np.asarray(found).astype("float64")
        rounding = float(kind.eps) / 2 * np.maximum(abs(right), 2 * float(kind.tiny))
        tolerance = precision * sizes[name] + rounding + float(FLOAT32.tiny)
        due = (abs(right) + tolerance < float(kind.max)) & (sizes[name] < FLOAT32.max)
        lost = excused.get(name, beyond.any())
        if name == "y":
            due &= ~(lost & ~np.isfinite(found))
            hidden = np.isnan(z) & flags & ~np.isnan(found)
            assert not hidden.any(), f"y hides a NaN at {np.argwhere(hidden)[0]}"
        else:
            # A gradient has no meaning where y is NaN: a closed gate even gives 0 there.
            due &= ~(lost & (~np.isfinite(found) | (activation in KINKS)))
        wrong = due & ~(abs(found - right) <= tolerance)
        assert not wrong.any(), (
            f"{name} at {np.argwhere(wrong)[0]} is {found[wrong][0]}, and not {right[wrong][0]}"
        )
        shares[name] = due.mean()
    return dz, shares


@np.errstate(all="ignore")
def _check(case, implementation, names):
    def compiled(**options):
        options |= {"epsilon": case.epsilon, "implementation": implementation}

        def run(arrays, dy, mask):
            results = with_gradients(functools.partial(case.call, mask=mask, **options), arrays, dy)
            return {name: value for name, value in results.items() if name in names}

        return jax.jit(run)

    fused, unfused = compiled(activation=case.activation), compiled(dtype="float32")
    limit, shares = 1e30 if implementation == "numba" else 1e24, []
    for seed in SEEDS:
        arrays, dy, mask = _draw(case, seed)
        try:
            dz, share = _compare(case, case.activation, fused, arrays, dy, mask, limit)
            # The unfused norm gets the cotangent that an exact activation after it hands back.
            del arrays["residual"]
            shares += [share, _compare(case, None, unfused, arrays, np.float32(dz), mask, limit)[1]]
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    for name in names:
        assert np.mean([share[name] for share in shares if name in share]) > 0.5, name


@pytest.mark.parametrize("case", CASES, ids=str)
def test_awkward_operands(case, implementation):
    _check(case, implementation, ["y", "x", "scale", "bias", "residual"])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_awkward_operands_with_no_custom_rule(case):
    """The gradients are JAX's own there, and overflow where those of the plain formula do."""
    _check(case, "autodiff", ["y"])
