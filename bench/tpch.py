"""Times refreshes on a workload derived from TPC-H, and checks every answer.

    scripts/with-cluster.sh build /usr/bin/python3 bench/tpch.py

Exits with 1 if a bar is missed, an answer is wrong or a refresh is not of the expected kind.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

from common import Session, connect, fresh_database, print_heading, print_row, report
from harness.workloads import read_questions

SQL = Path(__file__).with_suffix("")
PARTS = ["speedup", "auto", "growth"]
TIMED_ROUNDS = 3
GROWTH_ROUNDS = 9
GROWTH_QUERIES = {
    "aggregate": "SELECT account_id, count(*), sum(amount) FROM payment GROUP BY account_id",
    "join": "SELECT p.id, name, amount FROM account a JOIN payment p ON account_id = a.id",
    "outer_join": "SELECT p.id, name, amount FROM account a LEFT JOIN payment p ON account_id = a.id",
    "window": "SELECT id, rank() OVER (PARTITION BY account_id ORDER BY amount) FROM payment",
}

Queries = dict[str, str]


def create(db: Session, name: str, query: str, mode: str) -> None:
    db.run("SELECT pgtrickle.create_stream_table(%s, %s, 'manual', %s)", name, query, mode)


def refresh(db: Session, name: str) -> float:
    return db.timed("SELECT pgtrickle.refresh_stream_table(%s)", name)


def last_action(db: Session, name: str) -> str:
    return str(db.value("SELECT action FROM pgtrickle.get_refresh_history(%s, 1)", name))


def check_action(db: Session, name: str, expected: str) -> None:
    if (action := last_action(db, name)) != expected:
        sys.exit(f"the refresh of {name} was {action}, not {expected}")


def check_answer(db: Session, name: str, query: str) -> None:
    columns = db.value(
        "SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum) FROM pg_attribute"
        " WHERE attrelid = %s::regclass AND attnum > 0",
        name,
    )
    wrong = db.value(
        f"SELECT count(*) FROM (SELECT FROM (SELECT {columns}, 1 AS side FROM {name}"
        f" UNION ALL SELECT *, -1 FROM ({query}) expected) sides GROUP BY {columns} HAVING sum(side) <> 0) wrong"
    )
    if wrong:
        sys.exit(f"{name} differs from its query in {wrong} rows")


def load(scale: float, questions: Queries) -> Session:
    """Generates the data and a materialized view of each question, which also warms the cache."""
    db = fresh_database("tpch")
    db.run((SQL / "generator.sql").read_text())
    db.run("CALL generate(%s)", scale)
    db.run((SQL / "indexes.sql").read_text())
    db.run("VACUUM ANALYZE")
    for name, query in questions.items():
        db.run(f"CREATE MATERIALIZED VIEW {name}_view AS {query}")
    return db


def report_empty_answers(db: Session, questions: Queries) -> bool:
    """A lone NULL counts as empty. Scales below the default may have some."""
    empty = [q for q in questions if not db.rows(f"SELECT FROM {q}_view answer WHERE answer IS NOT NULL")]
    return report(" ".join(["Empty answers", *empty]), len(empty), 0, at_least=False)


def measure_speedups(db: Session, questions: Queries, share: float) -> tuple[list[float], float]:
    """Also returns the worst first refresh, as a share of twice the query's time plus 10 ms."""
    stream: dict[str, list[float]] = defaultdict(list)
    view: dict[str, list[float]] = defaultdict(list)
    for _ in range(1 + TIMED_ROUNDS):
        db.run("CALL change(%s)", share)
        for name in questions:
            stream[name].append(refresh(db, name))
            view[name].append(db.timed(f"REFRESH MATERIALIZED VIEW {name}_view"))
            check_action(db, name, "DIFFERENTIAL")
            check_answer(db, name, f"TABLE {name}_view")

    print_heading(
        f"A {share:.1%} change", "Question", "Materialized view, ms", "Stream table, ms", "Speed-up", "First, ms"
    )
    speedups = []
    for name in questions:
        view_time, stream_time = median(view[name][1:]), median(stream[name][1:])
        speedups.append(view_time / stream_time)
        print_row(name, view_time * 1000, stream_time * 1000, speedups[-1], stream[name][0] * 1000)
    print_row("Geometric mean", "", "", geometric_mean(speedups), "")
    print()
    return speedups, max(stream[name][0] / (2 * median(view[name]) + 0.01) for name in questions)


