#!/usr/bin/python3
"""Times reads of IMMEDIATE tables against plain views and plain tables, at rest and under 1,000 writes a second.

    scripts/with-cluster.sh build bench/immediate.py
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median, quantiles

from common import Session, fresh_database, report
from harness import duet
from harness.estimate import estimate
from harness.servers import ON_TIME, Templates
from harness.side import Load
from harness.workloads import PGBENCH

DATABASE = "immediate"
GROUPS = 10
WRITES_A_SECOND = 1000
# Far fewer, so that each read has new commits to see and cannot reuse the work of the one before.
READS_A_SECOND = 100
ROUNDS = 3
CHANGE = "amount = random() * 1e6, customer = random() * 10000"


@dataclass(frozen=True)
class Shape:
    name: str
    query: str
    read: str  # With {} for the relation.


SHAPES = [
    Shape("sum", "SELECT shop, sum(amount) FROM sales GROUP BY shop", "SELECT * FROM {} WHERE shop = 3"),
    Shape(
        "join",
        "SELECT region, sum(amount) FROM sales JOIN shops USING (shop) GROUP BY region",
        "SELECT * FROM {} WHERE region = 3",
    ),
    Shape("top", "SELECT id, amount FROM sales ORDER BY amount DESC, id LIMIT 10", "SELECT * FROM {}"),
    Shape(
        "distinct",
        "SELECT shop, count(DISTINCT customer) FROM sales GROUP BY shop",
        "SELECT * FROM {} WHERE shop = 3",
    ),
]


def load(session: Session, group_rows: int) -> None:
    session.run(
        "CREATE TABLE shops AS SELECT shop, shop AS region FROM generate_series(0, %s - 1) shop;"
        "ALTER TABLE shops ADD PRIMARY KEY (shop);"
        "CREATE TABLE sales(id int PRIMARY KEY, shop int NOT NULL, customer int NOT NULL, amount int NOT NULL);"
        "INSERT INTO sales SELECT id, id %% %s, random() * 10000, random() * 1e6 FROM generate_series(1, %s) id;"
        "CREATE INDEX ON sales(shop); CREATE INDEX ON sales(amount DESC, id); CREATE TABLE elsewhere(n int)",
        GROUPS,
        GROUPS,
        GROUPS * group_rows,
    )
    session.run("VACUUM ANALYZE")


def pgbench(script: Path, sql: str, *options: str) -> list[str]:
    script.write_text(f"{sql};\n")
    return ["pgbench", "--no-vacuum", "--protocol=prepared", f"--file={script}", *options, DATABASE]


def read_milliseconds(sql: str, seconds: int, paced: bool) -> list[float]:
    """Of one client. The first reads, which fill its caches, are left out."""
    with tempfile.TemporaryDirectory() as directory:
        options = [f"--time={seconds}", "--log", f"--log-prefix={directory}/log"]
        options += [f"--rate={READS_A_SECOND}"] if paced else []
        subprocess.run(pgbench(Path(directory, "read.sql"), sql, *options), check=True, capture_output=True)
        entries = [line.split() for line in next(Path(directory).glob("log.*")).read_text().splitlines()]
    # A paced read's time includes how late it started, which is logged last.
    times = [(int(entry[2]) - (int(entry[-1]) if paced else 0)) / 1000 for entry in entries]
    return times[len(times) // 10 :]


@contextmanager
def writing(sql: str) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory:
        command = pgbench(Path(directory, "write.sql"), sql, f"--rate={WRITES_A_SECOND}", "--client=2", "--time=3600")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as writers:
            try:
                yield
                if writers.poll() is not None:
                    raise SystemExit("the writers stopped")
            finally:
                writers.terminate()


def alternate(shape: Shape, rival: str, seconds: int, paced: bool) -> tuple[list[float], list[float]]:
    """The times of `rival` and of the stream table. They take turns, so that a drifting machine hits both alike."""
    theirs: list[float] = []
    ours: list[float] = []
    for _ in range(ROUNDS):
        theirs += read_milliseconds(shape.read.format(rival), seconds, paced)
        ours += read_milliseconds(shape.read.format("current"), seconds, paced)
    return theirs, ours


def p99(times: list[float]) -> float:
    return quantiles(times, n=100, method="inclusive")[-1]


def measure(session: Session, shape: Shape, rows: int, seconds: int) -> bool:
    session.run(f"CREATE VIEW plain_view AS {shape.query}; CREATE TABLE plain_table AS {shape.query}")
    session.run("SELECT pgtrickle.create_stream_table('current', %s, refresh_mode => 'IMMEDIATE')", shape.query)
    session.run("ANALYZE plain_table, current")
    table, resting = alternate(shape, "plain_table", 1, paced=False)
    with writing("INSERT INTO elsewhere VALUES (1)"):
        table_beside, beside = alternate(shape, "plain_table", 1, paced=True)
    with writing(f"\\set id random(1, {rows})\nUPDATE sales SET {CHANGE} WHERE id = :id"):
        view, busy = alternate(shape, "plain_view", seconds, paced=True)
    wrong = sorted(session.rows("TABLE current")) != sorted(session.rows("TABLE plain_view"))
    session.run("DROP VIEW plain_view; DROP TABLE plain_table, current")
    if wrong:
        raise SystemExit(f"{shape.name}: the table differs from its query")
    print(f"\n{shape.name}: median and p99 in ms")
    for label, times in {
        "at rest, plain table": table,
        "at rest, IMMEDIATE": resting,
        "other tables written, plain table": table_beside,
        "other tables written, IMMEDIATE": beside,
        "source written, plain view": view,
        "source written, IMMEDIATE": busy,
    }.items():
        print(f"  {label:34} {median(times):9.3f} {p99(times):9.3f}")
    return all([
        report("  Times faster than the view, median", median(view) / median(busy), 30, at_least=True),
        report("  Times faster than the view, p99", p99(view) / p99(busy), 10, at_least=True),
        report("  Times a plain table, at rest", median(resting) / median(table), 1.5, at_least=False),
        report("  Times a plain table, beside writes", median(beside) / median(table_beside), 1.5, at_least=False),
    ])


def compare_writers(rounds: int, scale: int) -> bool:
    """pgbench's throughput beside its four stream tables, as a share of that without the extension."""
    modes = {mode: Templates(scale, replace(PGBENCH, refresh_mode=mode)) for mode in ("AUTO", "IMMEDIATE")}
    shares: dict[str, list[float]] = {mode: [] for mode in modes}
    for number in range(1, rounds + 1):
        for mode, templates in modes.items():
            figures = duet.play(templates, ON_TIME, Load(clients=1, lead_in=1, seconds=2), number)
            shares[mode].append(figures["tps_ratio"])
    for mode, samples in shares.items():
        print(f"{mode}: {estimate(samples)} of the throughput")
    return report("Points lost", 100 * (median(shares["AUTO"]) - median(shares["IMMEDIATE"])), 2, at_least=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--group-rows", type=int, default=100_000, help=f"in each of {GROUPS} groups")
    parser.add_argument("--seconds", type=int, default=10, help=f"in each of {ROUNDS} rounds under writes")
    parser.add_argument("--shape", action="append", choices=[shape.name for shape in SHAPES], help="default: all")
    parser.add_argument("--writers", type=int, metavar="ROUNDS", help="instead, compare pgbench's throughput with AUTO's")
    parser.add_argument("--scale", type=int, default=10, help="pgbench's, for --writers")
    options = parser.parse_args()
    if options.writers:
        return int(not compare_writers(options.writers, options.scale))
    with fresh_database(DATABASE) as session:
        load(session, options.group_rows)
        met = {
            shape.name: measure(session, shape, GROUPS * options.group_rows, options.seconds)
            for shape in SHAPES
            if shape.name in (options.shape or [shape.name])
        }
    # The other shapes are shown beside the sum's bars, but have none of their own.
    return int(not met.get("sum", True))


if __name__ == "__main__":
    sys.exit(main())
