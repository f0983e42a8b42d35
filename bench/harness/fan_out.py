"""What more stream tables on one source do to the writer and to refreshes."""

import random
from collections import defaultdict

from common import Session
from harness.servers import INSTALLED, Templates

READERS = (1, 10, 100)
ROWS = 100_000
CHANGES = 900  # Each a statement of its own.
ROUNDS = 21


def create_source(session: Session, readers: int) -> None:
    source = f"source_{readers}"
    session.run(f"CREATE TABLE {source} (id int PRIMARY KEY, kind int, amount int) WITH (fillfactor = 80)")
    session.run(f"INSERT INTO {source} SELECT n, n % 100, 0 FROM generate_series(1, {ROWS}) n")
    session.run(f"ANALYZE {source}")
    for reader in range(readers):
        query = f"SELECT kind, sum(amount + {reader}) FROM {source} GROUP BY kind"
        session.run(
            "SELECT pgtrickle.create_stream_table(%s, %s, 'manual', 'DIFFERENTIAL')", f"{source}_{reader}", query
        )


def update_seconds(session: Session, readers: int, first: int) -> float:
    return session.timed(
        f"DO $$ BEGIN FOR n IN {first} .. {first + CHANGES - 1} LOOP "
        f"UPDATE source_{readers} SET amount = amount + 1 WHERE id = n; END LOOP; END $$"
    )


def refresh_seconds(session: Session, readers: int) -> float:
    names = [f"source_{readers}_{reader}" for reader in range(readers)]
    seconds = sum(session.timed("SELECT pgtrickle.refresh_stream_table(%s)", name) for name in names)
    for name in names:
        if session.value("SELECT action FROM pgtrickle.get_refresh_history(%s, 1)", name) != "DIFFERENTIAL":
            raise SystemExit(f"FAILED: {name} was not refreshed by a delta")
    return seconds


def samples(templates: Templates) -> dict[str, list[float]]:
    found = defaultdict(list)
    with templates.running_copy(INSTALLED) as server, server.connect() as writer, server.connect() as refresher:
        for readers in (0, *READERS):
            create_source(writer, readers)
        for first in range(1, ROUNDS * CHANGES, CHANGES):
            shuffled = random.sample((0, *READERS), len(READERS) + 1)
            seconds = {readers: update_seconds(writer, readers, first) for readers in shuffled}
            for readers in READERS:
                found[f"{readers}.update_time_ratio"].append(seconds[readers] / seconds[0])
                found[f"{readers}.changes_per_second"].append(readers * CHANGES / refresh_seconds(refresher, readers))
    return found
