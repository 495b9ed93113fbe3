"""The mask of a linen model's norms."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from jaxnorm._common import checks
from jaxnorm._linen import batch, intercept
from jaxnorm._tools.mask import owned
from jaxnorm._tools.trees import Path

_LABEL = "jaxnorm_label"
_NORMS = (*owned.norm_classes(nn), batch.BatchExtras)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Label:
    """Put among a module's parameters, to say where they are stored.

    A module's own path would not do: `linen.jit` traces only the first of several equal modules,
    unless their variables differ in structure.
    """

    path: Path


def _labelled(tree: Mapping[str, Any], path: Path = ()) -> dict[str, Any]:
    return {_LABEL: _Label(path)} | {
        name: _labelled(value, (*path, name)) if isinstance(value, Mapping) else value
        for name, value in tree.items()
    }


def norm_mask(
    model: nn.Module, variables: Mapping[str, Any], /, *args: object, **kwargs: Any
) -> Any:
    """Booleans shaped like `variables["params"]`: true for the parameters of norms.

    The norms are found by their class, whatever their names, by tracing
    `model.apply(variables, *args, **kwargs)`. Nothing is computed, and the variables may be
    abstract. A norm that the call does not reach is false. A `WeightNorm`'s scales are true, and
    the kernel that it wraps, like that of a `ConvBatchNorm`, is false.

    Example:
        >>> model, x = nn.Sequential([nn.Dense(4), nn.RMSNorm()]), jnp.ones((2, 3))
        >>> norm_mask(model, model.init(jax.random.key(0), x), x)
        {'layers_0': {'bias': False, 'kernel': False}, 'layers_1': {'scale': True}}
    """
    with checks.error_context("norm_mask"):
        if not isinstance(model, nn.Module):
            raise checks.InputTypeError(
                f"it takes a linen module, but got a {type(model).__name__}. For NNX, use "
                "jaxnorm.nnx.norm_mask."
            )
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise checks.InputTypeError(
                "variables must hold 'params', as init returns them. Pass {'params': params}."
            )
    norms: set[Path] = set()

    def note(
        proceed: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        context: InterceptorContext,
    ) -> object:
        module = context.module
        if isinstance(module, _NORMS) and module.scope and module.has_variable("params", _LABEL):
            norms.add(module.get_variable("params", _LABEL).path)
        return proceed(*args, **kwargs)

    def run(variables: Mapping[str, Any]) -> None:
        # Any stream of keys, such as dropout's, falls back on that of the parameters.
        rngs = {"params": jax.random.key(0)}
        options: dict[str, Any] = {"mutable": nn.DenyList("params"), "rngs": rngs, **kwargs}
        model.apply(variables, *args, **options)

    with intercept.intercepting(note):
        jax.eval_shape(run, {**variables, "params": _labelled(variables["params"])})

    def belongs(keys: jax.tree_util.KeyPath, _: object) -> bool:
        # The metadata of a partitioned parameter adds a key of another kind.
        *path, name = (key.key for key in keys if isinstance(key, jax.tree_util.DictKey))
        return tuple(path) in norms and owned.is_own(name)

    mask = jax.tree.map_with_path(belongs, variables["params"])
    owned.warn_if_empty(mask)
    return mask
