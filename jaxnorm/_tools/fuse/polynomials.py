"""Polynomials in x, its statistics and other arrays, in which all spellings of a value are equal.

The variance is Q - M^2, with M the mean of x and Q that of its square, whether the program takes
one pass or two. Each symbol comes with a layout: which of its elements each element of the value
reads. The layouts of x and of its statistics all point into x.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxnorm._common.checks import Shape
from jaxnorm._common.graph import Node
from jaxnorm._tools.fuse import layouts
from jaxnorm._tools.fuse.layouts import Inexpressible, Layout

_MOST_TERMS = 24


class Members(NamedTuple):
    """The elements of x that one statistic covers."""

    runs: Layout = ()
    devices: tuple[Hashable, ...] = ()
    mask: "Atom | None" = None


@dataclasses.dataclass(frozen=True)
class Mean:
    """The mean of a power of x."""

    members: Members
    power: int


X = Mean(Members(), 1)
"""x itself: the mean of one member."""


@dataclasses.dataclass(frozen=True)
class Count:
    """The sum of a boolean array over some runs."""

    mask: Node
    runs: Layout


@dataclasses.dataclass(frozen=True)
class Root:
    """sqrt(variance + epsilon), or if not `centered`, sqrt(mean square + epsilon)."""

    members: Members
    centered: bool
    epsilon: Fraction = Fraction(0)
    traced_epsilon: Node | None = None


@dataclasses.dataclass(frozen=True)
class Logarithm:
    root: Root


class Atom(NamedTuple):
    symbol: Mean | Count | Root | Logarithm | Node
    """A `Node` is an array whose relation to x is unknown, such as a parameter."""
    layout: Layout

    @property
    def is_mask(self) -> bool:
        return isinstance(self.symbol, Node) and self.symbol.aval.dtype == np.bool_


type Monomial = frozenset[tuple[Atom, int]]
"""Atoms with their exponents."""
type Polynomial = dict[Monomial, Fraction]


def constant(number: float | Fraction) -> Polynomial:
    if not math.isfinite(number):
        raise Inexpressible
    return {frozenset(): Fraction(number)} if number else {}


def single(atom: Atom, exponent: int = 1) -> Polynomial:
    return {frozenset({(atom, exponent)}): Fraction(1)}


def atoms(value: Polynomial) -> set[Atom]:
    return {atom for monomial in value for atom, _ in monomial}


def collect(terms: Iterable[tuple[Iterable[tuple[Atom, int]], Fraction]]) -> Polynomial:
    """The sum of these terms, each of which is some factors and a coefficient."""
    total: Polynomial = collections.defaultdict(Fraction)
    for factors, coefficient in terms:
        exponents: dict[Atom, int] = collections.defaultdict(int)
        for atom, exponent in factors:
            exponents[atom] = 1 if atom.is_mask else exponents[atom] + exponent
        total[frozenset(item for item in exponents.items() if item[1])] += coefficient
    if len(total) > _MOST_TERMS:
        raise Inexpressible
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def add(left: Polynomial, right: Polynomial) -> Polynomial:
    return collect((*left.items(), *right.items()))


def multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    return collect(((*a, *b), c * d) for a, c in left.items() for b, d in right.items())


def times(value: Polynomial, number: float | Fraction) -> Polynomial:
    return multiply(value, constant(number))


def with_layouts(value: Polynomial, change: Callable[[Layout], Layout]) -> Polynomial:
    return collect(
        ([(Atom(atom.symbol, change(atom.layout)), exponent) for atom, exponent in monomial], c)
        for monomial, c in value.items()
    )


def second_moment(members: Members, centered: bool, layout: Layout) -> Polynomial:
    """The variance, or the mean square."""
    square = single(Atom(Mean(members, 2), layout))
    return add(square, times(single(Atom(Mean(members, 1), layout), 2), -1)) if centered else square


def without_roots(value: Polynomial) -> Polynomial:
    """Writes out the square of a root, as in `x.std() ** 2`."""
    for atom in atoms(value):
        root, square = atom.symbol, frozenset({(atom, 2)})
        if isinstance(root, Root) and root.traced_epsilon is None and square in value:
            variance = second_moment(root.members, root.centered, atom.layout)
            change = add(add(variance, constant(root.epsilon)), times(single(atom, 2), -1))
            value = add(value, times(change, value[square]))
    return value


def as_root(value: Polynomial) -> tuple[Fraction, Root, Layout]:
    """Writes the value as c * root^2, with c positive."""
    value = without_roots(value)
    squares = [a for a in atoms(value) if isinstance(a.symbol, Mean) and a.symbol.power == 2]
    if len(squares) != 1 or (factor := value.get(frozenset({(squares[0], 1)}), 0)) <= 0:
        raise Inexpressible
    mean, layout = squares[0]
    assert isinstance(mean, Mean)
    centered = Atom(Mean(mean.members, 1), layout) in atoms(value)
    variance = second_moment(mean.members, centered, layout)
    rest = add(times(value, 1 / Fraction(factor)), times(variance, -1))
    epsilon, traced = rest.pop(frozenset(), Fraction(0)), None
    for atom in atoms(rest):
        is_scalar = isinstance(atom.symbol, Node) and atom.symbol.aval.size == 1
        if is_scalar and rest == single(atom) and not atom.is_mask:
            traced = atom.symbol
    if epsilon < 0 or (rest and traced is None):
        raise Inexpressible
    assert traced is None or isinstance(traced, Node)
    return Fraction(factor), Root(mean.members, centered, epsilon, traced), layout


def power(value: Polynomial, exponent: float) -> Polynomial:
    if exponent in (1, 2):
        return value if exponent == 1 else multiply(value, value)
    if exponent not in (-2, -1, -0.5, 0.5):
        raise Inexpressible
    if len(value) != 1 or any(isinstance(atom.symbol, Mean) for atom in atoms(value)):
        factor, root, layout = as_root(value)
        value = times(single(Atom(root, layout), 2), factor)
    ((monomial, coefficient),) = value.items()
    is_root = bool(exponent % 1)
    for atom, degree in monomial:
        # The root of an array's square is its magnitude, and only a `Root` is known to be positive.
        if atom.is_mask or (is_root and (degree % 2 or not isinstance(atom.symbol, Root))):
            raise Inexpressible
    if is_root and coefficient < 0:
        raise Inexpressible
    raised = Fraction(float(coefficient) ** exponent) if is_root else coefficient ** int(exponent)
    return {frozenset((atom, int(degree * exponent)) for atom, degree in monomial): raised}


def total(value: Polynomial, shape: Shape, axes: Sequence[int]) -> Polynomial:
    """The sum over some axes."""
    count = math.prod(shape[axis] for axis in axes)
    return collect(
        (factors, coefficient * count * share)
        for monomial, coefficient in value.items()
        for factors, share in [_mean(monomial, shape, axes)]
    )


def _mean(
    monomial: Monomial, shape: Shape, axes: Sequence[int]
) -> tuple[list[tuple[Atom, int]], Fraction]:
    """The factors and the coefficient of a monomial's mean over some axes."""
    factors: list[tuple[Atom, int]] = []
    share, mask, data = Fraction(1), None, []
    for atom, exponent in monomial:
        kept, summed = layouts.reduce(atom.layout, shape, axes)
        runs = layouts.covered(summed)
        if not runs:
            factors.append((Atom(atom.symbol, kept), exponent))
        elif atom.is_mask and mask is None:
            assert isinstance(atom.symbol, Node)
            factors.append((Atom(Count(atom.symbol, runs), kept), 1))
            share, mask = Fraction(1, math.prod(run.size for run in runs)), atom
        else:
            data.append((atom, exponent, kept, runs))
    if len(data) > 1:
        raise Inexpressible
    for atom, exponent, kept, runs in data:
        mean = _as_mean(atom, exponent)
        # A mask's layout is over the summed array, so that array has to be laid out as x.
        if mask and (atom.symbol != X or atom.layout != layouts.identity(math.prod(shape))):
            raise Inexpressible
        members = Members(layouts.covered((*mean.members.runs, *runs)), mean.members.devices, mask)
        factors.append((Atom(Mean(members, mean.power), kept), 1))
    return factors, share


def _as_mean(atom: Atom, exponent: int) -> Mean:
    """A factor as a mean that can be averaged further. Masked means cannot: their counts differ."""
    if atom.symbol == X and exponent == 2:
        return Mean(Members(), 2)
    if isinstance(atom.symbol, Mean) and exponent == 1 and atom.symbol.members.mask is None:
        return atom.symbol
    raise Inexpressible


def mean_over_devices(value: Polynomial, names: tuple[Hashable, ...]) -> Polynomial:
    terms = []
    for monomial, coefficient in value.items():
        factors = [
            (atom, exponent)
            for atom, exponent in monomial
            if isinstance(atom.symbol, Mean) and atom.symbol.members.devices == names
        ]
        if len(varying := monomial.difference(factors)) > 1:
            raise Inexpressible
        for atom, exponent in varying:
            mean = _as_mean(atom, exponent)
            if mean.members.devices:
                raise Inexpressible
            pooled = Mean(mean.members._replace(devices=names), mean.power)
            factors.append((Atom(pooled, atom.layout), 1))
        terms.append((factors, coefficient))
    return collect(terms)
