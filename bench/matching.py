"""What it costs to look for a stream table that answers a query, and that each standard question finds its own.

    scripts/with-cluster.sh build /usr/bin/python3 bench/matching.py [PART...]

Exits with 1 if a bar is missed, or a question is answered wrongly or not from its table.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

from common import Session, fresh_database, print_heading, print_row, report
from harness import instructions
from harness.servers import Configuration, Maintainer, Templates, call
from harness.workloads import PGBENCH, read_questions

FOLDER = Path(__file__).parent
TABLES = 200
PLANNINGS = 21
# Without the first run, the second would pay for reading the definitions, and the tables would seem to save work.
LENGTHS = 300, 100, 600
ROWS = """
CREATE TABLE tickets (id int PRIMARY KEY, queue int, status int, minutes int, title text);
INSERT INTO tickets SELECT n, n % 250, n % 7, n % 90, 'ticket ' || n FROM generate_series(1, 5000) n;
ANALYZE tickets
"""
# They all read the table that the queries do, so none can be ruled out by its sources.
SHAPES = (
    "SELECT status, count(*), sum(minutes) FROM tickets WHERE queue = {} GROUP BY status",
    "SELECT id, title FROM tickets WHERE queue = {}",
)
STREAM_TABLES = {f"queue_{number}": SHAPES[number % 2].format(number) for number in range(TABLES)}
MATCHING = SHAPES[0].format(TABLES - 2)
BY_KEY = "SELECT * FROM tickets WHERE id = :id"
OF_TEN = "SELECT status, max(title) FROM tickets WHERE id BETWEEN :id AND :id + 9 GROUP BY 1"
# Each with pgbench's protocol. The simple one sends literals.
UNMATCHED = {
    "a row by its key": (BY_KEY, "prepared"),
    "a row by its key, as a literal": (BY_KEY, "simple"),
    "an aggregate of ten rows": (OF_TEN, "prepared"),
    "a row of a queue that has no table": (f"{BY_KEY} AND queue = {TABLES + 1}", "prepared"),
}


class Offerer(Maintainer):
    def create(self, session: Session, name: str, query: str, mode: str = "IMMEDIATE") -> bool:
        session.run("SELECT pgtrickle.create_stream_table(%s, %s, 'manual', %s, rewrite => true)", name, query, mode)
        return True


def added_planning_ms(db: Session, query: str) -> float:
    def planning_ms(setting: str) -> float:
        db.run("SET pg_trickle.rewrite = %s", setting)
        explain = f"EXPLAIN (SUMMARY, FORMAT JSON) {query}"
        return median(float(db.value(explain)[0]["Planning Time"]) for _ in range(PLANNINGS))

    return planning_ms("always") - planning_ms("off")


def is_answered(db: Session, query: str, table: str) -> bool:
    db.run("SET pg_trickle.rewrite = off")
    expected = db.rows(query)
    db.run("SET pg_trickle.rewrite = always")
    plan = db.rows(f"EXPLAIN (ANALYZE) {query}")
    scans = [line for (line,) in plan if "Scan" in line and " on " in line]
    from_table = bool(scans) and all(f" on {table} " in line for line in scans)
    return from_table and sorted(map(repr, db.rows(query))) == sorted(map(repr, expected))


def questions() -> bool:
    print_heading("Questions answered from their own tables", "Workload", "Answered", "Added planning, ms", "At most")
    met = True
    for name in ("tpch", "order_entry"):
        with fresh_database(name) as db:
            if name == "tpch":
                db.run((FOLDER / name / "generator.sql").read_text())
                db.run("CALL generate(0.002)")
                db.run((FOLDER / name / "indexes.sql").read_text())
            else:
                call("psql", "-X", "--set=ON_ERROR_STOP=1", "--set=scale=1", "-f", FOLDER / name / "schema.sql", name)
            db.run("ANALYZE")
            asked = read_questions(FOLDER / name)
            for table, query in asked.items():
                Offerer().create(db, table, query)
            db.run("ANALYZE")
            missed = [table for table, query in asked.items() if not is_answered(db, query, table)]
            added = [added_planning_ms(db, query) for query in asked.values()]
            answered = f"{len(asked) - len(missed)} of {len(asked)}" + "".join(f", not {table}" for table in missed)
            print_row(name, answered, median(added), max(added))
            met = met and not missed
    return met


def planning() -> bool:
    with fresh_database("planning") as db:
        db.run(ROWS)
        for name, query in STREAM_TABLES.items():
            Offerer().create(db, name, query)
        if not is_answered(db, MATCHING, f"queue_{TABLES - 2}"):
            sys.exit("the query is not answered from its table")
        return report(f"Milliseconds added to planning a match among {TABLES}", added_planning_ms(db, MATCHING), 1, False)


def misses() -> bool:
    workload = replace(PGBENCH, setup=(ROWS,), stream_tables=STREAM_TABLES, refresh_mode="IMMEDIATE")
    templates = Templates(1, workload, maintainer=Offerer())
    replanning = {"plan_cache_mode": "force_custom_plan"}
    met = True
    for label, (query, protocol) in UNMATCHED.items():
        templates.workload = replace(workload, script=f"\\set id random(1, 5000)\n{query};\n")
        without, among = (
            instructions.per_transaction(templates, Configuration(template, template, replanning), LENGTHS, protocol)
            for template in ("installed", "streams")
        )
        print(f"Instructions to plan and run {label}: {without:.0f} with no table, {among:.0f} with {TABLES}")
        percent = 100 * (among / without - 1)
        met = report(f"Percent of instructions that {TABLES} tables add to {label}", percent, 2, False) and met
    return met


def main() -> None:
    parts = {part.__name__: part for part in (questions, planning, misses)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    met = [parts[name]() for name in parser.parse_args().parts or parts]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
