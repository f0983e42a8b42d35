"""Does the pipelined refresh keep its memory flat, and what does batching cost against one big MERGE?

scripts/with-cluster.sh build /usr/bin/python3 bench/pipeline.py [--scale 0.01]
"""

import argparse
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from common import Session, connect, fresh_database, report

DATABASE = "pipeline"
MEGABYTE = 1024 * 1024
SAMPLE_SECONDS = 0.005


@dataclass(frozen=True)
class Cost:
    seconds: float
    start_mb: float
    peak_mb: float


def private_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def measure(statement: str) -> Cost:
    """Runs the statement in a new backend, whose memory no earlier work has grown."""
    session = connect(DATABASE)
    session.run("CHECKPOINT")
    pid = session.pid
    start = peak = private_mb(pid)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(session.timed, statement)
        while wait([running], timeout=SAMPLE_SECONDS).not_done:
            peak = max(peak, private_mb(pid))
    cost = Cost(running.result(), start, max(peak, private_mb(pid)))
    session.close()
    return cost


def prepare(rows: int, value_type: str, value: str) -> Session:
    """Leaves an empty stream table with `rows` inserts pending."""
    session = fresh_database(DATABASE)
    session.run(f"CREATE TABLE source (id int PRIMARY KEY, value {value_type})")
    if value_type == "text":
        session.run("ALTER TABLE source ALTER value SET STORAGE EXTERNAL")  # Uncompressed, so truly wide.
    session.run(
        "SELECT pgtrickle.create_stream_table('copy', 'SELECT id, value FROM source', 'manual', 'DIFFERENTIAL')"
    )
    session.run(f"INSERT INTO source SELECT g, {value} FROM generate_series(1, {rows}) g")
    session.run("VACUUM ANALYZE source")
    return session


def refresh(session: Session, rows: int) -> Cost:
    cost = measure("SELECT pgtrickle.refresh_stream_table('copy')")
    done = session.rows("SELECT action, rows_inserted FROM pgtrickle.get_refresh_history('copy', 1)")
    if done != [("DIFFERENTIAL", rows)]:
        raise SystemExit(f"expected a differential refresh of {rows} rows, got {done}")
    digest = "SELECT count(*), sum(hash_record_extended(t, 0)) FROM {} t"
    if session.rows(digest.format("copy")) != session.rows(digest.format("source")):
        raise SystemExit("the stream table differs from its query")
    return cost


def one_merge(session: Session) -> Cost:
    """The source holds exactly the delta's rows, since it began empty."""
    session.run("CREATE TABLE twin (LIKE copy INCLUDING ALL)")
    return measure(
        "MERGE INTO twin t USING source d ON t.id = d.id "
        "WHEN MATCHED THEN UPDATE SET value = d.value WHEN NOT MATCHED THEN INSERT VALUES (d.id, d.value)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the row counts")
    scale = parser.parse_args().scale
    few, many, wide = (max(1, round(rows * scale)) for rows in (100_000, 10_000_000, 10_000))

    small = refresh(prepare(few, "int", "g"), few)
    session = prepare(many, "int", "g")
    large = refresh(session, many)
    merge = one_merge(session)
    session = prepare(wide, "text", "repeat(md5(g::text), 3200)")
    heavy = refresh(session, wide)
    limit = session.value("SELECT limit_bytes FROM pgtrickle.memory_usage() WHERE component = 'delta_pipeline'")

    costs = {
        f"Refresh of {few:,} rows": small,
        f"Refresh of {many:,} rows": large,
        f"One MERGE of {many:,} rows": merge,
        f"Refresh of {wide:,} rows of 100 kB": heavy,
    }
    print("| Work | Seconds | Private MB before | Private MB at peak |\n|---|--:|--:|--:|")
    for work, cost in costs.items():
        print(f"| {work} | {cost.seconds:.2f} | {cost.start_mb:.1f} | {cost.peak_mb:.1f} |")
    print()
    met = [
        report("Peak MB of the large delta over the small", large.peak_mb - small.peak_mb, 16, at_least=False),
        report("Speed against one MERGE", merge.seconds / large.seconds, 0.7, at_least=True),
        report("MB of growth with wide rows", heavy.peak_mb - heavy.start_mb, limit / MEGABYTE, at_least=False),
    ]
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
