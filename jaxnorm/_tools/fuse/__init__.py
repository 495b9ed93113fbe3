"""Finds the norms in a function's jaxpr, and runs them fused with their neighbours."""
