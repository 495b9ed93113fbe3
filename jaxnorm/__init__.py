"""Normalization layers for JAX and Flax."""
