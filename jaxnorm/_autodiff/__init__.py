"""Differentiation rules, and what has to stay outside them."""
