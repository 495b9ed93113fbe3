"""How far each layer's running statistics are from those of a batch."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxnorm._layers.accumulator import Accumulator
from jaxnorm._tools import trees
from jaxnorm._tools.statistics.collect import Accumulators, Stored

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEAD = 1e-2
"""A variance below this fraction of epsilon leaves the output a standard deviation under 0.1."""


@dataclasses.dataclass(frozen=True, eq=False)
class Channels:
    """One layer's findings, each a NumPy array with the shape of its running mean.

    Attributes:
        mean_gap: |batch mean - running mean|, in running standard deviations.
        std_ratio: The batch's standard deviation over the running one, both with epsilon. This and
            the gap are NaN where a statistic is bad, or the batch has too few elements.
        dead: The channel is constant: its variance in the batch is at most epsilon / 100.
        bad_batch: The batch's statistics are not finite.
        bad_running: The running ones are not finite, or the variance is negative.
    """

    mean_gap: np.ndarray
    std_ratio: np.ndarray
    dead: np.ndarray
    bad_batch: np.ndarray
    bad_running: np.ndarray


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """The result of `diagnose`, which prints as a table with a row for each layer.

    A gap of 0 and a ratio of 1 mean that evaluation treats the batch as training does.

    Attributes:
        layers: For each layer's path, in the order of their calls, the arrays `mean_gap`,
            `std_ratio`, `dead`, `bad_batch` and `bad_running`, with an entry for each channel.

    Example:
        >>> import jax, jaxnorm
        >>> layer, x = jaxnorm.BatchNorm(epsilon=0.0), jnp.array([[1.0, 7.0], [5.0, 7.0]])
        >>> diagnosis = jaxnorm.diagnose(layer, layer.init(jax.random.key(0), x, False), x)
        >>> channels = diagnosis.layers["(model)"]
        >>> print(channels.mean_gap, channels.std_ratio, channels.dead)
        [3. 7.] [2. 0.] [False  True]
    """

    layers: Mapping[str, Channels]

    def __repr__(self) -> str:
        titles = "layer", "channels", "median gap", "max gap", "min ratio", "max ratio", "dead"
        rows: list[tuple[str, ...]] = [(*titles, "bad batch", "bad running")]
        for name, layer in self.layers.items():
            _, median, largest = _min_median_max(layer.mean_gap.round(3))  # Hides rounding error.
            narrowest, _, widest = _min_median_max(layer.std_ratio)
            figures = (f"{value:.3g}" for value in (median, largest, narrowest, widest))
            counts = (str(flags.sum()) for flags in _flags(layer).values())
            rows.append((name, str(layer.dead.size), *figures, *counts))
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
        )

    def plot(self) -> "Figure":
        """Draws each channel's gap and ratio, and counts the flagged ones. Needs matplotlib."""
        from matplotlib import pyplot, ticker

        layers, rows = list(self.layers.values()), np.arange(len(self.layers))
        figure, (gaps, ratios, flagged) = pyplot.subplots(
            ncols=3, sharey=True, figsize=(11, 1.5 + 0.3 * len(rows)), layout="constrained"
        )
        for ax, field, ideal in ((gaps, "mean_gap", 0), (ratios, "std_ratio", 1)):
            ax.axvline(ideal, color="gray", linestyle=":")
            for row, layer in zip(rows, layers, strict=True):
                values = getattr(layer, field).ravel()
                heights = row + np.linspace(-0.3, 0.3, values.size + 2)[1:-1]
                ax.plot(values, heights, ".", color="C0", alpha=0.5, clip_on=False)
        # Linear near 0, which a log scale could not show.
        gaps.set_xscale("symlog", linthresh=0.1)
        ratios.set_xscale("symlog", linthresh=0.01, linscale=0.5)
        gaps.set(xlabel="mean gap, in running deviations", xlim=(0, max(1, gaps.get_xlim()[1])))
        ratios.set(xlabel="batch std / running std", xlim=(0, max(10, ratios.get_xlim()[1])))
        for index, label in enumerate(_flags(layers[0])):
            counts = [_flags(layer)[label].sum() for layer in layers]
            flagged.barh(rows + (index - 1) / 4, counts, 1 / 4, color=f"C{index + 1}", label=label)
        flagged.set(xlabel="channels", xlim=(0, max(1, flagged.get_xlim()[1])))
        flagged.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        figure.legend(loc="outside upper right", ncols=3, frameon=False)
        gaps.set(yticks=rows, yticklabels=list(self.layers), ylim=(len(rows) - 0.5, -0.5))
        return figure


def _flags(layer: Channels) -> dict[str, np.ndarray]:
    return {"dead": layer.dead, "bad batch": layer.bad_batch, "bad running": layer.bad_running}


def _min_median_max(values: np.ndarray) -> np.ndarray:
    """Ignores NaNs."""
    known = values[~np.isnan(values)]
    return np.quantile(known, [0, 0.5, 1], method="higher") if known.size else np.full(3, np.nan)


def compare(stored: Stored, found: Accumulators) -> Diagnosis:
    return Diagnosis({trees.name(path): _channels(stored[path], found[path]) for path in found})


def _channels(stored: Mapping[str, jax.Array], total: Accumulator) -> Channels:
    mean, var, epsilon, pivot, shift, prescale, scaled_var, count = (
        np.asarray(value, np.complex128 if np.iscomplexobj(value) else np.float64)
        for value in (stored["mean"], stored["var"], total.layer.epsilon, *total.moments)
    )
    bad_batch = np.asarray(total.nonfinite_batches) > 0
    bad_running = ~(np.isfinite(mean) & np.isfinite(var) & (var >= 0))
    comparable, batch_var = ~bad_batch & ~bad_running, scaled_var * prescale**2
    if np.any(total.layer.unbiased_variance):
        batch_var *= count / np.maximum(count - 1, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        std = np.sqrt(var + epsilon)
        gap, ratio = abs(pivot + shift - mean) / std, np.sqrt(batch_var + epsilon) / std
    return Channels(
        mean_gap=np.where(comparable & (count > 0), gap, np.nan),
        std_ratio=np.where(comparable & (count > 1), ratio, np.nan),
        dead=~bad_batch & (count > 1) & (batch_var <= _DEAD * epsilon),
        bad_batch=bad_batch,
        bad_running=bad_running,
    )
