"""Saturates two clusters at the same time, each sharing one core with its client.

A machine's speed drifts by far more than the effects measured here, but it drifts for both clusters alike. And
since neither is ever paused, schedules and deferral behave as they do in service.
"""

import os
import time
from contextlib import ExitStack

from harness.servers import ABSENT, Configuration, Templates
from harness.side import Figures, Load, Side, compared

# Slower swaps let each core's own drift through. Faster ones would hit enough transactions to show in the p99.
SWAP_SECONDS = 0.05
# The measurement begins this much early, so that it is over before pgbench is.
MARGIN_SECONDS = 0.1


def swap_cores(sides: list[Side], start: float, seconds: int) -> None:
    """Each side gets both cores for equal times, since their speeds differ."""
    cores = sorted(os.sched_getaffinity(0))[-2:]
    for turn in range(round(seconds / SWAP_SECONDS)):
        cores.reverse()
        for side, core in zip(sides, cores, strict=True):
            side.pin(core)
        time.sleep(max(0, start + (turn + 1) * SWAP_SECONDS - time.time()))


def play(templates: Templates, configuration: Configuration, load: Load, number: int) -> Figures:
    """One round of `configuration` against the extension absent."""
    order = -1 if number % 2 else 1
    with ExitStack() as stack:
        sides = [
            Side(stack.enter_context(templates.running_copy(each)), each) for each in (ABSENT, configuration)[::order]
        ]
        for side in sides:
            side.start(load, number)
        start = sides[0].started - MARGIN_SECONDS
        swap_cores(sides, start, load.lead_in)
        before = [side.counters() for side in sides]
        swap_cores(sides, start + load.lead_in, load.seconds)
        after = [side.counters() for side in sides]
        figures = [side.figures(first, last, cores=1) for side, first, last in zip(sides, before, after, strict=True)]
    return compared(*figures[::order])
