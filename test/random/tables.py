"""The source tables, and random transactions on them."""

TYPES = {"int": "int", "text": "text", "array": "int[]", "time": "timestamptz", "num": "numeric", "json": "json"}
VALUES = {
    "int": ["0", "1", "1", "2", "2", "3", "4"],
    "text": ["''", "'a'", "'a'", "'A'", "'b'", "'it''s'", "'é,\"'"],
    "array": ["'{}'", "'{1}'", "'{1,2}'", "'{2,2}'", "'{3,NULL}'"],
    # The near ones pass now() between two refreshes, with no write.
    "time": [f"now() + '{gap}'" for gap in ("-3 days", "-1 hour", "0.1 s", "0.3 s", "1 s", "2 days")],
    "num": ["0", "1", "1.0", "1.00", "2.5", "-2.500", "0.0001", "1e12"],
    "json": ["'{}'", "'{ }'", "'[1, 2]'", "'null'", "'{\"k\": 1}'"],
}
COLUMNS = {
    "t1": {"id": "int", "a": "int", "b": "int", "s": "text", "n": "num", "ts": "time"},
    "t2": {"id": "int", "a": "int", "s": "text", "j": "json", "r": "array"},
    "t3": {"a": "int", "b": "int", "s": "text"},
    "t4": {"a": "int", "b": "int", "n": "num", "j": "json", "r": "array", "ts": "time"},
}
KEYED = [table for table, columns in COLUMNS.items() if "id" in columns]
KEYS = range(16)


def fields(table):
    return ", ".join(f"{name} {TYPES[kind]}{' PRIMARY KEY' * (name == 'id')}" for name, kind in COLUMNS[table].items())


def schema():
    """A stream table on each source keeps its capture attached between queries."""
    for table in COLUMNS:
        yield f"CREATE TABLE {table} ({fields(table)}, unread_{table} int)"
        yield f"SELECT pgtrickle.create_stream_table('all_{table}', 'SELECT * FROM {table}', 'manual')"
    yield "CREATE FUNCTION twice(n int) RETURNS int LANGUAGE sql STRICT AS 'SELECT 2 * coalesce(n, 1)'"
    yield "CREATE FUNCTION b_of(key int) RETURNS int LANGUAGE sql STABLE RETURN (SELECT b FROM t1 WHERE id = key)"


def value(rng, kind):
    return "NULL" if rng.random() < 0.15 else rng.choice(VALUES[kind])


def row(rng, table, first):
    """A row with the given value in its first column."""
    return f"({', '.join([str(first), *(value(rng, kind) for kind in list(COLUMNS[table].values())[1:])])})"


def insert(rng, table, count):
    rows = []
    for key in rng.sample(KEYS, count):
        new = row(rng, table, key if table in KEYED else value(rng, "int"))
        rows.append(rows[-1] if rows and table not in KEYED and rng.random() < 0.25 else new)
    return f"INSERT INTO {table} VALUES {', '.join(rows)} ON CONFLICT DO NOTHING"


def fill(rng):
    return "; ".join(f"DELETE FROM {table}; {insert(rng, table, rng.randint(10, 15))}" for table in COLUMNS)


def write(rng, table):
    name, kind = rng.choice([column for column in COLUMNS[table].items() if column[0] != "id"])
    rows = rng.choice([f"a = {rng.randrange(5)}"] * 3 + ["a IS NULL", f"{name} IS NULL"])
    roll = rng.random()
    if roll < 0.35:
        return insert(rng, table, rng.randint(1, 3))
    if roll < 0.55:
        return f"DELETE FROM {table} WHERE {rows}"
    if roll < 0.57:
        return f"DELETE FROM {table}"
    if roll < 0.7 and table in KEYED:
        old, new = rng.sample(KEYS, 2)
        return f"UPDATE {table} SET id = {new} WHERE id = {old} AND {new} NOT IN (SELECT id FROM {table})"
    if roll > 0.92:
        return move(rng, table, name, name)
    return f"UPDATE {table} SET {name} = {value(rng, kind)} WHERE {rows}"


def move(rng, table, name, new):
    """Changes the order of the rows, and nothing that a query names."""
    return f"UPDATE {table} SET {name} = {new} WHERE (hashtext(ctid::text) + {rng.randrange(3)}) % 3 = 0"


def churn(rng):
    """Enough changes for a read by key to look up which of them can reach it."""
    written = rng.sample(list(COLUMNS), 2) * 2
    return "; ".join(f"UPDATE {table} SET a = a {sign} 100" for table in written for sign in "+-")


def transaction(rng):
    """Half of them write one table, since a change to a subquery's table hides what a move did to it."""
    written = rng.choice([list(COLUMNS), [rng.choice(list(COLUMNS))]])
    writes = [write(rng, rng.choice(written)) for _ in range(rng.randint(3, 8))]
    moves = [move(rng, table, f"unread_{table}", rng.randrange(9)) for table in COLUMNS if rng.random() < 0.8]
    return "; ".join(moves + writes)
