"""Stream tables on a Citus coordinator and its workers. Run it under scripts/with-cluster.sh, with bench/ on PYTHONPATH."""

import os
import random
import re
import signal
import subprocess
import threading
import time
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg2

from common import fresh_database
from harness.citus import SOCKETS, Cluster, require_citus

SCHEMA = """
CREATE TABLE plans(id int PRIMARY KEY, title text);
CREATE TABLE orders(tenant int, id int, gone int, plan int, amount numeric, PRIMARY KEY (tenant, id));
ALTER TABLE orders DROP gone;
CREATE TABLE lines(tenant int, id serial, order_id int, quantity int, PRIMARY KEY (tenant, id));
INSERT INTO plans SELECT i, 'plan ' || i FROM generate_series(0, 3) i;
INSERT INTO orders SELECT i % 20, i, i % 4, i FROM generate_series(1, 2000) i;
INSERT INTO lines(tenant, order_id, quantity) SELECT i % 20, i % 2000, i % 7 FROM generate_series(1, 3000) i;
"""
DISTRIBUTE = """
SELECT create_reference_table('plans');
SELECT create_distributed_table('orders', 'tenant', shard_count => 4);
SELECT create_distributed_table('lines', 'tenant', colocate_with => 'orders');
"""
TOTALS = "SELECT tenant, sum(amount) AS total, count(*) AS n FROM orders GROUP BY tenant"
TITLED = "SELECT o.id, o.tenant, p.title FROM orders o JOIN plans p ON p.id = o.plan"
BY_PLAN = "SELECT title, count(*) AS n, sum(amount) AS total, avg(amount) AS mean FROM orders JOIN plans p ON p.id = plan GROUP BY title"
WITHIN_A_TENANT = [
    TOTALS,
    TITLED,
    "SELECT o.tenant, o.id, sum(quantity) FROM orders o LEFT JOIN lines l ON (l.tenant, order_id) = (o.tenant, o.id) GROUP BY 1, 2",
    "SELECT tenant, id FROM orders o WHERE NOT EXISTS (SELECT FROM lines WHERE tenant = o.tenant AND order_id = o.id AND quantity > 3)",
    "SELECT DISTINCT ON (tenant) tenant, id, amount FROM orders ORDER BY tenant, amount DESC, id",
    "SELECT tenant, id, rank() OVER (PARTITION BY tenant ORDER BY id) FROM orders",
    "SELECT tenant, id FROM orders UNION ALL SELECT tenant, order_id FROM lines",
    "WITH big AS (SELECT * FROM orders WHERE amount > 100) SELECT tenant AS \"Who's\", max(amount), E'a\\\\b%' AS s FROM big GROUP BY 1",
]
ACROSS_TENANTS = [
    BY_PLAN,
    "SELECT count(*) AS n, min(amount), max(id), sum(id), avg(id), bool_or(id = 7) FROM orders",
    "SELECT count(*) FILTER (WHERE plan = 1) AS n, sum(amount), avg(id::float8) FROM orders WHERE id < 0",
    "SELECT plan % 2 AS odd, sum(amount) / count(*) AS mean FROM orders GROUP BY plan % 2 HAVING max(id) > 5 ORDER BY count(id), 1 LIMIT 1",
    "SELECT plan, rank() OVER (ORDER BY sum(quantity)) FROM orders o JOIN lines l ON (l.tenant, order_id) = (o.tenant, o.id) GROUP BY plan",
]
cluster = None


def setUpModule():
    global cluster
    cluster = Cluster(workers=2)
    with cluster.coordinator.connect() as session:
        session.run("CREATE ROLE visitor LOGIN")


