"""Gradient checks for any JAX function of any pytree."""

from jaxnorm.testing._check import assert_gradients, check_gradients
from jaxnorm.testing._jacobian import jacobian_error
from jaxnorm.testing._report import Check, Report

__all__ = ["Check", "Report", "assert_gradients", "check_gradients", "jacobian_error"]
