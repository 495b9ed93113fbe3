"""Finds out which norm a PyTorch module computes, by running a copy of it.

Names and attributes are only hints. A form is accepted if it gives the module's outputs at several
magnitudes, in both modes, with the module's own weights and with random ones, and its gradient.
"""

import copy
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxnorm._common.checks import InputError, Shape
from jaxnorm._tools.pytorch import forms
from jaxnorm._tools.pytorch.forms import Form
from jaxnorm._tools.pytorch.tensors import KEYS, to_numpy

type _State = Mapping[str, np.ndarray]

_TOLERANCE = 1e-5
_MOST_FEATURES = 2**20
_TINY = 1e-10
"""A magnitude of x at which any epsilon in use outweighs the variance."""


def identify(layer: Any, is_batch_norm: bool) -> tuple[Form, dict[str, np.ndarray]]:
    """The form that reproduces the layer, and its weights under the names of PyTorch's norms.

    `is_batch_norm` says that it derives from PyTorch's, and so has a momentum.
    """
    tensors = dict(layer.named_parameters()) | dict(layer.named_buffers())
    features = _features(layer, tensors)
    groups = getattr(layer, "num_groups", None)
    for roles in _roles(tensors) if features else ():
        state = {role: to_numpy(name, tensors[name]) for role, name in roles.items()}
        state |= {role: state[role].reshape(features) for role in state if role != KEYS["count"]}
        for shape, channels_first in _layouts(features):
            probe = _Probe(layer, roles, shape, channels_first, features)
            candidates = forms.candidates(features, roles, len(shape), groups, is_batch_norm)
            for form in candidates if probe.is_accepted() else ():
                form = form._replace(epsilon=probe.epsilon(form))
                if probe.agrees(form, state) and probe.updates_alike(form):
                    # A frozen batch norm keeps its weights as buffers, which do not train.
                    fixed = form.class_name == "BatchNorm" and not [*layer.parameters()]
                    return form._replace(fixed_parameters=fixed), state
    raise InputError(
        "the layer must compute a batch, instance, group, layer or RMS norm, but is a "
        f"{type(layer).__name__}, which none of them reproduces on a probe. For a whole model, or "
        "to fill a layer that you have built, use load_torch."
    )


def _features(layer: Any, tensors: Mapping[str, Any]) -> Shape:
    """The shape of the features, or () if these cannot be a norm's tensors."""
    shapes = {
        tuple(size for size in tensor.shape if size != 1)
        for name, tensor in tensors.items()
        if not name.endswith(KEYS["count"])
    }
    if not shapes:
        hints = ("normalized_shape", "num_features", "num_channels", "hidden_size")
        width = next((getattr(layer, name) for name in hints if hasattr(layer, name)), 8)
        shapes = {tuple(np.ravel(width).tolist())}
    shape = shapes.pop()
    return shape if not shapes and math.prod(shape) <= _MOST_FEATURES else ()


