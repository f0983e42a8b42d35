#!/usr/bin/python3
"""Checks stream tables over range partitions through random partition events, writes and freezing.

    scripts/with-cluster.sh build test/random/series.py --seed 7 --count 100

The partitions cover the next second or so, and rows freeze as the real clock passes them. So a seed draws the same
statements each time, but they can meet other rows frozen. A failure prints what was run.

A row must freeze with what the query gave at its time, whenever the refreshes come. If a statement was running then,
that is the result before it or the one after. Rows are excused only if they froze during a transaction of several
writes, or if a partition was lost and the table names them as doubted.
"""

import argparse
import io
import math
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass
from datetime import datetime

import psycopg2

import oracle

SLOTS = 8
SLOT_MS = 60
BUCKETS = ["at", "date_bin('20 ms', at, '2000-01-01')", "date_bin('140 ms', at, '2000-01-01')"]
# Each with whether a delta can take a partition out of it. Those that have a column `t` can be frozen by it.
QUERIES = [
    ("SELECT {t} AS t, n AS v FROM event WHERE n <> 3", True),
    ("SELECT {t} AS t, sum(n) AS v FROM event GROUP BY 1", True),
    ("SELECT {t} AS t, k, avg(n) AS v, min(n), count(DISTINCT n) FROM event GROUP BY 1, 2", True),
    ("SELECT {t} AS t, w, sum(n) AS v FROM event JOIN kind USING (k) GROUP BY 1, 2", True),
    ("SELECT {t} AS t, w, count(*) AS v FROM event LEFT JOIN kind USING (k) GROUP BY 1, 2", False),
    ("SELECT {t} AS t, sum(n) OVER (PARTITION BY {t} ORDER BY n) AS v FROM event", True),
    ("SELECT {t} AS t, percentile_disc(0.5) WITHIN GROUP (ORDER BY n) AS v FROM event GROUP BY 1", True),
    ("SELECT {t} AS t, n AS v FROM event e WHERE NOT EXISTS (SELECT FROM kind WHERE kind.k = e.k)", True),
    ("SELECT a.at AS t, b.n AS v FROM event a JOIN event b USING (k) WHERE a.n = 1 AND b.n < 2", False),
    ("SELECT {t} AS t, max(n) AS v, array_agg(n ORDER BY n) FROM event GROUP BY 1", True),
    ("SELECT {t} AS t, sum(n) AS v FROM (SELECT at, n FROM event UNION ALL SELECT at, 2 * k FROM event WHERE n > 2) e GROUP BY 1", False),
    ("SELECT {t} AS t, max(n) AS v FROM (SELECT at, n FROM event UNION ALL SELECT '2000-01-02', w FROM kind) e GROUP BY 1", True),
    ("SELECT k, count(n), sum(n * 1.5), avg(n), bool_or(n > 2) FROM event GROUP BY 1", True),
    ("SELECT count(*), avg(n) FILTER (WHERE k = 1), count(DISTINCT k) AS kinds FROM event", True),
    ("SELECT w, sum(n) FROM event JOIN kind USING (k) GROUP BY 1 HAVING count(*) > 1", True),
    ("SELECT k, max(n), min(at), stddev(n), var_pop(n * 1.5), sum(n::float8) FROM event GROUP BY 1", True),
    ("SELECT min(n), max(n) FILTER (WHERE k = 1), avg(n::float8), variance(n::bigint) FROM event", True),
    ("SELECT w, max(n), min(n + w), count(*) FROM event JOIN kind USING (k) GROUP BY 1", True),
    ("SELECT w, max(n), sum(n) FROM event JOIN kind USING (k) GROUP BY 1", True),
    ("SELECT k, array_agg(n ORDER BY n) FROM event GROUP BY 1", False),
]


class Wrong(Exception):
    pass


@dataclass
class Write:
    """Committed between two times, and left the query of each frozen table with a result."""

    start: datetime
    end: datetime | None
    results: dict
    atomic: bool


def part(rows, test):
    return Counter({row: count for row, count in rows.items() if test(row[0])})


