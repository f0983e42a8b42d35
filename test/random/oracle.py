"""What both random tests ask of the server: a stream table equals its query, and its own SQL is sound."""

import psycopg2

SETTINGS = "SET synchronous_commit = off; SET jit = off; SET statement_timeout = '30s'"


class FaultySql(psycopg2.Error):
    """A recompute hid a fault, so the table's contents cannot show it."""


def connect():
    connection = psycopg2.connect("")
    connection.autocommit = True
    return connection.cursor()


def execute(cursor, sql):
    notices = cursor.connection.notices = []
    cursor.execute(sql)
    for notice in notices:
        if "pg_trickle generated faulty SQL" in notice:
            raise FaultySql(notice)
    return cursor.fetchall() if cursor.description else []


def size(query, most):
    """SQL that evaluates the query and counts its rows, up to one more than `most`."""
    return f"SELECT count(r) FROM (SELECT q::text r FROM ({query}) q LIMIT {most + 1}) q"


def differences(name, query):
    """SQL for an array of the rows that the table has too often or too seldom."""
    return (
        f"ARRAY(SELECT format('{name} %s: %s too many', r, sum(n)) FROM (SELECT q::text r, 1 n FROM {name} q "
        f"UNION ALL SELECT q::text, -1 FROM ({query}) q) q GROUP BY r HAVING sum(n) <> 0)"
    )


def refresh(name, queries):
    """SQL that refreshes a table, and returns the action, its reason and the differences of the tables in `queries`.

    It is one request, hence one transaction, so that the refresh and the queries see the same now().
    """
    wrong = " || ".join(differences(*entry) for entry in queries.items()) or "'{}'::text[]"
    return (
        f"SELECT pgtrickle.refresh_stream_table('{name}'); SELECT action, refresh_reason, {wrong} AS wrong "
        f"FROM (SELECT) one LEFT JOIN pgtrickle.get_refresh_history('{name}', 1) ON true"
    )
