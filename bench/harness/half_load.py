"""Latency at a fixed rate: half of what the same clients manage without the extension.

Nothing is pinned, so the clusters cannot run together. They take short turns instead, in a shuffled order.
"""

import os
import random
import time
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from harness.duet import MARGIN_SECONDS
from harness.servers import ABSENT, Configuration, Templates
from harness.side import Figures, Load, Side, compared

SATURATION_RUNS = 3
# Two clusters differ for as long as they last, if only by where their memory lies.
ROUNDS_PER_CLUSTER = 6


def take_turn(side: Side, load: Load, seed: int) -> Figures:
    side.start(load, seed)
    time.sleep(load.lead_in - MARGIN_SECONDS)
    before = side.counters()
    time.sleep(load.seconds)
    return side.figures([before, side.counters()], cores=len(os.sched_getaffinity(0)))[0]


class HalfLoad:
    """Its clusters start when needed, and last no longer than `stack`."""

    def __init__(self, stack: ExitStack, templates: Templates, load: Load) -> None:
        self._stack = stack
        self._templates = templates
        self._sides: dict[str, Side] = {}
        # On a cluster of its own: a baseline worn by saturation would flatter the others.
        with templates.running_copy(ABSENT) as server:
            saturated = [take_turn(Side(server, ABSENT), load, run) for run in range(SATURATION_RUNS)]
        self._load = replace(load, rate=median(figures["tps"] for figures in saturated) / 2)

    def _side(self, configuration: Configuration) -> Side:
        if configuration.name not in self._sides:
            server = self._stack.enter_context(self._templates.running_copy(configuration))
            self._sides[configuration.name] = Side(server, configuration)
            os.sync()  # Or the kernel would write the copy out during a turn.
        return self._sides[configuration.name]

    def play(self, configurations: list[Configuration], number: int) -> dict[str, Figures]:
        """One round. Every cluster gets the same transactions at the same moments."""
        if number % ROUNDS_PER_CLUSTER == 1:
            self._stack.close()
            self._sides.clear()
        sides = [self._side(each) for each in random.sample((ABSENT, *configurations), len(configurations) + 1)]
        figures = {side.configuration.name: take_turn(side, self._load, number) for side in sides}
        baseline = figures.pop(ABSENT.name)
        return {name: compared(baseline, each) for name, each in figures.items()}
