"""The public functions: checks and axes, over the one differentiable core."""
