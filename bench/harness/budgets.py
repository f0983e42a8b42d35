"""Holds figures to bench/budgets.toml."""

import math
import tomllib
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from harness.estimate import Estimate


class Verdict(Enum):
    PASS = "pass"
    INCONCLUSIVE = "INCONCLUSIVE"
    FAIL = "FAIL"


@dataclass(frozen=True)
class Budget:
    at_least: float = -math.inf
    at_most: float = math.inf
    control: str | None = None  # The A/A figure that says whether the run could resolve this one.
    gate: bool = True  # False if it takes too long to measure, or to resolve, for anything but `make bench`.
    no_worse_than: float | None = None  # For a budget that is still missed: what the gate holds the figure to.

    def in_gate(self) -> "Budget":
        return self if self.no_worse_than is None else replace(self, at_most=self.no_worse_than)

    def holds(self, *values: float) -> bool:
        return all(self.at_least <= value <= self.at_most for value in values)

    def judge(self, figure: Estimate, quiet: bool) -> Verdict:
        if figure.high < self.at_least or figure.low > self.at_most:
            return Verdict.FAIL
        if self.holds(figure.low, figure.high) or (quiet and self.holds(figure.median)):
            return Verdict.PASS
        return Verdict.INCONCLUSIVE

    def __str__(self) -> str:
        bounds = (("at least", self.at_least), ("at most", self.at_most))
        return " and ".join(f"{words} {bound:g}" for words, bound in bounds if math.isfinite(bound))


_stated = tomllib.loads((Path(__file__).parents[1] / "budgets.toml").read_text())
BUDGETS = {name: Budget(**bounds) for name, bounds in _stated["budgets"].items()}
CONTROLS = {name: Budget(**bounds) for name, bounds in _stated["controls"].items()}


def is_quiet(control: str | None, figures: dict[str, Estimate]) -> bool:
    return control is not None and CONTROLS[control].holds(figures[control].low, figures[control].high)


def judge(figures: dict[str, Estimate], gate: bool = False) -> dict[str, Verdict]:
    """Of the budgets whose figures have been measured."""
    measured = {name: budget.in_gate() if gate else budget for name, budget in BUDGETS.items() if name in figures}
    return {name: budget.judge(figures[name], is_quiet(budget.control, figures)) for name, budget in measured.items()}
