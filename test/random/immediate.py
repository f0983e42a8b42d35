#!/usr/bin/python3
"""Reads IMMEDIATE tables of random queries beside writers and refreshes, and compares them with the queries.

A table is read whole and by key: in statements of its own, in triggers, and between writes and savepoints.

    scripts/with-cluster.sh build test/random/immediate.py --seed 7 --count 1000
"""

import re
import sys
from collections import Counter
from contextlib import contextmanager

import psycopg2

import keys
import oracle
import queries
import run
import tables

LEVELS = ["READ COMMITTED"] * 3 + ["REPEATABLE READ"] * 3 + ["SERIALIZABLE"]
# Leaves enough behind in a buffer for it to be recycled.
BALLAST = "SAVEPOINT b; INSERT INTO t3 SELECT 1, 1, repeat('x', 1000) FROM generate_series(1, 300); ROLLBACK TO b"
# Any other reason for running the query is a fault that the rows cannot show.
EXPECTED = re.compile(r"SERIALIZABLE|were recycled|SQLSTATE 2[12]|a stage is locked|altered after|is cheaper")
SETUP = [
    f"SELECT pgtrickle.create_stream_table('checked', '{keys.CHECKED}', 'manual', 'IMMEDIATE')",
    f"CREATE ROLE tenant; GRANT SELECT ON {', '.join(tables.COLUMNS)} TO tenant",
    # It runs the prepared comparison that test.read names, for the key of the row.
    """CREATE FUNCTION read_in_trigger() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE wrong text[];
    BEGIN
      IF current_setting('test.read', true) <> '' THEN
        EXECUTE format('EXECUTE %s(%L)', current_setting('test.read'), coalesce(NEW.a, OLD.a, 1)) INTO wrong;
        IF wrong <> '{}' THEN RAISE '% % % of %: %', TG_WHEN, TG_LEVEL, TG_OP, coalesce(NEW, OLD), wrong[:5]; END IF;
      END IF;
      RETURN coalesce(NEW, OLD);
    END $$""",
]
COUNTS = "SELECT coalesce(sum(reads_folded), 0), coalesce(sum(reads_by_query), 0) FROM pgtrickle.stream_table_reads()"


class ReadCase(run.Case):
    def __init__(self, name, rng, fill):
        self.is_fragile = rng.random() < 0.15
        query = keys.fragile_query(rng) if self.is_fragile else queries.compose(rng)
        super().__init__(name, query.sql, fill, rng.random() < 0.7)
        # Only its first column is certain in an open query, and the second is what fails in a fragile one.
        self.kinds = query.kinds[:1] if self.is_fragile or isinstance(query.sql, oracle.OpenQuery) else query.kinds
        self.by_parameter = keys.Read(keys.KEYS + rng.choice(keys.BY_PARAMETER))
        self.prepared_in = set()


class Abandoned(Exception):
    """An error outside a savepoint has ended a transaction."""


