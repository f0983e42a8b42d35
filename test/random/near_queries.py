"""Draws a question, and others that are near it: some that its table can answer, and some that only seem so."""

import re
from dataclasses import dataclass, replace

TABLES = "abc"
COLUMNS = """(id int PRIMARY KEY, tenant int, ref int, k smallint, s text, v varchar(8), n numeric(8, 2), u numeric,
             at timestamptz, hidden boolean NOT NULL, f float8, ch char(3), i text COLLATE caseless)"""
# The values of each column that a condition may name, as literals. Some are in no row.
VALUES = {
    "tenant": ["1", "2", "3", "7"],
    "k": ["0", "1", "2", "3", "9"],
    "ref": ["1", "2", "5", "8"],
    "s": ["'p'", "'q'", "'Q'", "'z'"],
    "v": ["'p'", "'q'", "'z'"],
    "n": ["1", "2.50", "3"],
    # Equal values of these can be spelled differently, so only conditions use them.
    "u": ["1", "1.00", "2.5", "7"],
    "f": ["0", "'-0'", "'NaN'", "0.5"],
    "ch": ["'p'", "'p '", "'q'"],
    "i": ["'p'", "'P'", "'q'", "NULL"],
}
# Their aliases are x, y and z.
FROMS = [
    "a x", "a x", "a x", "b x", "plain x", "tenants_own x", "barrier x",
    "a x JOIN b y ON y.ref = x.id", "a x JOIN b y ON y.ref = x.id", "b y JOIN a x ON x.id = y.ref",
    "a x JOIN b y USING (k)", "a x JOIN a y ON y.ref = x.id", "a x JOIN a y ON x.ref = y.id",
    "a x JOIN b y ON y.ref = x.id AND y.tenant = x.tenant", "plain x JOIN b y ON y.ref = x.id",
    "a x LEFT JOIN b y ON y.ref = x.id", "a x LEFT JOIN b y ON y.ref = x.id", "b y RIGHT JOIN a x ON y.ref = x.id",
    "a x LEFT JOIN b y ON y.ref = x.id AND y.k > 0", "a x LEFT JOIN b y ON y.ref = x.id AND x.k > 0",
    "a x LEFT JOIN plain y ON y.ref = x.id", "a x LEFT JOIN b y USING (k)", "a x FULL JOIN b y ON y.ref = x.id",
    "a x JOIN (SELECT * FROM b ORDER BY n, id LIMIT 6) y ON y.k = x.k",
    "a x LEFT JOIN LATERAL (SELECT * FROM b WHERE k = x.k ORDER BY n, id LIMIT 2) y ON true",
    "(SELECT * FROM a UNION ALL SELECT * FROM c) x", "ONLY a x",
    "a x JOIN b y ON y.ref = x.id JOIN c z ON z.id = y.k", "a x JOIN b y ON y.ref = x.id LEFT JOIN c z ON z.id = y.k",
    "a x LEFT JOIN (b y JOIN c z ON z.id = y.k) ON y.ref = x.id",
    "a x LEFT JOIN (b y LEFT JOIN c z ON z.id = y.k) ON y.ref = x.id",
    "a x LEFT JOIN b y ON y.ref = x.id LEFT JOIN c z ON z.id = y.k",
    "a x LEFT JOIN b y ON y.ref = x.id AND y.k = ?k?", "b y RIGHT JOIN a x ON y.ref = x.id AND y.s = ?s?",
    "a x LEFT JOIN (SELECT * FROM b WHERE u = ?u?) y ON y.ref = x.id",
    "a x JOIN (SELECT * FROM b WHERE k = ?k? ORDER BY n, id LIMIT 3) y ON y.ref = x.ref",
    "(SELECT * FROM a WHERE i = ?i? ORDER BY n, id LIMIT 4 OFFSET 1) x",
    "(SELECT DISTINCT ON (ref) * FROM a WHERE tenant = ?tenant? ORDER BY ref, id) x",
    "(SELECT * FROM a WHERE k = ?k? UNION ALL SELECT * FROM c WHERE k = ??k?) x",
    "a x JOIN (SELECT sum(n) AS total FROM b WHERE k = ?k?) t ON t.total IS DISTINCT FROM x.n",
]  # fmt: skip
COLLATION = "CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
VIEWS = """
CREATE VIEW plain WITH (security_invoker) AS SELECT * FROM c WHERE k IS DISTINCT FROM 3;
CREATE VIEW tenants_own AS SELECT * FROM a WHERE tenant = current_setting('app.tenant')::int;
CREATE VIEW barrier WITH (security_barrier) AS SELECT * FROM b WHERE tenant = current_setting('app.tenant')::int"""
# In these, @ stands for an alias.
FILTERS = [
    "@.k > 0", "@.k > 1", "@.k >= 1", "@.n < 3", "@.n IS NOT NULL", "@.s IS NULL", "NOT @.hidden", "@.s <> 'q'",
    "@.s = 'p'", "@.k = 1", "@.k IN (1, 2)", "(@.k = 1 OR @.s = 'q')", "@.at < '2027-01-02'", "@.k = @.ref",
    "EXISTS (SELECT FROM c WHERE c.ref = @.id)", "NOT EXISTS (SELECT FROM c WHERE c.ref = @.id AND c.k > 0)",
    "@.k IN (SELECT k FROM c WHERE s = 'p')", "@.n > (SELECT avg(n) FROM c WHERE c.k = @.k)",
]  # fmt: skip
KEYS = [
    "@.k", "@.k", "@.s", "@.s", "@.v", "@.tenant", "@.tenant", "@.ref", "@.n", "@.hidden", "lower(@.s)", "@.k % 2",
    "date_trunc('hour', @.at)", "date_trunc('day', @.at)", "@.at::date", "date_trunc('day', @.at, 'UTC')",
]  # fmt: skip
AGGREGATES = [
    "count(*)", "count(*)", "count(@.n)", "sum(@.n)", "sum(@.k)", "sum(@.u)", "sum(@.id::bigint)", "avg(@.n)",
    "avg(@.k)", "min(@.n)", "max(@.s)", "max(@.at)", "bool_or(@.hidden)", "count(DISTINCT @.k)", "sum(DISTINCT @.k)",
    "count(*) FILTER (WHERE @.s = 'p')", "sum(@.n) FILTER (WHERE @.k > 1)", "string_agg(@.s, '' ORDER BY @.s)",
    "coalesce(sum(@.n), 0) + count(*)", "var_pop(@.k)",
]  # fmt: skip
SCALARS = ["@.id", "@.n * 2", "@.u", "(SELECT count(*) FROM c WHERE c.ref = @.id)", "@.at::text"]
SHAPES = ["groups"] * 8 + ["rows"] * 3 + ["distinct", "first", "ranked", "ranked_groups", "top", "union", "except", "with"]