class Table:
    """A stream table, with what it held after its last refresh and since when it has been frozen."""

    def __init__(self, name, query, by_delta, frozen):
        self.name, self.query, self.by_delta, self.frozen = name, query, by_delta, frozen
        self.rows, self.watermark = Counter(), None
        self.lost = self.rebuilds = self.immediate = False


class Sequence:
    def __init__(self, seed, cursor, counts):
        self.rng, self.cursor, self.counts = random.Random(seed), cursor, counts
        self.script, self.tables, self.writes = [], [], []
        # By slot: whether its table is attached.
        self.partitions = {}
        self.in_transaction = False
        [(self.began, self.start)] = self.run("SELECT now(), now()::text")

    def run(self, sql):
        self.script.append(sql + ";")
        return oracle.execute(self.cursor, sql)

    def moment(self, milliseconds):
        return f"timestamptz '{self.start}' + interval '{milliseconds} ms'"

    def bounds(self, slot):
        return f"FOR VALUES FROM ({self.moment(slot * SLOT_MS)}) TO ({self.moment((slot + 1) * SLOT_MS)})"

    def slot(self, *states):
        """One whose table is attached (True), detached (False) or missing (None)."""
        slots = [slot for slot in range(SLOTS) if self.partitions.get(slot) in states]
        return self.rng.choice(slots) if slots else None

    def note_loss(self):
        for table in self.tables:
            table.lost = True

    def write(self, event):
        """Runs an event, and notes its time and its effect."""
        [(start,)] = oracle.execute(self.cursor, "SELECT now()")
        event()
        [(end,)] = oracle.execute(self.cursor, "SELECT clock_timestamp()")
        results = {table.name: self.rows(table, table.query) for table in self.tables if table.frozen}
        if self.writes and self.writes[-1].end is None:
            start = self.writes.pop().start
        atomic = event in (self.insert, self.update, self.delete, self.change_kinds, self.attach) and not self.in_transaction
        self.writes.append(Write(start, None if self.in_transaction else end, results, atomic))

    # Events

    def insert(self, slot=None):
        slot = self.slot(True, False) if slot is None else slot
        if slot is not None:
            offsets = self.rng.choices(range(0, SLOT_MS, 15), k=4)
            rows = (f"({self.moment(slot * SLOT_MS + i)}, {self.rng.randrange(3)}, {self.rng.randrange(5)})" for i in offsets)
            self.run(f"INSERT INTO event_{slot}(at, k, n) VALUES {', '.join(rows)}")

    def update(self):
        self.run(f"UPDATE event SET n = (n + 1) % 5 WHERE k = {self.rng.randrange(3)}")

    def delete(self):
        self.run(f"DELETE FROM event WHERE n = {self.rng.randrange(5)}")

    def change_kinds(self):
        self.run(f"UPDATE kind SET k = (k + 1) % 4 WHERE w = {self.rng.randrange(2)}")

    def create_partition(self):
        if (slot := self.slot(None)) is None:
            return
        name, divided = f"event_{slot}", self.rng.random() < 0.3
        self.partitions[slot] = self.rng.random() < 0.7
        layout = f"PARTITION OF event {self.bounds(slot)}" if self.partitions[slot] else "(n int, k int, at timestamptz)"
        self.run(f"CREATE TABLE {name} {layout}" + divided * (
            f" PARTITION BY LIST (k); CREATE TABLE {name}_a PARTITION OF {name} FOR VALUES IN (0); "
            f"CREATE TABLE {name}_b PARTITION OF {name} DEFAULT"
        ))
        self.insert(slot)

    def attach(self):
        if (slot := self.slot(False)) is not None:
            self.run(f"ALTER TABLE event ATTACH PARTITION event_{slot} {self.bounds(slot)}")
            self.partitions[slot] = True

    def detach(self):
        if (slot := self.slot(True)) is not None:
            concurrently = not self.in_transaction and self.rng.random() < 0.4
            self.run(f"ALTER TABLE event DETACH PARTITION event_{slot}" + " CONCURRENTLY" * concurrently)
            self.partitions[slot] = False
            self.note_loss()

    def drop(self):
        if (slot := self.slot(True, False)) is not None:
            self.run(f"DROP TABLE event_{slot}")
            del self.partitions[slot]
            self.note_loss()

    def member(self):
        return self.rng.choice(self.run("SELECT relid::text FROM pg_partition_tree('event') ORDER BY 1"))[0]

    def truncate(self):
        self.run(f"TRUNCATE {self.member()}")
        self.note_loss()

    def vacuum(self):
        if not self.in_transaction:
            self.run(f"VACUUM FULL {self.member()}")

    def disturb(self):
        table = self.rng.choice(self.tables)
        self.run(f"ALTER TABLE {table.name} DISABLE TRIGGER pgtrickle_guard")
        self.run(f"ALTER TABLE {table.name} ENABLE ALWAYS TRIGGER pgtrickle_guard")
        table.rebuilds = True

    def repair(self):
        table = self.rng.choice(self.tables)
        table.rebuilds = True
        self.refresh(table, "repair")

    def wait(self):
        time.sleep(self.rng.random() * SLOT_MS / 1000)

    def edit(self):
        table = self.rng.choice(self.tables)
        if table.frozen and table.watermark:
            verb = self.rng.choice(["DELETE FROM {}", "UPDATE {} SET v = v + 100"]).format(table.name)
            self.run(f"{verb} WHERE t < '{table.watermark}' AND v::int % 2 = {self.rng.randrange(2)}")
            table.rows = self.stored(table)

    def begin_or_commit(self):
        self.run("COMMIT" if self.in_transaction else "BEGIN")
        self.in_transaction = not self.in_transaction

    # Checks

    def rows(self, table, query):
        return Counter(oracle.execute(self.cursor, f"SELECT {'t' if table.frozen else 'NULL'}, q::text FROM ({query}) q"))

    def stored(self, table):
        if not table.immediate:
            return self.rows(table, f"TABLE {table.name}")
        text = io.StringIO()
        self.cursor.copy_expert(f"COPY {table.name} TO STDOUT", text)
        self.cursor.execute(f"CREATE TEMP TABLE copied (LIKE {table.name})")
        self.cursor.copy_expert("COPY copied FROM STDIN", io.StringIO(text.getvalue()))
        rows = self.rows(table, "TABLE copied")
        self.cursor.execute("DROP TABLE copied")
        return rows

    def allowed(self, table, moment):
        """The results that the query may have had at that time, or None if any will do."""
        results = []
        for write in self.writes:
            if write.end and write.end < moment:
                results = [write.results.get(table.name)]
            elif write.start <= moment:
                if not write.atomic:
                    return None
                results.append(write.results.get(table.name))
        return [part(result, lambda t: t == moment) for result in results]

    def check(self, table, found, now, what, doubted=lambda _: False):
        expected = self.rows(table, table.query)
        if table.frozen and table.watermark:
            expected = part(table.rows, lambda t: t < table.watermark) + part(expected, lambda t: t >= now)
            moments = {row[0] for write in self.writes for row in write.results.get(table.name, ())}
            for moment in moments | {row[0] for row in found}:
                if table.watermark <= moment < now:
                    rows, allowed = part(found, lambda t, moment=moment: t == moment), self.allowed(table, moment)
                    excused = allowed is None or rows not in allowed and doubted(moment)
                    self.counts["times excused" if excused else "times frozen"] += 1
                    expected += rows if excused or rows in allowed else allowed[-1]
        if found != expected:
            raise Wrong(f"{table.name}, {what} at {now}: lacks {expected - found}, has extra {found - expected}")

    def read(self, table):
        """A read that follows the loss of a partition runs the query, and so has only a guess at the freezing rows."""
        self.counts["current reads"] += 1
        found = self.run(f"SELECT now(), {'t' if table.frozen else 'NULL'}, q::text FROM (SELECT) one LEFT JOIN {table.name} q ON true")
        self.check(table, Counter(row[1:] for row in found if row[2]), found[0][0], "read", lambda _: table.lost)

    def doubts(self, table):
        """Tells the times that the table names as doubted, and accepts their rows."""
        times = ", ".join(f"timestamptz '2000-01-01 00:00Z' + doubted_{end} * interval '1 us'" for end in ("from", "to"))
        [(start, end)] = oracle.execute(self.cursor, f"SELECT {times} FROM pgtrickle_store.{table.name}_query_of")
        if start < end:
            if not table.lost:
                raise Wrong(f"{table.name} doubts its rows from {start} to {end}, though nothing was lost")
            self.run(f"SELECT pgtrickle.accept_frozen('{table.name}')")
        return lambda moment: start <= moment < end

    def refresh(self, table=None, verb="refresh"):
        table = table or self.rng.choice(self.tables)
        if table.immediate:
            self.read(table)
        [(now, _)] = self.run(f"SELECT now(), pgtrickle.{verb}_stream_table('{table.name}')")
        [(action, reason)] = self.run(f"SELECT action, refresh_reason FROM pgtrickle.get_refresh_history('{table.name}', 1)")
        self.counts[action] += 1
        # Costs are timed, so a slow machine can choose either way.
        by_delta = table.by_delta and table.watermark and "cheaper" not in (reason or "")
        if action == "REINITIALIZE" and not table.rebuilds or action == "FULL" and by_delta:
            raise Wrong(f"{table.name} took a {action} refresh: {reason}")
        stored = self.stored(table)
        self.check(table, stored, now, f"after a {action} refresh", self.doubts(table))
        table.rows, table.watermark, table.lost, table.rebuilds = stored, now, False, False

    def play(self):
        self.run("CREATE TABLE event(at timestamptz, k int, n int) PARTITION BY RANGE (at)")
        self.run("CREATE TABLE kind AS SELECT k, k % 2 AS w FROM generate_series(0, 2) k")
        for _ in range(4):
            self.create_partition()
        for number, (pattern, by_delta) in enumerate([self.rng.choice(QUERIES[:12]), self.rng.choice(QUERIES)]):
            query = pattern.format(t=self.rng.choice(BUCKETS))
            frozen = " AS t," in query and self.rng.random() < 0.8
            mode = self.rng.choice(["AUTO"] * 5 + ["IMMEDIATE"] * 2 + ["FULL"])
            table = Table(f"s{number}", query, by_delta and mode != "FULL", frozen)
            table.immediate = mode == "IMMEDIATE"
            condition = "t < now()" * frozen
            self.run(f"SELECT pgtrickle.create_stream_table('{table.name}', $${query}$$, 'manual', '{mode}', false, frozen_where => '{condition}')")
            self.tables.append(table)
            self.refresh(table)
        results = {table.name: table.rows for table in self.tables}
        self.writes.append(Write(self.began, self.began, results, True))
        writes = [self.insert] * 5 + [self.update, self.create_partition, self.attach, self.delete] * 2
        writes += [self.change_kinds, self.begin_or_commit] + [self.detach, self.drop, self.truncate] * (self.rng.random() < 0.6)
        others = [self.refresh] * self.rng.choice([1, 3, 5]) + [self.edit, self.vacuum, self.wait]
        others += [self.disturb, self.repair] * (self.rng.random() < 0.3)
        for event in self.rng.choices(writes + others, k=30):
            self.write(event) if event in writes else event()
        for table in self.tables:
            self.refresh(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, help="sequences to try (default: 100, or no limit with --seconds)")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no sequence after this long")
    options = parser.parse_args()
    count = options.count or (100 if options.seconds == math.inf else math.inf)

    cursor = oracle.connect()
    cursor.execute(f"CREATE EXTENSION pg_trickle; {oracle.SETTINGS}")
    counts, started, tried, failed = Counter(), time.monotonic(), 0, 0
    while tried < count and time.monotonic() - started < options.seconds:
        sequence = Sequence(options.seed + tried, cursor, counts)
        try:
            sequence.play()
        except (Wrong, psycopg2.Error) as error:
            failed += 1
            print(f"\n-- FAILED (--seed {options.seed + tried} --count 1): {error}", *sequence.script, sep="\n", flush=True)
        tried += 1
        cursor.execute("ROLLBACK")
        cursor.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")

    print(f"\nseed {options.seed}: {', '.join(f'{number} {kind}' for kind, number in counts.most_common())}")
    print(f"{tried} sequences: {tried - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
