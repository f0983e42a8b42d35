"""The WAL of a fixed number of pgbench transactions. Noise cannot move this figure."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness.servers import Configuration, Server, Templates, call

TRANSACTIONS = 5000
POSITION = "SELECT (pg_current_wal_insert_lsn() - '0/0')::float8"
# Rounds of maintenance come every second: one retires the intake, and the next drains it.
SETTLING_SECONDS = 3


@contextmanager
def counting(server: Server, written: list[float], *options: object) -> Iterator[None]:
    with server.running(*options, stop="fast"), server.connect() as session:
        before = session.value(POSITION)
        yield
        written.append(float(session.value(POSITION) - before))


def per_transaction(templates: Templates, configuration: Configuration) -> float:
    """With nothing refreshing, this includes the move of every change from the intake: the worst case."""
    written: list[float] = []
    with templates.stopped_copy(configuration) as server:
        server.configure({"autovacuum": "off"})
        # Each round of maintenance writes a little, and a slower machine would have more of them during the run.
        with counting(server, written, "--options=--max_worker_processes=0"):
            call(*server.pgbench(f"--transactions={TRANSACTIONS}", "--random-seed=1"))
        with counting(server, written):
            time.sleep(SETTLING_SECONDS)
    return sum(written) / TRANSACTIONS
