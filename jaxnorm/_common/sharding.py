"""Gives all operands matching types under a mesh, outside the custom rules.

JAX transposes these casts itself, which is how a parameter's gradient gets summed across devices.
"""

from collections.abc import Hashable

import jax


def varying(tree: object) -> frozenset[Hashable]:
    """The axes of `shard_map` along which any array of the tree may differ."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(kind.manual_axis_type.varying for kind in types))


def vary_together[Tree](tree: Tree) -> Tree:
    """Casts all arrays to vary along the same axes."""
    wanted = varying(tree)

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(wanted - varying(array), key=str))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def shard_like[Tree](x: jax.Array, tree: Tree) -> Tree:
    """Under an explicit mesh, shards each array as x is, along the axes that it spans."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return tree

    def reshard(array: jax.Array) -> jax.Array:
        pairs = zip(array.shape, tuple(sharding.spec)[: array.ndim], strict=True)
        spec = jax.P(*(None if size == 1 else name for size, name in pairs))
        return jax.sharding.reshard(array, sharding.update(spec=spec))

    return jax.tree.map(reshard, tree)
