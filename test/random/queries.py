"""Composes random queries whose result, as text, is determined by the data and now() alone.

Equal numerics can print differently and json has no equality, so neither is ever a key, sorted or
deduplicated. Whatever picks rows by position sorts by every column that it returns.

The exceptions are the open queries, which leave a tie or a list's order to chance, and say which answers are valid.
"""

from collections import namedtuple

from oracle import OpenQuery
from tables import COLUMNS, KEYED, TYPES, VALUES

Value = namedtuple("Value", "sql kind")
# The columns are named c0, c1 and so on. The first is always an integer.
Query = namedtuple("Query", "sql kinds")
SORTABLE = ("int", "text", "array", "time")
CLOCKS = ["now()", "now()", "now() - interval '0.2 s'", "now() - interval '1 day'", "current_date"]


def listed(values):
    return ", ".join(value.sql for value in values)


def select(values, rest, prefix=""):
    targets = ", ".join(f"{value.sql} AS c{i}" for i, value in enumerate(values))
    return Query(f"SELECT {prefix}{targets} {rest}", [value.kind for value in values])


def open_query(query, *bounds):
    sql = OpenQuery(query.sql)
    sql.bounds = list(bounds)
    return Query(sql, query.kinds)


def outputs(count):
    return ", ".join(f"c{i}" for i in range(count))


