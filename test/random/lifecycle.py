#!/usr/bin/python3
"""Checks stream tables against their queries through random DDL, writes and refreshes on several connections.

    scripts/with-cluster.sh build test/random/lifecycle.py --seed 7 --count 1000

Each sequence has its own seed, counted up from --seed. A failure prints that, and a script for --replay.
"""

import argparse
import itertools
import math
import random
import sys
import time
from collections import Counter, namedtuple

import psycopg2
import psycopg2.errors
from psycopg2 import errorcodes

import oracle
import queries
import tables
from sessions import DISTURBED, REFRESHED, REWROTE, WROTE, Database, Refused

# A source's layout is "plain", "parent" or "partitioned". A child holds the rows whose first column is its key.
Source = namedtuple("Source", "layout")
Child = namedtuple("Child", "source key attached")
Temporary = namedtuple("Temporary", "session")
Stream = namedtuple("Stream", "query mode paused")

CONNECTIONS = "ABC"
# One thread drives every connection, so a lock that another one holds is never released during the wait.
SETTINGS = f"{oracle.SETTINGS}; SET lock_timeout = '2ms'"
NO_SHORTCUT = "SET pg_trickle.capture_shortcut = off"
LEVELS = ["READ COMMITTED", "READ COMMITTED", "REPEATABLE READ", "REPEATABLE READ", "SERIALIZABLE"]
MODES = ["AUTO"] * 5 + ["DIFFERENTIAL"] * 4 + ["FULL"]
MOST_ROWS = 100
UNSUPPORTED = (errorcodes.FEATURE_NOT_SUPPORTED,)
CONSTRAINTS = (errorcodes.UNIQUE_VIOLATION, errorcodes.CHECK_VIOLATION)


class Wrong(Exception):
    pass


class Impossible(Exception):
    """The event that was drawn has nothing to act on."""


def first_column(table):
    return next(iter(tables.COLUMNS[table]))