def run_speedup(db: Session, questions: Queries) -> list[bool]:
    for name, query in questions.items():
        create(db, name, query, "DIFFERENTIAL")
    small, first = measure_speedups(db, questions, 0.001)
    large, _ = measure_speedups(db, questions, 0.01)
    for name in questions:
        db.run("SELECT pgtrickle.drop_stream_table(%s)", name)
    return [
        report("Mean speed-up at 0.1%", geometric_mean(small), 30, at_least=True),
        report("Least speed-up at 0.1%", min(small), 2, at_least=True),
        report("Mean speed-up at 1%", geometric_mean(large), 8, at_least=True),
        report("Least speed-up at 1%", min(large), 1, at_least=True),
        report("Worst first refresh over its allowance", first, 1, at_least=False),
    ]


def run_auto(db: Session, questions: Queries) -> list[bool]:
    for name, query in questions.items():
        create(db, f"{name}_auto", query, "AUTO")
        create(db, f"{name}_full", query, "FULL")
        create(db, f"{name}_warm", query, "FULL")
    db.run("CALL change(0.5)")
    # Otherwise whichever refresh reads the new rows first would pay for setting their hint bits.
    db.run("VACUUM ANALYZE orders, lineitem, partsupp")

    print_heading("A 50% change", "Question", "FULL, ms", "AUTO, ms", "AUTO chose", "AUTO / FULL")
    ratios = []
    for name in questions:
        db.run(f"REFRESH MATERIALIZED VIEW {name}_view")
        # The view may have another plan. Without this, whichever came first would read the other's pages in.
        refresh(db, f"{name}_warm")
        auto, full = refresh(db, f"{name}_auto"), refresh(db, f"{name}_full")
        check_action(db, f"{name}_full", "FULL")
        check_answer(db, f"{name}_auto", f"TABLE {name}_view")
        check_answer(db, f"{name}_full", f"TABLE {name}_view")
        ratios.append(auto / full)
        print_row(name, full * 1000, auto * 1000, last_action(db, f"{name}_auto"), ratios[-1])
    print_row("Geometric mean", "", "", "", geometric_mean(ratios))
    print()
    return [report("Mean AUTO / FULL at 50%", geometric_mean(ratios), 1.3, at_least=False)]


def load_payments(size: int) -> Session:
    db = fresh_database(f"growth_{size}")
    db.run((SQL / "growth.sql").read_text())
    db.run("CALL generate(%s)", size)
    db.run("VACUUM ANALYZE")
    for name, query in GROWTH_QUERIES.items():
        create(db, f"st_{name}", query, "DIFFERENTIAL")
    return db


def run_growth(scale: float) -> list[bool]:
    small = round(1_000_000 * scale)
    large = 10 * small
    databases = {size: load_payments(size) for size in (small, large)}
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    # The sizes take turns, so that a drifting machine slows both alike.
    for round_number in range(1 + GROWTH_ROUNDS):
        for size, db in databases.items():
            db.run("CALL change(%s, %s)", size, round_number)
            for name in GROWTH_QUERIES:
                times[name, size].append(refresh(db, f"st_{name}"))
                check_action(db, f"st_{name}", "DIFFERENTIAL")

    print_heading("A 100-row change", "Query", f"{small:,} rows, ms", f"{large:,} rows, ms", "Ratio")
    ratios = {}
    for name, query in GROWTH_QUERIES.items():
        for db in databases.values():
            check_answer(db, f"st_{name}", query)
        small_time, large_time = median(times[name, small][1:]), median(times[name, large][1:])
        ratios[name] = large_time / small_time
        print_row(name, small_time * 1000, large_time * 1000, ratios[name])
    print()
    return [
        report(f"Cost at 10x the size, {name}", ratio, 1.5, at_least=False) for name, ratio in ratios.items()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--questions", nargs="+", type=int, choices=range(1, 23), default=range(1, 23), metavar="N"
    )
    parser.add_argument("--scale", type=float, default=0.1, help="0.1, the default, is 150,000 orders")
    options = parser.parse_args()
    every_question = read_questions(SQL)
    questions = {f"q{number}": every_question[f"q{number}"] for number in options.questions}

    # Compiling would slow the baseline at this size, and autovacuum would land in arbitrary timings.
    connect().configure(jit="off", autovacuum="off")
    verdicts = []
    if {"speedup", "auto"} & set(options.parts):
        db = load(options.scale, questions)
        verdicts.append(report_empty_answers(db, questions))
        if "speedup" in options.parts:
            verdicts += run_speedup(db, questions)
        if "auto" in options.parts:
            verdicts += run_auto(db, questions)
    if "growth" in options.parts:
        verdicts += run_growth(options.scale)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
