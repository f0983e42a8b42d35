#!/usr/bin/python3
"""Draws tables that may answer queries, and queries near them, and compares pg_trickle.rewrite = always with off.

    scripts/with-cluster.sh build test/random/rewrite.py --seed 7 --pairs 50000

A scene is a list of queries, own writes and changes of role, tenant and zone. It is played twice on one snapshot,
once under each setting, and rolled back in between.
"""

import argparse
import math
import os
import random
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass

import psycopg2
import psycopg2.extensions

import near_queries as near
import oracle

QUESTIONS = 5
SCENES = 8
QUERIES_IN_SCENE = 60
TENANT = "current_setting('app.tenant')::int"
POLICIES = [
    *[[f"USING (tenant = {TENANT})"]] * 8,
    [f"USING (tenant = (SELECT {TENANT}))"],
    [f"USING (tenant = {TENANT} AND NOT hidden)"],
    [f"USING (tenant = {TENANT})", "AS RESTRICTIVE USING (NOT hidden)"],
    [f"TO app USING (tenant = {TENANT})", "TO boss USING (true)"],
    [f"USING (tenant = {TENANT} OR hidden)"],
    [f"USING (tenant IN ({TENANT}, 3))"],
    [],
]
LAYOUTS = [""] * 8 + [
    "PARTITION BY RANGE (id); CREATE TABLE {0}1 PARTITION OF {0} FOR VALUES FROM (0) TO (9); CREATE TABLE {0}2 PARTITION OF {0} DEFAULT",
    "; CREATE TABLE {0}1 () INHERITS ({0}); INSERT INTO {0}1 (id, tenant, ref, k, hidden) VALUES (50, 1, 1, 1, false)",
]
# Within a scene, so that prepared statements meet them. {0} is a source, and {1} a stream table.
MIGRATIONS = [
    "DROP POLICY IF EXISTS later ON {0}; CREATE POLICY later ON {0} AS RESTRICTIVE USING (k > 0)",
    "DROP POLICY IF EXISTS later ON {0}; CREATE POLICY later ON {0} USING (s = 'q')",
    "ALTER TABLE {0} DISABLE ROW LEVEL SECURITY",
    "REVOKE SELECT ON {0} FROM app",
    "TRUNCATE {0}",
    "TRUNCATE {1}",
    "ALTER TABLE {1} OWNER TO boss",
    "CREATE OR REPLACE VIEW plain WITH (security_invoker) AS SELECT * FROM c WHERE k < 2",
]
LEVELS = ["READ COMMITTED"] * 12 + ["REPEATABLE READ"] * 8 + ["SERIALIZABLE"]
ZONES = ["UTC"] * 6 + ["Asia/Kolkata", "America/New_York"]
# The stranger may read one table.
ROLES = ["app"] * 18 + ["boss", "boss", "owner", "owner", "postgres", "stranger"]


@dataclass
class Ask:
    sql: str
    is_ordered: bool
    prepare: str = ""  # What `sql` executes.


class Standby:
    def __init__(self):
        self.data = f"{os.environ['PGHOST']}/standby"
        subprocess.run(["pg_basebackup", "-D", self.data, "-R", "--checkpoint=fast", "--no-sync"], check=True)
        subprocess.run(["pg_ctl", "start", "-s", "-D", self.data, "-l", f"{self.data}/server.log", "-o", "-p 5433"], check=True)
        connection = psycopg2.connect(port=5433)
        connection.autocommit = True
        self.cursor = connection.cursor()

    def catch_up(self, primary):
        [(end,)] = oracle.execute(primary, "SET synchronous_commit = on; SELECT pg_logical_emit_message(true, 'test', '')")
        oracle.execute(primary, "SET synchronous_commit = off")
        while oracle.execute(self.cursor, f"SELECT pg_last_wal_replay_lsn() < '{end}'") == [(True,)]:
            time.sleep(0.002)