class Sequence:
    def __init__(self, seed, cursors, counts):
        self.rng = random.Random(seed)
        self.database = Database(dict(list(cursors.items())[: self.one([2, 2, 3])]))
        self.counts = counts
        self.numbers = itertools.count(100)
        self.upsets = self.draw_upsets()
        # A refresh waits a second for the writers that keep capture from starting, so few sequences may try it.
        self.may_wait = self.chance(0.03)

    def one(self, options):
        options = list(options)
        if not options:
            raise Impossible
        return self.rng.choice(options)

    def chance(self, probability):
        return self.rng.random() < probability

    def source(self, session, *layouts):
        return self.one(name for name, source in session.sees(Source).items() if source.layout in layouts or not layouts)

    def member(self, session):
        return self.one([*session.sees(Source), *session.sees(Child)])

    def stream(self, session):
        return self.one(session.sees(Stream).items())

    def readers(self, session, name):
        return [reader for reader, stream in session.sees(Stream).items() if f"{name} " in stream.query.sql]

    def has_run(self, text):
        return any(text in line for line in self.database.script)

    def has_temporary_child(self, session):
        return Temporary(session.name) in session.sees(Temporary).values()

    # Transactions

    def begin(self, session):
        if session.isolation:
            session.save()
        else:
            session.begin(self.one(LEVELS))

    def end(self, session):
        if not session.isolation:
            self.end_prepared(session)
        elif session.savepoints and self.chance(0.7):
            self.one([session.roll_back, session.release])()
        else:
            self.one([session.commit] * 5 + [session.roll_back, lambda: self.prepare(session)])()

    def prepare(self, session):
        name = f"x{next(self.numbers)}"
        # The server cannot prepare a transaction that opened a temporary child, as any query of its parent does.
        allow = UNSUPPORTED * self.has_run("CREATE TEMP")
        self.database.prepared[name] = session.finish(f"PREPARE TRANSACTION '{name}'", allow)

    def end_prepared(self, session):
        name, verb = self.one(self.database.prepared), self.one(["COMMIT"] * 3 + ["ROLLBACK"])
        session.run(f"{verb} PREPARED '{name}'")
        work = self.database.prepared.pop(name)
        if verb == "COMMIT":
            self.database.commit(work)

    # Writes

    def copy(self, table, options=""):
        columns, lines = ("id, a", f"{next(self.numbers)},") if table in tables.KEYED else ("a", "")
        return f"COPY {table} ({columns}) FROM PROGRAM 'echo {lines}{self.rng.randrange(5)}' (FORMAT csv{options})"

    def change(self, table):
        key, value, roll = first_column(table), self.rng.randrange(5), self.rng.random()
        if roll < 0.1:
            return self.copy(table)
        if roll < 0.25:
            return (
                f"MERGE INTO {table} t USING (VALUES ({value}), ({value + 1}), ({value + 7})) s(k) ON t.{key} = k "
                f"WHEN MATCHED AND k % 3 = 0 THEN DELETE WHEN MATCHED THEN UPDATE SET a = (t.a + 1) % 5 "
                f"WHEN NOT MATCHED THEN INSERT ({key}) VALUES (k)"
            )
        if roll > 0.88:
            # It moves rows, with no change to what most queries read.
            return f"UPDATE {table} SET spare = spare + '1 hour' WHERE a IS DISTINCT FROM {value}"
        if roll < 0.35 and table in tables.KEYED:
            return tables.insert(self.rng, table, 3).replace("DO NOTHING", "(id) DO UPDATE SET a = excluded.a")
        return tables.write(self.rng, table)

    def write(self, session):
        sql = self.change(self.source(session))
        if self.chance(0.1):
            sql = f"SET session_replication_role = replica; {sql}; RESET session_replication_role"
        session.run(sql, WROTE, allow=CONSTRAINTS)

    def write_child(self, session):
        name, child = self.one(session.sees(Child).items())
        insert = f"INSERT INTO {name} VALUES {tables.row(self.rng, child.source, child.key)} ON CONFLICT DO NOTHING"
        update = f"UPDATE {name} SET {self.one(list(tables.COLUMNS[child.source])[1:])} = NULL"
        session.run(self.one([insert, insert, update, f"DELETE FROM {name}"]), WROTE)

    def leave_writer_open(self, session):
        if not session.isolation:
            session.begin(self.one(LEVELS))
        self.write(session)

    def truncate(self, session):
        session.run(f"TRUNCATE {self.member(session)}", WROTE, REWROTE)

    def copy_frozen(self, session):
        table = self.source(session, "plain", "parent")
        # The server refuses FREEZE if the transaction holds an earlier snapshot.
        allow = (errorcodes.INVALID_TRANSACTION_STATE,)
        session.run(f"TRUNCATE {table}; {self.copy(table, ', FREEZE')}", WROTE, REWROTE, allow=allow)

    def write_without_triggers(self, session):
        table = self.source(session)
        sql = f"ALTER TABLE {table} DISABLE TRIGGER ALL; {self.change(table)}"
        if self.chance(0.7):
            sql += f"; ALTER TABLE {table} ENABLE TRIGGER ALL"
        session.run(sql, WROTE, DISTURBED, allow=CONSTRAINTS)

    # Changes to sources

    def create_source(self, session):
        table = self.one(table for table in tables.COLUMNS if not self.has_run(f"CREATE TABLE {table} "))
        layouts = ["plain", "plain", "parent", "partitioned"]
        if self.create_temporary_child in self.upsets:
            layouts = ["parent"]
        elif self.create_child in self.upsets:
            layouts = ["parent", "partitioned"]
        layout = self.one(layouts)
        # No query names `spare`, so only whole-row references stand in the way of retyping it.
        sql = f"CREATE TABLE {table} ({tables.fields(table)}, spare timestamp DEFAULT '2000-01-01')"
        if layout == "partitioned":
            sql += f" PARTITION BY LIST ({first_column(table)}); CREATE TABLE {table}_rest PARTITION OF {table} DEFAULT"
        elif layout == "parent" and self.chance(0.5):
            # The catalog goes on saying that the table may have children.
            sql += f"; CREATE TABLE {table}_gone () INHERITS ({table}); DROP TABLE {table}_gone"
        session.run(f"{sql}; {tables.insert(self.rng, table, 6)}", WROTE, **{table: Source(layout)})

    def switch_triggers(self, session):
        verb = self.one(["ENABLE", "ENABLE", "DISABLE"])
        session.run(f"ALTER TABLE {self.member(session)} {verb} TRIGGER ALL", WROTE, DISTURBED)

    def create_child(self, session):
        table = self.source(session, "parent", "partitioned")
        name, key = f"{table}_{next(self.numbers)}", self.rng.randrange(5)
        taken = any(child[:2] == (table, key) for child in session.sees(Child).values())
        if taken:
            raise Impossible
        attached = self.chance(0.7)
        if not attached:
            sql = f"CREATE TABLE {name} (LIKE {table} INCLUDING ALL)"
        elif session.sees(Source)[table].layout == "parent":
            sql = f"CREATE TABLE {name} () INHERITS ({table})"
        else:
            sql = f"{self.make_room(table, key)}; CREATE TABLE {name} PARTITION OF {table} FOR VALUES IN ({key})"
        sql += f"; INSERT INTO {name} VALUES {tables.row(self.rng, table, key)}"
        # Another connection's child may have the same key.
        allow = (*CONSTRAINTS, errorcodes.INVALID_OBJECT_DEFINITION)
        session.run(sql, WROTE, DISTURBED, allow=allow, **{name: Child(table, key, attached)})

    def make_room(self, table, key):
        return f"DELETE FROM {table}_rest WHERE {first_column(table)} = {key}"

    def move_child(self, session):
        name, (table, key, attached) = self.one(session.sees(Child).items())
        if session.sees(Source)[table].layout == "parent":
            sql = f"ALTER TABLE {name} {'NO ' * attached}INHERIT {table}"
        elif attached:
            sql = f"ALTER TABLE {table} DETACH PARTITION {name}"
        else:
            sql = f"{self.make_room(table, key)}; ALTER TABLE {table} ATTACH PARTITION {name} FOR VALUES IN ({key})"
        # The parent's columns may have changed while the child was away.
        allow = (*CONSTRAINTS, errorcodes.INVALID_OBJECT_DEFINITION, errorcodes.DATATYPE_MISMATCH)
        session.run(sql, WROTE, DISTURBED, allow=allow, **{name: Child(table, key, not attached)})

    def drop_child(self, session):
        name = self.one(session.sees(Child))
        session.run(f"DROP TABLE {name}", WROTE, DISTURBED, **{name: None})

    def create_temporary_child(self, session):
        # The first connection makes the last comparison, so its queries must not see such rows.
        if session is self.database.sessions[0]:
            raise Impossible
        table = self.source(session, "parent")
        name = f"{table}_{next(self.numbers)}"
        sql = f"CREATE TEMP TABLE {name} () INHERITS ({table}); INSERT INTO {name} VALUES "
        session.run(sql + tables.row(self.rng, table, 1), WROTE, DISTURBED, **{name: Temporary(session.name)})

    def change_columns(self, session):
        change, *marks = self.one([
            ("ALTER spare TYPE timestamptz",), ("ALTER spare TYPE timestamp",),
            ("ALTER spare TYPE timestamp USING spare + '1 day'", REWROTE), (f"ADD c{next(self.numbers)} int DEFAULT 1",),
        ])
        # The server cannot alter another session's temporary child, nor a row type that a table stores.
        session.run(f"ALTER TABLE {self.source(session)} {change}", WROTE, DISTURBED, *marks, allow=UNSUPPORTED)

    def change_persistence(self, session):
        table = self.one([self.source(session, "plain", "parent"), *session.sees(Child)])
        session.run(f"ALTER TABLE {table} SET {self.one(['UNLOGGED', 'LOGGED'])}", WROTE, DISTURBED, REWROTE)

    # Upkeep

    def upkeep(self, session, table):
        indexes = f"SELECT indexrelid::regclass FROM pg_index WHERE indrelid = '{table}'::regclass AND indisvalid ORDER BY 1"
        commands = [f"CLUSTER {table} USING {index.split('.')[-1]}" for (index,) in session.run(indexes)]
        commands += [f"REINDEX TABLE {table}"]
        if not session.isolation:
            commands += [f"VACUUM FULL {table}", f"REINDEX TABLE CONCURRENTLY {table}"] * 2 + [f"VACUUM ANALYZE {table}"]
        # Some indexes cannot order a table, and a partitioned one is only worked on outside a transaction.
        session.run(self.one(commands), DISTURBED, allow=(*UNSUPPORTED, errorcodes.ACTIVE_SQL_TRANSACTION))

    def keep_up_table(self, session):
        self.upkeep(session, self.one([self.member(session), *session.sees(Stream)]))

    def keep_up_store(self, session):
        relations = "FROM pg_class WHERE relnamespace = 'pgtrickle_store'::regnamespace AND relkind IN ('r', 'm') ORDER BY oid"
        # The ledgers come first, and this sequence's stages and buffers last.
        names = [name for (name,) in session.run(f"SELECT oid::regclass {relations}")]
        newest = names[-1 - self.rng.randrange(4)]
        try:
            self.upkeep(session, self.one(["pgtrickle_store.captures", self.one(names[:8]), newest, newest]))
        except psycopg2.errors.UndefinedTable:
            # Maintenance has dropped that buffer since.
            if session.isolation:
                session.roll_back()

    # Stream tables

    def compose(self, session, name, kinds=None):
        sources = session.sees(Source)
        readable = {table: tables.COLUMNS[table] for table in sources}
        # Reading only older tables rules out cycles.
        older = [entry for entry in session.sees(Stream).items() if entry[0] < name]
        if older and self.chance(0.5):
            upstream, stream = self.one(older)
            columns = {f"c{i}": kind for i, kind in enumerate(stream.query.kinds)}
            readable = {upstream: columns} | (readable if self.chance(0.4) else {})
        table = self.source(session)
        whole_rows = queries.Query(f"SELECT a AS c0, to_json(x) AS c1 FROM {table} x", ["int", "json"])
        # A primary key does not reach into children.
        keyed = [table for table in tables.KEYED if table in readable and sources[table].layout != "parent"]
        for _ in range(30):
            query = whole_rows if self.chance(0.5 if self.change_columns in self.upsets else 0.05) else queries.compose(self.rng, 250, readable, keyed)
            if kinds in (None, query.kinds):
                [(count,)] = session.run(oracle.size(query.sql, MOST_ROWS), allow=("0A", "22", "42"))
                if count <= MOST_ROWS:
                    return query
        raise Impossible

    def define(self, session, name, stream, call):
        allow = UNSUPPORTED * (stream.mode == "DIFFERENTIAL")
        session.run(f"SELECT pgtrickle.{call}", DISTURBED, REFRESHED, allow=allow, **{name: stream})

    def create(self, session):
        name, mode, fill = f"s{next(self.numbers)}", self.one(MODES), self.chance(0.9)
        query = self.compose(session, name)
        call = f"create_stream_table('{name}', $${query.sql}$$, 'manual', '{mode}', {fill})"
        self.define(session, name, Stream(query, mode, False), call)

    def alter_query(self, session):
        name, stream = self.stream(session)
        query = self.compose(session, name, stream.query.kinds if self.readers(session, name) else None)
        self.define(session, name, stream._replace(query=query), f"alter_stream_table('{name}', $${query.sql}$$)")

    def alter_mode(self, session):
        (name, stream), mode = self.stream(session), self.one(MODES)
        call = f"alter_stream_table('{name}', refresh_mode => '{mode}')"
        self.define(session, name, stream._replace(mode=mode), call)

    def drop(self, session):
        doomed = [self.stream(session)[0]]
        for name in doomed:
            doomed.extend(self.readers(session, name))
        sql = self.one(["DROP TABLE {} CASCADE", "SELECT pgtrickle.drop_stream_table('{}', true)"])
        session.run(sql.format(doomed[0]), **dict.fromkeys(doomed))

    def empty(self, session):
        session.run(f"TRUNCATE {self.stream(session)[0]}", REWROTE)

    def pause_or_resume(self, session, name=None):
        name = name or self.stream(session)[0]
        stream = session.sees(Stream)[name]
        sql = f"SELECT pgtrickle.{'resume' if stream.paused else 'pause'}_stream_table('{name}')"
        session.run(sql, DISTURBED, **{name: stream._replace(paused=not stream.paused)})

    def refresh(self, session, name=None):
        name = name or self.stream(session)[0]
        if not self.database.capturing and self.database.has_writer(besides=session):
            if not self.may_wait:
                raise Impossible
            self.may_wait = False
        streams, refreshed = session.sees(Stream), [name]
        for reader in refreshed:
            refreshed += [up for up in streams if reader in self.readers(session, up) and not streams[up].paused]
        # The query is no oracle on a snapshot from before a rewrite, or where it sees a temporary child.
        if session.misled or self.has_temporary_child(session):
            refreshed = []
        sql = oracle.refresh(name, {table: streams[table].query.sql for table in refreshed})
        [(action, reason, wrong)] = session.run(sql, REFRESHED)
        self.counts["refreshes"][action] += 1
        if wrong:
            raise Wrong(f"mismatch after a {action} refresh ({reason}): {wrong[:5]}")
        return action, reason

    # The whole sequence

    def attempt(self, event, *arguments):
        """Returns whether the event reached the server."""
        try:
            event(*arguments)
        except Impossible:
            return False
        except Refused as refusal:
            self.counts["expected errors"][str(refusal)] += 1
        return True

    def draw_upsets(self):
        """Each sequence keeps to a few kinds, because the rebuild after one upset hides what another broke."""
        children = [self.create_child, self.move_child, self.write_child, self.drop_child]
        kinds = [
            [self.create, self.drop], [self.create_source], [self.alter_query], [self.alter_mode], [self.empty],
            [self.pause_or_resume], [self.truncate], [self.copy_frozen], [self.write_without_triggers],
            [self.switch_triggers], [self.change_columns], [self.change_persistence], [self.keep_up_table],
            [self.keep_up_store], [self.create_temporary_child], children, children,
        ]
        return [event for kind in self.rng.sample(kinds, self.one([1, 2, 2, 3, 4])) for event in kind]

    def upset(self, session):
        self.one(self.upsets)(session)

    def migrate(self, session):
        """Creates a stream table amid other events in one transaction, as a migration does."""
        if not session.isolation:
            session.begin(self.one(LEVELS))
        others = [self.upset] * 3 + [self.write, self.refresh]
        before, after = self.rng.choices(others, k=self.one([0, 0, 1])), self.rng.choices(others, k=self.one([1, 2]))
        for event in [*before, self.create, *after] + [self.refresh] * self.chance(0.35):
            self.attempt(event, session)
        if session.isolation and self.chance(0.7):
            session.commit()

    def play(self):
        sessions = self.database.sessions
        settings = f"{SETTINGS}; {NO_SHORTCUT}" if self.chance(1 / 3) else SETTINGS
        for session in sessions:
            session.run(settings)
        session = sessions[0]
        opening = [self.begin] * self.chance(0.25) + [self.create_source] * self.one([1, 1, 2])
        for event in opening + [self.create_child] * self.chance(0.5):
            self.attempt(event, session)
        if self.chance(0.1):
            self.attempt(self.leave_writer_open, sessions[1])
        self.attempt(self.migrate if self.chance(0.8 if session.isolation else 0.1) else self.create, session)
        events = [self.write, self.refresh] * 9 + [self.upset, self.end] * 5 + [self.begin] * 3
        events += [self.leave_writer_open] * 2 + [self.migrate]
        for _ in range(self.rng.randint(3, 24)):
            if self.chance(0.3):
                session = self.one(sessions)
            while not self.attempt(self.one(events), session):
                pass
        for session in self.rng.sample(sessions, len(sessions)):
            if session.isolation:
                self.attempt(session.commit)
        self.settle(sessions[0])

    def settle(self, session):
        """With nothing else open, one refresh makes a table right, and two more bring it back to deltas."""
        self.database.conflicts = ()
        session.run("RESET lock_timeout")
        while self.database.prepared:
            self.end_prepared(session)
        streams = dict(sorted(session.sees(Stream).items()))
        for name in streams:
            self.refresh(session, name)
        for name, stream in streams.items():
            if stream.paused:
                self.pause_or_resume(session, name)
        if self.has_run("DISABLE TRIGGER"):
            for table in [*session.sees(Source), *session.sees(Child)]:
                session.run(f"ALTER TABLE {table} ENABLE TRIGGER ALL")
        for _ in range(3):
            for table in session.sees(Source):
                key = next(self.numbers) if table in tables.KEYED else 1
                session.run(f"INSERT INTO {table} VALUES {tables.row(self.rng, table, key)}")
            outcomes = {name: self.refresh(session, name) for name in streams}
            late = {name: outcome for name, outcome in outcomes.items() if self.is_late(session, name, *outcome)}
            if not late:
                return
        raise Wrong(f"no return to deltas: {late}")

    def is_late(self, session, name, action, reason):
        # AUTO goes by the time that a delta took, and a busy machine can stretch that.
        if (reason or "").startswith("recomputing is cheaper: about"):
            return False
        if action in ("DIFFERENTIAL", "NO_DATA") or session.sees(Stream)[name].mode == "FULL":
            return False
        recomputed = f"SELECT 1 FROM pgtrickle.explain_st('{name}') WHERE property ~ '^stage' AND value ~* '^recompute'"
        return not session.run(recomputed)