class CitusTest(unittest.TestCase):
    """Each test has the same tables, in a schema of its own."""

    maxDiff = 400
    distributed = True

    def setUp(self):
        self.queries = {}
        self.random = random.Random(1)
        self.db = self.connect()
        self.db.run("CREATE SCHEMA shop")
        self.addCleanup(self.drop_everything)
        self.db.run(SCHEMA)
        if self.distributed:
            self.db.run(DISTRIBUTE)

    def drop_everything(self):
        with cluster.coordinator.connect() as session:
            self.db.close()
            session.run("DROP SCHEMA shop CASCADE")
        for node in [cluster.coordinator, *cluster.workers]:
            with node.connect() as session:
                views = "SELECT relname FROM pg_class WHERE relnamespace = 'pgtrickle_store'::regnamespace AND relkind = 'v'"
                self.assertEqual(session.rows(views), [("format",)], node.name)

    def connect(self, node=None):
        session = (node or cluster.coordinator).connect()
        session.run("SET search_path = shop; SET statement_timeout = '60s'")
        return session

    def create(self, name, query, mode="DIFFERENTIAL", schedule="manual"):
        self.db.run("SELECT pgtrickle.create_stream_table(%s, %s, %s, %s)", name, query, schedule, mode)
        self.queries[name] = query

    def call(self, function, name, arguments=""):
        return self.db.rows(f"SELECT * FROM pgtrickle.{function}(%s{arguments})", name)

    def write(self, session=None):
        session = session or self.db
        n = self.random.randrange(2000)
        session.run(f"UPDATE orders SET amount = amount + 1, plan = (plan + 1) % 4 WHERE id BETWEEN {n} AND {n + 19}")
        session.run(f"DELETE FROM lines WHERE order_id = {n}")
        session.run(f"INSERT INTO orders VALUES ({n % 23}, {self.random.randrange(10**4, 10**9)}, 1, 2.5)")

    def difference(self, name, session=None):
        session = session or self.db
        stored, wanted = (Counter(map(repr, session.rows(sql))) for sql in (f"TABLE {name}", self.queries[name]))
        return [*(stored - wanted), *(wanted - stored)][:4]

    def assert_right(self, *names):
        for name in names or self.queries:
            self.assertEqual(self.difference(name), [], self.queries[name])

    def assert_copied_right(self, name):
        """For a role that may not read the sources."""
        self.db.run("GRANT USAGE ON SCHEMA shop TO visitor")
        self.db.run(f"GRANT SELECT ON {name} TO visitor")
        copied, wanted = (
            subprocess.check_output(["psql", f"--port={cluster.coordinator.port}", f"--username={role}", "--quiet",
                                     "-c", "SET search_path = shop", "-c", f"COPY {rows} TO STDOUT"])
            for role, rows in [("visitor", name), ("postgres", f"({self.queries[name]})")])
        self.assertCountEqual(copied.splitlines(), wanted.splitlines())

    def assert_deltas(self, name):
        """A write and a refresh leave it right, and no shard was recomputed."""
        counts = "SELECT differential_refreshes, full_refreshes FROM pgtrickle.pg_stat_stream_tables WHERE name = %s"
        deltas, recomputes = self.db.rows(counts, f"shop.{name}")[0]
        self.write()
        self.call("refresh_stream_table", name.removesuffix("_partials"))
        self.assert_right(name.removesuffix("_partials"))
        deltas_now, recomputes_now = self.db.rows(counts, f"shop.{name}")[0]
        history = [(row[4], row[-1]) for row in self.call("get_refresh_history", name, ", 4")]
        self.assertGreater(deltas_now, deltas, history)
        self.assertEqual(recomputes_now, recomputes, history)

    def is_distributed(self, name):
        return bool(self.db.rows("SELECT FROM pg_dist_partition WHERE logicalrelid = to_regclass(%s)", name))

    def status(self, name, column="status"):
        return self.db.value(f"SELECT {column} FROM pgtrickle.pgt_status() WHERE name = %s", f"shop.{name}")

    def health(self):
        rows = self.db.rows("SELECT * FROM pgtrickle.health_check()")
        self.assertEqual(len(rows), len({row[0] for row in rows}))
        # The load is the machine's.
        return {check: detail for check, severity, detail in rows if severity != "OK" and check != "scheduler_load"}

    def eventually(self, probe, expected):
        deadline = time.monotonic() + 40
        while (found := probe()) != expected and time.monotonic() < deadline:
            time.sleep(0.1)
        self.assertEqual(found, expected)

    def assert_refused(self, sql, words):
        with self.assertRaises(psycopg2.Error) as raised:
            self.db.run(sql)
        self.assertIn(words, raised.exception.pgerror)


