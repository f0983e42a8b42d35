// Partitions come and go as deltas, at no more than the cost of their own rows.
#include "support/database.hpp"
#include "support/gate.hpp"

namespace pg_trickle::test {
namespace {

constexpr const char* kByTime =
    "SELECT date_trunc('hour', at) AS hour, count(*), max(n), avg(n) FROM event GROUP BY 1";
constexpr const char* kByDevice =
    "SELECT device, count(*), sum(n), avg(n), min(n), max(at), stddev(n), sum(n::float8) AS f, "
    "avg(n * 0.5::float8) AS g FROM event GROUP BY 1";

// Partition event_N holds day N of the year 2000.
class PartitionEvents : public DatabaseTest {
 protected:
  static constexpr int kRowsEach = 48;

  static std::string day(int number) {
    return fmt::format("timestamptz '2000-01-01Z' + {} * interval '24 h'", number);
  }
  static std::string bounds(int number) {
    return fmt::format("FOR VALUES FROM ({}) TO ({})", day(number), day(number + 1));
  }
  static std::string fill(const std::string& table, int first, int days = 1) {
    return fmt::format(
        "INSERT INTO {}(at, device, n) SELECT {} + i * interval '30 min', i % 3, i FROM generate_series(0, "
        "{}) i",
        table, day(first), days * kRowsEach - 1);
  }
  static std::string add(int number) {
    return fmt::format("CREATE TABLE event_{} PARTITION OF event {}", number, bounds(number));
  }
  static std::string attach(int number) {
    return fmt::format("ALTER TABLE event ATTACH PARTITION event_{} {}", number, bounds(number));
  }

  void make_events(int partitions) {
    run("SET TimeZone = 'UTC'; CREATE TABLE event(at timestamptz, device int, n int, note text) PARTITION BY "
        "RANGE (at)");
    std::string statements;
    for (int i = 0; i < partitions; ++i) statements += add(i) + ";";
    run(statements + fill("event", 0, partitions));
  }

  // Its columns stand in another order.
  void make_loose(int number) {
    const std::string name = fmt::format("event_{}", number);
    run(fmt::format("CREATE TABLE {}(note text, n int, device int, at timestamptz); {}", name,
                    fill(name, number)));
  }

  void keep(const std::string& name, const std::string& query) {
    create(name, query);
    tables_.push_back(name);
  }

  // Each table follows by a delta, which reads at most so many of the source's rows.
  void expect_delta(const std::string& change, int64_t most_read,
                    const std::string& action = "DIFFERENTIAL") {
    SCOPED_TRACE(change);
    run(change);
    const std::string rows_read =
        "SELECT sum(pg_stat_get_xact_tuples_returned(relid) + pg_stat_get_xact_tuples_fetched(relid)) FROM "
        "leaves";
    run("CREATE TEMP TABLE leaves AS SELECT oid AS relid FROM pg_class WHERE relname LIKE 'event%'");
    for (const std::string& table : tables_) {
      run("BEGIN");
      const auto before = number(rows_read);
      refresh(table);
      EXPECT_LE(number(rows_read) - before, most_read) << table;
      run("COMMIT");
      EXPECT_EQ(last_action(db(), table), action) << table << ": " << last_reason(table);
      EXPECT_TRUE(is_right(table));
    }
    run("DROP TABLE leaves");
  }

  std::string last_reason(const std::string& table) {
    return value(fmt::format("SELECT refresh_reason FROM pgtrickle.get_refresh_history('{}', 1)", table));
  }

