"""A function from vector to vector that runs in two precisions, and its derivatives."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm.testing._layout import Vector, VectorLayout, join
from jaxnorm.testing._runtime import Program, Runtime

Mode = Literal["fwd", "rev"]
ArrayList = Sequence[jax.Array]


class Function:
    """A map from one list of real arrays to another.

    It runs as the user would run it or, when `wide`, in float64 on the CPU. Its derivatives are
    Functions too, with the tangent or cotangent as further inputs, so the rule under test at one
    order is the function to be differenced at the next.
    """

    def __init__(
        self,
        call: Callable[..., ArrayList],
        inputs: VectorLayout,
        outputs: VectorLayout,
        runtime: Runtime,
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._call, self._runtime = call, runtime
        self._derived: dict[tuple, Function] = {}
        self._programs: dict[bool, Program] = {}

    def __call__(self, point: Vector, wide: bool) -> Vector:
        with self._runtime.settings(wide):
            arrays = self._place(point, wide)
            return join(self._program(arrays, wide).run(*arrays))

    def uncompiled(self, point: Vector) -> Vector:
        """The value as the user would get it, with all of f's Python run again."""
        with self._runtime.settings(wide=False):
            return join(self._call(*self._place(point, wide=False)))

    def along(self, point: Vector, direction: Vector, wide: bool) -> Callable[[float], Vector]:
        """The map from t to the value at point + t * direction."""
        starts, slopes = self.inputs.split(point), self.inputs.split(direction)
        moving = [number for number in self.inputs.all if slopes[number].any()]
        with self._runtime.settings(wide):
            arrays = jax.device_put(self._place(point, wide))

        def path(step: float) -> Vector:
            with self._runtime.settings(wide):
                for number in moving:
                    values = starts[number] + step * slopes[number]
                    arrays[number] = self.inputs.leaves[number].place(values, wide)
                return join(self._program(arrays, wide).run(*arrays))

        return path

    def precision(self, point: Vector, wide: bool) -> np.dtype:
        """The coarsest dtype through which the inputs pass on their way to the outputs."""
        if wide in self._programs:
            return self._programs[wide].precision
        with self._runtime.settings(wide):
            return self._program(self._place(point, wide), wide).precision

    def forward(self, active: range) -> "Function":
        """(inputs, tangents of the active inputs) -> tangents of all outputs."""

        def call(*arrays: jax.Array) -> ArrayList:
            function, primals, tangents = self._restrict(arrays, active)
            return jax.jvp(function, primals, tangents)[1]

        return self._derive(("fwd", active), call, self.inputs[active], "tangent", self.outputs)

    def reverse(self, active: range, used: range) -> "Function":
        """(inputs, cotangents of the used outputs) -> cotangents of the active inputs."""

        def call(*arrays: jax.Array) -> ArrayList:
            function, primals, cotangents = self._restrict(arrays, active)

            # Differentiating sum(output * cotangent) spares matching each output's sharding.
            # Other outputs are dropped, which gives a custom rule symbolic zeros for them.
            def products(*primals: jax.Array) -> ArrayList:
                outputs = function(*primals)[used.start : used.stop]
                return [
                    jnp.sum(output * cotangent.astype(output.dtype))
                    for output, cotangent in zip(outputs, cotangents, strict=True)
                ]

            sums, pullback = jax.vjp(products, *primals)
            return pullback([jnp.ones_like(total) for total in sums])

        name = self.outputs.leaves[used.start].name
        gradients = VectorLayout(
            dataclasses.replace(leaf, name=f"grad({name}, {leaf.name})", weak=False, sharding=None)
            for leaf in self.inputs[active].leaves
        )
        return self._derive(("rev", active, used), call, self.outputs[used], "cotangent", gradients)

    def value_under(self, mode: Mode) -> "Function":
        """inputs -> outputs, as computed during differentiation, where a custom rule takes over."""

        def call(*arrays: jax.Array) -> ArrayList:
            if mode == "fwd":
                return jax.jvp(self._call, arrays, arrays)[0]
            return jax.vjp(self._call, *arrays)[0]

        return self._derive((mode,), call, VectorLayout([]), "", self.outputs)

    def shift_each(self, active: range) -> "Function":
        """(inputs, shifts of the active inputs) -> the outputs with each entry shifted in turn."""
        layout = self.inputs[active]
        numbers = layout.split(np.arange(layout.size, dtype=np.int32))

        def call(*arrays: jax.Array) -> ArrayList:
            function, primals, shifts = self._restrict(arrays, active)

            def shifted(entry: jax.Array) -> ArrayList:
                chosen = [number == entry for number in numbers]
                return function(
                    *(
                        jnp.where(mask.reshape(jnp.shape(primal)), primal + shift, primal)
                        for mask, primal, shift in zip(chosen, primals, shifts, strict=True)
                    )
                )

            return jax.lax.map(shifted, jnp.arange(layout.size, dtype=np.int32))

        stacked = VectorLayout(
            dataclasses.replace(leaf, shape=(layout.size, *leaf.shape))
            for leaf in self.outputs.leaves
        )
        return self._derive(("shift_each", active), call, layout, "shift", stacked)

    def _restrict(
        self, arrays: ArrayList, active: range
    ) -> tuple[Callable[..., ArrayList], ArrayList, ArrayList]:
        """The function of the active inputs alone, their values, and the remaining arrays."""
        count = len(self.inputs.leaves)

        def function(*primals: jax.Array) -> ArrayList:
            return self._call(*arrays[: active.start], *primals, *arrays[active.stop : count])

        return function, arrays[active.start : active.stop], arrays[count:]

    def _derive(
        self,
        key: tuple,
        call: Callable[..., ArrayList],
        probes: VectorLayout,
        role: str,
        outputs: VectorLayout,
    ) -> "Function":
        if key not in self._derived:
            named = (
                dataclasses.replace(leaf, name=f"{role}({leaf.name})") for leaf in probes.leaves
            )
            inputs = VectorLayout([*self.inputs.leaves, *named])
            self._derived[key] = Function(call, inputs, outputs, self._runtime)
        return self._derived[key]

    def _place(self, point: Vector, wide: bool) -> list[jax.typing.ArrayLike]:
        pairs = zip(self.inputs.leaves, self.inputs.split(point), strict=True)
        return [leaf.place(values, wide) for leaf, values in pairs]

    def _program(self, arrays: list[jax.typing.ArrayLike], wide: bool) -> Program:
        if wide not in self._programs:
            self._programs[wide] = self._runtime.compile(self._call, arrays, wide)
        return self._programs[wide]