class Queries(CitusTest):
    def test_those_within_a_tenant_are_distributed(self):
        for number, query in enumerate(WITHIN_A_TENANT):
            with self.subTest(query):
                self.assertIn("distributed by", dict(self.call("explain_query", query))["distribution"])
                self.create(f"t{number}", query)
                self.assertTrue(self.is_distributed(f"t{number}"))
                self.assert_right(f"t{number}")
                self.assert_deltas(f"t{number}")
                self.assertEqual(self.call("verify_stream_table", f"t{number}"), [(0, 0)])

    def test_aggregates_across_tenants_are_kept_in_parts(self):
        for number, query in enumerate(ACROSS_TENANTS):
            with self.subTest(query):
                self.create(f"t{number}", query)
                self.assert_right(f"t{number}")
                self.assertLessEqual(self.db.value(f"SELECT count(*) FROM t{number}_partials"), 4 * 4)
                self.assert_deltas(f"t{number}_partials")

    def test_no_source_row_leaves_its_node(self):
        self.create("totals", TOTALS)
        self.create("by_plan", BY_PLAN)
        self.write()
        read = "SELECT rows_read FROM pgtrickle.pg_stat_stream_tables WHERE name = 'shop.by_plan'"
        before = self.db.value(read)
        for worker in cluster.workers:
            worker.connect().configure(log_statement="all")
            self.addCleanup(worker.connect().configure, log_statement="none")
        starts = {worker: len(worker.log()) for worker in cluster.workers}
        for name in self.queries:
            self.call("refresh_stream_table", name)
        # All that the workers were sent, without the definitions that come with an order to refresh.
        sent = "".join(worker.log()[start:] for worker, start in starts.items())
        sent = re.sub(r"CREATE OR REPLACE TRIGGER .*?order=refresh", "", sent, flags=re.DOTALL)
        self.assertEqual(set(re.findall(r"FROM shop\.(\w+?)_\d+", sent)), {"by_plan_partials"})
        self.assertNotRegex(sent, r"(orders|plans)_\d+")
        self.assertLessEqual(self.db.value(read) - before, 3 * 4 * 4)
        self.assert_right()

    def test_no_table_answers_other_queries(self):
        self.create("totals", TOTALS, "IMMEDIATE")
        self.create("by_plan", BY_PLAN, "IMMEDIATE")
        self.db.run(f"CREATE VIEW seen AS {TOTALS}; CREATE MATERIALIZED VIEW kept AS {BY_PLAN}")
        for call in ["accelerate('SELECT sum(amount) FROM orders WHERE tenant = $1')",
                     f"create_stream_table('t', '{TOTALS}', refresh_mode => 'IMMEDIATE', rewrite => true)",
                     "alter_stream_table('totals', rewrite => true)", "alter_stream_table('by_plan', rewrite => true)"]:
            self.assert_refused("SELECT pgtrickle." + call, "have the application read that")
        self.assert_refused("SELECT pgtrickle.convert_view('seen')", "have the view select from that")
        self.call("convert_materialized_view", "kept", ", 'manual'")
        self.queries = {"kept": BY_PLAN}
        self.assert_deltas("kept_partials")

    def test_any_other_is_recomputed_and_says_why(self):
        self.db.run("CREATE TABLE notes(id int); CREATE VIEW seen AS TABLE orders")
        for number, (query, why) in enumerate([
            ("SELECT id, amount FROM orders", "lacks the distribution column"),
            ("SELECT tenant, id FROM orders ORDER BY id LIMIT 5", "LIMIT"),
            ("SELECT count(DISTINCT plan) FROM orders", "count(DISTINCT)"),
            ("SELECT tenant, id FROM orders JOIN notes USING (id)", "shop.notes is neither"),
            ("SELECT tenant, id FROM seen", "the view shop.seen"),
            ("TABLE plans", "no distributed table"),
        ]):
            with self.subTest(query):
                self.create(f"t{number}", query, "AUTO")
                self.assertFalse(self.is_distributed(f"t{number}"))
                self.assertIn(why, dict(self.call("explain_st", f"t{number}"))["distribution"])
                self.write()
                self.call("refresh_stream_table", f"t{number}")
                self.assert_right(f"t{number}")

    def test_an_aggregate_with_a_combine_function(self):
        self.db.run("CREATE AGGREGATE added(numeric) (SFUNC = numeric_add, STYPE = numeric, COMBINEFUNC = numeric_add)")
        self.create("sums", "SELECT tenant, plan, added(amount) FROM orders GROUP BY 1, 2")
        self.assert_deltas("sums")
        self.create("overall", "SELECT plan, added(added) FROM sums GROUP BY plan", "AUTO")
        self.assertIn("added() cannot be put together", dict(self.call("explain_st", "overall"))["distribution"])
        self.write()
        self.call("refresh_stream_table", "overall")
        self.assert_right()

    def test_what_the_nodes_lack_is_named(self):
        self.db.run("""SET citus.enable_ddl_propagation = off; CREATE TYPE size AS ENUM ('big');
                       CREATE FUNCTION twice(n int) RETURNS int IMMUTABLE RETURN n * 2; RESET citus.enable_ddl_propagation""")
        cure = "SELECT create_distributed_function('shop.twice(integer)')"
        for query, words in [("SELECT tenant, twice(id) FROM orders", cure), ("SELECT sum(twice(id)) FROM orders", cure),
                             ("SELECT tenant FROM orders WHERE id::text <> 'big'::size::text", "not copied type shop.size")]:
            self.assert_refused(f"SELECT pgtrickle.create_stream_table('t', $${query}$$)", words)
        self.db.run(cure)
        self.create("doubled", "SELECT tenant, twice(id) FROM orders")
        self.assert_deltas("doubled")

    def test_a_schema_that_is_a_tenant_is_recomputed(self):
        self.db.run("CREATE SCHEMA acme; CREATE TABLE acme.sales AS SELECT 1 AS n; SELECT citus_schema_distribute('acme')")
        self.addCleanup(self.db.run, "DROP SCHEMA acme CASCADE")
        self.assert_refused("SELECT pgtrickle.create_stream_table('acme.sold', 'TABLE acme.sales')", "in another schema")
        self.create("sold", "SELECT sum(n) FROM acme.sales", "AUTO")
        self.db.run("INSERT INTO acme.sales VALUES (2)")
        self.call("refresh_stream_table", "sold")
        self.assert_right()

    def test_a_chain_in_each_mode(self):
        self.create("totals", TOTALS, "FULL")
        self.create("large", "SELECT tenant, total FROM totals WHERE n > 50", "AUTO")
        self.create("overall", "SELECT sum(total) FROM large")
        self.write()
        self.call("refresh_stream_table", "overall")
        self.assert_right()

    def test_immediate_reads_see_the_transactions_own_writes(self):
        self.create("titled", TITLED, "IMMEDIATE")
        self.create("counted", "SELECT tenant, title, count(*) FROM titled GROUP BY 1, 2", "IMMEDIATE")
        self.create("by_plan", BY_PLAN, "IMMEDIATE")
        # Each shard would get a connection of its own.
        self.db.run("SET citus.executor_slow_start_interval = 0; SET citus.max_cached_conns_per_worker = 4")
        for name in self.queries:
            self.db.run("BEGIN; UPDATE plans SET title = title || '!'")
            self.assert_right(name)
            self.db.run("ROLLBACK; BEGIN")
            self.write()
            self.assert_right(name)
            self.db.run("COMMIT")
        self.assert_right()
        # The shards have been read on other connections than the one that writes.
        for first in ["TABLE orders", TITLED]:
            self.db.run(f"BEGIN; SET LOCAL citus.force_max_query_parallelization = on; {first}")
            self.db.run("SET LOCAL citus.force_max_query_parallelization = off; UPDATE plans SET title = 'new'")
            self.assert_right("titled")
            self.db.run("ROLLBACK")
        self.db.run("BEGIN; SET LOCAL citus.force_max_query_parallelization = on; TABLE orders; UPDATE plans SET title = ''")
        self.assert_refused("TABLE titled", "multi_shard_modify_mode")
        self.db.run("ROLLBACK")

    def test_every_way_of_reading_is_current(self):
        self.create("totals", TOTALS, "IMMEDIATE")
        self.db.run("CREATE TABLE copied(LIKE totals); SELECT create_distributed_table('copied', 'tenant', colocate_with => 'orders')")
        self.write()
        wanted = {tenant: total for tenant, total, _ in self.db.rows(TOTALS)}
        # A node plans for its own shards by a shorter way.
        for node in [cluster.coordinator, *cluster.workers]:
            with self.connect(node) as session:
                session.run("PREPARE keyed(int) AS SELECT total FROM totals WHERE tenant = $1")
                for read in ["SELECT total FROM totals WHERE tenant = %s", "EXECUTE keyed(%s)"]:
                    self.assertEqual({tenant: session.value(read, tenant) for tenant in wanted}, wanted)
        self.db.run("INSERT INTO copied TABLE totals")
        self.assertEqual(dict(self.db.rows("SELECT tenant, total FROM copied")), wanted)
        self.assert_copied_right("totals")

    def test_partitioned_sources(self):
        self.db.run("""CREATE TABLE events(tenant int, day int) PARTITION BY RANGE (day);
                       CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10);
                       SELECT create_distributed_table('events', 'tenant', colocate_with => 'orders')""")
        self.create("daily", "SELECT tenant, day, count(*) FROM events GROUP BY 1, 2", "IMMEDIATE")
        for change in ["CREATE TABLE late PARTITION OF events FOR VALUES FROM (10) TO (20)",
                       "INSERT INTO events SELECT i % 9, i % 20 FROM generate_series(1, 200) i", "DROP TABLE early"]:
            self.db.run(change)
            self.assert_right()
            self.call("refresh_stream_table", "daily")
            self.assert_right()


