"""One large INSERT of 200-byte rows, three narrow columns of which are captured."""

import os
import random

from harness.servers import INSTALLED, Templates

ROWS = 200_000
ROUNDS = 21


def insert_time_ratios(templates: Templates) -> list[float]:
    """Against a twin table that nothing reads. Neither has an index, whose maintenance would hide the difference."""
    ratios = []
    with templates.running_copy(INSTALLED) as server, server.connect() as session:
        os.sched_setaffinity(session.pid, [max(os.sched_getaffinity(0))])
        tables = ["plain", "captured"]
        for table in tables:
            session.run(
                f"CREATE TABLE {table} (id int, kind int, amount int, filler text) WITH (autovacuum_enabled = off)"
            )
        session.run("SELECT pgtrickle.create_stream_table('narrow', 'SELECT id, kind, amount FROM captured', 'manual')")
        for _ in range(ROUNDS):
            seconds = {}
            for table in random.sample(tables, len(tables)):
                rows = f"SELECT n, n % 100, n % 1000, repeat('x', 186) FROM generate_series(1, {ROWS}) n"
                seconds[table] = session.timed(f"INSERT INTO {table} {rows}")
            if session.value("SELECT pending_rows FROM pgtrickle.change_buffer_sizes()") != ROWS:
                raise SystemExit("FAILED: not every inserted row was captured")
            session.run("TRUNCATE plain, captured")
            session.run("SELECT pgtrickle.refresh_stream_table('narrow')")
            session.run("CHECKPOINT")
            ratios.append(seconds["captured"] / seconds["plain"])
    return ratios
