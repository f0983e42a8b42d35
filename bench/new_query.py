#!/usr/bin/python3
"""Appends a column to a large, indexed stream table under readers and writers, and watches their waits for locks.

    scripts/with-cluster.sh build bench/new_query.py [--rows 5000000] [--mode IMMEDIATE]
"""

import argparse
import random
import sys
import threading
import time

import psycopg2

from common import Session, connect, fresh_database, report

DATABASE = "new_query"
READERS = 2
WRITERS = 2
PAUSE_SECONDS = 0.002
OLD_QUERY = "SELECT id, customer, title FROM documents"
NEW_QUERY = "SELECT id, customer, title, words FROM documents"
WAITS = "SELECT pid, extract(epoch FROM clock_timestamp() - waitstart)::float8 FROM pg_locks WHERE NOT granted"


class Client(threading.Thread):
    """Repeats one statement, for a random id."""

    def __init__(self, statement: str, ids: range, stop: threading.Event) -> None:
        super().__init__()
        self.session = connect(DATABASE)
        self.times: list[float] = []
        self.failure: Exception | None = None
        self._statement, self._ids, self._until = statement, ids, stop

    def run(self) -> None:
        try:
            while not self._until.wait(PAUSE_SECONDS):
                self.times.append(self.session.timed(self._statement, random.choice(self._ids)))
        except psycopg2.Error as failure:
            self.failure = failure


class LockWatch(threading.Thread):
    """Keeps each process's longest wait for a lock. It looks about every millisecond, and so may miss that much."""

    def __init__(self, stop: threading.Event) -> None:
        super().__init__()
        self.longest: dict[int, float] = {}
        self._until = stop

    def run(self) -> None:
        with connect(DATABASE) as session:
            while not self._until.wait(0.001):
                for pid, seconds in session.rows(WAITS):
                    self.longest[pid] = max(self.longest.get(pid, 0), seconds or 0.001)

    def longest_ms(self, clients: list[Client]) -> float:
        return 1000 * max(self.longest.get(client.session.pid, 0) for client in clients)


def prepare(session: Session, rows: int, mode: str) -> float:
    """Returns the seconds that a materialized view with the new query and as many indexes takes."""
    session.run("CREATE TABLE documents(id int, customer int, title text, words int)")
    session.run(
        "INSERT INTO documents SELECT i, i %% 10000, 'document ' || i, i %% 977 FROM generate_series(1, %s) i", rows
    )
    session.run("ALTER TABLE documents ADD PRIMARY KEY (id)")
    session.run("VACUUM ANALYZE documents")
    control = session.timed(
        f"CREATE MATERIALIZED VIEW control AS {NEW_QUERY};"
        "CREATE INDEX ON control (id); CREATE INDEX ON control (customer, id)"
    )
    session.run("DROP MATERIALIZED VIEW control")
    session.run("SELECT pgtrickle.create_stream_table('search', %s, '1s', %s)", OLD_QUERY, mode)
    session.run("CREATE INDEX ON search (customer, id)")
    return control


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--mode", default="DIFFERENTIAL")
    options = parser.parse_args()
    with fresh_database(DATABASE) as session:
        control = prepare(session, options.rows, options.mode)
        stop = threading.Event()
        read = "SELECT id, title FROM search WHERE customer = %s ORDER BY id LIMIT 10"
        readers = [Client(read, range(10000), stop) for _ in range(READERS)]
        # Each has rows of its own, so that none waits for another.
        write = "UPDATE documents SET title = title || '.' WHERE id = %s"
        writers = [Client(write, range(1 + n, options.rows, WRITERS), stop) for n in range(WRITERS)]
        watch = LockWatch(stop)
        threads = [*readers, *writers, watch]
        for thread in threads:
            thread.start()
        try:
            time.sleep(2)
            seconds = session.timed("SELECT pgtrickle.alter_stream_table('search', %s)", NEW_QUERY)
            time.sleep(1)
        finally:
            stop.set()
            for thread in threads:
                thread.join()
        for client in readers + writers:
            if client.failure:
                raise client.failure
        wrong = session.value("SELECT missing_rows + extra_rows FROM pgtrickle.verify_stream_table('search')")

    print(f"The change took {seconds:.1f} s, {seconds / control:.2f} times a materialized view on the idle server")
    for name, clients in (("reads", readers), ("writes", writers)):
        times = [seconds for client in clients for seconds in client.times]
        print(f"{len(times)} {name}; the slowest took {1000 * max(times):.0f} ms, for whatever reason")
    met = [
        report("Longest wait of a read for a lock, ms", watch.longest_ms(readers), 100, at_least=False),
        report("Longest wait of a write for a lock, ms", watch.longest_ms(writers), 0, at_least=False),
        report("Wrong rows", wrong, 0, at_least=False),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