class Management(CitusTest):
    def test_alter_pause_and_drop(self):
        self.create("totals", TOTALS, schedule="200ms")
        self.create("by_plan", BY_PLAN, schedule="200ms")
        self.write()
        for name in self.queries:
            self.eventually(lambda name=name: self.difference(name), [])
            self.call("pause_stream_table", name)
            self.assertEqual(self.status(name), "SUSPENDED")
        self.assertEqual(self.status("by_plan_partials"), "SUSPENDED")
        self.write()
        self.assertIn("paused", self.status("totals", "stale_reason"))
        for name in self.queries:
            self.call("resume_stream_table", name)
            self.eventually(lambda name=name: self.difference(name), [])
            self.queries[name] = self.queries[name].replace("GROUP BY", "WHERE amount > 70 GROUP BY")
            self.call("alter_stream_table", name, f", query => $${self.queries[name]}$$, schedule => 'manual'")
            self.assert_right(name)
            self.call("alter_stream_table", name, ", refresh_mode => 'IMMEDIATE'")
            self.write()
            self.assert_right(name)
            self.call("repair_stream_table", name)
            [(definition,)] = self.call("get_stream_table_def", name)
            self.call("drop_stream_table", name)
            self.db.run(definition)
            self.db.run(definition.replace("create_stream", "create_or_replace_stream"))
            self.assertEqual(self.status(name, "refresh_mode"), "IMMEDIATE")
        self.assert_right()
        self.assertEqual(self.health(), {})
        self.assertEqual(self.db.rows("SELECT pgt_name FROM pgtrickle.pgt_stream_tables ORDER BY 1"),
                         [("by_plan",), ("by_plan_partials",), ("totals",)])
        self.assertEqual(len(self.call("get_refresh_history", "totals", ", 3")), 3)
        self.assertIn("stage 1", dict(self.call("explain_st", "totals")))

    def test_it_all_belongs_to_the_callers_transaction(self):
        self.db.run("BEGIN; UPDATE plans SET title = 'new'")
        self.write()
        self.create("titled", TITLED)
        self.assert_right()
        self.write()
        self.db.run("REFRESH MATERIALIZED VIEW titled")
        self.assert_right()
        self.db.run("ROLLBACK")
        self.create("titled", TITLED)
        self.db.run("BEGIN")
        self.write()
        self.call("refresh_stream_table", "titled")
        self.assert_right()
        self.db.run("ROLLBACK")
        self.assert_right()
        self.assert_deltas("titled")

    def test_an_owner_who_is_no_superuser(self):
        self.db.run("CREATE ROLE analyst LOGIN; CREATE ROLE reader LOGIN")
        self.db.run("GRANT ALL ON SCHEMA shop TO analyst, reader; GRANT SELECT ON orders, plans TO analyst")
        self.db.run("SET ROLE analyst")
        self.assert_refused(f"SELECT pgtrickle.create_stream_table('totals', '{TOTALS}')", "GRANT TRIGGER ON shop.orders TO")
        self.db.run("RESET ROLE; GRANT TRIGGER ON orders, plans TO analyst; SET ROLE analyst")
        self.create("totals", TOTALS, "IMMEDIATE")
        self.create("by_plan", BY_PLAN, "IMMEDIATE")
        self.call("refresh_stream_table", "by_plan")
        self.assertEqual(self.status("totals"), "ACTIVE")
        self.db.run("GRANT SELECT, TRIGGER ON totals, by_plan TO reader")
        self.db.run("RESET ROLE")
        self.write()
        wanted = {name: Counter(self.db.rows(query)) for name, query in self.queries.items()}
        self.db.run("SET ROLE reader")
        self.assertEqual({name: Counter(self.db.rows(f"TABLE {name}")) for name in wanted}, wanted)
        # The partial aggregates are read as their owner, on connections that have not made the write.
        self.db.run("RESET ROLE; GRANT ALL ON orders TO reader")
        self.db.run("SET ROLE reader")
        self.assert_refused("UPDATE orders SET amount = 0; TABLE by_plan", "by_plan failed")
        self.assert_refused("SELECT pgtrickle.pause_stream_table('totals')", "must be owner")
        self.assert_refused("""CREATE OR REPLACE TRIGGER pgtrickle_definition BEFORE INSERT ON totals
                               EXECUTE FUNCTION pgtrickle_store.distributed_definition('query=SELECT 1')""", "must be owner")

    def test_a_superuser_manages_another_roles_tables(self):
        self.db.run("CREATE ROLE clerk LOGIN; GRANT ALL ON SCHEMA shop TO clerk; GRANT ALL ON orders, plans TO clerk")
        self.db.run("SET ROLE clerk")
        self.create("totals", TOTALS)
        self.create("kinds", "SELECT count(DISTINCT total) FROM totals", "AUTO")
        self.create("by_plan", BY_PLAN)
        self.db.run("RESET ROLE")
        self.write()
        for name in ("kinds", "by_plan"):
            self.call("refresh_stream_table", name)
        self.assert_right()
        self.call("repair_stream_table", "by_plan")
        self.queries["by_plan"] = BY_PLAN.replace("sum", "max")
        self.call("alter_stream_table", "by_plan", f", '{self.queries['by_plan']}', '1h'")
        self.assert_right()
        self.assertEqual(self.db.rows("SELECT tableowner FROM pg_tables WHERE tablename ~ 'partials'"), [("clerk",)])

    def test_a_refresh_waits_for_a_new_query(self):
        self.create("by_plan", BY_PLAN)
        self.queries["by_plan"] = BY_PLAN.replace("sum", "max")
        # The first lock that a new query takes.
        self.db.run("BEGIN; LOCK by_plan IN SHARE ROW EXCLUSIVE MODE")
        with self.connect() as other, ThreadPoolExecutor() as pool:
            refresh = pool.submit(other.run, "SELECT pgtrickle.refresh_stream_table('by_plan')")
            self.eventually(lambda: self.db.value("SELECT pg_blocking_pids(%s)", other.pid), [self.db.pid])
            self.call("alter_stream_table", "by_plan", f", '{self.queries['by_plan']}'")
            self.db.run("COMMIT")
            refresh.result()
        self.assert_right()

    def test_combining_at_each_read_is_healthy(self):
        self.create("by_plan", BY_PLAN, "IMMEDIATE")
        for _ in range(12):
            self.assert_right()
        self.assertEqual(self.health(), {})

    def test_row_security_and_owners(self):
        self.db.run("CREATE ROLE tenant LOGIN; CREATE ROLE heir LOGIN BYPASSRLS; GRANT ALL ON SCHEMA shop TO tenant, heir")
        self.db.run("ALTER TABLE orders ENABLE ROW LEVEL SECURITY")
        self.db.run("GRANT ALL ON orders, lines, plans TO heir")
        self.create("totals", TOTALS, "IMMEDIATE")
        self.create("by_plan", BY_PLAN, "IMMEDIATE")
        self.db.run("GRANT SELECT ON totals, by_plan TO tenant")
        move_a_shard(self.db, "orders", "block_writes")
        self.db.run("SET ROLE tenant")
        self.assertEqual([self.db.rows(f"TABLE {name}") for name in self.queries], [[], []])
        self.db.run("RESET ROLE")
        self.db.run("CREATE POLICY own ON totals USING (tenant < 9)")
        self.db.run("SET ROLE tenant")
        self.assertEqual(self.db.value("SELECT count(*) FROM totals"), 9)
        self.db.run("RESET ROLE")
        for name in self.queries:
            self.db.run(f"ALTER TABLE {name} OWNER TO heir")
        self.db.run("SET ROLE heir")
        for name in self.queries:
            self.write()
            self.call("refresh_stream_table", name)
        self.assert_right()

    def test_a_refresh_keeps_out_no_reader_or_writer(self):
        self.create("titled", TITLED, "IMMEDIATE")
        self.create("by_plan", BY_PLAN, "IMMEDIATE")
        self.write()
        self.db.run("BEGIN")
        for name in self.queries:
            self.call("refresh_stream_table", name)
        with self.connect() as other:
            self.write(other)
            other.run("UPDATE plans SET title = title || '!'")
            self.assertEqual([self.difference(name, other) for name in self.queries], [[], []])
        self.db.run("COMMIT")
        self.assert_right()

    def test_dump_and_restore(self):
        self.create("totals", TOTALS, "IMMEDIATE")
        self.create("large", "SELECT tenant, total FROM totals WHERE n > 50")
        self.create("by_plan", BY_PLAN, "IMMEDIATE")
        self.write()
        port = f"--port={cluster.coordinator.port}"
        dump = subprocess.check_output(["pg_dump", port, "--schema=shop", "--schema=pgtrickle_store"])
        self.db.run("DROP SCHEMA shop CASCADE")
        restore = subprocess.run(["psql", port, "--quiet"], input=dump, capture_output=True, check=True)
        self.assertIn(b"shop.totals is no longer distributed", restore.stderr)
        self.assertNotIn(b"has no definition", restore.stderr)
        self.assertIn("repair_stream_table", self.health()["error_tables"])
        self.write()
        self.assert_right("totals", "by_plan")
        self.assert_refused("SELECT pgtrickle.refresh_stream_table('large')", "repair_stream_table")
        self.assert_refused("SELECT pgtrickle.repair_stream_table('large')", "Distribute its sources")
        self.db.run(DISTRIBUTE)
        self.write()
        self.assert_right("totals", "by_plan")
        for name in ("large", "by_plan"):
            self.call("repair_stream_table", name)
        self.assert_right()
        for name in ("totals", "large", "by_plan_partials"):
            self.assert_deltas(name)

    def test_a_dump_of_one_table_has_no_query(self):
        self.create("totals", TOTALS, "IMMEDIATE")
        port = f"--port={cluster.coordinator.port}"
        dump = subprocess.check_output(["pg_dump", port, "--table=shop.totals"])
        self.db.run("DROP TABLE totals")
        restore = subprocess.run(["psql", port, "--quiet"], input=dump, capture_output=True, check=True)
        self.assertIn(b"shop.totals has no definition", restore.stderr)
        self.assertIn("shop.totals", self.health()["error_tables"])
        self.call("create_or_replace_stream_table", "totals", f", '{TOTALS}', 'manual'")
        self.write()
        self.call("refresh_stream_table", "totals")
        self.assert_right()

    def test_a_dump_is_restored_without_citus(self):
        self.create("totals", TOTALS, "IMMEDIATE")
        self.create("by_plan", BY_PLAN, "IMMEDIATE")
        dump = subprocess.check_output(["pg_dump", f"--port={cluster.coordinator.port}", "--exclude-extension=citus*"])
        with fresh_database("alone", extension=False) as alone:
            subprocess.run(["psql", "--quiet", "alone"], input=dump, capture_output=True, check=True)
            alone.run("SET search_path = shop")
            self.assertIn("shop.totals", str(alone.rows("SELECT detail FROM pgtrickle.health_check()")))
            for name, query in self.queries.items():
                alone.run("SELECT pgtrickle.create_or_replace_stream_table(%s, %s, 'manual', 'IMMEDIATE')", name, query)
                self.write(alone)
                self.assertEqual(self.difference(name, alone), [])
            alone.run("DROP TABLE by_plan_partials")
            self.assertEqual(alone.rows("SELECT * FROM pgtrickle.health_check() WHERE check_name = 'error_tables' AND severity <> 'OK'"), [])

    def test_tables_outlive_the_extension(self):
        self.create("totals", TOTALS)
        self.create("by_plan", BY_PLAN)
        self.db.run("DROP EXTENSION pg_trickle CASCADE")
        self.addCleanup(self.db.run, "CREATE EXTENSION pg_trickle")
        self.assert_right()
        self.db.run("DELETE FROM totals")
        self.write()

    def test_a_worker_manages_nothing(self):
        self.create("totals", TOTALS)
        self.db = self.connect(cluster.workers[0])
        for function in ["refresh_stream_table", "pause_stream_table", "repair_stream_table", "verify_stream_table",
                         "explain_st", "get_stream_table_def", "get_refresh_history"]:
            self.assert_refused(f"SELECT pgtrickle.{function}('totals')", "Connect to the coordinator")

    def test_migrations_work_or_name_the_cure(self):
        self.create("totals", TOTALS, "IMMEDIATE")
        self.create("large", "SELECT tenant, total FROM totals WHERE n > 50", "IMMEDIATE")
        self.create("overall", "SELECT sum(amount) FROM orders")
        cure = "get_stream_table_def"
        for statement, words in [
            ("ALTER TABLE orders ALTER amount TYPE float8", cure),
            ("ALTER TABLE orders DROP amount", "table totals depends on column amount"),
            ("DROP TABLE orders", "table totals depends on table orders"),
            ("ALTER TABLE totals ADD extra int", cure),
            ("DROP TRIGGER pgtrickle_definition ON totals", "trigger"),
            ("DELETE FROM totals", "cannot change stream table"),
            ("SELECT undistribute_table('orders')", cure),
            ("SELECT undistribute_table('large')", cure),
            ("SELECT alter_distributed_table('lines', shard_count => 6, cascade_to_colocated => true)", cure),
            ("SELECT update_distributed_table_colocation('orders', 'none')", cure),
            ("SELECT pgtrickle.alter_stream_table('totals', 'SELECT tenant FROM orders')", "create it again"),
        ]:
            with self.subTest(statement):
                self.assert_refused(statement, words)
        for statement in ["ALTER TABLE orders ADD note text DEFAULT 'x'", "ALTER TABLE orders ALTER plan TYPE bigint",
                          "CREATE INDEX ON totals (total)", "ALTER TABLE orders DROP note", "TRUNCATE lines"]:
            self.db.run(statement)
            self.write()
            self.call("refresh_stream_table", "overall")
            self.assert_right()
        for change in ["orders RENAME amount TO price", "orders RENAME TO sales", "totals RENAME n TO sold", "totals RENAME TO sums"]:
            self.db.run("ALTER TABLE " + change)
        self.queries = {"sums": TOTALS.replace("amount", "price").replace("orders", "sales"),
                        "large": "SELECT tenant, total FROM sums WHERE sold > 50", "overall": "SELECT sum(price) FROM sales"}
        self.db.run("ALTER TABLE overall RENAME sum TO revenue")
        self.assertRegex(self.call("get_stream_table_def", "overall")[0][0], r"price\) AS revenue\s+FROM shop.sales")
        move_a_shard(self.db, "sales", "block_writes")
        self.db.run("UPDATE sales SET price = 1 WHERE id < 40")
        self.call("refresh_stream_table", "overall")
        self.assert_right()
        self.db.run("DROP TABLE sales CASCADE")
        self.assertEqual(self.db.rows("SELECT name FROM pgtrickle.pgt_status()"), [])