@dataclass(frozen=True)
class Question:
    """In a condition, ?column? stands for a value of that column, and ??column? for the one before once more."""

    tables: str
    conditions: tuple[str, ...]
    keys: tuple[str, ...]
    values: tuple[str, ...]  # Aggregates, or for a shape without groups any expressions.
    shape: str
    grouping: str = "{}"
    having: str = ""
    limit: str = ""

    @property
    def is_grouped(self):
        return self.shape in ("groups", "ranked_groups", "top", "with")

    @property
    def width(self):
        """Of its result. The order of the rows is settled by all of its columns."""
        extra = {"ranked": 1, "ranked_groups": 1}.get(self.shape, 0)
        return len(self.keys) + len(self.values) + extra

    def body(self):
        columns = [*self.keys, *self.values]
        listed = ", ".join(f"{column} AS c{i}" for i, column in enumerate(columns))
        rest = f"FROM {self.tables}" + (f" WHERE {' AND '.join(self.conditions)}" if self.conditions else "")
        if self.is_grouped and self.keys:
            rest += f" GROUP BY {self.grouping.format(', '.join(self.keys))}"
        if self.is_grouped and self.having:
            rest += f" HAVING {self.having}"
        everything = ", ".join(columns)
        match self.shape:
            case "distinct":
                return f"SELECT DISTINCT {listed} {rest}"
            case "first":
                return f"SELECT * FROM (SELECT DISTINCT ON ({columns[0]}) {listed} {rest} ORDER BY {everything}) f"
            case "ranked" | "ranked_groups":
                window = f"PARTITION BY {columns[0]} " * (len(columns) > 2) + f"ORDER BY {columns[-1]} DESC"
                return f"SELECT * FROM (SELECT {listed}, rank() OVER ({window}) AS place {rest}) r WHERE place <= 2"
            case "top":
                return f"SELECT DISTINCT * FROM (SELECT {listed} {rest} ORDER BY {everything} LIMIT 3) t"
            case "union" | "except":
                other = re.sub(r"\ba x\b", "c x", rest).replace("?", "!")
                other = re.sub(r"!+(\w+)!", r"??\1?", other)
                return f"SELECT {listed} {rest} {self.shape.upper()} SELECT {listed} {other}"
            case "with":
                return f"WITH w AS (SELECT {listed} {rest}) SELECT * FROM w WHERE c0 IN (SELECT c0 FROM w)"
        return f"SELECT {listed} {rest}"

    def sql(self):
        if not self.limit:
            return self.body()
        return f"{self.body()} ORDER BY {', '.join(str(i + 1) for i in range(self.width))} {self.limit}"