def _roles(tensors: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    """Each way to assign the tensors to PyTorch's names. Only the statistics go by their own."""
    statistics = KEYS["mean"], KEYS["var"], KEYS["count"]
    named = {role: name for role in statistics for name in tensors if name.endswith(role)}
    others = [name for name in tensors if name not in named.values()]
    if (KEYS["mean"] in named) == (KEYS["var"] in named):
        for roles in itertools.permutations(("weight", "bias"), len(others)):
            yield named | dict(zip(roles, others, strict=True))


def _layouts(features: Shape) -> Iterator[tuple[Shape, bool]]:
    """Shapes of x with channels last, and whether the module is to get them first."""
    for channels_first in (False, True) if len(features) == 1 else (False,):
        for leading in ((3, 5), (3, 5, 7), (3, 5, 2, 7), (7,)):
            yield (*leading, *features), channels_first


def _close(actual: np.ndarray | None, expected: np.ndarray) -> bool:
    """The comparison is false for a NaN on either side."""
    limit = _TOLERANCE * np.abs(expected).max()
    with np.errstate(invalid="ignore"):
        return actual is not None and bool(np.abs(actual - expected).max() <= limit)


class _Probe:
    """Runs a float32 copy of a module on inputs of one shape."""

    def __init__(
        self,
        layer: Any,
        roles: Mapping[str, str],
        shape: Shape,
        channels_first: bool,
        features: Shape,
    ) -> None:
        self.torch: Any = sys.modules["torch"]
        self.layer, self.roles, self.channels_first = layer, roles, channels_first
        random = np.random.default_rng(0)
        self.x, self.dy = random.normal(0.5, 1, (2, *shape)).astype(np.float32)
        # Weights of ones and zeros would hide which is which. These reach ReLU6's upper kink.
        self.random = {
            role: random.uniform(0.5, 4, features).astype(np.float32)
            for role in roles
            if role != KEYS["count"]
        }

    def _copy(self, state: _State, training: bool) -> Any:
        module = copy.deepcopy(self.layer).to("cpu", self.torch.float32).train(training)
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        for role, value in state.items():
            tensor = tensors[self.roles[role]]
            tensor.data = self.torch.tensor(value).reshape(tensor.shape)
        return module

    def _call(self, module: Any, x: Any) -> Any:
        if not self.channels_first:
            return module(x.clone())
        return module(x.movedim(-1, 1).contiguous().clone()).movedim(1, -1)

    def _result(self, function: Callable[[Any], Any], x: np.ndarray, gradient: bool) -> np.ndarray:
        # A dropout inside the module must not move the user's generator.
        with self.torch.random.fork_rng(devices=[]), self.torch.enable_grad():
            y = function(given := self.torch.tensor(x, requires_grad=True))
            if gradient:
                (y,) = self.torch.autograd.grad(y, given, self.torch.tensor(self.dy, dtype=y.dtype))
        return to_numpy("the output", y).astype(np.float64)

    def _run(
        self, x: np.ndarray, state: _State, training: bool = False, gradient: bool = False
    ) -> np.ndarray | None:
        """The module's output, or the gradient of x. None if it does not take such an x."""
        try:
            y = self._result(
                functools.partial(self._call, self._copy(state, training)), x, gradient
            )
        except Exception:  # The module's code may raise anything for a layout that it refuses.
            return None
        return y if y.shape == x.shape else None

    def _predict(
        self, form: Form, x: np.ndarray, state: _State, training: bool, gradient: bool = False
    ) -> np.ndarray:
        wide = {role: self.torch.tensor(value).double() for role, value in state.items()}
        return self._result(lambda x: form.apply(x.double(), wide, training), x, gradient)

    def is_accepted(self) -> bool:
        return self._run(self.x, self.random) is not None

    def epsilon(self, form: Form) -> float:
        """Measures epsilon, which need not be an attribute: a tiny x is divided by its root."""
        state = {
            role: value * np.float32({"weight": 1, KEYS["var"]: _TINY**2}.get(role, 0))
            for role, value in self.random.items()
        }
        x = self.x * np.float32(_TINY)
        if (y := self._run(x, state)) is None or not (size := np.abs(y).max()) > 0:
            return 0.0
        measured = float(np.abs(self._predict(form, x, state, False)).max() / size) ** 2
        if measured < 100 * _TINY**2:
            return 0.0
        stated = [value for value in vars(self.layer).values() if isinstance(value, float)]
        near = (value for value in stated if math.isclose(value, measured, rel_tol=1e-3))
        return next(near, float(f"{measured:.5g}"))

    def agrees(self, form: Form, own: _State) -> bool:
        own = {role: own[role].astype(np.float32) for role in self.random}
        # At sqrt(epsilon), it shows whether that is added to the variance or to its root.
        sizes = 1.0, math.sqrt(form.epsilon) or 1e-6, 1e3
        cases = [
            (self.x * np.float32(size), state, training, False)
            for state, training, size in itertools.product((self.random, own), (False, True), sizes)
        ]
        cases.append((self.x, self.random, True, True))
        return all(_close(self._run(*case), self._predict(form, *case)) for case in cases)

    def updates_alike(self, form: Form) -> bool:
        """Whether training moves the buffers as PyTorch's batch norm does, or not at all."""
        module, expected = self._copy(self.random, True), self._copy(self.random, True)
        self._call(module, self.torch.tensor(self.x))
        if form.trains:
            rows = self.torch.tensor(self.x.reshape(-1, *form.features))
            expected.__class__ = self.torch.nn.BatchNorm1d
            expected(rows)
        pairs = zip(module.buffers(), expected.buffers(), strict=True)
        return all(_close(*(buffer.detach().double().numpy() for buffer in pair)) for pair in pairs)
