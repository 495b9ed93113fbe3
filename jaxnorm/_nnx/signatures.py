"""The types of the constructors' `**keywords`, for editors and type checkers.

The defaults are not repeated here. They come from Flax's signatures and from `BatchOptions`.
"""

import collections
import inspect
from collections.abc import Mapping
from typing import TypedDict, get_args

from flax import nnx
from flax.typing import PromoteDtypeFn
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxnorm._common.checks import Axes, AxisName, Groups
from jaxnorm._layers.settings import ActivationLike, BatchKeywords, BatchOptions
from jaxnorm._maths.problem import Implementation


def spelled_out[Layer: type](layer: Layer) -> Layer:
    """Expands `**keywords`, with their defaults, in the signature that `help` shows."""
    constructor, *inherited = (
        vars(kind)["__init__"] for kind in layer.__mro__ if "__init__" in vars(kind)
    )
    signatures = map(inspect.signature, (*inherited, BatchOptions))
    known = collections.ChainMap(*(dict(other.parameters) for other in signatures))
    signature = inspect.signature(constructor)
    *named, rest = signature.parameters.values()
    (keywords,) = get_args(rest.annotation)
    listed = [
        known[name].replace(kind=inspect.Parameter.KEYWORD_ONLY, annotation=annotation)
        for name, annotation in keywords.__annotations__.items()
    ]
    constructor.__signature__ = signature.replace(parameters=[*named, *listed])
    return layer


class _Common(TypedDict, total=False):
    epsilon: float
    dtype: DTypeLike | None
    param_dtype: DTypeLike


class _Scaled(_Common, total=False):
    use_scale: bool
    promote_dtype: PromoteDtypeFn


class _OfActivations(_Scaled, total=False):
    scale_init: Initializer
    scale_metadata: Mapping[str, object]
    axis_name: AxisName
    axis_index_groups: Groups
    use_fast_variance: bool
    activation: ActivationLike
    zero_centered_scale: bool
    implementation: Implementation | None


class _Biased(_OfActivations, total=False):
    use_bias: bool
    bias_init: Initializer
    bias_metadata: Mapping[str, object]


class RMSNorm(_OfActivations, total=False):
    reduction_axes: Axes
    feature_axes: Axes


class LayerNorm(RMSNorm, _Biased):
    pass


class InstanceNorm(_Biased, total=False):
    feature_axes: Axes


class GroupNorm(_Biased, total=False):
    reduction_axes: Axes | None


class BatchNorm(_Biased, BatchKeywords, total=False):
    use_running_average: bool | None
    axis: int


class WeightNorm(_Scaled, total=False):
    feature_axes: Axes | None
    variable_filter: nnx.filterlib.Filter


class SpectralNorm(_Common, total=False):
    n_steps: int
    error_on_non_matrix: bool
    update_stats: bool