def pick(rng, choices, tables):
    aliases = re.findall(r" ([xyz])\b(?!\.)", tables)
    return rng.choice(choices).replace("@", rng.choice([*aliases, "x"]))


def parameter(rng, tables):
    column = rng.choice(list(VALUES))
    forms = ["@.{0} = ?{0}?"] * 8 + ["?{0}? = @.{0}", "@.{0} IN (?{0}?, ?{0}?)", "@.{0} > ?{0}?"]
    forms.append("@.{0} = ?{0}? AND EXISTS (SELECT FROM c WHERE c.{0} = ??{0}? AND c.ref = @.id)")
    forms.append("x.{0} = ?{0}? AND @.{0} = ??{0}?")
    return pick(rng, forms, tables).format(column)


def some(rng, choices, tables, counts):
    return tuple(dict.fromkeys(pick(rng, choices, tables) for _ in range(rng.choice(counts))))


def draw(rng):
    tables = rng.choice(FROMS)
    conditions = some(rng, FILTERS, tables, [0, 0, 1, 1, 2])
    conditions += tuple(parameter(rng, tables) for _ in range(rng.choice([0, 1, 1, 2])))
    conditions += tuple(f"x.{column} = ??{column}?" for column in dict.fromkeys(re.findall(r"\?(\w+)\?", tables)))
    question = Question(tables, conditions, some(rng, KEYS, tables, [0, 1, 1, 2, 2, 3]), (), rng.choice(SHAPES))
    if not question.is_grouped:
        # Equal values of u can be spelled differently, and a choice among them is open.
        scalars = SCALARS if question.shape == "rows" else SCALARS[:2]
        return replace(question, values=some(rng, scalars, tables, [1, 2]))
    aggregates = [a for a in AGGREGATES if question.shape == "groups" or ".u" not in a]
    having = rng.choice([""] * 6 + ["count(*) > 1", "count(*) > ?k?"])
    return replace(question, values=some(rng, aggregates, tables, [1, 2, 3, 4]), having=having)


def without_one(rng, items):
    position = rng.randrange(len(items)) if items else 0
    return items[:position] + items[position + 1 :]


def changed(rng, q):
    """One step away from the question."""
    on_key = [f"{key} IS NOT NULL" for key in q.keys] + [
        form.format(key, key[2:])
        for key in q.keys if key[2:] in VALUES
        for form in ("{} = ?{}?", "{} > ?{}?", "{0} IN (?{1}?, ?{1}?)")
    ]  # fmt: skip
    aliases = sorted(re.findall(r" ([xyz])\b(?!\.)", q.tables))
    similar = [tables for tables in FROMS if sorted(re.findall(r" ([xyz])\b(?!\.)", tables)) == aliases]
    joined = [key for key in q.keys if key[2:] in ("k", "ref", "tenant")] or ["x.k"]
    more = AGGREGATES + [f"{f}({key})" for key in q.keys for f in ("count", "max") if "hidden" not in key] * 4
    steps = [
        lambda: replace(q, conditions=(*q.conditions, rng.choice(on_key or ["true"]))),
        lambda: replace(q, conditions=(*q.conditions, rng.choice(on_key or ["true"]))),
        lambda: replace(q, conditions=(*q.conditions, pick(rng, FILTERS, q.tables))),
        lambda: replace(q, conditions=(*q.conditions, parameter(rng, q.tables))),
        lambda: replace(q, conditions=without_one(rng, q.conditions)),
        lambda: replace(q, conditions=tuple(condition.replace("??", "?") for condition in q.conditions)),
        lambda: replace(q, conditions=q.conditions[::-1], keys=q.keys[::-1]),
        lambda: replace(q, keys=without_one(rng, q.keys)),
        lambda: replace(q, keys=without_one(rng, q.keys)),
        lambda: replace(q, keys=(*q.keys, pick(rng, KEYS, q.tables))),
        lambda: replace(q, keys=tuple(key.replace("'hour'", "'day'").replace("x.", "y.", len(aliases) > 1) for key in q.keys)),
        lambda: replace(q, values=without_one(rng, q.values) or q.values),
        lambda: replace(q, values=(*q.values, pick(rng, more if q.shape == "groups" else q.values, q.tables))),
        lambda: replace(q, grouping=rng.choice(["ROLLUP ({})", "CUBE ({})", "GROUPING SETS (({}), ())"])),
        lambda: replace(q, having=rng.choice(["", "count(*) > 1", "count(*) > 2", "count(*) = 0", "count(*) < ?k?"])),
        lambda: replace(q, limit=rng.choice(["LIMIT ALL", "LIMIT 2", "LIMIT 3 OFFSET 1"])),
        lambda: replace(q, limit=rng.choice(["LIMIT ALL", "LIMIT ?k?"])),
        lambda: replace(q, tables=rng.choice(similar)),
        lambda: replace(q, tables=f"{q.tables} {rng.choice(['JOIN', 'JOIN', 'LEFT JOIN'])} c j{len(q.tables)} "
                                  f"ON j{len(q.tables)}.{rng.choice(['id', 'k'])} = {rng.choice(joined)}"),
    ]  # fmt: skip
    return rng.choice(steps)()


