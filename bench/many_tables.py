"""1,000 stream tables on 5 s schedules: what does idling cost, are starts spread out, and is the cap kept?

scripts/with-cluster.sh build /usr/bin/python3 bench/many_tables.py [--scale 0.1]
"""

import argparse
import time
from bisect import bisect_left
from itertools import accumulate

from common import Session, fresh_database, report

PERIOD = 5
WINDOW = 0.25
IDLE_SECONDS = 30  # Long enough to include the scheduler's periodic survey.
SOURCES = 10


def create_tables(session: Session, tables: int) -> None:
    for source in range(SOURCES):
        session.run(f"CREATE TABLE source_{source} (id serial PRIMARY KEY)")
    for table in range(tables):
        query = f"SELECT id FROM source_{table % SOURCES}"
        session.run(f"SELECT pgtrickle.create_stream_table('copy_{table}', '{query}', '{PERIOD}s')")


def idle_share(session: Session) -> float:
    session.run("VACUUM ANALYZE")  # Or autovacuum would work through the catalogs that creation filled.
    time.sleep(3 * PERIOD)  # The first visits compile each table and find it idle.
    before = session.extension_cpu_seconds()
    time.sleep(IDLE_SECONDS)
    return (session.extension_cpu_seconds() - before) / IDLE_SECONDS


def busy_refreshes(session: Session) -> tuple[float, list[tuple[float, float]]]:
    """Keeps all sources changing. Returns when the last whole period began, and each refresh's start and end."""
    began = time.time()
    while time.time() < began + 3 * PERIOD + 1:
        session.run(";".join(f"INSERT INTO source_{source} DEFAULT VALUES" for source in range(SOURCES)))
        time.sleep(WINDOW)
    refreshes = session.rows(
        "SELECT extract(epoch FROM start_time)::float8, extract(epoch FROM end_time)::float8 "
        "FROM pgtrickle.refresh_timeline(1000000) "
        f"WHERE status = 'COMPLETED' AND start_time >= to_timestamp({began})"
    )
    return began + 2 * PERIOD, [(start, end) for start, end in refreshes]


def busiest_window(starts: list[float]) -> int:
    return max((bisect_left(starts, start + WINDOW) - index for index, start in enumerate(starts)), default=0)


def most_at_once(refreshes: list[tuple[float, float]]) -> int:
    steps = sorted(step for start, end in refreshes for step in ((start, 1), (end, -1)))
    return max(accumulate(change for _, change in steps), default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of stream tables")
    tables = max(1, round(1000 * parser.parse_args().scale))

    session = fresh_database("many_tables")
    # Other work on the machine must not make the scheduler defer: fewer starts would be easier to spread.
    session.configure(**{"pg_trickle.load_shed_threshold": 0})
    cap = int(session.value("SHOW pg_trickle.max_concurrent_refreshes"))
    create_tables(session, tables)
    idle = idle_share(session)
    period_start, refreshes = busy_refreshes(session)

    starts = sorted(start for start, _ in refreshes if period_start <= start < period_start + PERIOD)
    busiest, at_once = busiest_window(starts) / max(1, len(starts)), most_at_once(refreshes)
    print("| Stream tables | Idle CPU | Starts in a period | Busiest 250 ms | Most at once |")
    print("|--:|--:|--:|--:|--:|")
    print(f"| {tables:,} | {idle:.1%} | {len(starts):,} | {busiest:.1%} | {at_once} |\n")
    met = [
        report("Idle CPU, % of a core", 100 * idle, 2, at_least=False),
        report("Starts in a period, % of the tables", 100 * len(starts) / tables, 95, at_least=True),
        report("Busiest 250 ms, % of a period's starts", 100 * busiest, 15, at_least=False),
        report("Refreshes at once", at_once, cap, at_least=False),
    ]
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
