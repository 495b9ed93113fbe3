"""Helpers on plain JAX, and checks of arguments, which every level above may use."""
