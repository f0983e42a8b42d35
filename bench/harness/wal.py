"""The WAL of a fixed number of pgbench transactions. Noise cannot move this figure."""

import time

from harness.servers import Configuration, Templates, call

TRANSACTIONS = 5000
POSITION = "SELECT (pg_current_wal_insert_lsn() - '0/0')::float8"
# Rounds of maintenance come every second: one retires the intake, and the next drains it.
SETTLING_SECONDS = 3


def per_transaction(templates: Templates, configuration: Configuration) -> float:
    """With nothing refreshing, this includes the move of every change from the intake: the worst case."""
    with templates.running_copy(configuration) as server, server.connect() as session:
        session.configure(autovacuum="off")
        before = session.value(POSITION)
        call(*server.pgbench(f"--transactions={TRANSACTIONS}", "--random-seed=1"))
        time.sleep(SETTLING_SECONDS)
        return float(session.value(POSITION) - before) / TRANSACTIONS
