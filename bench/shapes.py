"""Times the refreshes of everyday views against REFRESH MATERIALIZED VIEW, and checks every answer.

    scripts/with-cluster.sh build /usr/bin/python3 bench/shapes.py

Exits with 1 if a bar is missed, an answer is wrong or a small change is not applied as a delta.
"""

import argparse
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, median

from common import Session, fresh_database, print_heading, print_row, report

SCHEMAS = ["traffic", "shop"]
ONE, SMALL, LARGE = 1, 30, 10_000
ROUNDS = {ONE: 3, SMALL: 5, LARGE: 3}
# Of tables and indexes alike, so that an index-only scan counts.
ROWS_READ = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE oid >= 16384"


@dataclass
class Shape:
    """Times are in seconds."""

    name: str
    query: str
    view_creation: float = 0
    view_refresh: float = 0
    creation: float = 0
    refreshes: dict[int, float] = field(default_factory=dict)
    scheduled: float = 0
    rows_read: int = 0

    def speedup(self, size: int) -> float:
        return self.view_refresh / self.refreshes[size]


def load(schema: str, rows: int, only: str) -> tuple[Session, list[Shape]]:
    text = (Path(__file__).with_suffix("") / f"{schema}.sql").read_text().replace(":rows", str(rows))
    setup, views = text.split("-- views\n")
    db = fresh_database(schema)
    db.run(setup)
    db.run("VACUUM ANALYZE")
    shapes = [Shape(name, query) for name, query in re.findall(r"^(\w+): (.*)", views, re.MULTILINE)]
    return db, [shape for shape in shapes if re.search(only, shape.name)]


def create(db: Session, shapes: list[Shape], with_views: bool) -> None:
    """The views are timed before any advised index exists."""
    for shape in shapes:
        if with_views:
            shape.view_creation = db.timed(f"CREATE MATERIALIZED VIEW plain AS {shape.query}")
            shape.view_refresh = min(db.timed("REFRESH MATERIALIZED VIEW plain") for _ in range(2))
            db.run("DROP MATERIALIZED VIEW plain")
        shape.creation = db.timed("SELECT pgtrickle.create_stream_table(%s, %s, 'manual')", shape.name, shape.query)
    for shape in shapes:
        advice = "SELECT value FROM pgtrickle.explain_st(%s) WHERE property = 'index advice'"
        for (statement,) in db.rows(advice, shape.name):
            db.run(statement)
    db.run("VACUUM ANALYZE")
    db.run("CHECKPOINT")


def refresh(db: Session, shape: Shape) -> float:
    return db.timed("SELECT pgtrickle.refresh_stream_table(%s)", shape.name)


def latest(db: Session, shape: Shape) -> tuple[str, str, float]:
    sql = "SELECT action, refresh_reason, duration_ms FROM pgtrickle.get_refresh_history(%s, 1)"
    action, reason, milliseconds = db.rows(sql, shape.name)[0]
    return action, reason, milliseconds / 1000


def require_delta(db: Session, shape: Shape) -> None:
    action, reason, _ = latest(db, shape)
    if action not in ("DIFFERENTIAL", "NO_DATA"):
        sys.exit(f"the refresh of {shape.name} was {action}: {reason}")


def time_refreshes(db: Session, shapes: list[Shape], size: int) -> None:
    """The first round, which makes the plans, is left out."""
    times: dict[str, list[float]] = {shape.name: [] for shape in shapes}
    for _ in range(1 + ROUNDS[size]):
        db.run("CALL change(%s)", size)
        for shape in shapes:
            times[shape.name].append(refresh(db, shape))
            if size < LARGE:
                require_delta(db, shape)
    for shape in shapes:
        shape.refreshes[size] = median(times[shape.name][1:])


def count_rows(db: Session, shapes: list[Shape]) -> None:
    db.run("CALL change(%s)", SMALL)
    for shape in shapes:
        db.run("BEGIN")
        before = db.value(ROWS_READ)
        refresh(db, shape)
        shape.rows_read = int(db.value(ROWS_READ) - before)
        db.run("COMMIT")