class Reads(run.Run):
    """`self.cursor` stands for whichever session is acting."""

    def __init__(self):
        super().__init__()
        self.sessions = {"main": self.cursor} | {name: oracle.connect() for name in ("writer", "old", "refresher")}
        self.cases = []
        self.keyed = Counter()
        for cursor in self.sessions.values():
            oracle.execute(cursor, oracle.SETTINGS)
        for table in tables.COLUMNS:
            self.execute(f"SELECT pgtrickle.alter_stream_table('all_{table}', refresh_mode => 'IMMEDIATE')")
        for statement in SETUP:
            self.execute(statement)

    def act(self, session, sql):
        self.cursor = self.sessions[session]
        for case in self.cases:
            case.script.append(f"{session}: {sql}")
        return self.execute(sql)

    def show(self, case):
        print(*(f"{statement};" for statement in SETUP + case.script), sep="\n", flush=True)

    def define(self, case, rng):
        """A part of the tables read their sources through other IMMEDIATE tables, and a part are on a schedule."""
        query = re.sub(r"\b(t\d)\b", r"all_\1", case.query) if rng.random() < 0.2 else case.query
        if case.is_fragile and keys.IS_KEY_OF_CHECKED.match(case.query) and rng.random() < 0.5:
            query = case.query.replace(f"({keys.CHECKED})", "checked")
        schedule = rng.choice(["manual", "manual", "100ms"])
        try:
            self.play(case, f"SELECT pgtrickle.create_stream_table('{case.name}', $${query}$$, '{schedule}', 'IMMEDIATE')")
        except (psycopg2.NotSupportedError, psycopg2.errors.GroupingError):
            self.outcomes["refused"] += 1
            return False
        self.play(
            case,
            f"GRANT SELECT ON {case.name} TO tenant; ALTER TABLE {case.name} ENABLE ROW LEVEL SECURITY; "
            f"CREATE POLICY own ON {case.name} USING ({keys.POLICY})",
        )
        return self.follow_advice(case)

    def attempt(self, case, sql, on_query, setup=""):
        """The rows of `sql`, or None if it fails. It may do so only if `on_query` does."""
        try:
            return self.execute(f"SAVEPOINT reading; {setup}{sql}")
        except psycopg2.Error as error:
            if self.cursor.connection.closed:
                self.fail(case, f"the connection was lost in {sql}: {error}")
                sys.exit(self.report())
            try:
                self.execute(f"ROLLBACK TO reading; {setup}SELECT count(q::text) FROM ({on_query}) q")
                self.drop_out(case, f"{error.pgcode} in {setup}{sql}: {error}")
            except psycopg2.DataError:
                self.keyed["failed as the query does"] += 1
            return None
        finally:
            if not self.cursor.connection.closed:
                self.execute("ROLLBACK TO reading; RELEASE reading")

    def drop_out(self, case, problem):
        self.fail(case, problem)
        self.cases = [other for other in self.cases if other is not case]

    def read_whole(self, case):
        plan = self.attempt(case, f"EXPLAIN ANALYZE TABLE {case.name}", case.query)
        rows = plan and self.attempt(case, f"SELECT {oracle.differences(case.name, case.query)}", case.query)
        if not rows:
            return
        [(wrong,)] = rows
        how = re.search(r"Changes Folded: (\d+)|Query Run Because: (.*)", "\n".join(line for (line,) in plan))
        self.actions["query" if how[2] else "stored" if how[1] == "0" else "folded"] += 1
        if how[2]:
            self.reasons[re.sub(r"(?<=all_t)\d", "N", how[2])].append(case.query)
        # A stage can hold a spoilt row that the query never looks up.
        is_excused = not how[2] or EXPECTED.search(how[2]) or (case.is_fragile and "a stage failed" in how[2])
        if wrong or not is_excused:
            self.drop_out(case, f"{how[0]}; differences: {wrong[:5]}")

    def prepare(self, case):
        if self.cursor not in case.prepared_in:
            case.prepared_in.add(self.cursor)
            compared = keys.differences(case.name, case.query, case.by_parameter)
            self.play(case, f"PREPARE {case.name}(int) AS SELECT {compared}")

    def read_by_key(self, case, rng, in_savepoint=True):
        if rng.random() < 0.3:
            self.prepare(case)
            key = keys.key(rng)
            read, sql = keys.Read(case.by_parameter.rows.replace("$1", key)), f"EXECUTE {case.name}({key})"
        else:
            read = keys.draw(rng, case.kinds, must_fix_key=case.is_fragile)
            sql = f"SELECT {keys.differences(case.name, case.query, read)}"
        case.script.append(read.setup + sql)
        if in_savepoint or read.setup or case.is_fragile:
            rows = self.attempt(case, sql, keys.of_query(read, case.query), read.setup)
        else:
            rows = self.without_savepoint(case, lambda: self.execute(sql))
        if rows and rows[0][0]:
            self.drop_out(case, f"differences in the last read: {rows[0][0][:5]}")

    def without_savepoint(self, case, step):
        """For a query that is not expected to fail."""
        try:
            return step()
        except psycopg2.Error as error:
            self.fail(case, f"{error.pgcode} in the last statement: {error}")
            if self.cursor.connection.closed:
                sys.exit(self.report())
            raise Abandoned from error

    @contextmanager
    def counting(self, kind):
        before = oracle.execute(self.sessions["main"], COUNTS)[0]
        yield
        for how, old, new in zip(("folded", "query"), before, oracle.execute(self.sessions["main"], COUNTS)[0]):
            self.keyed[kind, how] += int(new - old)

    def read(self, session, rng):
        """By key first, since a whole read leaves its work to later ones."""
        self.act(session, "SELECT 'every table is read, by key or whole'")
        with self.counting("by key"):
            for case in [*self.cases, *(case for case in self.cases if case.is_fragile)]:
                self.read_by_key(case, rng)
        for case in self.cases:
            if rng.random() < 0.4:
                self.read_whole(case)

    def read_in_triggers(self, rng):
        for case in rng.sample(self.cases, min(2, len(self.cases))):
            if case.is_fragile:
                continue
            self.prepare(case)
            read = re.findall(r"\bt\d\b", case.query)
            writes = "; ".join(tables.write(rng, rng.choice(read)) for _ in range(2))
            sql = f"SET LOCAL test.read = {case.name}; {writes}; SET LOCAL test.read = ''"
            with self.counting("in triggers"):
                self.without_savepoint(case, lambda sql=sql: self.act("writer", sql))

    def read_in_loop(self, rng):
        if not self.cases:
            return
        case, depth = rng.choice(self.cases), 0
        read = re.findall(r"\bt\d\b", case.query)
        with self.counting("between writes"):
            for _ in range(6):
                step = rng.choice(["", "", "SAVEPOINT l", *["ROLLBACK TO l", "RELEASE l"] * (depth > 0)])
                depth += step.startswith("SAVEPOINT") - step.startswith("RELEASE")
                write = tables.write(rng, rng.choice(read)) if not step or rng.random() < 0.6 else ""
                self.act("writer", f"{step}; {write}")
                if case in self.cases:
                    self.read_by_key(case, rng, in_savepoint=False)

    def refresh_some(self, rng):
        """Leaves the refreshes uncommitted."""
        fragile = ["checked", *(case.name for case in self.cases if case.is_fragile)]
        names = ["checked", *(case.name for case in self.cases), *(f"all_{table}" for table in tables.COLUMNS)]
        refreshes = ["BEGIN"]
        for name in rng.sample(names, len(names) // 2):
            call = f"pgtrickle.refresh_stream_table('{name}')"
            refreshes.append(
                f"DO $$ BEGIN PERFORM {call}; EXCEPTION WHEN division_by_zero THEN END $$"
                if name in fragile
                else f"SELECT {call}"
            )
        self.act("refresher", "; ".join(refreshes))

    def write_and_read(self, rng, has_triggers):
        self.act("writer", f"BEGIN ISOLATION LEVEL {rng.choice(LEVELS)}; {tables.transaction(rng)}")
        if rng.random() < 0.4:
            self.act("writer", tables.churn(rng))
        if rng.random() < 0.6:
            self.act("writer", keys.spoil(rng))
        if has_triggers:
            self.read_in_triggers(rng)
        self.read_in_loop(rng)
        if rng.random() < 0.5:
            self.act("writer", f"SAVEPOINT s; {tables.transaction(rng)}")
            self.read("writer", rng)
            self.act("writer", rng.choice(["ROLLBACK TO s", "ROLLBACK TO s", "RELEASE s"]))
        if rng.random() < 0.2:
            self.act("writer", BALLAST)
        self.refresh_some(rng)
        steps = [lambda: self.act("refresher", "COMMIT"), lambda: self.read("writer", rng)]
        for step in rng.sample(steps, len(steps)):
            step()
        self.act("writer", "COMMIT")

    def batch(self, rng, size):
        self.cases = []
        fill = tables.fill(rng)
        self.act("main", f"{fill}; ANALYZE {', '.join(tables.COLUMNS)}")
        self.act("main", "SELECT pgtrickle.refresh_stream_table('checked')")
        drawn = [ReadCase(f"st{i}", rng, fill) for i in range(size)]
        self.cases = [case for case in drawn if self.is_usable(case) and self.define(case, rng)]
        for session in ("writer", "old"):
            self.act(session, f"DEALLOCATE ALL; SET plan_cache_mode = {rng.choice(['auto', 'force_generic_plan'])}")
        when = rng.choice([None, "BEFORE {} ROW", "AFTER {} ROW", "BEFORE {} ROW", "AFTER {} ROW", "AFTER {} STATEMENT"])
        for table in tables.COLUMNS if when else ():
            event = when.format(f"INSERT OR UPDATE OR DELETE ON {table} FOR EACH")
            self.act("main", f"CREATE TRIGGER reads {event} EXECUTE FUNCTION read_in_trigger()")
        try:
            self.write_and_read(rng, when)
            self.act("old", f"BEGIN READ ONLY ISOLATION LEVEL {rng.choice(LEVELS)}; SELECT 1")
            self.write_and_read(rng, when)
            self.read("old", rng)
            self.outcomes["passed"] += len(self.cases)
        except Abandoned:
            self.act("writer", "ROLLBACK")
        self.act("old", "COMMIT")
        self.act("main", "; ".join(f"DROP TRIGGER IF EXISTS reads ON {table}" for table in tables.COLUMNS))
        self.clean_up(drawn)

    def summarize(self):
        print(f"\nreads: {self.actions['folded']} folded changes in, {self.actions['stored']} had none pending, "
              f"{self.actions['query']} ran the query ({self.outcomes['refused']} queries were refused)")
        shares = [(self.actions["folded"], self.actions["query"])]
        for kind in ("by key", "in triggers", "between writes"):
            shares.append((self.keyed[kind, "folded"], self.keyed[kind, "query"]))
            print(f"reads {kind}: {shares[-1][0]} folded, {shares[-1][1]} ran the query")
        print(f"{self.keyed['failed as the query does']} reads failed as the query does")
        if any(folded <= by_query for folded, by_query in shares):
            self.outcomes["failed"] += 1
            print("-- FAILED: too few reads were folded")


if __name__ == "__main__":
    sys.exit(run.main(Reads, __doc__))
