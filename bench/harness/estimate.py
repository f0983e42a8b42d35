"""A median with a confidence interval that assumes nothing about the shape of the noise."""

from dataclasses import dataclass
from math import comb
from statistics import median

CONFIDENCE = 0.95
FEWEST_SAMPLES = 6  # Even the range of five holds the median less often than that.


@dataclass(frozen=True)
class Estimate:
    median: float
    low: float
    high: float
    samples: int

    def __str__(self) -> str:
        number = "{:,.0f}" if self.median >= 100 else "{:.3f}"
        interval = f" ({number} to {number})" if self.samples > 1 else ""
        return (number + interval).format(self.median, self.low, self.high)


def estimate(samples: list[float]) -> Estimate:
    """Each sample falls below the true median with probability one half, so ranks give the interval."""
    ordered = sorted(samples)
    size = len(ordered)
    trimmed = 0
    while 2 * sum(comb(size, below) for below in range(trimmed + 2)) / 2**size <= 1 - CONFIDENCE:
        trimmed += 1
    return Estimate(median(ordered), ordered[trimmed], ordered[-1 - trimmed], size)
