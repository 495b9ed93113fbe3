"""The code that Numba compiles. It is imported only when a kernel is missing from the cache."""
