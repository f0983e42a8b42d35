#!/usr/bin/python3
"""Times partition events and a small refresh, at 10 and at 1,000 partitions.

    scripts/with-cluster.sh build bench/partitions.py

Each statement is also timed on a twin of the source that no stream table reads.
"""

import argparse
import statistics
import sys
from collections import defaultdict

from common import Session, fresh_database, report

ROLLUPS = {
    "by_time": "SELECT date_trunc('hour', at) AS hour, count(*), sum(n), max(n) FROM events GROUP BY 1",
    "by_device": "SELECT device, count(*), avg(n) FROM events GROUP BY 1",
}
TABLES = ("twin", "events")
SMALL = "10 new rows"
SMALL_EACH_ROUND = 20

# Seconds, by event and by what was timed: a table's statement, or a rollup's refresh.
Times = dict[tuple[str, str], list[float]]


def day(number: int) -> str:
    return f"timestamptz '2000-01-01Z' + {number} * interval '24 h'"


def bounds(number: int) -> str:
    return f"FOR VALUES FROM ({day(number)}) TO ({day(number + 1)})"


def fill(table: str, number: int, rows: int) -> str:
    return (
        f"INSERT INTO {table} SELECT {day(number)} + i * interval '24 h' / {rows}, i % 10, i "
        f"FROM generate_series(0, {rows - 1}) i"
    )


class Trial:
    def __init__(self, session: Session, partitions: int, rows: int) -> None:
        self.session, self.partitions, self.rows = session, partitions, rows
        self.times: Times = defaultdict(list)
        for table in TABLES:
            session.run(f"CREATE TABLE {table}(at timestamptz, device int, n int) PARTITION BY RANGE (at)")
            for number in range(partitions):
                name = f"{table}_{number}"
                session.run(f"CREATE TABLE {name} PARTITION OF {table} {bounds(number)}; {fill(name, number, rows)}")
        for name, query in ROLLUPS.items():
            session.run("SELECT pgtrickle.create_stream_table(%s, %s, 'manual', 'DIFFERENTIAL')", name, query)
        session.run("VACUUM ANALYZE")

    def event(self, label: str, statement: str) -> None:
        """`statement` has {0} for the table."""
        for table in TABLES:
            self.times[label, table].append(self.session.timed(statement.format(table)))
        for name in ROLLUPS:
            self.times[label, name].append(self.session.timed("SELECT pgtrickle.refresh_stream_table(%s)", name))
            action = self.session.value("SELECT action FROM pgtrickle.get_refresh_history(%s, 1)", name)
            if action not in ("DIFFERENTIAL", "NO_DATA"):
                raise SystemExit(f"{name} took a {action} refresh after: {label}")

    def round(self) -> None:
        number = self.partitions
        attach = f"ALTER TABLE {{0}} ATTACH PARTITION {{0}}_new {bounds(number)}"
        refill = fill("{0}_new", number, self.rows)
        for _ in range(SMALL_EACH_ROUND):
            self.event(SMALL, fill("{0}", number - 1, 10))
        self.event("create", f"CREATE TABLE {{0}}_new PARTITION OF {{0}} {bounds(number)}")
        self.event("fill", refill)
        self.event("detach", "ALTER TABLE {0} DETACH PARTITION {0}_new")
        self.event("attach", attach)
        self.event("detach concurrently", "ALTER TABLE {0} DETACH PARTITION {0}_new CONCURRENTLY")
        self.event("attach", attach)
        self.event("vacuum full", "VACUUM FULL {0}_new")
        self.event("truncate", "TRUNCATE {0}_new")
        self.event("fill", refill)
        self.event("drop", "DROP TABLE {0}_new")

    def milliseconds(self, label: str, what: str) -> float:
        return 1000 * statistics.median(self.times[label, what])

    def show(self) -> None:
        print(f"\n{self.partitions} partitions of {self.rows} rows; medians in ms")
        titles = ["alone", "as a source", *ROLLUPS]
        print(f"{'':20}", *(f"{title:>12}" for title in titles))
        for label in dict.fromkeys(label for label, _ in self.times):
            print(f"{label:20}", *(f"{self.milliseconds(label, what):12.2f}" for what in (*TABLES, *ROLLUPS)))


def measure(partitions: int, rows: int, rounds: int) -> Trial:
    with fresh_database("partitions") as session:
        session.run("SET synchronous_commit = off")
        trial = Trial(session, partitions, rows)
        for _ in range(rounds):
            trial.round()
        for name in ROLLUPS:
            if session.rows("SELECT * FROM pgtrickle.verify_stream_table(%s)", name) != [(0, 0)]:
                raise SystemExit(f"{name} differs from its query")
        trial.show()
        return trial


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=1000, help="in each partition")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    few, many = (measure(partitions, options.rows, options.rounds) for partitions in (10, 1000))
    print()
    met = [
        report(
            f"Small refresh of {name}, 1,000 partitions against 10",
            many.milliseconds(SMALL, name) / few.milliseconds(SMALL, name), 2, at_least=False,
        )
        for name in ROLLUPS
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
