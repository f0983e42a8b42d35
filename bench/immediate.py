#!/usr/bin/python3
"""Times reads of IMMEDIATE tables against plain views and plain tables, at rest and under 1,000 writes a second.

Then it times one tenant's reads beside another's import, and inserts under triggers that check a quota.

    scripts/with-cluster.sh build bench/immediate.py
    scripts/with-cluster.sh build bench/immediate.py --bars    # only the figures that have a bar, in short rounds
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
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

PARTS = ("shapes", "tenants", "quota", "writers")

HELP_DESK = Path(__file__).with_name("helpdesk")
IMPORTED = 4500
# All in the largest company. The messages go to 500 of its issues.
IMPORT = """INSERT INTO message (company, issue, sender, content)
SELECT company, id, owner, 'Imported' FROM (SELECT * FROM issue WHERE company = uuid_of(0, 'company') LIMIT {}) issue,
  generate_series(1, {})"""
QUOTA = """CREATE FUNCTION check_quota() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  IF (SELECT sum(credits) FROM spent WHERE company = NEW.company) > 1e9 THEN RAISE 'over the quota'; END IF;
  RETURN NEW;
END $$;
CREATE TRIGGER early BEFORE INSERT ON meter FOR EACH ROW EXECUTE FUNCTION check_quota();
CREATE TRIGGER late AFTER INSERT ON meter FOR EACH ROW EXECUTE FUNCTION check_quota()"""
ROWS_READ = "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class WHERE oid >= 16384"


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
def writing(sql: str, rate: int = WRITES_A_SECOND) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory:
        command = pgbench(Path(directory, "write.sql"), sql, f"--rate={rate}", "--client=2", "--time=3600")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as writers:
            try:
                yield
                if writers.poll() is not None:
                    raise SystemExit("the writers stopped")
            finally:
                writers.terminate()


def alternate(read: str, rival: str, seconds: int, paced: bool) -> tuple[list[float], list[float]]:
    """The times of `rival` and of the stream table. They take turns, so that a drifting machine hits both alike."""
    theirs: list[float] = []
    ours: list[float] = []
    for _ in range(ROUNDS):
        theirs += read_milliseconds(read.format(rival), seconds, paced)
        ours += read_milliseconds(read.format("current"), seconds, paced)
    return theirs, ours


def p99(times: list[float]) -> float:
    return quantiles(times, n=100, method="inclusive")[-1]


def measure(session: Session, shape: Shape, rows: int, seconds: int) -> bool:
    session.run(f"CREATE VIEW plain_view AS {shape.query}; CREATE TABLE plain_table AS {shape.query}")
    session.run("SELECT pgtrickle.create_stream_table('current', %s, refresh_mode => 'IMMEDIATE')", shape.query)
    session.run("ANALYZE plain_table, current")
    table, resting = alternate(shape.read, "plain_table", 1, paced=False)
    with writing("INSERT INTO elsewhere VALUES (1)"):
        table_beside, beside = alternate(shape.read, "plain_table", 1, paced=True)
    with writing(f"\\set id random(1, {rows})\nUPDATE sales SET {CHANGE} WHERE id = :id"):
        view, busy = alternate(shape.read, "plain_view", seconds, paced=True)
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
        report("  Times faster than the view, median", median(view) / median(busy), 60, at_least=True),
        report("  Times faster than the view, p99", p99(view) / p99(busy), 10, at_least=True),
        report("  Times a plain table, at rest", median(resting) / median(table), 1.5, at_least=False),
        report("  Times a plain table, beside writes", median(beside) / median(table_beside), 1.2, at_least=False),
    ])


def load_help_desk(scale: int) -> None:
    command = ["psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", f"--set=scale={scale}"]
    subprocess.run([*command, f"--file={HELP_DESK / 'schema.sql'}", "--command=VACUUM ANALYZE", DATABASE], check=True)


def keep_question(session: Session, name: str, number: int) -> str:
    """Makes an IMMEDIATE table of it that only we refresh, and returns its query."""
    questions = re.split(r"^-- \d+: .*$", (HELP_DESK / "questions.sql").read_text(), flags=re.MULTILINE)
    query = questions[number].strip().rstrip(";")
    session.run("SELECT pgtrickle.create_stream_table(%s, %s, 'manual', 'IMMEDIATE')", name, query)
    session.run(f"CREATE INDEX ON {name} (company); ANALYZE {name}")
    return query


def print_reads(session: Session, table: str) -> None:
    [(folded, by_query, pending)] = session.rows(
        "SELECT reads_folded, reads_by_query, pending_rows FROM pgtrickle.pg_stat_stream_tables WHERE relid = %s::regclass",
        table,
    )
    print(f"  {folded} reads folded and {by_query} ran the query; {pending} changes are pending")


def measure_tenants(session: Session, seconds: int) -> bool:
    """The import goes on slowly, so that a read cannot reuse all the work of the one before."""
    session.run(f"CREATE VIEW plain_view AS {keep_question(session, 'current', 2)}")
    company = "\\set n random(1, 99)\nSELECT * FROM {} WHERE company = uuid_of(:n, 'company')"
    reads = {"one company": company, "one agent": company + " AND owner = uuid_of(:n * 50, 'agent')"}
    print(f"\nUnread messages, with {IMPORTED} of another company's changes pending: median and p99 in ms")
    met = []
    for label, read in reads.items():
        session.run("SELECT pgtrickle.refresh_stream_table('current')")
        session.run(IMPORT.format(500, IMPORTED // 500))
        with writing(IMPORT.format(1, 1), rate=READS_A_SECOND):
            view, ours = alternate(read, "plain_view", seconds, paced=True)
        for name, times in {"plain view": view, "IMMEDIATE": ours}.items():
            print(f"  {f'{label}, {name}':34} {median(times):9.3f} {p99(times):9.3f}")
        print_reads(session, "current")
        met.append(report(f"  Times the view, {label}", median(ours) / median(view), 1.5, at_least=False))
    for relation in ("current", "plain_view"):
        session.run(f"CREATE TEMP TABLE of_{relation} AS SELECT * FROM {relation} WHERE company = uuid_of(7, 'company')")
    if Counter(session.rows("TABLE of_current")) != Counter(session.rows("TABLE of_plain_view")):
        raise SystemExit("unread messages: the table differs from its query")
    session.run("DROP VIEW plain_view; DROP TABLE current")
    return all(met)


def insert_under_quota(session: Session, rows: int) -> tuple[float, int]:
    """Milliseconds for each row, and the rows and index entries that the statement read."""
    session.run("SELECT pgtrickle.refresh_stream_table('spent')")
    session.run("BEGIN")
    before = session.value(ROWS_READ)
    seconds = session.timed("INSERT INTO meter SELECT uuid_of(0, 'company'), now(), 1 FROM generate_series(1, %s)", rows)
    read = session.value(ROWS_READ) - before
    session.run("COMMIT")
    return 1000 * seconds / rows, read


def measure_quota(session: Session) -> bool:
    keep_question(session, "spent", 4)
    session.run(QUOTA)
    insert_under_quota(session, 20)
    rounds = [{rows: insert_under_quota(session, rows) for rows in (20, 200, 2000)} for _ in range(ROUNDS)]
    cost = {rows: median(each[rows][0] for each in rounds) for rows in rounds[0]}
    read = {rows: max(each[rows][1] for each in rounds) for rows in rounds[0]}
    print("\nAn insert under BEFORE and AFTER quota triggers: ms for each row, and rows read")
    for rows, milliseconds in cost.items():
        print(f"  {f'{rows} rows':34} {milliseconds:9.3f} {read[rows]:9}")
    print_reads(session, "spent")
    return all([
        report("  Rows read for 20", read[20], 5000, at_least=False),
        report("  Cost of a row among 2,000, to one among 20", cost[2000] / cost[20], 1.5, at_least=False),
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
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all but writers")
    parser.add_argument("--issues", type=int, default=4, help="tens of thousands, for tenants and quota")
    parser.add_argument("--writer-rounds", type=int, default=8, help="of comparing pgbench's throughput with AUTO's")
    parser.add_argument("--scale", type=int, default=10, help="pgbench's, for writers")
    parser.add_argument("--bars", action="store_true", help="every part, but only the sum, and in short rounds")
    if parser.parse_args().bars:
        parser.set_defaults(seconds=2, writer_rounds=3, scale=2)
    options = parser.parse_args()
    parts = options.part or (PARTS if options.bars else PARTS[:-1])
    shapes = [shape for shape in SHAPES if shape.name in (options.shape or ["sum" if options.bars else shape.name])]
    met = []
    if "shapes" in parts:
        with fresh_database(DATABASE) as session:
            load(session, options.group_rows)
            for shape in shapes:
                # The other shapes are shown beside the sum's bars, but have none of their own.
                met.append(measure(session, shape, GROUPS * options.group_rows, options.seconds) or shape.name != "sum")
    if "tenants" in parts or "quota" in parts:
        with fresh_database(DATABASE) as session:
            load_help_desk(options.issues)
            if "tenants" in parts:
                met.append(measure_tenants(session, seconds=1))
            if "quota" in parts:
                met.append(measure_quota(session))
    if "writers" in parts:
        met.append(compare_writers(options.writer_rounds, options.scale))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