class Composer:
    """Makes one query. `depth` bounds nesting; `scope` and `outer` are the columns that can be named."""

    def __init__(self, rng, tables, keyed):
        self.rng = rng
        self.tables = tables
        self.keyed = keyed
        self.names = 0

    def one(self, *options):
        return self.rng.choice(options)

    def chance(self, probability):
        return self.rng.random() < probability

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def column(self, scope, kind="int"):
        found = [value.sql for value in scope if value.kind == kind]
        return self.one(*found) if found else f"({self.one(*VALUES[kind])})::{TYPES[kind]}"

    def some(self, scope, kinds=TYPES, most=2):
        found = [value for value in scope if value.kind in kinds]
        return self.rng.sample(found, min(len(found), self.rng.randint(0, most)))

    def row(self, scope, kinds=TYPES):
        first = Value(self.column(scope), "int")
        return [first, *(value for value in self.some(scope, kinds) if value != first)]

    def order(self, values):
        return ", ".join(value.sql + self.one("", "", " DESC", " NULLS FIRST") for value in values)

    def operator(self):
        return self.one("=", "=", "<>", "<", "<=", ">", ">=")

    def integer(self, scope):
        a, b = self.column(scope), self.column(scope)
        if self.chance(0.75):
            return a
        calls = [f"twice({a})", f"b_of({a})"] if self.tables is COLUMNS else []
        day = "(current_date - date '2000-01-01') % 3"
        return self.one(
            f"({a} + {b})", f"({a} % 2)", f"({a} / 2)", f"coalesce({a}, 0)", f"nullif({a}, {b})",
            f"({a} + {day})", *calls,
        )

    def comparison(self, scope):
        sql, kind = self.one(*scope)
        if kind == "time":
            return f"{sql} {self.one('<', '<=', '>', '>=')} {self.one(*CLOCKS)}"
        if kind == "json" or self.chance(0.15):
            return f"{sql} IS {self.one('', 'NOT ', 'NOT ')}NULL"
        if kind == "array":
            return f"{self.column(scope)} = ANY ({sql})"
        others = [value for value in scope if value.sql != sql and self.chance(0.3)]
        return f"{sql} {self.one(self.operator(), self.operator(), 'IS DISTINCT FROM')} {self.column(others, kind)}"

    def subquery(self, depth, scope):
        """The clauses from FROM on of a subquery, correlated or not, and its columns."""
        return self.body(depth - 1, scope if self.chance(0.65) else [])

    def scalar(self, depth, scope):
        rest, inner = self.subquery(depth, scope)
        a = self.column(inner)
        return self.one(
            Value(f"(SELECT {self.one('count', 'sum', 'min', 'max')}({a})::int {rest})", "int"),
            Value(f"(SELECT count(*)::int {rest})", "int"),
            Value(f"(SELECT {a} {rest} ORDER BY 1 LIMIT 1)", "int"),
            Value(f"ARRAY(SELECT {a} {rest} ORDER BY 1)", "array"),
        )

    def sublink(self, depth, scope):
        left = self.integer(scope)
        if self.chance(0.2):
            sql, kind = self.scalar(depth, scope)
            return f"{left} = ANY ({sql})" if kind == "array" else f"{left} {self.operator()} {sql}"
        rest, inner = self.subquery(depth, scope)
        test = self.one(
            "EXISTS", "NOT EXISTS", f"{left} IN", f"{left} NOT IN",
            f"{left} {self.operator()} ANY", f"{left} {self.operator()} ALL",
        )
        return f"{test} (SELECT {self.column(inner)} {rest})"

    def predicate(self, depth, scope):
        test = self.sublink(depth, scope) if depth > 0 and self.chance(0.5) else self.comparison(scope)
        if self.chance(0.65):
            return test
        other = self.comparison(scope)
        return self.one(
            f"({test} OR {other})", f"({other} OR {test})", f"({test} AND {other})", f"NOT ({test})",
            f"CASE WHEN {other} THEN {test} ELSE {self.one('true', 'false')} END",
        )

    def named(self, sql, kinds):
        alias = self.name("x")
        return f"{sql} {alias}", [Value(f"{alias}.c{i}", kind) for i, kind in enumerate(kinds)]

    def table(self, *among):
        table, alias = self.one(*(among or self.tables)), self.name("x")
        columns = [Value(f"{alias}.{name}", kind) for name, kind in self.tables[table].items()]
        whole_row = [Value(f"to_json({alias})", "json")] if self.chance(0.2) else []
        return f"{table} {alias}", columns + whole_row

    def item(self, depth, outer=()):
        if depth <= 0 or self.chance(0.55):
            return self.table()
        query = self.query(depth - 1, outer)
        return self.named(f"({query.sql})", query.kinds)

    def join_type(self):
        return self.one("JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN")

    def join(self, depth, left, right):
        scope = left[1] + right[1]
        how = self.join_type()
        operator = self.operator() if how != "FULL JOIN" and self.chance(0.15) else "="
        condition = f"{self.integer(left[1])} {operator} {self.column(right[1])}"
        if self.chance(0.25):
            condition += f" AND {self.predicate(depth - 1, scope)}"
        return f"({left[0]} {how} {right[0]} ON {condition})", scope

    def join_using(self):
        left, left_scope = self.table(*(table for table in self.tables if table in COLUMNS))
        right, right_scope = self.table("t3")
        if self.chance(0.3):
            return f"({left} NATURAL {self.join_type()} {right})", left_scope + right_scope
        alias = self.name("u")
        scope = [*left_scope, *right_scope, *[Value(f"{alias}.a", "int")] * 3]
        return f"({left} {self.join_type()} {right} USING (a) AS {alias})", scope

    def lateral(self, depth, sql, scope):
        if self.chance(0.5):
            query = self.query(depth - 1, scope)
            right, added = self.named(f"({query.sql})", query.kinds)
        else:
            right, added = self.named(self.set_function(scope), ["int"])
            right += "(c0)"
        return f"({sql} {self.one('JOIN', 'LEFT JOIN')} LATERAL {right} ON true)", scope + added

    def set_function(self, scope):
        return self.one(f"unnest({self.column(scope, 'array')})", f"generate_series(1, {self.column(scope)} % 4)")

    def source(self, depth, outer):
        using = "t3" in self.tables and self.chance(0.07)
        source = self.join_using() if using else self.item(depth, outer if self.chance(0.3) else ())
        for _ in range(self.one(0, 0, 0, 1, 1, 2) if depth > 0 else self.one(0, 0, 0, 0, 1)):
            if depth > 0 and self.chance(0.2):
                source = self.lateral(depth, *source)
            elif self.chance(0.25):
                source = self.join(depth, self.item(depth), source)
            else:
                source = self.join(depth, source, self.item(depth))
        return source

    def body(self, depth, outer):
        sql, scope = self.source(depth, outer)
        tests = [f"{self.column(scope)} {self.one('=', self.operator())} {self.column(outer)}"] if outer else []
        if self.chance(0.45):
            tests.append(self.predicate(depth, scope))
        return f"FROM {sql}" + (f" WHERE {' AND '.join(tests)}" if tests else ""), scope

    def aggregate(self, scope):
        a, s, n = self.integer(scope), self.column(scope, "text"), self.column(scope, "num")
        extreme = self.one(*(value for value in scope if value.kind in SORTABLE))
        plain = [
            ("count(*)", "int"), (f"count({self.one(*scope).sql})", "int"), (f"sum({a})", "int"),
            (f"avg({a})", "num"), (f"sum({n})", "num"), (f"avg({n})", "num"),
            (f"{self.one('min', 'max')}({extreme.sql})", extreme.kind),
            (f"{self.one('bool_and', 'bool_or')}({a} > 1)", "int"),
            (f"{self.one('var_pop', 'var_samp', 'stddev', 'stddev_pop')}({self.one(a, n)})", "num"),
        ]
        rare = [
            (f"{self.one('count', 'sum')}(DISTINCT {a})", "int"), (f"array_agg({a} ORDER BY {a})", "array"),
            (f"string_agg({s}, ',' ORDER BY {self.column(scope)} DESC, {s})", "text"),
            (f"percentile_disc(0.5) WITHIN GROUP (ORDER BY {a})", "int"),
            (f"mode() WITHIN GROUP (ORDER BY {s})", "text"),
            (f"count(DISTINCT ({a}, {s}))", "int"), (f"array_agg(DISTINCT {a})", "array"),
            (f"percentile_disc(ARRAY[0, 0.3, 1]) WITHIN GROUP (ORDER BY {a})", "array"),
            (f"percentile_cont({self.one(0.1, 0.5, 0.9)}) WITHIN GROUP (ORDER BY {a} {self.one('', 'DESC')})", "float"),
            # Sums of small integers are exact in PostgreSQL's own floats too.
            (f"{self.one('sum', 'avg')}({self.one('', 'DISTINCT ')}{a}::float8)", "float"),
            (f"{self.one('sum', 'avg')}({a} * interval '1 mon 1 day 1 s')", "float"),
        ]
        sql, kind = self.one(*(plain if self.chance(0.6) else rare))
        if self.chance(0.2):
            sql += f" FILTER (WHERE {self.comparison(scope)})"
        if kind == "float":
            return Value(f"{sql}::text", "text")
        return Value(sql + "::int" * (kind == "int"), kind)

    def projection(self, depth, outer):
        rest, scope = self.body(depth, outer)
        values = [Value(self.integer(scope), "int"), *self.some(scope, most=3)]
        roll = self.rng.random()
        if roll < 0.2 and depth > 0:
            values.append(self.scalar(depth, scope))
        elif roll < 0.35:
            values.append(Value(f"CASE WHEN {self.predicate(depth, scope)} THEN 1 ELSE 0 END", "int"))
        elif roll < 0.42:
            values.append(Value(self.set_function(scope), "int"))
        return select(values, rest)

    def distinct(self, depth, outer):
        rest, scope = self.body(depth, outer)
        return select(self.row(scope, SORTABLE), rest, "DISTINCT ")

    def grouping(self, depth, outer):
        rest, scope = self.body(depth, outer)
        values = [self.aggregate(scope) for _ in range(self.one(1, 1, 2, 3))]
        if self.chance(0.2):
            return select([Value("count(*)::int", "int"), *values], rest)
        keys = self.row(scope, SORTABLE)
        if self.chance(0.2):
            keys[0] = Value(f"({keys[0].sql} % 2)", "int")
        form = self.one(*["{}"] * 9, "ROLLUP ({})", "CUBE ({})", "GROUPING SETS ({}, ())")
        rest += " GROUP BY " + form.format(listed(keys))
        if form != "{}" and self.chance(0.5):
            values.append(Value(f"grouping({listed(keys)})", "int"))
        if self.chance(0.3):
            rest += f" HAVING {self.predicate(depth - 1, [keys[0], Value('count(*)::int', 'int'), *values])}"
        return select(keys[: self.one(1, 3, 3)] + values, rest)

    def grouping_by_key(self, depth, _outer):
        keyed = self.table(*self.keyed)
        sql, scope = self.join(depth, keyed, self.item(depth))
        return select([*self.row(keyed[1]), self.aggregate(scope)], f"FROM {sql} GROUP BY {keyed[1][0].sql}")

    def window(self, depth, outer):
        rest, scope = self.body(depth, outer)
        keys = [Value(self.integer(scope), "int")] if self.chance(0.3) else self.some(scope, SORTABLE)
        partition = f"PARTITION BY {listed(keys)} " if keys else ""
        roll = self.rng.random()
        if roll < 0.4:
            values, a = self.row(scope), self.column(scope)
            calls = ["rank()", "dense_rank()", "count(*)", f"count({a})", f"sum({a})", f"max({a})", f"avg({a})"]
            order = self.one("", *[f"ORDER BY {self.order(self.row(scope, SORTABLE))}"] * 3)
        elif roll < 0.55:
            values, a = self.row(scope), self.column(scope)
            calls = ["count(*)", f"sum({a})", f"min({a})"]
            order = f"ORDER BY {self.order([Value(self.column(scope), 'int')])} RANGE {self.frame()}"
        else:
            values = self.row(scope, SORTABLE)
            a = self.column(values)
            calls = ["row_number()", "ntile(2)", f"lag({a})", f"lead({a}, 2)", f"sum({a})", f"first_value({a})"]
            order = f"ORDER BY {self.order(values)} ROWS {self.frame()}"
        for call in self.rng.sample(calls, self.one(1, 1, 2)):
            values.append(Value(f"({call} OVER ({partition}{order}) * 12)::int", "int"))
        return select(values, rest)

    def frame(self):
        return self.one(
            "1 PRECEDING", "UNBOUNDED PRECEDING", "BETWEEN 1 PRECEDING AND 2 FOLLOWING",
            "BETWEEN 2 PRECEDING AND 1 PRECEDING", "BETWEEN CURRENT ROW AND 1 FOLLOWING EXCLUDE CURRENT ROW",
        )

    def bounded_rank(self, depth, outer):
        rest, scope = self.body(depth, outer)
        values, keys = self.row(scope, SORTABLE), self.some(scope, SORTABLE)
        call = self.one("row_number", "rank", "dense_rank")
        order = self.order(values if call == "row_number" else values[:1])
        rank = Value(f"{call}() OVER ({f'PARTITION BY {listed(keys)} ' if keys else ''}ORDER BY {order})", "int")
        ranked = select([*values, rank], rest)
        sql, columns = self.named(f"({ranked.sql})", ranked.kinds)
        bound = f"{columns[-1].sql} {self.one('<= 2', '< 4', '= 1')}"
        return select([*columns[:-1], Value(f"{columns[-1].sql}::int", "int")], f"FROM {sql} WHERE {bound}")

    def nearest(self, depth, outer):
        rest, scope = self.body(depth - 1, outer)
        table, inner = self.table()
        a, (operator, direction) = self.column(inner), self.one(("<=", "DESC"), ("<", "DESC"), (">=", ""), (">", ""))
        tie = f"{self.column(inner)} = {self.column(scope)} AND " if self.chance(0.7) else ""
        found = f"FROM {table} WHERE {tie}{a} {operator} {self.column(scope)}"
        search = self.one(
            f"SELECT {a} {found} ORDER BY 1 {direction} LIMIT 1", f"SELECT {'max' if direction else 'min'}({a}) {found}"
        )
        return select([*self.row(scope), Value(f"({search})", "int")], rest)

    def recursion(self, depth, _outer):
        name = self.name("r")
        rest, scope = self.body(depth - 1, ())
        working, (node, steps) = self.named(name, ["int", "int"])
        edges, ends = self.item(depth - 1)
        step = f"FROM {working} JOIN {edges} ON {self.column(ends)} = {node.sql}"
        if self.chance(0.5):
            more = f"UNION ALL SELECT {self.column(ends)}, {steps.sql} + 1 {step} WHERE {steps.sql} < 2"
        elif self.chance(0.4) and self.keyed:
            # Each row has one parent, so no cycle can be reached from a root.
            table, (key, parent, *_) = self.table(*self.keyed)
            more = f"UNION ALL SELECT {key.sql}, 0 FROM {working} JOIN {table} ON {parent.sql} = {node.sql}"
            rest, scope = f"FROM {table} WHERE {parent.sql} IS NULL", [key]
        else:
            more = f"UNION SELECT {self.column(ends)}, {self.one(steps.sql, f'({steps.sql} + 1) % 2')} {step}"
        return Query(
            f"WITH RECURSIVE {name}(c0, c1) AS (SELECT {self.column(scope)}, 0 {rest} {more}) TABLE {name}",
            ["int", "int"],
        )

    def distinct_on(self, depth, outer):
        rest, scope = self.body(depth, outer)
        values = self.row(scope, SORTABLE)
        return select(values, f"{rest} ORDER BY {self.order(values)}", f"DISTINCT ON ({values[0].sql}) ")

    def limit(self, depth, outer):
        rest, scope = self.body(depth, outer)
        values = self.row(scope, SORTABLE)
        cut = self.one("LIMIT 1", "LIMIT 3", "LIMIT 5", "LIMIT 3 OFFSET 2", "OFFSET 2")
        return select(values, f"{rest} ORDER BY {self.order(values)} {cut}")

    def set_operation(self, depth, outer):
        operation = self.one("UNION", "UNION", "INTERSECT", "EXCEPT") + self.one("", " ALL")
        rest, scope = self.body(depth - 1 if self.chance(0.5) else depth, outer)
        query = select(self.row(scope, TYPES if operation == "UNION ALL" else SORTABLE), rest)
        rest, scope = self.body(depth - 1, outer)
        other = select([self.column_or_null(scope, kind) for kind in query.kinds], rest)
        return Query(f"{query.sql} {operation} {other.sql}", query.kinds)

    def column_or_null(self, scope, kind):
        found = [value for value in scope if value.kind == kind]
        return self.one(*found) if found else Value(f"NULL::{TYPES[kind]}", kind)

    def shared_cte(self, depth, outer):
        query, name = self.query(depth - 1, outer), self.name("w")
        sql, scope = self.join(0, self.named(name, query.kinds), self.named(name, query.kinds))
        main = select(self.row(scope), f"FROM {sql}")
        return Query(f"WITH {name} AS {self.one('', '', 'MATERIALIZED ')}({query.sql}) {main.sql}", main.kinds)

    def query(self, depth, outer=()):
        forms = [self.projection] * 6 + [self.grouping] * 5 + [self.set_operation, self.window] * 2
        forms += [self.distinct, self.distinct_on, self.limit] + [self.grouping_by_key] * bool(self.keyed)
        forms += [self.bounded_rank, self.nearest, self.recursion, self.window]
        forms += [self.shared_cte] * (2 if depth > 0 else 0)
        return self.one(*forms)(depth, outer)

    def matches(self, scope):
        """The clauses from FROM on of a correlated subquery, and its columns."""
        table, inner = self.table()
        return f"FROM {table} WHERE {self.column(inner)} {self.one('=', '=', '<=')} {self.column(scope)}", inner

    def pick(self, scope):
        """A subquery that takes one of several values, and an array of them."""
        found, inner = self.matches(scope)
        value, key = self.column(inner, "text"), self.one(f"{self.column(inner)} / 3", f"{self.column(inner)} % 2")
        if self.chance(0.2):
            number = self.column(inner, "num")
            value, key = f"{number}::text", f"{number} + 0"
            pick = f"SELECT min({number})::text {found}"
        else:
            pick = self.one(
                f"SELECT {value} {found} ORDER BY {key} LIMIT 1",
                f"SELECT (array_agg({value} ORDER BY {key}))[1] {found}",
                f"SELECT (ARRAY(SELECT {value} {found} ORDER BY {key}))[1]",
                f"SELECT DISTINCT ON ({key}) {value} {found} ORDER BY {key} LIMIT 1",
                f"SELECT v FROM (SELECT {value} v, row_number() OVER (ORDER BY {key}) r {found}) w WHERE r = 1",
            )
        tied = f"ARRAY(SELECT {value} {found} ORDER BY {key} FETCH FIRST ROW WITH TIES)"
        return f"({pick})", f"coalesce(nullif({tied}, '{{}}'), '{{NULL}}')"

    def open_rows(self, depth):
        """Half of them show their first column, which may be a key."""
        rest, scope = self.body(depth, ())
        return rest, scope, [scope[0], *self.some(scope[1:])] if self.chance(0.5) else self.row(scope)

    def shown_tie(self, depth):
        rest, scope, values = self.open_rows(depth)
        pick, tied = self.pick(scope)
        plain, each = select(values, rest).sql, select([*values, Value(f"unnest({tied})", "text")], rest).sql
        return open_query(
            select([*values, Value(pick, "text")], rest),
            (outputs(len(values)), plain, plain), (outputs(len(values) + 1), f"{each} LIMIT 0", each),
        )

    def tested_tie(self, depth):
        source, scope = self.source(depth, ())
        values = self.row(scope)
        pick, tied = self.pick(scope)
        test = self.one("< 'b'", "= 'a'", "IS NOT NULL", "LIKE '%.%'")
        query, must, may = (
            select(values, f"FROM {source} WHERE {condition}")
            for condition in (
                f"{pick} {test}",
                *(f"(SELECT {fold}((v {test}) IS TRUE) FROM unnest({tied}) v)" for fold in ("bool_and", "bool_or")),
            )
        )
        return open_query(query, (outputs(len(values)), must.sql, may.sql))

    def unordered_list(self, depth):
        rest, scope, values = self.open_rows(depth)
        found, inner = self.matches(scope)
        a = self.column(inner)
        items = self.one(f"ARRAY(SELECT {a} {found})", f"(SELECT array_agg({a}) {found})")
        exact = select([*values, Value(f"ARRAY(SELECT {a} {found} ORDER BY 1)", "array")], rest).sql
        shown = f"{outputs(len(values))}, ARRAY(SELECT unnest(c{len(values)}) ORDER BY 1)"
        return open_query(select([*values, Value(items, "array")], rest), (shown, exact, exact))

    def tied_top(self, depth):
        rest, scope = self.body(depth, ())
        values = self.row(scope)
        prefix, cut = self.one(("", " LIMIT 3"), ("", " LIMIT 2 OFFSET 1"), (f"DISTINCT ON ({values[0].sql}) ", ""))
        query, every = select(values, f"{rest} ORDER BY 1{cut}", prefix), select(values, rest).sql
        keys = f"SELECT c0 FROM ({query.sql}) q"
        return open_query(query, ("c0", keys, keys), (outputs(len(values)), f"{every} LIMIT 0", every))

    def whole_query(self, depth):
        if self.chance(0.8):
            return self.query(depth)
        return self.one(*[self.shown_tie, self.tested_tie, self.unordered_list] * 2, self.tied_top)(depth // 2)


def compose(rng, longest=900, tables=COLUMNS, keyed=KEYED):
    """`tables` gives the kinds of each table's columns. In the `keyed` ones, the first column is unique."""
    while True:
        query = Composer(rng, tables, keyed).whole_query(rng.choice([0, 1, 1, 1, 2, 2, 3]))
        if len(query.sql) <= longest:
            return query
