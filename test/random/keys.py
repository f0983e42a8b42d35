"""Reads that ask for some keys of a table, and queries that fail on the rows of some keys."""

import re
from collections import namedtuple

import oracle
import queries
from tables import TYPES, VALUES

# `rows` and `own_rows` have {} for a relation. The table is read by the second, where a policy is to do the rest.
Read = namedtuple("Read", "rows own_rows setup", defaults=(None, ""))

POLICY = "c0 = current_setting('app.key')::int"
# No other write gives b this value.
BAD = 7
CHECKED = f"SELECT id, a, b + 0 / (b - {BAD}) AS b FROM t1"
# The server takes a condition on c0 below the division in each of these, whatever plan it picks.
FRAGILE = [
    "SELECT a AS c0, b AS c1 FROM {} x",
    "SELECT a AS c0, sum(b)::int AS c1 FROM {} x GROUP BY a",
    "SELECT a % 3 AS c0, max(b) AS c1 FROM {} x GROUP BY 1",
    "SELECT a AS c0, (sum(b) OVER (PARTITION BY a ORDER BY id))::int AS c1 FROM {} x",
    "SELECT DISTINCT ON (a) a AS c0, b AS c1 FROM {} x ORDER BY a, b",
    "SELECT a AS c0, b AS c1 FROM {} x UNION ALL SELECT a, b FROM t3",
    "SELECT x.a AS c0, sum(x.b + y.b)::int AS c1 FROM {} x LEFT JOIN t3 y ON y.a = x.id GROUP BY 1",
    "SELECT y.a AS c0, sum(x.b)::int AS c1 FROM t2 y JOIN {} x ON x.id = y.id GROUP BY 1",
    "SELECT a AS c0, (SELECT sum(b)::int FROM {} x WHERE x.id = y.id) AS c1 FROM t2 y",
    "SELECT c0, max(c1) AS c1 FROM (SELECT a AS c0, sum(b)::int AS c1 FROM {} x GROUP BY a, id % 2) y GROUP BY c0",
]
# Only then does a key narrow the fold of an IMMEDIATE source. Otherwise a view over that source fails too.
IS_KEY_OF_CHECKED = re.compile(r"(?!.* FROM t2 y)(?!.*a % 3)")
KEYS = "SELECT * FROM {} r WHERE "
# A padded row would lie outside an open query's bounds. This leaves it out, yet the join stays an outer one.
UNPADDED = "coalesce(c0 = c0, false)"
BY_PARAMETER = ["c0 = $1"] * 3 + ["c0 IN ($1, $1 + 2)", "c0 >= $1", "c0 IS NOT DISTINCT FROM $1"]


def fragile_query(rng):
    return queries.Query(rng.choice(FRAGILE).format(f"({CHECKED})"), ["int", "int"])


def spoil(rng):
    return f"UPDATE t1 SET b = {BAD} WHERE id = (SELECT min(id) FROM t1 WHERE id >= {rng.randrange(12)})"


def key(rng, kind="int"):
    return f"({'NULL' if rng.random() < 0.05 else rng.choice(VALUES[kind])})::{TYPES[kind]}"


def condition(rng, column, kind):
    a, b = key(rng, kind), key(rng, kind)
    wider = [f"{column} = {a}::bigint", f"{column} = {a}::numeric"] if kind == "int" else []
    texts = [f"lower({column}) = {a}", f"{column} LIKE {a} || '%'", f"{column} ILIKE {a}"] if kind == "text" else []
    return rng.choice([
        *[f"{column} = {a}"] * 5, f"{a} = {column}", f"{column} = (SELECT {a})", f"{column} IN ({a}, {b})",
        f"{column} NOT IN ({a}, {b})", f"{column} BETWEEN {a} AND {b}", f"{column} < {a}", f"{column} >= {a}",
        f"{column} IS NULL", f"{column} IS NOT NULL", f"({column} = {a} OR {column} IS NULL)",
        f"{column} IS NOT DISTINCT FROM {a}", *wider, *texts,
    ])


def draw(rng, kinds, must_fix_key):
    """`kinds` are those of the leading columns that a condition may name."""
    columns = [(f"c{i}", kind) for i, kind in enumerate(kinds) if kind in ("int", "text", "num")]
    first, other = (condition(rng, *column) for column in (rng.choice([columns[0], *columns]), rng.choice(columns)))
    sought = f"(VALUES ({key(rng)}), ({key(rng)}), ({key(rng)})) w(k)"
    join = rng.choice(["JOIN", "JOIN", "LEFT JOIN", "JOIN" if must_fix_key else "RIGHT JOIN"])
    among = rng.choice(["IN", "IN" if must_fix_key else "NOT IN"])
    methods = f"SET LOCAL enable_{rng.choice(['nestloop', 'hashjoin'])} = off; "
    return rng.choice([
        *[Read(KEYS + first)] * 5,
        Read(f"{KEYS}{first} AND {other}"),
        Read(f"{KEYS}{first} UNION ALL {KEYS}{other}"),
        Read(f"SELECT r.* FROM {sought}, LATERAL ({KEYS}c0 = k OFFSET 0) r"),
        Read(f"SELECT r.* FROM t2 w, LATERAL ({KEYS}c0 = w.a OFFSET 0) r WHERE w.id < 4"),
        Read(f"SELECT r.* FROM (SELECT {key(rng)} AS k) w JOIN {{}} r ON c0 = k"),
        Read(f"SELECT r.* FROM {sought} {join} {{}} r ON c0 = k WHERE {UNPADDED}", setup=methods),
        Read(f"SELECT r.* FROM t2 w {join} {{}} r ON c0 = w.a AND w.id < 4 WHERE {UNPADDED}", setup=methods),
        Read(f"SELECT r.* FROM t2 w, t3 v, {{}} r WHERE c0 = w.a AND w.id = v.a AND v.b = {key(rng)}", setup=methods),
        Read(f"{KEYS}c0 {among} (SELECT a FROM t2 WHERE id < 4)", setup=methods),
        Read(f"{KEYS}(c0 IN (SELECT a FROM t3 WHERE b = {key(rng)})) = true"),
        Read(KEYS + POLICY, "SELECT * FROM {} r", f"SET LOCAL ROLE tenant; SET LOCAL app.key = {rng.randrange(5)}; "),
    ])


def of_query(read, query):
    return read.rows.replace("{}", f"({query})")


def differences(name, query, read):
    """SQL for an array of the rows that the read gives too often or too seldom."""
    rows = f"({(read.own_rows or read.rows).replace('{}', name)})"
    if not isinstance(query, oracle.OpenQuery):
        return oracle.surplus(name, rows, of_query(read, query), "<>")
    return " || ".join(
        oracle.surplus(name, f"(SELECT {shown} FROM {rows} r)", of_query(read, f"SELECT * FROM ({bound}) b(c0)"), test)
        for shown, must, may in query.bounds
        for bound, test in ((must, "<"), (may, ">"))
    )
