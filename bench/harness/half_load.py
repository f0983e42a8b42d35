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


def take_turn(side: Side, load: Load, seed: int) -> Figures:
    side.start(load, seed)
    time.sleep(load.lead_in - MARGIN_SECONDS)
    before = side.counters()
    time.sleep(load.seconds)
    return side.figures(before, side.counters(), cores=len(os.sched_getaffinity(0)))


class HalfLoad:
    def __init__(self, stack: ExitStack, templates: Templates, configurations: list[Configuration], load: Load) -> None:
        self._sides = [
            Side(stack.enter_context(templates.running_copy(each)), each) for each in (ABSENT, *configurations)
        ]
        saturated = [take_turn(self._sides[0], replace(load, seconds=1), run) for run in range(SATURATION_RUNS)]
        self._load = replace(load, rate=median(figures["tps"] for figures in saturated) / 2)

    def play(self, number: int) -> dict[str, Figures]:
        """One round. Every cluster gets the same transactions at the same moments."""
        shuffled = random.sample(self._sides, len(self._sides))
        figures = {side.configuration.name: take_turn(side, self._load, number) for side in shuffled}
        baseline = figures.pop(ABSENT.name)
        return {name: compared(baseline, each) for name, each in figures.items()}