 private:
  std::vector<std::string> tables_;
};

TEST_F(PartitionEvents, AmongAThousandEachCostsAtMostItsOwnRows) {
  make_events(1000);
  keep("by_time", kByTime);
  keep("by_device", kByDevice);
  expect_delta(add(1000), 0, "NO_DATA");
  expect_delta(fill("event", 1000), 0);
  make_loose(1001);
  expect_delta(attach(1001), kRowsEach);
  expect_delta("ALTER TABLE event DETACH PARTITION event_1", 0);
  expect_delta("ALTER TABLE event DETACH PARTITION event_2 CONCURRENTLY", 0);
  expect_delta("DROP TABLE event_3", 0);
  expect_delta("TRUNCATE event_4", 0);
  expect_delta("TRUNCATE event_5; " + fill("event_5", 5) + " WHERE i > 3", kRowsEach);
  expect_delta("VACUUM FULL event_6", 0, "NO_DATA");
}

TEST_F(PartitionEvents, ASmallRefreshLocksNoPartition) {
  make_events(5);
  for (const char* query : {kByTime, kByDevice, "SELECT at, n FROM event"}) {
    create("s", query);
    run(fill("event", 2));
    Session fresh = connect();
    fresh.run("BEGIN; " + refresh_call("s"));
    EXPECT_EQ(fresh.run("SELECT relation::regclass FROM pg_locks WHERE pid = pg_backend_pid() AND "
                        "relation::regclass::text LIKE 'event\\_%' "
                        "AND relation IN (SELECT inhrelid FROM pg_inherits)"),
              Rows{})
        << query;
    fresh.run("COMMIT");
    EXPECT_TRUE(is_right("s"));
    run("DROP TABLE s");
  }
}

TEST_F(PartitionEvents, PendingChangesGoWithTheirPartition) {
  make_events(6);
  run("CREATE TABLE device AS SELECT i AS device, 'd' || i AS name FROM generate_series(0, 2) i");
  keep("by_time", kByTime);
  keep("by_device", kByDevice);
  keep("rows", "SELECT at, n FROM event WHERE n % 5 <> 0");
  keep("joined", "SELECT at::date AS day, name, sum(n) FROM event JOIN device USING (device) GROUP BY 1, 2");
  keep("by_name", "SELECT name, min(n), count(*) FROM event JOIN device USING (device) GROUP BY 1");
  keep("ranked", "SELECT at, rank() OVER (PARTITION BY at ORDER BY n) FROM event");
  const int64_t any = INT32_MAX;
  const std::string write = "UPDATE event SET n = n + 1; UPDATE device SET name = name || 'x'; ";
  expect_delta(write + "DROP TABLE event_0; " + write, any);
  expect_delta(write + "TRUNCATE event_1; " + fill("event", 1) + "; " + write, any);
  expect_delta(write + "ALTER TABLE event DETACH PARTITION event_2; UPDATE event_2 SET n = -n; " + attach(2) +
                   "; " + write,
               any);
  expect_delta(add(9) + "; " + fill("event", 9) + "; " + write + "DROP TABLE event_9", any);
  expect_delta(
      write + fmt::format("ALTER TABLE event DETACH PARTITION event_3; UPDATE event_3 SET at = at + '168 h'; "
                          "ALTER TABLE event ATTACH PARTITION event_3 {}",
                          bounds(10)),
      any);
  expect_delta("TRUNCATE event; " + fill("event", 4), any);
  expect_delta(write, any);
}

TEST_F(PartitionEvents, AGroupThatSpansPartitionsKeepsTheRest) {
  make_events(21);
  keep("by_week", "SELECT date_trunc('week', at), count(DISTINCT n), min(n) FROM event GROUP BY 1");
  expect_delta("DROP TABLE event_10", 2 * 6 * kRowsEach);
}

TEST_F(PartitionEvents, ALostExtremeIsSoughtInItsOwnPartition) {
  make_events(40);
  run("CREATE INDEX ON event(device, n); ANALYZE event");
  keep("greatest", "SELECT device, max(n) FROM event GROUP BY 1");
  expect_delta("DELETE FROM event_7 WHERE n % 48 = 47", kRowsEach);
  expect_delta("DROP TABLE event_39", 0);
}

TEST_F(PartitionEvents, AtAnyDepth) {
  make_events(2);
  run(fmt::format(
      "{} PARTITION BY LIST (device); CREATE TABLE event_2a PARTITION OF event_2 FOR VALUES IN (0);"
      "CREATE TABLE event_2b PARTITION OF event_2 FOR VALUES IN (1, 2); {}",
      add(2), fill("event", 2)));
  keep("by_time", kByTime);
  keep("by_device", kByDevice);
  expect_delta("TRUNCATE event_2a", kRowsEach);
  expect_delta("ALTER TABLE event_2 DETACH PARTITION event_2b", 0);
  expect_delta("ALTER TABLE event_2 ATTACH PARTITION event_2b DEFAULT", kRowsEach);
  expect_delta("ALTER TABLE event DETACH PARTITION event_2", 0);
  expect_delta(attach(2), kRowsEach);
  expect_delta("UPDATE event_2b SET n = n + 1 WHERE n = 4", 2 * kRowsEach);
  expect_delta("DROP TABLE event_2", 0);
}

TEST_F(PartitionEvents, BothHalvesOfAnOuterJoinLoseAPartition) {
  make_events(4);
  run("CREATE TABLE label(device int, name text); INSERT INTO label VALUES (1, 'one')");
  const std::string rows = " count(*), sum(n) FROM event LEFT JOIN label USING (device) GROUP BY 1, 2";
  keep("by_time", "SELECT date_trunc('hour', at) AS hour, name," + rows);
  keep("by_device", "SELECT device, name," + rows);
  expect_delta("DROP TABLE event_0", 0);
  expect_delta("TRUNCATE event_1;" + fill("event", 1), 4 * kRowsEach);
  expect_delta("DROP TABLE event_2; UPDATE label SET device = 2; DELETE FROM event WHERE n = 5",
               10 * kRowsEach);
}

TEST_F(PartitionEvents, OtherQueriesAreRecomputedAndSaySoAtCreation) {
  make_events(3);
  db().take_notices();
  create("s", "SELECT device, array_agg(n ORDER BY n) FROM event GROUP BY 1");
  const std::string notices = db().take_notices();
  EXPECT_THAT(notices, HasSubstr("public.s will be recomputed when a partition of public.event is dropped"));
  EXPECT_THAT(notices, HasSubstr("frozen_where =>"));
  run("SELECT pgtrickle.alter_stream_table('s', refresh_mode => 'AUTO')");
  EXPECT_THAT(db().take_notices(), Not(HasSubstr("frozen_where")));
  run(add(3));
  EXPECT_TRUE(refreshes("s", "NO_DATA"));
  run("DROP TABLE event_1");
  EXPECT_TRUE(refreshes("s", "FULL"));
  EXPECT_EQ(last_reason("s"), "a partition of public.event was dropped, detached or truncated");
  make_loose(4);
  run(attach(4));
  EXPECT_TRUE(refreshes("s"));

  create("quiet", kByTime);
  EXPECT_THAT(db().take_notices(), Not(HasSubstr("will be recomputed")));
}

TEST_F(PartitionEvents, OneAttachedDuringARefreshIsCountedOnce) {
  make_events(2);
  make_loose(2);
  run("CREATE TABLE device(device int)");
  Gate gate(connect());
  create("s",
         "SELECT at, n FROM event JOIN (SELECT gate(device) - 13 AS device FROM device GROUP BY 1) d USING "
         "(device)");
  run("INSERT INTO device VALUES (13)");
  Session refresher = connect();
  gate.hold(refresher, refresh_call("s"));
  run(attach(2));
  gate.open();
  refresher.finish();
  EXPECT_TRUE(
      equals_query(db(), "s", fmt::format("SELECT at, n FROM event WHERE device = 0 AND at < {}", day(2))));
  EXPECT_TRUE(refreshes("s"));
}

TEST_F(PartitionEvents, OneThatIsHalfDetachedIsGone) {
  make_events(3);
  keep("by_time", kByTime);
  Session reader = connect();
  reader.run("BEGIN; SELECT count(*) FROM event");
  Session detacher = connect();
  detacher.send("ALTER TABLE event DETACH PARTITION event_1 CONCURRENTLY");
  wait_until_blocked(db(), detacher);
  expect_delta("UPDATE event_1 SET n = n + 1", 0);
  reader.run("COMMIT");
  detacher.finish();
  expect_delta("SELECT", 0, "NO_DATA");
}

TEST_F(PartitionEvents, AnUncommittedOneIsNotSeenAndARolledBackOneNever) {
  make_events(2);
  make_loose(2);
  keep("by_time", kByTime);
  keep("by_device", kByDevice);
  Session other = connect();
  other.run("BEGIN; " + attach(2));
  expect_delta(fill("event", 0), 0);
  other.run("SAVEPOINT s; TRUNCATE event_1; ROLLBACK TO s; COMMIT");
  expect_delta("SELECT", kRowsEach);
}

TEST_F(PartitionEvents, VacuumFullAndClusterChangeNothing) {
  make_events(2);
  run("CREATE TABLE plain AS TABLE event; CREATE INDEX plain_at ON plain(at); CREATE INDEX by_at ON "
      "event(at)");
  keep("by_time", kByTime);
  keep("of_plain", "SELECT device, avg(n) FROM plain GROUP BY 1");
  for (const char* statement : {"VACUUM FULL plain, event", "CLUSTER plain USING plain_at",
                                "CLUSTER event USING by_at", "VACUUM FULL"}) {
    run("INSERT INTO plain TABLE event_0; " + fill("event", 1));
    run(statement);
    expect_delta(statement, 0);
  }
  run("ALTER TABLE plain ALTER n TYPE int USING n + 1; ALTER TABLE event ALTER n TYPE int USING n + 1");
  EXPECT_TRUE(is_right("of_plain"));
  EXPECT_EQ(last_action(db(), "of_plain"), "REINITIALIZE");
  EXPECT_TRUE(refreshes("by_time", ""));
}

// The update records only a pointer to the value, which the rewrite moves into the row.
TEST_F(PartitionEvents, ARewriteOutdatesPointersToLargeValues) {
  run(R"(CREATE TABLE doc(k int, n int, body text, filler text) PARTITION BY RANGE (k);
         CREATE TABLE doc_0 PARTITION OF doc FOR VALUES FROM (0) TO (9);
         ALTER TABLE doc ALTER body SET STORAGE EXTERNAL, ALTER filler SET STORAGE PLAIN;
         INSERT INTO doc VALUES (1, 1, repeat('b', 500), repeat('f', 4000)))");
  create("s", "SELECT k, n, body FROM doc");
  run("UPDATE doc SET n = 2; ALTER TABLE doc DROP filler");
  run("VACUUM FULL doc_0");
  EXPECT_TRUE(refreshes("s", ""));
}

TEST_F(PartitionEvents, SharesAddUpToWhatTheQueryGives) {
  make_events(3);
  run("ALTER TABLE event ADD x numeric, ADD big bigint, ADD span interval, ADD price money;"
      "UPDATE event SET x = round(n / 7.0, extract(day FROM at)::int), big = 9e18, span = n * interval '1 "
      "day 7 s', price = n WHERE device > 0");
  const std::string calls =
      "count(x), sum(x), avg(x), sum(big), avg(big), sum(span), avg(span), sum(price), bool_and(n < 47), "
      "count(DISTINCT n), variance(x), stddev_pop(big), min(span), max(x), avg(n::float8), sum(n::real), "
      "regr_count(x, n)";
  const std::string names = "q(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, r)";
  keep("grouped",
       fmt::format("SELECT * FROM (SELECT {}, device FROM event GROUP BY device) {}", calls, names));
  keep("total", fmt::format("SELECT * FROM (SELECT {} FROM event) {}", calls, names));
  for (const char* table : {"event_2", "event_0", "event_1"})
    expect_delta(std::string("DROP TABLE ") + table, 0);
  EXPECT_THAT(run("SELECT value FROM pgtrickle.explain_st('grouped')"),
              testing::Contains(HasSubstr("tableoid")));
  EXPECT_NO_THROW(run(fmt::format(
      "SELECT pgtrickle.explain_query({}), pgtrickle.health_check(), pgtrickle.change_buffer_sizes()",
      literal(kByDevice))));
}

// The clocks went back an hour into the second partition, so it has local times that precede its bound's.
TEST_F(PartitionEvents, LocalTimeThatGoesBack) {
  run(R"(CREATE TABLE t(at timestamptz) PARTITION BY RANGE (at);
         CREATE TABLE t1 PARTITION OF t FOR VALUES FROM ('2023-10-28Z') TO ('2023-10-29 00:30Z');
         CREATE TABLE t2 PARTITION OF t FOR VALUES FROM ('2023-10-29 00:30Z') TO ('2023-10-30Z');
         INSERT INTO t SELECT generate_series(timestamptz '2023-10-28 23:00Z', '2023-10-29 03:00Z', '10 min'))");
  create("s", "SELECT at AT TIME ZONE 'Europe/Berlin' AS local, count(*) FROM t GROUP BY 1");
  run("DROP TABLE t2");
  EXPECT_TRUE(refreshes("s", ""));
}

TEST_F(PartitionEvents, APartitionEmptiedBeforeItCouldBeReadFailsTheRefresh) {
  make_events(2);
  create("s", kByTime);
  run("DELETE FROM event_0 WHERE n = 1");
  Session truncater = connect();
  truncater.run("BEGIN; TRUNCATE event_0");
  Session refresher = connect();
  refresher.send(refresh_call("s"));
  wait_until_blocked(db(), refresher);
  truncater.run("COMMIT");
  EXPECT_TRUE(finish_fails(refresher, "40001", "event_0 was truncated"));
  EXPECT_TRUE(refreshes("s"));
}

TEST_F(PartitionEvents, ReadsOfAnImmediateTableFollow) {
  make_events(4);
  make_loose(4);
  create("s", kByDevice, "IMMEDIATE");
  run(attach(4) + "; " + fill("event", 0));
  EXPECT_TRUE(is_right("s"));
  EXPECT_THAT(run("EXPLAIN ANALYZE TABLE s"), testing::Contains(HasSubstr("Changes Folded")));
  for (const char* change : {"DROP TABLE event_0", "TRUNCATE event_1",
                             "ALTER TABLE event DETACH PARTITION event_2 CONCURRENTLY"}) {
    run(change);
    EXPECT_TRUE(is_right("s")) << change;
    // The switch refreshes it. IMMEDIATE would choose between the delta and a recompute by their times.
    run("SELECT pgtrickle.alter_stream_table('s', refresh_mode => 'DIFFERENTIAL')");
    EXPECT_EQ(last_action(db(), "s"), "DIFFERENTIAL") << change;
    EXPECT_TRUE(is_right("s")) << change;
    run("SELECT pgtrickle.alter_stream_table('s', refresh_mode => 'IMMEDIATE')");
  }
  // Its stored rows are those from before the drop, which a later refresh has dealt with.
  Session earlier = connect();
  earlier.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT");
  run("DROP TABLE event_3");
  refresh("s");
  EXPECT_TRUE(equals_query(earlier, "s", kByDevice));
}

TEST_F(PartitionEvents, StatusShowsADroppedPartitionAsPending) {
  make_events(2);
  create("s", kByTime);
  const std::string stale = "SELECT data_timestamp < statement_timestamp() FROM pgtrickle.pgt_stream_tables";
  EXPECT_EQ(value(stale), "f");
  run("DROP TABLE event_0");
  EXPECT_EQ(value(stale), "t");
}

}  // namespace
}  // namespace pg_trickle::test
