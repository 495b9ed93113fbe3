"""One handle on a linen or an NNX layer, so that each test is written once."""

import functools

import jax
from flax import nnx, traverse_util

import jaxnorm


class Linen:
    def __init__(self, library, name, x, *extra, width=None, arguments=(), **options):
        self.module = getattr(library, name)(*arguments, **options)
        self.variables = self.module.init(jax.random.key(0), x, *extra)

    def __call__(self, *args, **kwargs):
        y, updates = self.module.apply(self.variables, *args, mutable=["batch_stats"], **kwargs)
        self.variables = self.variables | updates
        return y

    def __getitem__(self, name):
        return self.state()[name]

    def __setitem__(self, name, value):
        next(group for group in self.variables.values() if name in group)[name] = value

    def state(self):
        return {
            path[-1]: value for path, value in traverse_util.flatten_dict(self.variables).items()
        }

    def names(self):
        return set(self.state())

    def cast(self, dtype):
        self.variables = jax.tree.map(lambda array: array.astype(dtype), self.variables)

    def repeat(self, steps, x):
        """Calls the layer in a compiled loop."""

        def step(_, variables):
            return variables | self.module.apply(variables, x, mutable=["batch_stats"])[1]

        self.variables = jax.lax.fori_loop(0, steps, step, self.variables)

    def train(self):
        """Linen has no mode to set."""

    def grad(self, loss, x, *args, **kwargs):
        def run(params, x):
            variables = self.variables | {"params": params}
            return loss(
                self.module.apply(variables, x, *args, mutable=["batch_stats"], **kwargs)[0]
            )

        return jax.jit(jax.grad(run, (0, 1)))(self.variables.get("params", {}), x)

    def sown(self, x):
        return self.module.apply(self.variables, x, mutable=True)[1]["intermediates"]

    def recalibrate(self, *args, **kwargs):
        self.variables = jaxnorm.recalibrate(self.module, self.variables, *args, **kwargs)

    def diagnose(self, *args):
        return jaxnorm.diagnose(self.module, self.variables, *args)


class NNX:
    def __init__(self, library, name, x, *extra, width=None, arguments=(), **options):
        kind = getattr(library.nnx, name)
        self.module = kind(width or x.shape[-1], *arguments, rngs=nnx.Rngs(0), **options)

    def __call__(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def __getitem__(self, name):
        return getattr(self.module, name)[...]

    def __setitem__(self, name, value):
        getattr(self.module, name)[...] = value

    def state(self):
        return nnx.to_pure_dict(nnx.state(self.module))

    def names(self):
        return set(self.state())

    def cast(self, dtype):
        state = jax.tree.map(lambda array: array.astype(dtype), nnx.state(self.module))
        nnx.update(self.module, state)

    def repeat(self, steps, x):
        def step(_, module):
            module(x)
            return module

        nnx.fori_loop(0, steps, step, self.module)

    def train(self):
        self.module.train()

    def grad(self, loss, x, *args, **kwargs):
        graph, params, rest = nnx.split(self.module, nnx.Param, ...)

        def run(params, x):
            return loss(nnx.merge(graph, params, rest, copy=True)(x, *args, **kwargs))

        dparams, dx = jax.jit(jax.grad(run, (0, 1)))(params, x)
        return nnx.to_pure_dict(dparams), dx

    def sown(self, x):
        _, state = nnx.capture(self.module, nnx.Intermediate)(x)
        return {"moments": state["moments"].get_value()}

    def recalibrate(self, *args, **kwargs):
        jaxnorm.nnx.recalibrate(self.module, *args, **kwargs)

    def diagnose(self, *args):
        return jaxnorm.nnx.diagnose(self.module, *args)


def builder(api, library):
    return functools.partial(Linen if api == "linen" else NNX, library)
