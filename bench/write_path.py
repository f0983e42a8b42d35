"""What does capture add to a write, against a per-row PL/pgSQL trigger? And does a create hold writers up?

scripts/with-cluster.sh build /usr/bin/python3 bench/write_path.py [--scale 0.1] [--rounds 7]
"""

import argparse
import math
import random
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

from common import Session, connect, fresh_database, report

DATABASE = "write_path"
UNREAD_COLUMNS = {"narrow": 0, "wide": 20}
UNREAD_VALUE = "'twenty bytes of text'"
OURS = ("logged", "unlogged", "paused")


@dataclass(frozen=True)
class Sample:
    microseconds: float
    wal_bytes: float


@dataclass(frozen=True)
class Write:
    name: str
    rows: int
    statement: str  # With {table} left open.


# By shape and write, then by kind of capture: one sample a round, per row written.
Samples = dict[tuple[str, str], dict[str, list[Sample]]]


def create_baseline(session: Session, table: str) -> None:
    session.run(f"""
        CREATE TABLE {table}_changes (change bigserial, lsn pg_lsn, action "char", old_row {table}, new_row {table});
        CREATE INDEX ON {table}_changes (lsn, change);
        CREATE FUNCTION {table}_capture() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
          INSERT INTO {table}_changes (lsn, action, old_row, new_row)
          VALUES (pg_current_wal_insert_lsn(), left(TG_OP, 1)::"char", OLD, NEW);
          RETURN NULL;
        END $$;
        CREATE TRIGGER capture AFTER INSERT OR UPDATE OR DELETE ON {table}
        FOR EACH ROW EXECUTE FUNCTION {table}_capture()""")


def create_stream_table(table: str) -> str:
    query = f"SELECT id, category, amount FROM {table}"
    return f"SELECT pgtrickle.create_stream_table('{table}_copy', '{query}', 'manual', 'DIFFERENTIAL')"


