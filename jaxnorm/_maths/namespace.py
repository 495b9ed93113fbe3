"""What the formulas need from a back end, so that XLA and the kernels can run the same lines."""

from typing import Any, Protocol

type Operand = Any
"""A JAX array, a kernel's stand-in for one, or `None` where the array is absent.

These share only their arithmetic operators, and which are absent depends on the call, so a type
checker cannot follow them.
"""


class Namespace(Protocol):
    """A back end's element-wise functions, called `xp` as in the array API standard.

    Those with NumPy's names do what NumPy's do, and take Python numbers as well as operands.
    """

    def clip(self, value: Operand, low: float, high: float) -> Operand: ...
    def erf(self, value: Operand) -> Operand: ...
    def erfc(self, value: Operand) -> Operand: ...
    def exp(self, value: Operand) -> Operand: ...
    def expm1(self, value: Operand) -> Operand: ...
    def isfinite(self, value: Operand) -> Operand: ...
    def log(self, value: Operand) -> Operand: ...
    def log1p(self, value: Operand) -> Operand: ...
    def rsqrt(self, value: Operand) -> Operand: ...
    def sqrt(self, value: Operand) -> Operand: ...
    def stop_gradient(self, value: Operand) -> Operand: ...
    def tanh(self, value: Operand) -> Operand: ...
    def where(self, condition: Operand, chosen: Operand, other: Operand) -> Operand: ...

    def dot(self, left: Operand, right: Operand) -> Operand:
        """The product of real numbers, or the real part of `conj(left) * right`."""

    def scaled_difference(self, value: Operand, shift: Operand, factor: Operand) -> Operand:
        """(value - shift) * factor, for a shift so small that the product may be expanded."""

    def square(self, value: Operand) -> Operand:
        """The squared magnitude."""

    def step(self, condition: Operand, like: Operand) -> Operand:
        """1 where the condition holds and 0 elsewhere, in the dtype of `like`."""

    def unbounded_exp(self, value: Operand) -> Operand:
        """`exp` that overflows to infinity, where a kernel's own stops at a large number."""

    def sigmoid_and_slope(self, value: Operand) -> tuple[Operand, Operand]:
        """The logistic function and its derivative."""
