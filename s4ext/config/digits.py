"""Prints scores with no more digits than their images support."""

from __future__ import annotations

import math
from dataclasses import dataclass

# From here on, one image is at most a tenth of a point.
_IMAGES_FOR_TENTHS = 1000
# From here on, no standard error is over a tenth of a point.
_IMAGES_FOR_HUNDREDTHS = 250_000


def decimals(images: int) -> int:
    """Of a percentage."""
    return (images >= _IMAGES_FOR_TENTHS) + (images >= _IMAGES_FOR_HUNDREDTHS)


def percent(share: float, images: int) -> str:
    """0% and 100% only where they are exact."""
    places = decimals(images)
    least = 10**-places / 100
    if 0 < share <= least / 2:
        return f"<{least:.{places}%}"
    if 1 - least / 2 <= share < 1:
        return f">{1 - least:.{places}%}"
    return f"{share:.{places}%}"


def error_points(error: float, images: int) -> str:
    """At least one image and one last digit: no score on a sample is exact."""
    places = decimals(images)
    return f"{max(100 * error, 100 / images, 10**-places):.{places}f}"


def percent_and_error(share: float, error: float, images: int) -> str:
    return f"{percent(share, images)} ±{error_points(error, images)}"


@dataclass(frozen=True)
class Scale:
    """How the scores of one `search.metric` are shown."""

    name: str
    factor: int
    """Turns a score into the figure that is plotted."""
    unit: str
    gain: str
    """What a gradient measures."""

    def text(self, score: float, images: int) -> str:
        if self.unit == "%":
            return percent(score, images)
        return f"{self.factor * score:.{decimals(images) + (2 if self.unit else 3)}f}"

    def gain_text(self, gain: float, error: float) -> str:
        """Down to the first digit of its standard error."""
        return f"{abs(self.factor) * gain:+z.{self._places(error or abs(gain))}f}"

    def error_text(self, error: float) -> str:
        return f"{abs(self.factor) * error:.{self._places(error)}f}"

    def _places(self, error: float) -> int:
        rounded = float(f"{abs(self.factor) * error:.1g}")
        return max(-math.floor(math.log10(rounded)), 0) if rounded else 0


SCALES = {
    "accuracy": Scale("accuracy", 100, "%", "accuracy points gained"),
    "balanced_accuracy": Scale("balanced accuracy", 100, "%", "balanced points gained"),
    "loss": Scale("loss", -1, "nats", "nats of loss saved"),
    "divergence": Scale("divergence", -1, "", "divergence saved"),
}
