"""Whether the stream tables kept up. Low overhead counts for nothing if they did not."""

import sys
import time
from itertools import pairwise

from common import Session
from harness.workloads import SCHEDULE_SECONDS, Workload

CATCH_UP_SECONDS = 60


def await_right_tables(session: Session, workload: Workload) -> None:
    """Once the load has stopped, the scheduler alone must bring every table to its query."""
    deadline = time.time() + CATCH_UP_SECONDS
    while session.value("SELECT sum(pending_rows) FROM pgtrickle.change_buffer_sizes()") and time.time() < deadline:
        time.sleep(0.1)
    require_right_tables(session, workload, deadline=0)


def await_peer(session: Session, workload: Workload) -> None:
    """What a peer cost is still worth knowing if its table is wrong."""
    try:
        require_right_tables(session, workload, time.time() + CATCH_UP_SECONDS)
    except SystemExit as failure:
        print(f"The peer {failure}", file=sys.stderr)


def require_right_tables(session: Session, workload: Workload, deadline: float) -> None:
    for name, query in workload.stream_tables.items():
        # A peer may add columns of its own.
        stored = f"SELECT {', '.join(session.columns(query))} FROM {name}"
        while differing := session.value(
            f"WITH query AS ({query}) SELECT count(*) "
            f"FROM ((TABLE query EXCEPT ALL {stored}) UNION ALL ({stored} EXCEPT ALL TABLE query)) rows"
        ):
            if time.time() > deadline:
                raise SystemExit(f"FAILED: {name} differs from its query in {differing} rows")
            time.sleep(0.2)


def refresh_figures(session: Session, workload: Workload, first_write: float, start: float, end: float) -> dict[str, float]:
    completed = differential = 0
    staleness = 0.0
    for name in workload.stream_tables:
        history = session.rows(
            "SELECT extract(epoch FROM data_timestamp)::float8, extract(epoch FROM end_time)::float8, action "
            "FROM pgtrickle.get_refresh_history(%s, 1000000) WHERE status = 'COMPLETED' ORDER BY refresh_id",
            name,
        )
        actions = [action for _, ended, action in history if start <= ended < end]
        completed += len(actions)
        differential += actions.count("DIFFERENTIAL")
        # Contents are oldest just before the next refresh replaces them.
        for (right_as_of, shown, _), (_, replaced, _) in pairwise(history):
            if shown < end and replaced > start:
                staleness = max(staleness, min(replaced, end) - max(right_as_of, first_write))
    return {
        "refreshes_completed": completed / (len(workload.stream_tables) * (end - start) / SCHEDULE_SECONDS),
        "differential_share": differential / max(completed, 1),
        "staleness_seconds": staleness,
    }
