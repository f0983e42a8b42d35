"""Stream tables beside a real TimescaleDB. Run it under scripts/with-cluster.sh, with bench/ on PYTHONPATH."""

import os
import subprocess
import sys
import time
import unittest
from collections import Counter
from pathlib import Path

import psycopg2

from common import connect, fresh_database

SUMS = "SELECT device, sum(value) FROM {} GROUP BY device"
CONVERT = "SELECT create_hypertable('readings', 'day', chunk_time_interval => 10, migrate_data => true)"
CHANGES = [
    "INSERT INTO readings VALUES (15, 1, 7), (95, 2, 7)",
    "UPDATE readings SET value = value + 1 WHERE device = 1",
    "COPY readings FROM PROGRAM 'echo 16,2,5' CSV",
    "SELECT drop_chunks('readings', older_than => 10)",
    "ALTER TABLE readings SET (timescaledb.compress, timescaledb.compress_segmentby = 'device')",
    "SELECT compress_chunk(chunk) FROM show_chunks('readings') chunk",
    "DELETE FROM readings WHERE device = 0",
    "SELECT decompress_chunk(chunk) FROM show_chunks('readings') chunk",
]


def setUpModule():
    with connect() as session:
        if not session.rows("SELECT FROM pg_available_extensions WHERE name = 'timescaledb'"):
            sys.exit("TimescaleDB is not installed for this server.")
    data = Path(os.environ["PGDATA"])
    with (data / "postgresql.conf").open("a") as settings:
        settings.write("shared_preload_libraries = 'timescaledb, pg_trickle'\ntimescaledb.telemetry_level = off\n")
    subprocess.run(["pg_ctl", "--silent", "restart", f"--log={data / 'server.log'}"], check=True)


class Hypertables(unittest.TestCase):
    def setUp(self):
        self.db = fresh_database("meters")
        self.addCleanup(self.db.close)
        self.tables = {}
        self.db.run("""CREATE EXTENSION timescaledb; CREATE TABLE readings(day int NOT NULL, device int, value int);
                       INSERT INTO readings SELECT i % 30, i % 4, i FROM generate_series(1, 200) i""")

    def create(self, name, query, mode):
        self.db.run("SELECT pgtrickle.create_stream_table(%s, %s, 'manual', %s)", name, query, mode)
        self.tables[name] = query, mode

    def assert_right_after(self, change):
        self.db.run(change)
        for name, (query, mode) in self.tables.items():
            if mode != "IMMEDIATE":
                self.db.run("SELECT pgtrickle.refresh_stream_table(%s)", name)
            self.assertEqual(Counter(self.db.rows(f"TABLE {name}")), Counter(self.db.rows(query)), (name, change))

    def assert_refused(self, sql, words):
        self.assertRaisesRegex(psycopg2.errors.FeatureNotSupported, words, self.db.run, sql)

    def assert_only_recomputed(self, source):
        for mode in ("DIFFERENTIAL", "IMMEDIATE"):
            self.assert_refused(f"SELECT pgtrickle.create_stream_table('t', 'TABLE {source}', 'manual', '{mode}')", "hypertable")
        self.create("recomputed", SUMS.format(source), "AUTO")

    def test_a_source_becomes_one(self):
        for mode in ("AUTO", "DIFFERENTIAL", "IMMEDIATE"):
            self.create(mode, SUMS.format("readings"), mode)
        self.db.run("SELECT pgtrickle.accelerate('SELECT count(*) FROM readings WHERE device = $1')")
        self.db.run("SET pg_trickle.rewrite = always; PREPARE counted AS SELECT count(*) FROM readings WHERE device = 2")
        self.assertIn("readings_by_device", str(self.db.rows("EXPLAIN EXECUTE counted")))
        for change in [CONVERT, *CHANGES]:
            self.assert_right_after(change)
            self.assertEqual(self.db.value("EXECUTE counted"), self.db.rows("SELECT device FROM readings").count((2,)))
        self.assert_only_recomputed("readings")
        self.assert_refused("SELECT pgtrickle.accelerate('SELECT max(value) FROM readings WHERE device = $1')", "hypertable")

    def test_the_scheduler_sees_compressed_rows(self):
        query = SUMS.format("readings")
        self.db.run("SELECT pgtrickle.create_stream_table('sums', %s, '200ms')", query)
        for change in [CONVERT, *CHANGES[:-1]]:
            self.db.run(change)
        wanted, deadline = Counter(self.db.rows(query)), time.monotonic() + 30
        while (found := Counter(self.db.rows("TABLE sums"))) != wanted and time.monotonic() < deadline:
            time.sleep(0.1)
        self.assertEqual(found, wanted)

    def test_a_chunk(self):
        self.db.run(CONVERT)
        self.assert_only_recomputed(self.db.value("SELECT show_chunks('readings', newer_than => 10, older_than => 20)::text"))
        for change in CHANGES:
            self.assert_right_after(change)

    def test_a_source_becomes_a_chunk(self):
        self.db.run(f"{CONVERT}; CREATE TABLE late(LIKE readings); INSERT INTO late VALUES (90, 0, 1)")
        for mode in ("DIFFERENTIAL", "IMMEDIATE"):
            self.create(mode, SUMS.format("late"), mode)
        for change in ["""CALL attach_chunk('readings', 'late', '{"day": [90, 100]}')""", *CHANGES]:
            self.assert_right_after(change)

    def test_a_continuous_aggregate(self):
        self.db.run(f"""{CONVERT}; CREATE FUNCTION today() RETURNS int STABLE RETURN 100;
                        SELECT set_integer_now_func('readings', 'today')""")
        self.db.run("""CREATE MATERIALIZED VIEW weekly WITH (timescaledb.continuous) AS
                       SELECT time_bucket(7, day), device, sum(value) AS value FROM readings GROUP BY 1, 2""")
        self.assert_only_recomputed("weekly")
        for change in [CHANGES[0], "CALL refresh_continuous_aggregate('weekly', NULL, NULL)"]:
            self.assert_right_after(change)

    def test_a_stream_table_cannot_become_one(self):
        self.create("few", "SELECT * FROM readings WHERE day > 90", "IMMEDIATE")
        self.assert_refused("SELECT create_hypertable('few', by_range('day'))", "cannot be a hypertable")
        self.assert_right_after(CHANGES[0])


if __name__ == "__main__":
    unittest.main()
