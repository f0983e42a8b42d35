"""How long after its commit a change shows in a stream table, as a reader that polls sees it."""

import time
from bisect import bisect_left
from statistics import quantiles

from harness.freshness import await_right_tables
from harness.servers import Configuration, Templates
from harness.side import Figures, Load, Side

SCHEDULE = "100ms"
LOAD = Load(clients=4, lead_in=1, seconds=4, rate=1000)
POLL_SECONDS = 0.002


def lag(templates: Templates, configuration: Configuration, seed: int) -> Figures:
    """Each transaction adds a history row, so the nth commit shows once teller_history counts n more."""
    entries = "SELECT sum(entries) FROM teller_history"
    with templates.running_copy(configuration) as server:
        side = Side(server, configuration)
        session = side.session
        for name in server.workload.stream_tables:
            session.run("SELECT pgtrickle.alter_stream_table(%s, schedule => %s)", name, SCHEDULE)
        before = session.value(entries)
        counts, times = [], []
        side.start(LOAD, seed)
        while side.pgbench.poll() is None:
            counts.append(session.value(entries) - before)
            times.append(time.time())
            time.sleep(POLL_SECONDS)
        await_right_tables(session, server.workload)
        counts.append(session.value(entries) - before)
        times.append(time.time())
        commits = sorted(each.ended for each in side.transactions())
    # The last commits are left out, since polling stopped before they showed.
    start = side.started + LOAD.lead_in
    lags = [
        1000 * (times[bisect_left(counts, number)] - commit)
        for number, commit in enumerate(commits, 1)
        if start <= commit < start + LOAD.seconds - 1
    ]
    percentiles = quantiles(lags, n=100)
    return {"p50_ms": percentiles[49], "p99_ms": percentiles[98]}


def play(templates: Templates, configurations: list[Configuration], number: int) -> dict[str, Figures]:
    return {each.name: lag(templates, each, number) for each in configurations}
