"""Differentiation rules, and what has to stay outside them."""

from jaxnorm._autodiff import higher_order  # noqa: F401  (registers its rules)
