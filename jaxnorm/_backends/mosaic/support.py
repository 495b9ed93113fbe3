"""What the kernels can serve, and how they run on each shard of an explicit mesh."""

import math

import jax
from jax import lax

from jaxnorm._backends import xla
from jaxnorm._backends.mosaic import plan as plans
from jaxnorm._maths.problem import Arrays, Pass

OLDEST_JAX = (0, 11, 2)


def obstacle(request: Pass, arrays: Arrays) -> str | None:
    """Why no kernel can serve this pass."""
    if jax.__version_info__ < OLDEST_JAX:
        return f"the kernels need jax {'.'.join(map(str, OLDEST_JAX))} or later"
    dtypes = {array.dtype.name for array in jax.tree.leaves(arrays)}
    dtypes.add(request.problem.compute_dtype.name)
    if others := sorted(dtypes - {"float32", "bfloat16", "float16", "bool"}):
        return f"there is no kernel for {others[0]}"
    if any(_mesh_axes(arrays.x, axis) for axis in request.problem.axes):
        return "a normalized axis is sharded, and a kernel would gather x"
    if plans.make(request, jax.tree.map(_shard, arrays)) is None:
        return (
            f"there is no kernel for this layout. They serve rows of up to {plans.WIDEST} elements "
            "along the last axes, and statistics over a batch or an image"
        )
    return None


def run(request: Pass, arrays: Arrays) -> Arrays:
    """Computes what is wanted, given that there is no `obstacle`."""
    from jaxnorm._backends.mosaic import call

    if not (mesh := jax.typeof(arrays.x).sharding.mesh).explicit_axes:
        return call.run(request, arrays)

    def spec(array: jax.Array) -> jax.P:
        """As x's, but for the axes along which the array is broadcast."""
        pairs = zip(jax.typeof(arrays.x).sharding.spec, array.shape, strict=False)
        return jax.P(*(names if size > 1 else None for names, size in pairs))

    def on_shard(local: Arrays) -> Arrays:
        def add_up(result: jax.Array, kind: jax.ShapeDtypeStruct) -> jax.Array:
            shared = [axis for axis, size in enumerate(kind.shape) if size == 1]
            names = tuple(name for axis in shared for name in _mesh_axes(arrays.x, axis))
            return lax.psum(result, names).astype(kind.dtype)

        # Widened, a parameter has its gradient added up before it is rounded.
        scale, bias = jax.tree.map(lambda array: array.astype("float32"), (local.scale, local.bias))
        return jax.tree.map(
            add_up, call.run(request, local._replace(scale=scale, bias=bias)), kinds
        )

    with jax.sharding.use_abstract_mesh(mesh):
        kinds = xla.result_types(request, arrays)
        return jax.shard_map(
            on_shard,
            out_specs=jax.tree.map(spec, kinds),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(jax.tree.map(lambda array: jax.reshard(array, spec(array)), arrays))


def _mesh_axes(array: jax.Array, axis: int) -> tuple[str, ...]:
    names = jax.typeof(array).sharding.spec[axis] or ()
    return names if isinstance(names, tuple) else (names,)


def _shard(array: jax.Array) -> jax.ShapeDtypeStruct:
    ways = jax.typeof(array).sharding.mesh.shape
    shape = [
        size // math.prod(ways[name] for name in _mesh_axes(array, axis))
        for axis, size in enumerate(array.shape)
    ]
    return jax.ShapeDtypeStruct(shape, array.dtype)
