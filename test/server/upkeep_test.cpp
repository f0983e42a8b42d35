// Whatever a database's upkeep does to the store, the application's writes go on.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

constexpr const char* kBoth = "INSERT INTO a VALUES (1); INSERT INTO b VALUES (2);";
constexpr const char* kSegments =
    R"(FROM pg_class WHERE relnamespace = 'pgtrickle_store'::regnamespace AND relname LIKE 'buffer\_%')";

constexpr const char* kRegistry = "pgtrickle_store.captures";

// LOCK TABLE does not take a materialized view.
std::string locking(const std::string& relation) {
  return fmt::format("ALTER MATERIALIZED VIEW {} SET TABLESPACE pg_default", relation);
}

class Upkeep : public DatabaseTest {
 protected:
  using DatabaseTest::DatabaseTest;

  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE a(n int); CREATE TABLE b(n int)");
    create("of_a", "SELECT n % 3 AS g, count(*), sum(n) FROM a GROUP BY 1");
    create("of_b", "SELECT count(*), sum(n) FROM b", "IMMEDIATE");
  }

  // A new session knows nothing of the buffers yet. It fails if it queues for a lock.
  Session impatient() {
    Session session = connect();
    session.run("SET lock_timeout = '1ms'; SET synchronous_commit = local");
    return session;
  }

  std::string segment_of(const std::string& source) {
    return value(
        fmt::format(R"(SELECT oid::regclass {} AND relname LIKE 'buffer\_' || '{}'::regclass::oid || '\_%')",
                    kSegments, source));
  }

  void expect_return_to_deltas() {
    EXPECT_TRUE(eventually([&] {
      run(kBoth);
      return refreshes("of_a");
    }));
  }

  // A row in `stop` ends the loop.
  static std::string until_stopped(const std::string& body) {
    return fmt::format(
        "DO $$ BEGIN WHILE NOT EXISTS (TABLE stop) LOOP {} COMMIT; PERFORM pg_sleep(0.001); END LOOP; END $$",
        body);
  }
};

TEST_F(Upkeep, EveryCommandRunsBesideWritersRefreshesAndReads) {
  run("CREATE TABLE stop()");
  std::vector<Session> sessions;
  // A change to a source's options makes its writers read the registry again.
  for (const char* work : {kBoth, "INSERT INTO a VALUES (5); ALTER TABLE a SET (autovacuum_enabled = off);",
                           "PERFORM pgtrickle.refresh_stream_table('of_a');", "PERFORM FROM of_b;"})
    sessions.emplace_back(connect()).send(until_stopped(work));
  const std::string store = value(
      "SELECT string_agg(oid::regclass::text, ', ') FROM pg_class "
      "WHERE relnamespace = 'pgtrickle_store'::regnamespace AND relkind IN ('r', 'm')");
  for (int round = 0; round < 3; ++round) {
    for (int i = 0; i < 10; ++i) run("REINDEX TABLE CONCURRENTLY pgtrickle_store.captures");
    run("REINDEX SCHEMA CONCURRENTLY pgtrickle_store");
    run("REINDEX SCHEMA pgtrickle_store");
    run("CLUSTER pgtrickle_store.captures USING captures_key");
    for (const char* command : {"VACUUM FULL ", "VACUUM (FREEZE, ANALYZE) "}) run(command + store);
  }
  run("REINDEX DATABASE CONCURRENTLY " + database());
  run("INSERT INTO stop DEFAULT VALUES");
  for (Session& session : sessions) EXPECT_NO_THROW(session.finish());
  EXPECT_TRUE(is_right("of_b"));
  EXPECT_TRUE(refreshes("of_a", ""));
  expect_return_to_deltas();
}

TEST_F(Upkeep, ALedgersIndexIsLookedUpUnderItsLock) {
  run(kBoth);
  Session keeper = connect();
  keeper.run("BEGIN; " + locking(kRegistry));
  db().send(refresh_call("of_a"));
  Session observer = connect();
  wait_until_blocked(observer, db());
  keeper.run(
      "DROP INDEX pgtrickle_store.captures_key;"
      "CREATE UNIQUE INDEX captures_key ON pgtrickle_store.captures (source, only_parent); COMMIT");
  db().finish();
  EXPECT_TRUE(is_right("of_a"));
  EXPECT_EQ(last_action(db(), "of_a"), "DIFFERENTIAL");
}

TEST_F(Upkeep, NoCommandQueuesBehindAnOpenLoad) {
  Session loader = connect();
  loader.run("BEGIN; INSERT INTO a SELECT generate_series(1, 5000)");
  run("SET lock_timeout = '5s'");
  EXPECT_NO_THROW(run("VACUUM FULL " + segment_of("a")));
  EXPECT_NO_THROW(run("REINDEX SCHEMA pgtrickle_store"));
  loader.run(refresh_call("of_b"));
  EXPECT_NO_THROW(run("VACUUM FULL pgtrickle_store.states, pgtrickle_store.captures"));
  impatient().run("INSERT INTO a VALUES (1)");
  loader.run("COMMIT");
  EXPECT_TRUE(refreshes("of_a"));
}

TEST_F(Upkeep, VacuumFullOfTheDatabaseRewritesAllButBuffersAndLedgers) {
  run(kBoth);
  const std::string segment = segment_of("a");
  const auto file = [&](const std::string& table) {
    return value(fmt::format("SELECT pg_relation_filenode('{}')", table));
  };
  const std::array before{file(segment), file("a"), file("pgtrickle_store.captures"), file("pg_proc")};
  run("VACUUM (FULL, ANALYZE)");
  EXPECT_EQ(file(segment), before[0]);
  EXPECT_NE(file("a"), before[1]);
  EXPECT_EQ(file("pgtrickle_store.captures"), before[2]);
  EXPECT_NE(file("pg_proc"), before[3]);
  EXPECT_TRUE(refreshes("of_a"));
}

