"""What both random tests ask of the server: a stream table equals its query, and its own SQL is sound."""

import psycopg2

SETTINGS = "SET synchronous_commit = off; SET jit = off; SET statement_timeout = '30s'"


class FaultySql(psycopg2.Error):
    """A recompute hid a fault, so the table's contents cannot show it."""


class OpenQuery(str):
    """SQL with several valid answers.

    Each of `bounds` is a list of expressions over an answer, a query of the values that they must give, and one of
    those that they may.
    """

    bounds: list[tuple[str, str, str]]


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


def surplus(name, rows, other, test):
    return (
        f"ARRAY(SELECT format('{name} %s: %s too many', r, sum(n)) FROM (SELECT q::text r, 1 n FROM {rows} q "
        f"UNION ALL SELECT q::text, -1 FROM ({other}) q) q GROUP BY r HAVING sum(n) {test} 0)"
    )


def differences(name, query):
    """SQL for an array of the rows that the table has too often or too seldom."""
    if not isinstance(query, OpenQuery):
        return surplus(name, name, query, "<>")
    return " || ".join(
        surplus(name, f"(SELECT {shown} FROM {name})", bound, test)
        for shown, must, may in query.bounds
        for bound, test in ((must, "<"), (may, ">"))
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
