"""Loads two clusters at the same time, each sharing one core with its client.

A machine's speed drifts by far more than the effects measured here, but it drifts for both clusters alike. And
since neither is ever paused, schedules and deferral behave as they do in service.
"""

import os
import time
from contextlib import ExitStack
from dataclasses import replace

from harness.servers import ABSENT, Configuration, Templates
from harness.side import Figures, Load, Side, compared

# Slower swaps let each core's own drift through. Faster ones would hit enough transactions to show in the p99.
SWAP_SECONDS = 0.05
SWAP_SECONDS_AT_A_RATE = 0.5  # There are far fewer transactions then.
# The measurement begins this much early, so that it is over before pgbench is.
MARGIN_SECONDS = 0.2


def swap_cores(sides: list[Side], start: float, seconds: int, every: float) -> None:
    """Each side gets both cores for equal times, since their speeds differ."""
    cores = sorted(os.sched_getaffinity(0))[-2:]
    for turn in range(round(seconds / every)):
        cores.reverse()
        for side, core in zip(sides, cores, strict=True):
            side.pin(core)
        time.sleep(max(0, start + (turn + 1) * every - time.time()))


def play(templates: Templates, configuration: Configuration, load: Load, number: int) -> Figures:
    """One round of `configuration` against the extension absent."""
    return play_windows(templates, configuration, load, number, windows=1)[0]


def play_windows(
    templates: Templates, configuration: Configuration, load: Load, number: int, windows: int
) -> list[Figures]:
    """The same, with the load's seconds measured that many times in a row."""
    order = -1 if number % 2 else 1
    every = SWAP_SECONDS if load.rate is None else SWAP_SECONDS_AT_A_RATE
    with ExitStack() as stack:
        sides = [
            Side(stack.enter_context(templates.running_copy(each)), each) for each in (ABSENT, configuration)[::order]
        ]
        for side in sides:
            side.start(replace(load, seconds=load.seconds * windows), number)
        start = sides[0].started - MARGIN_SECONDS
        swap_cores(sides, start, load.lead_in, every)
        readings = [[side.counters()] for side in sides]
        for window in range(windows):
            swap_cores(sides, start + load.lead_in + window * load.seconds, load.seconds, every)
            for side, taken in zip(sides, readings, strict=True):
                taken.append(side.counters())
        figures = [side.figures(taken, cores=1) for side, taken in zip(sides, readings, strict=True)]
    return list(map(compared, *figures[::order]))
