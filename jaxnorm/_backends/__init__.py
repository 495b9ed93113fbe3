"""Implementations of the forward and backward passes."""