def clean_up(cursors):
    for cursor in cursors.values():
        cursor.execute("ROLLBACK")
        cursor.execute("RESET ALL")
    cursor.execute("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()")
    for (name,) in cursor.fetchall():
        cursor.execute(f"ROLLBACK PREPARED '{name}'")
    for cursor in cursors.values():
        cursor.execute("DISCARD TEMP")
    cursor.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")


def replay(cursors, script):
    for line in script:
        name, _, sql = line.strip().partition(": ")
        if name in cursors:
            print(line.strip())
            try:
                for row in oracle.execute(cursors[name], sql):
                    print("--", *row)
            except psycopg2.Error as error:
                print("--", error.pgcode, str(error).splitlines()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, help="sequences to try (default: 300, or no limit with --seconds)")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no sequence after this long")
    parser.add_argument("--replay", type=argparse.FileType(), help="run a failure's script, and show each result")
    options = parser.parse_args()
    count = options.count or (300 if options.seconds == math.inf else math.inf)

    cursors = {name: oracle.connect() for name in CONNECTIONS}
    cursors["A"].execute("CREATE EXTENSION pg_trickle")
    if options.replay:
        return replay(cursors, options.replay)

    counts = {"refreshes": Counter(), "expected errors": Counter()}
    started, tried, failed = time.monotonic(), 0, 0
    while tried < count and time.monotonic() - started < options.seconds:
        seed = options.seed + tried
        sequence = Sequence(seed, cursors, counts)
        tried += 1
        try:
            sequence.play()
        except (Wrong, psycopg2.Error) as error:
            failed += 1
            problem = f"{getattr(error, 'pgcode', None) or ''} {error}".strip().replace("\n", "\n-- ")
            print(f"\n-- FAILED (--seed {seed} --count 1): {problem}", *sequence.database.script, sep="\n", flush=True)
        if any(cursor.connection.closed for cursor in cursors.values()):
            break
        clean_up(cursors)

    print(f"\nseed {options.seed}: {tried} sequences, {tried / (time.monotonic() - started):.1f} a second")
    for title, counter in counts.items():
        shares = (f"{count / counter.total():.1%} {kind}" for kind, count in counter.most_common())
        print(f"{counter.total()} {title}: {', '.join(shares)}")
    print(f"{tried - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