TEST_F(Upkeep, LockedIndexesCostWritersNothing) {
  Session keeper = connect();
  keeper.run("BEGIN; REINDEX TABLE pgtrickle_store.captures; REINDEX TABLE " + segment_of("a"));
  impatient().run("INSERT INTO a VALUES (1)");
  impatient().run(kBoth);
  keeper.run("COMMIT");
  EXPECT_TRUE(refreshes("of_a"));
}

TEST_F(Upkeep, ALockedStoreCostsARebuildAndNoWrite) {
  for (const std::string& locked : {std::string(kRegistry), segment_of("a")}) {
    Session keeper = connect();
    keeper.run("BEGIN; " + locking(locked));
    Session writer = impatient();
    for (int i = 0; i < 5; ++i) writer.run("INSERT INTO a VALUES (1)");
    EXPECT_EQ(number("SELECT count(*) FROM pg_description WHERE objsubid < 0"), 1);
    // This one relies on the first one's note, and outlasts it.
    writer.run("BEGIN; INSERT INTO a SELECT generate_series(1, 5000)");
    keeper.run("COMMIT");
    EXPECT_TRUE(refreshes("of_a", "REINITIALIZE"));
    wait_until(db(), "SELECT count(*) = 0 FROM pg_description WHERE objsubid < 0");
    writer.run("COMMIT");
    EXPECT_TRUE(refreshes("of_a", "REINITIALIZE"));
    expect_return_to_deltas();
  }
}

TEST_F(Upkeep, AWriteThatCouldNotBeCapturedCountsWhenItCommits) {
  Session keeper = connect();
  keeper.run("BEGIN; " + locking(kRegistry));
  impatient().run("BEGIN; INSERT INTO a VALUES (1); ROLLBACK");
  impatient().run("BEGIN; INSERT INTO b VALUES (1); PREPARE TRANSACTION 'uncaptured'");
  keeper.run("COMMIT");
  EXPECT_TRUE(refreshes("of_b", "NO_DATA"));
  run("COMMIT PREPARED 'uncaptured'");
  EXPECT_TRUE(is_right("of_b"));
  EXPECT_TRUE(refreshes("of_b", "REINITIALIZE"));
  EXPECT_TRUE(refreshes("of_a", "NO_DATA"));
}

TEST_F(Upkeep, TheStoreMovesToAnotherTablespaceUnderWriters) {
  run("SET allow_in_place_tablespaces = on");
  run("CREATE TABLESPACE upkeep LOCATION ''");
  for (const char* move : {"pg_default SET TABLESPACE upkeep", "upkeep SET TABLESPACE pg_default"}) {
    run(fmt::format("BEGIN; ALTER MATERIALIZED VIEW ALL IN TABLESPACE {0}; ALTER INDEX ALL IN TABLESPACE {0}",
                    move));
    EXPECT_NO_THROW(impatient().run(kBoth));
    run("COMMIT");
    EXPECT_TRUE(is_right("of_b"));
    EXPECT_TRUE(refreshes("of_a", "REINITIALIZE"));
    expect_return_to_deltas();
  }
  run("DROP TABLESPACE upkeep");
}

TEST_F(Upkeep, CaptureStopsBeforeTheDiskIsFull) {
  const std::string health =
      "SELECT severity, detail FROM pgtrickle.health_check() WHERE check_name = 'buffer_growth'";
  const std::string size = fmt::format("SELECT coalesce(sum(pg_relation_size(oid) - 8192), 0) {}", kSegments);
  run("INSERT INTO a SELECT generate_series(1, 100000)");
  set("pg_trickle.min_free_space_mb", "2000000000");
  Session writer = impatient();
  writer.run(kBoth);
  writer.run("INSERT INTO a SELECT generate_series(1, 100000)");
  EXPECT_THAT(value(health), testing::AllOf(testing::StartsWith("ERROR"), HasSubstr("short of disk space")));
  // What the buffer held is of no more use.
  wait_until(db(), fmt::format("SELECT ({}) = 0", size));
  EXPECT_TRUE(is_right("of_b"));
  EXPECT_TRUE(refreshes("of_a", "REINITIALIZE"));
  writer.run(kBoth);
  EXPECT_EQ(number(size), 0);
  EXPECT_THAT(value(health), testing::StartsWith("ERROR"));
  set("pg_trickle.min_free_space_mb", "-1");
  expect_return_to_deltas();
  EXPECT_TRUE(eventually([&] {
    refresh("of_b");
    return AssertionResult(value(health).starts_with("OK"));
  }));
}

class UpkeepOnOwnCluster : public Upkeep {
 protected:
  UpkeepOnOwnCluster() : Upkeep(Settings{}) {}
};

TEST_F(UpkeepOnOwnCluster, ADropThatWaitsForAStandbyLocksNoBuffer) {
  const std::string segment = segment_of("a");
  set("synchronous_standby_names", "absent");
  Session dropper = connect();
  dropper.send("DROP TABLE of_a");
  wait_until(
      db(), fmt::format("SELECT wait_event = 'SyncRep' FROM pg_stat_activity WHERE pid = {}", dropper.pid()));
  EXPECT_NO_THROW(impatient().run("INSERT INTO a VALUES (1)"));
  EXPECT_EQ(number("SELECT count(*) FROM pg_description WHERE objsubid < 0"), 0);
  set("synchronous_standby_names", "");
  dropper.finish();
  wait_until(db(), fmt::format("SELECT to_regclass('{}') IS NULL", segment));
}

}  // namespace
}  // namespace pg_trickle::test
