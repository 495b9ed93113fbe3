"""What the kernels can serve, and how they run on each shard of an explicit mesh."""

import math

import jax
from jax import lax

from jaxnorm._backends import xla
from jaxnorm._backends.mosaic import plan as plans
from jaxnorm._maths.problem import Arrays, Pass

OLDEST_JAX = (0, 11, 2)
DTYPES = frozenset({"bool", "bfloat16", "float16", "float32"})


def unsupported_reason(request: Pass, arrays: Arrays) -> str | None:
    """Why no kernel can serve this pass, or `None` if one can."""
    if jax.__version_info__ < OLDEST_JAX:
        return f"the kernels need jax {'.'.join(map(str, OLDEST_JAX))} or later"
    dtypes = {array.dtype.name for array in jax.tree.leaves(arrays)}
    dtypes.add(request.problem.compute_dtype.name)
    if request.problem.output_dtype is not None:
        dtypes.add(request.problem.output_dtype.name)
    if others := sorted(dtypes - DTYPES):
        return f"there is no kernel for {others[0]}"
    if any(_mesh_axes(arrays.x, axis) for axis in request.problem.axes):
        return "a normalized axis is sharded, and a kernel would gather x"
    if plans.make(request, jax.tree.map(_shard_type, arrays)) is None:
        return (
            f"there is no kernel for this layout. They serve rows of up to {plans.WIDEST} elements "
            "along the last axes, and statistics over a batch or an image"
        )
    return None


def run(request: Pass, arrays: Arrays) -> Arrays:
    """Computes the wanted arrays of a pass that has no `unsupported_reason`."""
    from jaxnorm._backends.mosaic import call

    if not (mesh := jax.typeof(arrays.x).sharding.mesh).explicit_axes:
        return call.run(request, arrays)

    def spec(array: jax.Array) -> jax.P:
        """Sharded like x, except along the axes where the array has length 1."""
        pairs = zip(jax.typeof(arrays.x).sharding.spec, array.shape, strict=False)
        return jax.P(*(names if size > 1 else None for names, size in pairs))

    def on_shard(local: Arrays) -> Arrays:
        def add_up(result: jax.Array, expected: jax.ShapeDtypeStruct) -> jax.Array:
            shared = [axis for axis, size in enumerate(expected.shape) if size == 1]
            names = tuple(name for axis in shared for name in _mesh_axes(arrays.x, axis))
            return lax.psum(result, names).astype(expected.dtype)

        # With float32 parameters, their gradients are summed across shards before being rounded.
        scale, bias = jax.tree.map(lambda array: array.astype("float32"), (local.scale, local.bias))
        return jax.tree.map(
            add_up, call.run(request, local._replace(scale=scale, bias=bias)), types
        )

    with jax.sharding.use_abstract_mesh(mesh):
        types = xla.result_types(request, arrays)
        return jax.shard_map(
            on_shard,
            out_specs=jax.tree.map(spec, types),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(jax.tree.map(lambda array: jax.reshard(array, spec(array)), arrays))


def _mesh_axes(array: jax.Array, axis: int) -> tuple[str, ...]:
    names = jax.typeof(array).sharding.spec[axis] or ()
    return names if isinstance(names, tuple) else (names,)


def _shard_type(array: jax.Array) -> jax.ShapeDtypeStruct:
    mesh_sizes = jax.typeof(array).sharding.mesh.shape
    shape = [
        size // math.prod(mesh_sizes[name] for name in _mesh_axes(array, axis))
        for axis, size in enumerate(array.shape)
    ]
    return jax.ShapeDtypeStruct(shape, array.dtype)
