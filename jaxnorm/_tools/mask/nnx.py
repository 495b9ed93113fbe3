"""The mask of an NNX model's norms."""

import jax
from flax import nnx

from jaxnorm._common import checks
from jaxnorm._nnx import convert
from jaxnorm._tools.mask import owned


def _is_node(value: object) -> bool:
    return isinstance(value, nnx.Variable | nnx.Module)


def _own_variables(norm: nnx.Module) -> list[object]:
    """Those in its attributes, or in containers such as a weight norm's dict, but not in layers."""
    attributes = [value for name, value in vars(norm).items() if owned.is_own(name)]
    return jax.tree.leaves(attributes, is_leaf=_is_node)


def norm_mask(model: nnx.Module) -> nnx.State:
    """`jaxnorm.norm_mask` for NNX: booleans shaped like `nnx.state(model, nnx.Param)`.

    It needs no call of the model, which may be abstract.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.RMSNorm(4, rngs=rngs))
        >>> nnx.to_pure_dict(norm_mask(model))
        {'layers': {0: {'bias': False, 'kernel': False}, 1: {'scale': True}}}
    """
    with checks.error_context("norm_mask"):
        layers = convert.modules(model).values()
    norms = [layer for layer in layers if isinstance(layer, owned.norm_classes(nnx))]
    # By identity, as a shared variable appears in the state under only one of its paths.
    theirs = {id(variable) for norm in norms for variable in _own_variables(norm)}
    parameters = nnx.state(model, nnx.Param, graph=True)
    mask = jax.tree.map(lambda variable: id(variable) in theirs, parameters, is_leaf=_is_node)
    owned.warn_if_empty(mask)
    return mask
