"""Runs the recipes of docs/pushing-changes.md as they are printed, and checks what each consumer gets."""

import io
import json
import re
import select
import struct
import unittest
from collections import Counter
from pathlib import Path

import psycopg2

PAGE = (Path(__file__).parents[2] / "docs/pushing-changes.md").read_text()
connection = psycopg2.connect("")
connection.autocommit = True


def examples(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def sql(statement, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else None


def read_row(message):
    """One TupleData of the pgoutput protocol."""
    (columns,) = struct.unpack("!h", message.read(2))
    return tuple(
        message.read(*struct.unpack("!i", message.read(4))).decode() if message.read(1) == b"t" else None
        for _ in range(columns)
    )


class Replica:
    """What a consumer of the slot makes of the table."""

    def __init__(self):
        recipe = {}
        exec(examples("python")[0], recipe)  # noqa: S102 - the manual's own code is what is tested
        first_rows = io.StringIO()
        self.feed = recipe["follow_totals"]("", first_rows)
        self.rows = Counter(tuple(line.split("\t")) for line in first_rows.getvalue().splitlines())
        self.relations = set()

    def catch_up(self):
        """Returns the kinds of the changes since the last call."""
        sql("INSERT INTO marker DEFAULT VALUES")
        [(marker,)] = sql("SELECT 'marker'::regclass::oid")
        kinds = ""
        while True:
            while (received := self.feed.read_message()) is None:
                assert select.select([self.feed], [], [], 60)[0], "the stream has stalled"
            message = io.BytesIO(received.payload)
            kind = message.read(1).decode()
            assert kind != "T", "the consumer saw a TRUNCATE"
            if kind not in "IUD":
                continue
            (relation,) = struct.unpack("!I", message.read(4))
            if relation == marker:
                return kinds
            self.relations.add(relation)
            kinds += kind
            rows = {part: read_row(message) for part in iter(lambda message=message: message.read(1), b"")}
            # By key, since the old row has the columns of today.
            for row in [row for row in self.rows if b"O" in rows and row[0] == rows[b"O"][0]]:
                del self.rows[row]
            if b"N" in rows:
                self.rows[rows[b"N"]] += 1


class Recipes(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        for example in examples("sql"):
            sql(example)

    def refresh(self, statement):
        """Returns what the listener, the outbox and the slot got, once each of the last two has the table's rows."""
        sql(statement)
        sql("SELECT pgtrickle.refresh_stream_table('totals')")
        notified = sorted(notification.payload for notification in connection.notifies)
        connection.notifies.clear()
        sql("BEGIN")
        taken = sql(self.take_batch)
        sql("COMMIT")
        for _, old, new in taken:
            if old:
                del self.delivered[old["customer"]]
            if new:
                self.delivered[new["customer"]] = new
        table = [row for (row,) in sql("SELECT to_json(totals) FROM totals")]
        self.assertEqual(self.delivered, {row["customer"]: row for row in table})
        decoded = self.replica.catch_up()
        self.assertEqual(self.replica.rows, Counter(tuple(map(str, row.values())) for row in table))
        return notified, "".join(action[0] for action, _, _ in taken), decoded

    def test_each_consumer(self):
        self.take_batch = re.search(r"WITH taken.*?;", PAGE, re.DOTALL)[0]
        sql("""SELECT pgtrickle.alter_stream_table('totals', schedule => 'manual', refresh_mode => 'IMMEDIATE');
               CREATE TABLE marker(); ALTER PUBLICATION totals_feed ADD TABLE marker;
               INSERT INTO orders (customer, amount) VALUES ('ada', 600), ('bob', 5)""")
        sql("SELECT pgtrickle.refresh_stream_table('totals')")
        self.delivered = {}
        # Pending while the consumer starts.
        sql("INSERT INTO orders (customer, amount) VALUES ('cy', 2000)")
        self.replica = Replica()
        sql("LISTEN totals")
        self.assertEqual(self.refresh("SELECT"), (["cy"], "III", "I"))

        more = "INSERT INTO orders (customer, amount) VALUES ('ada', 300), ('ada', 200), ('bob', 0)"
        self.assertEqual(self.refresh(more), (["ada"], "U", "U"))
        self.assertEqual(self.refresh("SELECT pgtrickle.repair_stream_table('totals')"), ([], "", ""))
        rebuild = f"{more}; SELECT pgtrickle.repair_stream_table('totals')"
        self.assertEqual(self.refresh(rebuild), (["ada"], "U", "U"))
        alter = "SELECT pgtrickle.alter_stream_table('totals', $$SELECT {} FROM orders WHERE {} GROUP BY 1$$)"
        same_columns = alter.format("customer, sum(amount) AS total", "amount <> 200")
        self.assertEqual(self.refresh(same_columns), (["ada"], "U", "U"))
        self.assertEqual(self.refresh("DELETE FROM orders WHERE customer = 'bob'"), (["bob"], "D", "D"))
        self.assertEqual(sql("SELECT customer, total FROM alerts ORDER BY 1"), [("ada", 1100), ("cy", 2000)])

        other_columns = alter.format("customer, sum(amount) AS total, count(*) AS n", "customer <> 'cy'")
        self.assertEqual(self.refresh(other_columns), (["ada", "cy"], "DDI", "DDI"))
        self.assertEqual(self.replica.relations, {sql("SELECT 'totals'::regclass::oid")[0][0]})

    def test_keyed_rows_change_by_one_update(self):
        sql("""CREATE TABLE people (id int PRIMARY KEY, team int NOT NULL, score int, joined timestamptz DEFAULT now());
               CREATE TABLE teams (id int PRIMARY KEY, name text);
               INSERT INTO people VALUES (1, 1, 10), (2, 1, 20), (3, 2, 30); INSERT INTO teams VALUES (1, 'a'), (2, 'b')""")
        joined = "FROM people p {} JOIN teams t ON t.id = p.team"
        queries = [
            "SELECT id, score FROM people",
            "SELECT team, sum(score), max(score) FROM people GROUP BY 1",
            "SELECT team, string_agg(score::text, ',' ORDER BY id), count(DISTINCT score) FROM people GROUP BY 1",
            "SELECT team, percentile_cont(0.5) WITHIN GROUP (ORDER BY score) FROM people GROUP BY 1",
            "SELECT sum(score) FROM people",
            "SELECT DISTINCT ON (team) team, score FROM people ORDER BY team, id DESC",
            "SELECT id, score, rank() OVER (PARTITION BY team ORDER BY id) FROM people",
            "SELECT id, score FROM people ORDER BY id LIMIT 2",
            "SELECT t.id, (SELECT sum(score) FROM people WHERE team = t.id) FROM teams t",
            "SELECT id, score FROM people p WHERE EXISTS (SELECT FROM teams WHERE id = p.team)",
            "SELECT p.id, t.name, score " + joined.format(""),
            "SELECT p.id, t.name, score " + joined.format("LEFT"),
            "SELECT t.name, sum(score) " + joined.format("") + " GROUP BY 1",
            "SELECT id, score FROM people WHERE joined > now() - interval '1 day'",
        ]
        for mode in ("AUTO", "DIFFERENTIAL", "IMMEDIATE", "FULL"):
            for query in queries:
                with self.subTest(mode=mode, query=query):
                    sql("BEGIN")
                    try:
                        sql("SELECT pgtrickle.create_stream_table('keyed', %s, 'manual', %s)", query, mode)
                        sql("""CREATE TRIGGER t AFTER INSERT OR UPDATE OR DELETE ON keyed FOR EACH ROW
                                 EXECUTE FUNCTION fill_outbox();
                               UPDATE people SET score = score + (id = 2)::int;
                               SELECT pgtrickle.refresh_stream_table('keyed')""")
                        changes = sql("SELECT action, old_row, new_row FROM outbox")
                        self.assertEqual([change[0] for change in changes], ["UPDATE"], json.dumps(changes))
                    finally:
                        sql("ROLLBACK")

    def test_a_unique_index_puts_deletes_first(self):
        sql("BEGIN")
        self.addCleanup(sql, "ROLLBACK")
        sql("""CREATE TABLE loose (name text, score int); INSERT INTO loose SELECT n, n FROM generate_series(1, 5) n;
               SELECT pgtrickle.create_stream_table('unkeyed', 'TABLE loose', 'manual');
               CREATE UNIQUE INDEX ON unkeyed (name);
               CREATE TRIGGER t AFTER INSERT OR UPDATE OR DELETE ON unkeyed FOR EACH ROW EXECUTE FUNCTION fill_outbox();
               UPDATE loose SET score = -score""")
        sql("SELECT pgtrickle.refresh_stream_table('unkeyed')")
        self.assertEqual(sql("SELECT action FROM outbox ORDER BY id"), [("DELETE",)] * 5 + [("INSERT",)] * 5)


unittest.main()