def move_a_shard(session, table, mode, to=None):
    [(shard, port)] = session.rows(
        "SELECT shardid, nodeport FROM citus_shards WHERE table_name = %s::regclass AND nodeport <> 5500 ORDER BY 1 LIMIT 1", table)
    target = to or next(worker for worker in cluster.workers if worker.port != port)
    session.run("SELECT citus_move_shard_placement(%s, %s, %s, %s, %s, %s)", shard, SOCKETS, port, SOCKETS, target.port, mode)


@contextmanager
def suspended(processes):
    for pid in processes:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in processes:
            os.kill(pid, signal.SIGCONT)


class Events(CitusTest):
    def setUp(self):
        super().setUp()
        self.create("totals", TOTALS, "IMMEDIATE", "200ms")
        self.create("titled", TITLED, "IMMEDIATE")
        self.create("counted", "SELECT tenant, title, count(*) FROM titled GROUP BY 1, 2", "IMMEDIATE")
        self.create("by_plan", BY_PLAN, "IMMEDIATE")
        self.immediate = list(self.queries)
        self.create("scheduled", WITHIN_A_TENANT[2], schedule="200ms")
        self.create("overall", ACROSS_TENANTS[1], schedule="200ms")
        # Logical replication could not find such a row again, since json has no equality.
        self.create("documents", "SELECT tenant, id, to_json(amount) FROM orders", schedule="200ms")

    @contextmanager
    def traffic(self):
        """The one writer reads each IMMEDIATE table after each of its writes, until the event is over."""
        over, faults, rounds = threading.Event(), [], []

        def work():
            try:
                with self.connect() as session:
                    while not (over.is_set() and rounds):
                        # Citus asks a write that has waited for a split to try again.
                        with suppress(psycopg2.errors.SerializationFailure):
                            self.write(session)
                        faults.extend((name, rows) for name in self.immediate if (rows := self.difference(name, session)))
                        rounds.append(1)
            except psycopg2.Error as error:
                faults.append(error)

        writer = threading.Thread(target=work)
        writer.start()
        try:
            yield
        finally:
            over.set()
            writer.join()
        self.assertEqual(faults, [])
        self.assert_recovers()

    def assert_recovers(self):
        self.write()
        self.assert_right(*self.immediate)
        for name in ("scheduled", "overall", "documents"):
            self.eventually(lambda name=name: self.difference(name), [])
        for name in ("totals", "scheduled"):
            self.eventually(lambda name=name: self.status(name), "ACTIVE")
        self.db.run("CALL citus_cleanup_orphaned_resources()")
        self.call("refresh_stream_table", "counted")
        self.assert_deltas("counted")

    def test_a_shard_is_current_before_any_scheduler_has_seen_it(self):
        self.create("untouched", TOTALS)
        before = Counter(self.db.rows("TABLE untouched"))
        self.write()
        schedulers = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'pg_trickle scheduler'"
        with suspended([worker.connect().value(schedulers) for worker in cluster.workers]):
            move_a_shard(self.db, "orders", "block_writes")
            self.write()
            self.assertIn("just arrived", self.status("totals", "stale_reason") + self.status("by_plan_partials", "stale_reason"))
            self.assert_right(*self.immediate)
            self.assert_copied_right("totals")
            self.assert_refused("DELETE FROM totals", "cannot change stream table")
        self.assert_recovers()
        self.assertEqual(Counter(self.db.rows("TABLE untouched")), before)
        self.call("refresh_stream_table", "untouched")
        self.assert_right("untouched")

    def test_adding_a_node_and_rebalancing(self):
        with self.traffic():
            worker = cluster.add_worker()
            self.db.run("SELECT rebalance_table_shards(drain_only => false, threshold => 0, rebalance_strategy => 'by_shard_count')")
            move_a_shard(self.db, "orders", "auto", None if self.db.rows(
                "SELECT FROM citus_shards WHERE table_name = 'totals'::regclass AND nodeport = %s", worker.port) else worker)
        self.db.run("SELECT citus_drain_node(%s, %s, 'block_writes')", SOCKETS, worker.port)
        self.assert_recovers()

    def test_splitting_shards(self):
        with self.traffic():
            for mode in ("block_writes", "force_logical"):
                # Under writes, Citus can stall a split that leaves a child where the shard was.
                self.db.run("""SELECT citus_split_shard_by_split_points(
                                 shardid, ARRAY[(shardminvalue::int + 500000000)::text], ARRAY[nodeid, nodeid], %s)
                               FROM (SELECT * FROM pg_dist_shard JOIN pg_dist_placement placed USING (shardid)
                                     JOIN pg_dist_node other ON other.groupid NOT IN (0, placed.groupid)
                                     WHERE logicalrelid = 'orders'::regclass ORDER BY shardid, nodeid LIMIT 1) oldest""", mode)
            self.db.run("SELECT isolate_tenant_to_new_shard('orders', 5, 'CASCADE', 'block_writes')")

    def test_a_split_keeps_its_stand_ins_while_it_decodes(self):
        self.db = self.connect(cluster.workers[0])
        self.db.run("SET citus.enable_ddl_propagation = off; CREATE TABLE totals_999999()")
        self.db.run("SELECT pg_create_physical_replication_slot('citus_shard_split_slot', temporary => true)")
        self.assert_refused("DROP TABLE totals_999999", "being decoded")
        # The error has released the slot.
        self.db.run("DROP TABLE totals_999999")

    def test_shards_on_the_coordinator(self):
        with self.traffic():
            self.db.run("SELECT citus_set_node_property(%s, 5500, 'shouldhaveshards', true)", SOCKETS)
            self.addCleanup(lambda: self.db.run("SELECT citus_set_node_property(%s, 5500, 'shouldhaveshards', false)", SOCKETS))
            move_a_shard(self.db, "orders", "block_writes", cluster.coordinator)
        self.create("more", TITLED, "IMMEDIATE")
        self.call("pause_stream_table", "more")
        self.db.run("ALTER TABLE lines RENAME quantity TO units")
        self.db.run("ALTER TABLE lines RENAME units TO quantity")
        self.assert_recovers()
        self.assert_right("more")

    def test_a_worker_crashes(self):
        worker = cluster.workers[0]
        self.write()
        worker.crash()
        try:
            self.assertIn(worker.name, self.health()["nodes"])
            self.assertEqual(self.status("totals"), "ERROR")
            self.assertIn(worker.name, self.status("totals", "stale_reason"))
            self.assert_refused("SELECT pgtrickle.pause_stream_table('totals')", worker.name)
        finally:
            worker.start()
        self.db = self.connect()
        self.assert_recovers()
        self.eventually(self.health, {})