class Comparison:
    def __init__(self):
        self.main, self.reader = oracle.connect(), oracle.connect()
        self.script, self.tables, self.counts = [], [], Counter()
        oracle.execute(self.main, "CREATE EXTENSION pg_trickle; CREATE ROLE owner; CREATE ROLE app; CREATE ROLE boss;"
                                  "CREATE ROLE stranger; GRANT CREATE ON DATABASE postgres TO owner")  # fmt: skip
        oracle.execute(self.main, "CREATE FUNCTION rewrites() RETURNS numeric LANGUAGE plpgsql SECURITY DEFINER AS "
                                  "'BEGIN RETURN sum(rewrites) FROM pgtrickle.stream_table_reads(); END'")  # fmt: skip
        self.standby = Standby()
        for cursor in (self.main, self.reader, self.standby.cursor):
            oracle.execute(cursor, f"{oracle.SETTINGS}; SET search_path = s; SET app.tenant = 1")
        for cursor in (self.reader, self.standby.cursor):
            oracle.execute(cursor, "SET client_min_messages = debug1")
            # Values are compared as the server prints them.
            kinds = tuple(kind for kind in psycopg2.extensions.string_types if kind != 16)
            psycopg2.extensions.register_type(psycopg2.extensions.new_type(kinds, "TEXT", lambda text, _: text), cursor)
        oracle.execute(self.main, "SET ROLE owner")

    def run(self, sql):
        rows = oracle.execute(self.main, sql)
        self.script.append(sql)
        return rows

    def create_sources(self, rng):
        oracle.execute(self.main, "DROP SCHEMA IF EXISTS s CASCADE")
        self.script, self.tables = [], []
        self.run(f"CREATE SCHEMA s; GRANT USAGE ON SCHEMA s TO PUBLIC; {near.COLLATION}")
        protected = rng.random() < 0.55
        for table in near.TABLES:
            layout = rng.choice(LAYOUTS).format(table)
            self.run(f"CREATE TABLE {table} {near.COLUMNS} {layout}; {near.fill(rng, table)}; ANALYZE {table}")
            policies = rng.choice(POLICIES) if protected else []
            for number, policy in enumerate(policies):
                self.run(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY; CREATE POLICY p{number} ON {table} {policy}")
        self.run(f"{near.VIEWS}; GRANT ALL ON ALL TABLES IN SCHEMA s TO app, boss; GRANT SELECT ON a TO stranger")

    def create_table(self, rng, question):
        """Most are made by accelerate, and the rest by hand, with their LIMIT and their constants."""
        numbered, literal, _ = near.with_values(rng, question.sql())
        name = f"t{len(self.tables)}"
        call = f"accelerate($q${numbered}$q$, '{name}')"
        if rng.random() < 0.2:
            call = f"create_stream_table('{name}', $q${literal}$q$, 'manual', 'IMMEDIATE', rewrite => true)"
        try:
            if self.run(f"SELECT pgtrickle.{call}") not in ([("",)], [(f"s.{name}",)]):
                return True
        except (psycopg2.NotSupportedError, psycopg2.errors.GroupingError, psycopg2.errors.AmbiguousColumn) as error:
            # PostgreSQL must have rejected the query itself, or else accelerate must have said why it cannot.
            faulty = "could answer it" in str(error) or (error.pgcode != "0A000" and self.is_valid(literal))
            self.counts["refused"] += 1
            if faulty:
                self.fail(f"{error.pgcode} {error}", [f"SELECT pgtrickle.{call}"])
            return False
        except psycopg2.Error as error:
            self.fail(f"{error.pgcode} {error}", [f"SELECT pgtrickle.{call}"])
            return False
        # Scenes migrate the first, and under an old snapshot that would conflict with a scheduled refresh.
        schedule = "100ms" if self.tables and rng.random() < 0.3 else "manual"
        self.run(f"SELECT pgtrickle.alter_stream_table('{name}', schedule => '{schedule}')")
        self.tables.append(name)
        return True

    def is_valid(self, sql):
        try:
            oracle.execute(self.main, f"EXPLAIN {sql}")
        except psycopg2.ProgrammingError:
            return False
        return True

    def refresh_some(self, rng, share):
        for table in self.tables:
            if rng.random() < share:
                self.run(f"SELECT pgtrickle.refresh_stream_table('{table}')")

    def change_sources(self, rng):
        table, event = rng.choice(near.TABLES), rng.random()
        self.refresh_some(rng, 0.7)
        if event < 0.04:
            self.run(f"TRUNCATE {table}; {near.fill(rng, table)}")
        elif event < 0.06:
            self.run(f"RESET ROLE; ALTER TABLE {table} DISABLE TRIGGER ALL; DELETE FROM {table} WHERE id % 5 = 0;"
                     f"ALTER TABLE {table} ENABLE TRIGGER ALL; SET ROLE owner")  # fmt: skip
        elif event < 0.7:
            self.run("; ".join(near.write(rng) for _ in range(rng.randint(1, 4))))

    def draw_scene(self, rng, questions, may_write):
        def reader():
            return (f"SET LOCAL ROLE {rng.choice(ROLES)}; SET LOCAL app.tenant = {rng.choice(near.VALUES['tenant'])};"
                    f"SET LOCAL TimeZone = '{rng.choice(ZONES)}'")  # fmt: skip

        steps, prepared = [reader()], []
        for _ in range(QUERIES_IN_SCENE):
            if rng.random() < 0.2:
                steps.append(reader())
            if may_write and rng.random() < 0.05:
                steps.append(f"RESET ROLE; {near.write(rng)}; {reader()}")
            if may_write and rng.random() < 0.01:
                migration = rng.choice(MIGRATIONS).format(rng.choice(near.TABLES), self.tables[0])
                steps.append(f"RESET ROLE; {migration}; {reader()}")
            if prepared and rng.random() < 0.2:
                name, text, is_ordered = rng.choice(prepared)
            else:
                name, (text, is_ordered) = f"p{len(prepared)}", near.near(rng, rng.choice(questions))
                if rng.random() < 0.8:
                    steps.append(Ask(near.with_values(rng, text)[1], is_ordered))
                    continue
                prepared.append((name, text, is_ordered))
            numbered, _, values = near.with_values(rng, text)
            arguments = f"({', '.join(values)})" if values else ""
            steps.append(Ask(f"EXECUTE {name}{arguments}", is_ordered, f"PREPARE {name} AS {numbered}"))
        return steps

    def play(self, cursor, steps, setting):
        """Each query's answer, and whether a stream table gave it."""
        cursor.execute(f"DEALLOCATE ALL; SAVEPOINT scene; SET LOCAL pg_trickle.rewrite = {setting}; SAVEPOINT query")
        answers, prepared = [], set()
        rewrites = oracle.execute(cursor, "SELECT public.rewrites()")
        for step in steps:
            if not isinstance(step, Ask):
                cursor.execute(f"RELEASE query; {step}; SAVEPOINT query")
                continue
            notices = cursor.connection.notices = []
            try:
                if step.prepare and step.prepare not in prepared:
                    cursor.execute(step.prepare)
                    prepared.add(step.prepare)
                cursor.execute(step.sql)
                rows = [repr(row) for row in cursor.fetchall()]
                columns = [(column.name, column.type_code, column.scale) for column in cursor.description]
                answer = (columns, rows if step.is_ordered else sorted(rows))
                # The original query hides such a fault, so the rows cannot show it.
                answer += tuple(notice for notice in notices if "gave up answering" in notice or "faulty SQL" in notice)
            except psycopg2.Error as error:
                if cursor.connection.closed:
                    self.fail(f"the connection was lost: {error}", self.lines(steps, step))
                    sys.exit(self.report())
                answer = (error.pgcode, error.diag.message_primary)
                cursor.execute("ROLLBACK TO query")
            before = rewrites
            if setting == "always":
                rewrites = oracle.execute(cursor, "SELECT public.rewrites()")
            answers.append((step, answer, rewrites != before))
        cursor.execute("ROLLBACK TO scene")
        return answers

    def scene(self, rng, questions):
        self.change_sources(rng)
        on_standby = rng.random() < 0.15
        if on_standby:
            self.standby.catch_up(self.main)
        cursor = self.standby.cursor if on_standby else self.reader
        level = rng.choice(LEVELS[:-1] if on_standby else LEVELS)
        plans = rng.choice(["force_generic_plan", "force_generic_plan", "force_custom_plan"])
        begin = f"BEGIN ISOLATION LEVEL {level}; SET LOCAL plan_cache_mode = {plans}; SELECT 1"
        cursor.execute(begin)
        is_old = not on_standby and rng.random() < 0.3
        mark = len(self.script)
        if is_old:
            self.run(near.write(rng))
            self.refresh_some(rng, 0.5)
        steps = self.draw_scene(rng, questions, may_write=not on_standby and not is_old)
        played = [self.play(cursor, steps, setting) for setting in ("always", "off")]
        cursor.execute("ROLLBACK")
        for (step, got, is_rewritten), (_, wanted, _) in zip(*played, strict=True):
            if str(wanted[0]).startswith("42") and wanted[0] != "42501":
                continue
            self.counts.update(pairs=1, rewritten=is_rewritten, standby=on_standby and is_rewritten,
                               cached=bool(step.prepare) and is_rewritten, denied=wanted[0] == "42501")  # fmt: skip
            if got != wanted:
                where = "on a standby" if on_standby else f"begun before the last {len(self.script) - mark} lines above"
                self.fail(f"always: {got}\n-- off:    {wanted}", [f"{begin} /* {where} */", *self.lines(steps, step)])

    def lines(self, steps, last):
        """Those of the scene that can bear on one query."""
        before = steps[: next(i for i, step in enumerate(steps) if step is last)]
        kept = [step for step in before if not isinstance(step, Ask) or (last.prepare and step.prepare == last.prepare)]
        lines = ["SET LOCAL pg_trickle.rewrite = always", *filter(None, [last.prepare])]
        return lines + [step.sql if isinstance(step, Ask) else step for step in [*kept, last]]

    def fail(self, problem, lines):
        self.counts["failed"] += 1
        start = "SET ROLE owner; SET search_path = s; SET app.tenant = 1"
        print(*(f"{line};" for line in [start, *self.script, *lines]), f"-- FAILED: {problem}\n", sep="\n", flush=True)

    def batch(self, rng):
        self.create_sources(rng)
        questions = []
        for _ in range(3 * QUESTIONS):
            question = near.draw(rng)
            if len(questions) < QUESTIONS and self.create_table(rng, question):
                questions.append(question)
        for _ in range(SCENES if self.tables else 0):
            self.scene(rng, questions)
        self.counts["tables"] += len(self.tables)

    def report(self):
        """Returns the exit status."""
        count = self.counts
        print(f"{count['tables']} tables ({count['refused']} more were refused), {count['pairs']} pairs, "
              f"{count['rewritten']} or {count['rewritten'] / max(count['pairs'], 1):.0%} answered from a table "
              f"({count['cached']} by a prepared statement, "
              f"{count['standby']} on a standby), {count['denied']} denied, {count['failed']} failed")  # fmt: skip
        too_few = count["rewritten"] * 3 < max(count["pairs"], 1)
        if too_few:
            print("-- FAILED: fewer than a third were answered from a table")
        return int(count["failed"] > 0 or too_few)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pairs", type=int, help="default: 8000, or no limit with --seconds")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no batch after this long")
    options = parser.parse_args()
    pairs = options.pairs or (8000 if options.seconds == math.inf else math.inf)
    comparison, started, batches = Comparison(), time.monotonic(), 0
    while comparison.counts["pairs"] < pairs and time.monotonic() - started < options.seconds:
        comparison.batch(random.Random(f"{options.seed} {batches}"))
        batches += 1
    print(f"seed {options.seed}: {comparison.counts['pairs'] / (time.monotonic() - started):.0f} pairs a second")
    return comparison.report()


if __name__ == "__main__":
    sys.exit(main())