def time_scheduled(db: Session, shapes: list[Shape]) -> None:
    def schedule(text: str) -> None:
        for shape in shapes:
            db.run("SELECT pgtrickle.alter_stream_table(%s, schedule => %s)", shape.name, text)

    schedule("1s")
    times: dict[str, list[float]] = {shape.name: [] for shape in shapes}
    for _ in range(1 + ROUNDS[SMALL]):
        db.run("CALL change(%s)", SMALL)
        changed = db.value("SELECT clock_timestamp()")
        done = "SELECT data_timestamp > %s FROM pgtrickle.pgt_stream_tables WHERE pgt_name = %s"
        for shape in shapes:
            while not db.value(done, changed, shape.name):
                time.sleep(0.5)
            require_delta(db, shape)
            times[shape.name].append(latest(db, shape)[2])
    schedule("manual")
    for shape in shapes:
        shape.scheduled = median(times[shape.name][1:])


def verify(db: Session, shapes: list[Shape]) -> None:
    for shape in shapes:
        if any(difference := db.rows("SELECT missing_rows, extra_rows FROM pgtrickle.verify_stream_table(%s)", shape.name)[0]):
            sys.exit(f"{shape.name} differs from its query: {difference}")


def measure(schema: str, rows: int, only: str, timed: bool) -> list[Shape]:
    db, shapes = load(schema, rows, only)
    with db:
        create(db, shapes, with_views=timed)
        time_refreshes(db, shapes, SMALL)
        count_rows(db, shapes)
        if timed:
            time_refreshes(db, shapes, ONE)
            time_scheduled(db, shapes)
            time_refreshes(db, shapes, LARGE)
            verify(db, shapes)
    return shapes


def report_speed(shapes: list[Shape]) -> list[bool]:
    print_heading("Speed-up over the materialized view", "View", "Its refresh, ms", "1 row", "30 rows", "30 rows, scheduled", "10,000 rows", "Creation / its", "Rows read for 30")
    columns = [
        [shape.speedup(ONE) for shape in shapes],
        small := [shape.speedup(SMALL) for shape in shapes],
        scheduled := [shape.view_refresh / shape.scheduled for shape in shapes],
        large := [shape.speedup(LARGE) for shape in shapes],
        creation := [shape.creation / shape.view_creation for shape in shapes],
    ]
    for shape, *cells in zip(shapes, *columns, strict=True):
        print_row(shape.name, shape.view_refresh * 1000, *cells, str(shape.rows_read))
    print_row("Geometric mean", "", *map(geometric_mean, columns), "")
    print()
    return [
        report("Mean speed-up at 30 rows", geometric_mean(small), 100, at_least=True),
        report("Least speed-up at 30 rows", min(small), 20, at_least=True),
        report("Mean scheduled speed-up at 30 rows", geometric_mean(scheduled), 100, at_least=True),
        report("Mean speed-up at 10,000 rows", geometric_mean(large), 2, at_least=True),
        report("Least speed-up at 10,000 rows", min(large), 0.5, at_least=True),
        report("Mean creation time over the view's", geometric_mean(creation), 2.5, at_least=False),
        report("Worst creation time over the view's", max(creation), 10, at_least=False),
    ]


def report_growth(small: list[Shape], large: list[Shape]) -> bool:
    print_heading("Rows read for a change of 30", "View", "Table", "Ten times the table")
    for before, after in zip(small, large, strict=True):
        print_row(before.name, str(before.rows_read), str(after.rows_read))
    print()
    growth = max(after.rows_read / max(before.rows_read, 1) for before, after in zip(small, large, strict=True))
    return report("Worst growth in rows read", growth, 2, at_least=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=500_000, help="in each schema's large table")
    parser.add_argument("--schema", choices=SCHEMAS, action="append", help="default: both")
    parser.add_argument("--only", default="", help="a pattern for the names of the views")
    parser.add_argument("--growth", action="store_true", help="also count the rows read in ten times the table")
    options = parser.parse_args()
    schemas = options.schema or SCHEMAS
    shapes = [shape for schema in schemas for shape in measure(schema, options.rows, options.only, True)]
    met = report_speed(shapes)
    if options.growth:
        large = [shape for schema in schemas for shape in measure(schema, 10 * options.rows, options.only, False)]
        met.append(report_growth(shapes, large))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