class Distributing(CitusTest):
    distributed = False

    def test_whatever_has_citus_replace_a_source(self):
        self.create("totals", TOTALS, "IMMEDIATE")
        self.create("large", "SELECT tenant, total FROM totals WHERE n > 50", "IMMEDIATE")
        self.create("sold", WITHIN_A_TENANT[2], "AUTO")
        for step in ["SELECT create_reference_table('plans')",
                     "ALTER TABLE orders ADD CONSTRAINT known FOREIGN KEY (plan) REFERENCES plans",
                     "ALTER TABLE orders DROP CONSTRAINT known",
                     "ALTER TABLE orders ADD FOREIGN KEY (plan) REFERENCES plans",
                     "SELECT create_distributed_table('orders', 'tenant', shard_count => 4)",
                     "SELECT create_distributed_table_concurrently('lines', 'tenant', colocate_with => 'orders')",
                     "SELECT alter_distributed_table('lines', shard_count => 2, cascade_to_colocated => true)",
                     "SELECT undistribute_table('plans', cascade_via_foreign_keys => true)",
                     "SELECT undistribute_table('lines')"]:
            with self.subTest(step):
                self.db.run(step)
                self.write()
                self.assert_right("totals", "large")
                for name in self.queries:
                    self.call("refresh_stream_table", name)
                self.assert_right()
        for name in self.queries:
            self.assert_deltas(name)
        self.assert_refused("SELECT citus_add_local_table_to_metadata('large')", "cannot have Citus manage")
        self.db.run("SELECT create_distributed_table('lines', 'tenant'); DROP TABLE orders CASCADE")
        self.assertEqual(self.db.rows("SELECT name FROM pgtrickle.pgt_status()"), [])

    def test_a_table_that_has_readers(self):
        self.create("totals", TOTALS, "IMMEDIATE")
        self.create("titled", TITLED, "IMMEDIATE", "200ms")
        self.create("large", "SELECT tenant, total FROM totals WHERE n > 50", "IMMEDIATE")
        self.create("by_plan", BY_PLAN, schedule="200ms")
        self.db.run("SELECT pgtrickle.accelerate('SELECT sum(amount) FROM orders WHERE tenant = $1')")
        self.db.run("SET pg_trickle.rewrite = always; PREPARE answered AS SELECT sum(amount) FROM orders WHERE tenant = 3")
        self.assertIn("orders_by_tenant", str(self.db.rows("EXPLAIN EXECUTE answered")))
        keyed = "SELECT total FROM ({}) t WHERE tenant = 3"
        self.db.run(f"PREPARE keyed AS {keyed.format('TABLE totals')}")
        for step in DISTRIBUTE.strip().splitlines() + ["SELECT truncate_local_data_after_distributing_table('orders')"]:
            self.db.run(step)
            self.write()
            self.assert_right("totals", "titled", "large")
            self.assertEqual(self.db.rows("EXECUTE keyed"), self.db.rows(keyed.format(TOTALS)))
            self.assertEqual(self.db.rows("EXECUTE answered"), self.db.rows("EXECUTE keyed"))
            for read in ["SELECT count(*) FROM ({}) t WHERE tenant IN (1, 2) AND total > 0",
                         "SELECT sum((SELECT total FROM ({}) t WHERE tenant = i)) FROM generate_series(1, 9) i"]:
                self.assertEqual(self.db.rows(read.format("TABLE totals")), self.db.rows(read.format(f"{TOTALS} OFFSET 0")))
            self.eventually(lambda: self.difference("by_plan"), [])
        self.assertIn("create it again", dict(self.call("explain_st", "totals"))["distribution"])
        self.queries["by_plan"] = BY_PLAN.replace("avg", "max")
        self.call("alter_stream_table", "by_plan", f", '{self.queries['by_plan']}', 'manual'")
        self.assert_deltas("by_plan_partials")


if __name__ == "__main__":
    require_citus()
    unittest.main()
