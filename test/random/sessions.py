"""Connections that take turns in one thread, and what each should find in the catalog."""

from collections import namedtuple

import psycopg2
from psycopg2.errorcodes import LOCK_NOT_AVAILABLE, SERIALIZATION_FAILURE

import oracle

# What a transaction has done so far: relations by name (None once dropped), and marks such as WROTE.
Work = namedtuple("Work", "relations marks")
NOTHING = Work({}, frozenset())
WROTE = "holds a write lock on a source"
DISTURBED = "may have stopped capture, or need more of it"
REFRESHED = "starts capture as it commits"
REWROTE = "did what older snapshots cannot see correctly, such as TRUNCATE"


class Refused(Exception):
    """An expected error, after which the session has rolled back."""


class Database:
    def __init__(self, cursors):
        self.sessions = [Session(self, name, cursor) for name, cursor in cursors.items()]
        self.relations = {}
        self.prepared = {}
        self.script = []
        self.conflicts = (LOCK_NOT_AVAILABLE, SERIALIZATION_FAILURE)
        self.capturing = True

    def has_writer(self, besides=None):
        works = [session.work for session in self.sessions if session is not besides]
        return any(WROTE in work.marks for work in [*works, *self.prepared.values()])

    def commit(self, work):
        self.relations |= work.relations
        if REFRESHED in work.marks and not self.has_writer():
            self.capturing = True
        elif DISTURBED in work.marks:
            self.capturing = False
        for session in self.sessions:
            session.misled |= REWROTE in work.marks and session.isolation not in (None, "READ COMMITTED")


class Session:
    def __init__(self, database, name, cursor):
        self.database = database
        self.name = name
        self.cursor = cursor
        self.end()

    def end(self):
        self.isolation = None
        self.work = NOTHING
        self.savepoints = []
        self.misled = False

    def sees(self, kind):
        """The server reads its catalog as last committed, whatever the snapshot."""
        relations = self.database.relations | self.work.relations
        return {name: relation for name, relation in relations.items() if isinstance(relation, kind)}

    def run(self, sql, *marks, allow=(), **relations):
        """`allow` holds the SQLSTATEs, or their classes, with which the statement may be refused."""
        self.database.script.append(f"{self.name}: {sql};")
        try:
            rows = oracle.execute(self.cursor, sql)
        except psycopg2.Error as error:
            if not (error.pgcode or "").startswith((*self.database.conflicts, *allow)):
                raise
            self.database.script[-1] += f" -- fails with {error.pgcode}"
            if self.cursor.connection.info.transaction_status == psycopg2.extensions.TRANSACTION_STATUS_IDLE:
                self.end()
            else:
                self.roll_back()
            raise Refused(error.pgcode) from error
        work = Work(self.work.relations | relations, self.work.marks | set(marks))
        if self.isolation:
            self.work = work
        else:
            self.database.commit(work)
        return rows

    def begin(self, isolation):
        self.run(f"BEGIN ISOLATION LEVEL {isolation}; SELECT")
        self.isolation = isolation

    def save(self):
        self.run("SAVEPOINT s")
        self.savepoints.append(self.work)

    def release(self):
        self.run("RELEASE s")
        self.savepoints.pop()

    def roll_back(self):
        if self.savepoints:
            self.run("ROLLBACK TO s; RELEASE s")
            self.work = self.savepoints.pop()
        else:
            self.run("ROLLBACK")
            self.end()

    def finish(self, sql, allow=()):
        self.run(sql, allow=allow)
        work = self.work
        self.end()
        return work

    def commit(self):
        self.database.commit(self.finish("COMMIT"))