def near(rng, question):
    """SQL, with values still to be filled in, and whether its rows have an order."""
    for _ in range(rng.choice([0, 0, 0, 0, 1, 1, 1, 1, 1, 2])):
        question = changed(rng, question)
    sql = question.sql()
    is_ordered = bool(question.limit)
    # Which of two equal sums of u comes first is open.
    if is_ordered and any(".u" in value for value in question.values):
        sql, is_ordered = question.body(), False
    outer = rng.random()
    if outer < 0.06:
        return f"SELECT count(*), count(c0) FROM ({sql}) q", False
    if outer < 0.12:
        # Its keys then come from a nested loop.
        return f"SELECT o, q.* FROM generate_series(0, 3) o, LATERAL ({re.sub(r'[?]+(k|tenant|ref)[?]', 'o', sql)}) q", False
    if outer < 0.16:
        inner = re.sub(r"[?]+(k|tenant|ref)[?]", "o", sql)
        return f"SELECT o, ARRAY(SELECT q::text FROM ({inner}) q ORDER BY 1) FROM generate_series(0, 3) o", False
    if outer < 0.2:
        return f"SELECT * FROM ({sql}) q", is_ordered
    return sql, is_ordered


def with_values(rng, sql):
    """The text with $1 and so on, the text with literals, and those literals."""
    values, latest = [], {}

    def number(found):
        if len(found[1]) == 1 or found[2] not in latest:
            values.append(rng.choice(VALUES[found[2]]))
            latest[found[2]] = len(values)
        return f"${latest[found[2]]}"

    numbered = re.sub(r"(\?+)(\w+)\?", number, sql)
    return numbered, re.sub(r"\$(\d+)", lambda found: values[int(found[1]) - 1], numbered), values


def row(rng, number):
    def value(choices):
        return "NULL" if rng.random() < 0.1 else rng.choice(choices)

    at = f"'2027-01-0{rng.randint(1, 2)} {rng.choice([0, 5, 18, 23])}:{rng.choice(['10', '45'])}+00'"
    fields = [value(VALUES["tenant"][:3]), value(range(1, 13)), value(range(4)), value(VALUES["s"][:3]),
              value(VALUES["v"][:2]), value(["1", "2.5", "3", "0.25"]), value(["1", "1.0", "2.50", "0.125"]),
              value([at]), rng.random() < 0.2, *(value(VALUES[column]) for column in ("f", "ch", "i"))]  # fmt: skip
    return f"({number}, {', '.join(map(str, fields))})"


def fill(rng, table):
    rows = ", ".join(row(rng, number) for number in range(1, rng.choice([13, 25, 40])))
    return f"INSERT INTO {table} VALUES {rows}"


def write(rng):
    table, number = rng.choice(TABLES), rng.randint(1, 45)
    column = rng.choice(list(VALUES))
    return rng.choice([
        f"INSERT INTO {table} VALUES {row(rng, number)} ON CONFLICT DO NOTHING",
        f"INSERT INTO {table} VALUES {row(rng, number)}, {row(rng, number % 12 + 1)} ON CONFLICT DO NOTHING",
        f"UPDATE {table} SET {column} = {rng.choice(VALUES[column][:3])} WHERE id % 7 = {number % 7}",
        f"DELETE FROM {table} WHERE id = {number // 2}",
    ])  # fmt: skip
