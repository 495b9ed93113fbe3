"""Which statistics one call of a batch norm normalizes by, and what it may store."""

import enum

from jaxnorm._layers.settings import BatchSettings


class Mode(enum.Enum):
    TRAINING = enum.auto()
    """Uses the batch's statistics, and updates the running ones."""
    EVALUATION = enum.auto()
    """Uses the running statistics."""
    FROZEN = enum.auto()
    """Uses the running statistics, whatever `use_running_average` says."""
    UNTRACKED = enum.auto()
    """Uses the batch's statistics, as the layer has no running ones."""
    COLLECTING = enum.auto()
    """Adds the batch's moments to an accumulator, for `recalibrate` or `diagnose`."""
    UNSPECIFIED = enum.auto()
    """Neither the layer nor the call says. Linen and NNX each raise an error of their own."""

    @property
    def uses_running_statistics(self) -> bool:
        return self in (Mode.EVALUATION, Mode.FROZEN)


def resolve(
    settings: BatchSettings, use_running_average: bool | None, *, has_accumulator: bool = False
) -> Mode:
    """The mode of a call that was given this `use_running_average`."""
    if not settings.track_running_stats:
        return Mode.UNTRACKED
    if has_accumulator:
        return Mode.COLLECTING
    if settings.frozen:
        return Mode.FROZEN
    if use_running_average is None:
        use_running_average = settings.use_running_average
    if use_running_average is None:
        return Mode.UNSPECIFIED
    return Mode.EVALUATION if use_running_average else Mode.TRAINING
