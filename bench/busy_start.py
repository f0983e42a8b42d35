#!/usr/bin/python3
"""Creates a stream table over 12 sources that overlapping 100 ms transactions write, and times their writes.

    scripts/with-cluster.sh build bench/busy_start.py
"""

import sys
import threading
import time

from common import Session, connect, fresh_database, report

SOURCES = 12
WRITERS_EACH = 2
HOLD_SECONDS = 0.1
ROUNDS = 5


class Writers:
    """Keeps a transaction open on every source at all times."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._write, args=(n,)) for n in range(SOURCES * WRITERS_EACH)]
        for thread in self._threads:
            thread.start()
            time.sleep(HOLD_SECONDS / len(self._threads))

    def _write(self, number: int) -> None:
        with connect("busy") as session:
            while not self._stop.is_set():
                session.run("BEGIN")
                self.times.append(session.timed(f"INSERT INTO source_{number % SOURCES} VALUES (1)"))
                time.sleep(HOLD_SECONDS)
                session.run("COMMIT")

    def longest_ms(self) -> float:
        """Since the last call."""
        times, self.times = self.times, []
        return 1000 * max(times)

    def stop(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()


def refreshes_until_delta(session: Session) -> int:
    """Counting the first fill."""
    count = 1
    while session.value("SELECT action FROM pgtrickle.get_refresh_history('total', 1)") != "DIFFERENTIAL":
        time.sleep(HOLD_SECONDS)
        session.run("SELECT pgtrickle.refresh_stream_table('total')")
        count += 1
    return count


def measure() -> tuple[float, float, int]:
    with fresh_database("busy") as session:
        for number in range(SOURCES):
            session.run(f"CREATE TABLE source_{number}(n int)")
        union = " UNION ALL ".join(f"TABLE source_{number}" for number in range(SOURCES))
        writers = Writers()
        time.sleep(0.5)
        writers.longest_ms()
        time.sleep(1)
        before = writers.longest_ms()
        session.run("SELECT pgtrickle.create_stream_table('total', %s, 'manual')", f"SELECT sum(n) FROM ({union}) u")
        refreshes = refreshes_until_delta(session)
        during = writers.longest_ms()
        writers.stop()
        return before, during, refreshes


def main() -> int:
    rounds = [measure() for _ in range(ROUNDS)]
    for before, during, refreshes in rounds:
        print(f"longest write: {before:.1f} ms before, {during:.1f} ms during; first delta at refresh {refreshes}")
    met = [
        report("Longest write, ms", max(during for _, during, _ in rounds), 10, at_least=False),
        report("Refreshes until a delta", max(refreshes for _, _, refreshes in rounds), 3, at_least=False),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