def create_source(session: Session, shape: str, capture: str) -> None:
    table = f"{shape}_{capture}"
    unread = "".join(f", note_{n} text DEFAULT {UNREAD_VALUE}" for n in range(UNREAD_COLUMNS[shape]))
    session.run(f"CREATE TABLE {table} (id int PRIMARY KEY, category int, amount int{unread})")
    session.run(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
    if capture == "baseline":
        create_baseline(session, table)
    if capture in OURS:
        session.run(create_stream_table(table))
    if capture == "paused":
        session.run(f"SELECT pgtrickle.pause_stream_table('{table}_copy')")


def plan_writes(session: Session, scale: float) -> list[Write]:
    """In an order that gives each write the rows it needs."""
    single, bulk = max(1, round(1000 * scale)), max(1, round(10_000 * scale))
    target = "{table} (id, category, amount)"
    generate = f"SELECT g, g % 100, g FROM generate_series(1, {bulk}) g"
    file = session.value("SHOW data_directory") + "/rows.copy"
    session.run(f"COPY ({generate}) TO '{file}'")

    def each(name: str, statement: str) -> Write:
        return Write(name, single, f"DO $$ BEGIN FOR g IN 1..{single} LOOP {statement}; END LOOP; END $$")

    return [
        each("single INSERT", f"INSERT INTO {target} VALUES (g, g % 100, g)"),
        each("single UPDATE", "UPDATE {table} SET amount = amount + 1 WHERE id = g"),
        each("single DELETE", "DELETE FROM {table} WHERE id = g"),
        Write("bulk INSERT", bulk, f"INSERT INTO {target} {generate}"),
        Write("bulk UPDATE", bulk, "UPDATE {table} SET amount = amount + 1"),
        Write("bulk DELETE", bulk, "DELETE FROM {table}"),
        Write("COPY", bulk, f"COPY {target} FROM '{file}'"),
    ]


def measure(session: Session, write: Write, table: str) -> Sample:
    lsn = session.value("SELECT pg_current_wal_insert_lsn()")
    seconds = session.timed(write.statement.format(table=table))
    wal_bytes = session.value("SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", lsn)
    return Sample(1e6 * seconds / write.rows, float(wal_bytes) / write.rows)


def check_captured(session: Session, table: str) -> None:
    """Cheap capture counts only if the stream table can follow from it."""
    wrong = session.rows(f"SELECT * FROM pgtrickle.verify_stream_table('{table}_copy')")
    action = session.value(f"SELECT action FROM pgtrickle.get_refresh_history('{table}_copy', 1)")
    if wrong != [(0, 0)] or action != "DIFFERENTIAL":
        raise SystemExit(f"{table}: refreshed by {action}, with missing and extra rows {wrong}")


def run_rounds(durability: str, others: list[str], scale: float, rounds: int) -> Samples:
    """Durability is set for the whole server, so each value has its own rounds, with their own controls."""
    session = fresh_database(DATABASE)
    session.configure(**{"pg_trickle.change_buffer_durability": durability})
    # Single rows go by key, however empty the table was at planning. The cost penalty must not start JIT.
    session.run("SET enable_seqscan = off; SET jit = off")
    captures = ["none", "baseline", durability, *others]
    writes = plan_writes(session, scale)
    samples: Samples = defaultdict(lambda: defaultdict(list))
    for shape in UNREAD_COLUMNS:
        for capture in captures:
            create_source(session, shape, capture)
    time.sleep(2)  # The scheduler's next maintenance is what turns a paused source's capture off.
    for shape in UNREAD_COLUMNS:
        for _ in range(rounds):
            for capture in captures:
                session.run(f"DELETE FROM {shape}_{capture}")
                session.run(f"VACUUM {shape}_{capture}")
            session.run(f"TRUNCATE {shape}_baseline_changes")
            for write in writes:
                for capture in random.sample(captures, len(captures)):
                    samples[shape, write.name][capture].append(measure(session, write, f"{shape}_{capture}"))
        check_captured(session, f"{shape}_{durability}")
    return samples


def added(by_capture: dict[str, list[Sample]], capture: str) -> float:
    pairs = zip(by_capture[capture], by_capture["none"], strict=True)
    return median(captured.microseconds - plain.microseconds for captured, plain in pairs)


def print_samples(samples: Samples) -> list[bool]:
    captures = sorted(next(iter(samples.values())), key=("none", "baseline", *OURS).index)
    shares: dict[str, list[float]] = {capture: [] for capture in captures if capture in OURS}
    headings = ["Table", "Write", *(f"{c}: µs / WAL bytes a row" for c in captures)]
    headings += [f"{capture}: share of baseline's added time" for capture in shares]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for case, by_capture in samples.items():
        cells = list(case)
        for taken in (by_capture[capture] for capture in captures):
            cells.append(f"{median(s.microseconds for s in taken):.2f} / {median(s.wal_bytes for s in taken):.0f}")
        for capture, found in shares.items():
            baseline = added(by_capture, "baseline")  # If noise hides even this, nothing is shown to be met.
            found.append(added(by_capture, capture) / baseline if baseline > 0 else math.inf)
            cells.append(f"{found[-1]:.2f}")
        print(f"| {' | '.join(cells)} |")
    print()
    met = [report(f"Worst share, {name}", max(found), 1 / 3, at_least=False) for name, found in shares.items()]
    print()
    return met


def write_during_create(rows: int) -> bool:
    writer = fresh_database(DATABASE)
    create_source(writer, "narrow", "none")
    writer.run(f"INSERT INTO narrow_none SELECT g, g % 100, g FROM generate_series(1, {rows}) g")
    writer.run("CHECKPOINT")
    writes: list[float] = []
    with ThreadPoolExecutor() as pool:
        create = pool.submit(connect(DATABASE).timed, create_stream_table("narrow_none"))
        while not create.done():
            writes.append(writer.timed("UPDATE narrow_none SET amount = amount + 1 WHERE id = 1"))
            time.sleep(0.002)
    seconds = create.result()
    print("| Rows | Create, ms | Writes meanwhile | Longest write, ms |\n|--:|--:|--:|--:|")
    print(f"| {rows:,} | {1000 * seconds:.0f} | {len(writes):,} | {1000 * max(writes):.1f} |\n")
    return report("Longest write, % of the create", 100 * max(writes) / seconds, 10, at_least=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the row counts")
    parser.add_argument("--rounds", type=int, default=7, help="samples behind each median")
    options = parser.parse_args()
    met = print_samples(run_rounds("unlogged", [], options.scale, options.rounds))
    met += print_samples(run_rounds("logged", ["paused"], options.scale, options.rounds))
    met.append(write_during_create(max(1, round(2_000_000 * options.scale))))
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
