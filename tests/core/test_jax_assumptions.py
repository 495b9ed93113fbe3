"""Behaviour of JAX that is reachable from public modules but hardly documented.

If a new JAX breaks the library, a failure here says which assumption went.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxnorm._dispatch import primitive, transforms


def test_a_vjp_function_is_a_pytree_of_what_was_saved_and_takes_symbolic_zeros():
    seen = []
    pair = jax.custom_vjp(lambda x: (x, x))
    pair.defvjp(
        lambda x: ((x.value, x.value), 3 * x.value),
        lambda saved, cts: (seen.extend(cts) or saved,),
        symbolic_zeros=True,
    )
    x = jnp.ones(2)
    saved, tree = jax.tree.flatten(jax.vjp(pair, x)[1])
    np.testing.assert_array_equal(saved, [3 * x])
    (dx,) = jax.tree.unflatten(tree, [5 * x])((x, ad.Zero(jax.typeof(x).to_ct_aval())))
    np.testing.assert_array_equal(dx, 5 * x)
    assert isinstance(seen[1], jax.custom_derivatives.SymbolicZero | ad.Zero)


def _spy():
    spy = Primitive("spy")
    spy.def_abstract_eval(lambda x: x)
    return spy


def test_lowering_knows_about_partitioning_and_export():
    spy, seen = _spy(), []

    def lower(context, x):
        module = context.module_context
        seen.append(
            (primitive._is_partitioned(module.axis_context), module.lowering_parameters.for_export)
        )
        return [x]

    mlir.register_lowering(spy, lower)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("data",))
    x, bind = np.ones(4, "float32"), lambda x: spy.bind(x)
    jax.jit(bind).lower(x)
    jax.jit(bind, in_shardings=jax.NamedSharding(mesh, jax.P("data"))).lower(x)
    jax.jit(jax.shard_map(bind, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))).lower(
        x
    )
    jax.export.export(jax.jit(bind))(x)
    assert seen == [(False, False), (True, False), (False, False), (False, True)]


def test_a_batching_rule_is_told_the_axis_even_with_nothing_mapped():
    spy, seen = _spy(), []

    def batch(axis, args, dims):
        seen.append((axis.name, axis.size, axis.spmd_name, axis.explicit_mesh_axis, *dims))
        results, out_dims = transforms.batch_inline(
            lambda x: [x, x + jax.lax.axis_index("i")], axis, args, dims
        )
        seen.append(out_dims)
        return results[0], None

    batching.fancy_primitive_batchers[spy] = batch
    jax.vmap(lambda: spy.bind(jnp.int32(1)), axis_name="i", axis_size=3)()
    assert seen == [("i", 3, None, None, None), [None, 0]]


def test_float64_can_be_switched_on_for_part_of_a_trace(on_cpu):
    @jax.jit
    def total(x):
        with jax.enable_x64():
            return x.astype("float64").sum().astype("float32")

    assert total(jnp.array([1e8, 1, -1e8])) == 1
