"""One large load of 200-byte rows, three narrow columns of which are captured."""

import os
import random
from dataclasses import dataclass

from harness.servers import INSTALLED, Templates

ROWS = 200_000
ROUNDS = 21
QUERY = f"SELECT n, n % 100, n % 1000, repeat('x', 186) FROM generate_series(1, {ROWS}) n"


@dataclass(frozen=True)
class BulkLoad:
    name: str
    partitions: int = 0
    copy: bool = False


INSERT = BulkLoad("bulk_insert")
ROUTED_INSERT = BulkLoad("routed_insert", partitions=4)
ROUTED_COPY = BulkLoad("routed_copy", partitions=4, copy=True)


def create_sql(table: str, partitions: int) -> str:
    create = f"CREATE TABLE {table} (id int, kind int, amount int, filler text)"
    unvacuumed = "WITH (autovacuum_enabled = off)"
    if not partitions:
        return f"{create} {unvacuumed}"
    return f"{create} PARTITION BY RANGE (id);" + "".join(
        f"CREATE TABLE {table}_{n} PARTITION OF {table} "
        f"FOR VALUES FROM ({n * ROWS // partitions + 1}) TO ({(n + 1) * ROWS // partitions + 1}) {unvacuumed};"
        for n in range(partitions)
    )


def time_ratios(templates: Templates, load: BulkLoad, rounds: int = ROUNDS) -> list[float]:
    """Against a twin table that nothing reads. Neither has an index, whose maintenance would hide the difference."""
    ratios = []
    with templates.running_copy(INSTALLED) as server, server.connect() as session:
        os.sched_setaffinity(session.pid, [max(os.sched_getaffinity(0))])
        tables = ["plain", "captured"]
        for table in tables:
            session.run(create_sql(table, load.partitions))
        session.run("SELECT pgtrickle.create_stream_table('narrow', 'SELECT id, kind, amount FROM captured', 'manual')")
        statement = "INSERT INTO {} " + QUERY
        if load.copy:
            session.run(f"COPY ({QUERY}) TO '{server.directory}/rows'")
            statement = f"COPY {{}} FROM '{server.directory}/rows'"
        for _ in range(rounds):
            seconds = {table: session.timed(statement.format(table)) for table in random.sample(tables, len(tables))}
            if session.value("SELECT pending_rows FROM pgtrickle.change_buffer_sizes()") != ROWS:
                raise SystemExit("FAILED: not every loaded row was captured")
            session.run("TRUNCATE plain, captured")
            session.run("SELECT pgtrickle.refresh_stream_table('narrow')")
            session.run("CHECKPOINT")
            ratios.append(seconds["captured"] / seconds["plain"])
    return ratios
