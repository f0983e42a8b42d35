#!/usr/bin/python3
"""Reads IMMEDIATE tables of random queries beside writers and refreshes, and compares them with the queries.

    scripts/with-cluster.sh build test/random/immediate.py --seed 7 --count 1000
"""

import re
import sys

import psycopg2

import oracle
import queries
import run
import tables

LEVELS = ["READ COMMITTED"] * 3 + ["REPEATABLE READ"] * 3 + ["SERIALIZABLE"]
# Leaves enough behind in a buffer for it to be recycled.
BALLAST = "SAVEPOINT b; INSERT INTO t3 SELECT 1, 1, repeat('x', 1000) FROM generate_series(1, 300); ROLLBACK TO b"
# Any other reason for running the query is a fault that the rows cannot show.
EXPECTED = re.compile(r"SERIALIZABLE|were recycled|SQLSTATE 2[12]|a stage is locked|altered after|is cheaper")


class Reads(run.Run):
    """`self.cursor` stands for whichever session is acting."""

    def __init__(self):
        super().__init__()
        self.sessions = {"main": self.cursor} | {name: oracle.connect() for name in ("writer", "old", "refresher")}
        self.cases = []
        for cursor in self.sessions.values():
            oracle.execute(cursor, oracle.SETTINGS)
        for table in tables.COLUMNS:
            self.execute(f"SELECT pgtrickle.alter_stream_table('all_{table}', refresh_mode => 'IMMEDIATE')")

    def act(self, session, sql):
        self.cursor = self.sessions[session]
        for case in self.cases:
            case.script.append(f"{session}: {sql}")
        return self.execute(sql)

    def show(self, case):
        print(*(f"{statement};" for statement in case.script), sep="\n", flush=True)

    def define(self, case, rng):
        """A part of the tables read their sources through other IMMEDIATE tables, and a part are on a schedule."""
        query = re.sub(r"\b(t\d)\b", r"all_\1", case.query) if rng.random() < 0.2 else case.query
        schedule = rng.choice(["manual", "manual", "100ms"])
        try:
            self.play(case, f"SELECT pgtrickle.create_stream_table('{case.name}', $${query}$$, '{schedule}', 'IMMEDIATE')")
        except (psycopg2.NotSupportedError, psycopg2.errors.GroupingError):
            self.outcomes["refused"] += 1
            return False
        return self.follow_advice(case)

    def query_fails(self, case):
        try:
            self.execute(f"SELECT count(q::text) FROM ({case.query}) q")
        except psycopg2.Error:
            self.execute("ROLLBACK TO reading")
            return True
        return False

    def is_right(self, case):
        try:
            plan = self.execute(f"SAVEPOINT reading; EXPLAIN ANALYZE TABLE {case.name}")
            [(wrong,)] = self.execute(f"SELECT {oracle.differences(case.name, case.query)}")
        except psycopg2.Error as error:
            if self.cursor.connection.closed:
                self.fail(case, f"the connection was lost: {error}")
                sys.exit(self.report())
            self.execute("ROLLBACK TO reading")
            if not self.query_fails(case):
                self.fail(case, f"{error.pgcode} in a read: {error}")
            return False
        finally:
            if not self.cursor.connection.closed:
                self.execute("RELEASE reading")
        how = re.search(r"Changes Folded: (\d+)|Query Run Because: (.*)", "\n".join(line for (line,) in plan))
        self.actions["query" if how[2] else "stored" if how[1] == "0" else "folded"] += 1
        if how[2]:
            self.reasons[re.sub(r"(?<=all_t)\d", "N", how[2])].append(case.query)
        if wrong or (how[2] and not EXPECTED.search(how[2])):
            self.fail(case, f"{how[0]}; differences: {wrong[:5]}")
            return False
        return True

    def read(self, session):
        self.act(session, "SELECT 'every table is read'")
        self.cases = [case for case in self.cases if self.is_right(case)]

    def refresh_some(self, rng):
        """Leaves the refreshes uncommitted."""
        names = [case.name for case in self.cases] + [f"all_{table}" for table in tables.COLUMNS]
        chosen = rng.sample(names, len(names) // 2)
        self.act("refresher", "; ".join(["BEGIN", *(f"SELECT pgtrickle.refresh_stream_table('{n}')" for n in chosen)]))

    def write_and_read(self, rng):
        self.act("writer", f"BEGIN ISOLATION LEVEL {rng.choice(LEVELS)}; {tables.transaction(rng)}")
        if rng.random() < 0.5:
            self.act("writer", f"SAVEPOINT s; {tables.transaction(rng)}")
            self.read("writer")
            self.act("writer", rng.choice(["ROLLBACK TO s", "ROLLBACK TO s", "RELEASE s"]))
        if rng.random() < 0.2:
            self.act("writer", BALLAST)
        self.refresh_some(rng)
        steps = [lambda: self.act("refresher", "COMMIT"), lambda: self.read("writer")]
        for step in rng.sample(steps, len(steps)):
            step()
        self.act("writer", "COMMIT")

    def batch(self, rng, size):
        self.cases = []
        fill = tables.fill(rng)
        self.act("main", f"{fill}; ANALYZE {', '.join(tables.COLUMNS)}")
        drawn = [run.Case(f"st{i}", queries.compose(rng).sql, fill, rng.random() < 0.7) for i in range(size)]
        self.cases = [case for case in drawn if self.is_usable(case) and self.define(case, rng)]
        self.write_and_read(rng)
        self.act("old", f"BEGIN READ ONLY ISOLATION LEVEL {rng.choice(LEVELS)}; SELECT 1")
        self.write_and_read(rng)
        self.read("old")
        self.act("old", "COMMIT")
        self.outcomes["passed"] += len(self.cases)
        self.cursor = self.sessions["main"]
        self.clean_up(drawn)

    def summarize(self):
        print(f"\nreads: {self.actions['folded']} folded changes in, {self.actions['stored']} had none pending, "
              f"{self.actions['query']} ran the query ({self.outcomes['refused']} queries were refused)")
        if self.actions["folded"] <= self.actions["query"]:
            self.outcomes["failed"] += 1
            print("-- FAILED: too few reads were folded")


if __name__ == "__main__":
    sys.exit(run.main(Reads, __doc__))
