"""A comparison that ends an example with an error when it fails."""

import jax
import numpy as np


def require_agreement(title: str, actual, expected, limit: float, absolute: bool = False) -> None:
    """Prints the worst error among the arrays of two pytrees, and exits if it is over the limit.

    Unless it is absolute, an array's largest error counts relative to its largest expected value.
    """

    def error(actual, expected) -> float:
        actual, expected = np.asarray(actual), np.asarray(expected)
        if actual.shape != expected.shape:
            raise SystemExit(f"{title}: got shape {actual.shape}, expected {expected.shape}.")
        return np.abs(actual - expected).max() / (1 if absolute else np.abs(expected).max())

    worst = np.max(jax.tree.leaves(jax.tree.map(error, actual, expected)))
    kind = "absolute" if absolute else "relative"
    print(f"{title}: {kind} error {worst:.1e} (limit {limit:.0e})", flush=True)
    if not worst <= limit:
        raise SystemExit(f"{title}: the error is over the limit.")
