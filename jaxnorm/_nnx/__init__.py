"""The NNX modules. Each only handles variables, and leaves the rest to `_layers`."""
