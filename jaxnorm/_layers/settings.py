"""Records of a layer's attributes, which linen and NNX name alike."""

import dataclasses
from typing import Self, TypedDict

from jax.typing import ArrayLike, DTypeLike

from jaxnorm._common.checks import AxisName, Groups
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.activation import ActivationLike as ActivationLike
from jaxnorm._functions.renormalization import Limits as Limits
from jaxnorm._maths.problem import Implementation


# The linen modules inherit their fields from these two, and must keep their own repr and equality.
@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class NormOptions:
    """What every normalization of activations adds to Flax's arguments."""

    activation: ActivationLike = None
    zero_centered_scale: bool = False
    implementation: Implementation | None = None


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class BatchOptions:
    """What batch norm adds to those. `jaxnorm.BatchNorm` documents them."""

    unbiased_variance: bool = False
    debias: bool = False
    virtual_batch_size: int | None = None
    renorm_limits: Limits | None = None
    frozen: bool = False
    fixed_parameters: bool = False
    track_running_stats: bool = True
    sow_moments: bool = False


class BatchKeywords(TypedDict, total=False):
    """The momentum and the fields of `BatchOptions`, as `Unpack` takes only a TypedDict."""

    momentum: float | None
    unbiased_variance: bool
    debias: bool
    virtual_batch_size: int | None
    renorm_limits: Limits | None
    frozen: bool
    fixed_parameters: bool
    track_running_stats: bool
    sow_moments: bool


@dataclasses.dataclass(kw_only=True)
class Settings:
    """What every layer has. Each kind of layer extends it."""

    class_name: str
    epsilon: ArrayLike
    dtype: DTypeLike | None
    force_float32_reductions: bool

    @classmethod
    def of(cls, module: object) -> Self:
        """Fills each field from the module's attribute of the same name."""
        names = {field.name for field in dataclasses.fields(cls)}
        names -= {"class_name", "force_float32_reductions"}
        return cls(
            class_name=type(module).__name__,
            # Only some linen modules have this attribute.
            force_float32_reductions=getattr(module, "force_float32_reductions", True),
            **{name: getattr(module, name) for name in names},
        )

    def output_dtype(self, *operands: ArrayLike | DTypeLike | None) -> DTypeLike:
        """As in Flax: the layer's `dtype`, or else the one that the operands promote to."""
        return promote(*operands) if self.dtype is None else self.dtype


@dataclasses.dataclass(kw_only=True)
class NormSettings(NormOptions, Settings):
    axis_name: AxisName
    axis_index_groups: Groups


@dataclasses.dataclass(kw_only=True)
class BatchSettings(BatchOptions, NormSettings):
    use_running_average: bool | None
    axis: int
    momentum: float | None

    @property
    def counts_updates(self) -> bool:
        """Whether the layer has a `count` variable beside its mean and variance."""
        return bool(self.track_running_stats and (self.momentum is None or self.debias))
