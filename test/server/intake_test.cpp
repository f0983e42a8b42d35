// A transaction's changes wait in memory, are written as one row, and are moved for the readers that lag.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Intake : public DatabaseTest {
 protected:
  static constexpr const char* kSegments =
      R"(FROM pg_class WHERE relnamespace = 'pgtrickle_store'::regnamespace AND relname LIKE 'buffer\_%')";
  static constexpr const char* kOfIntake = R"( AND relname LIKE 'buffer\_0\_%')";
  static constexpr const char* kBoth = "INSERT INTO a VALUES (1); INSERT INTO b VALUES (2);";

  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE a(n int); CREATE TABLE b(n int)");
    create("of_a", "SELECT count(*), sum(n) FROM a");
    create("of_b", "SELECT count(*), sum(n) FROM b");
    wait_until(db(), fmt::format("SELECT count(*) > 0 {}{}", kSegments, kOfIntake));
  }

  // In the sources' buffers and the intake, without their headers.
  std::int64_t buffer_rows() {
    run("VACUUM " + value(fmt::format("SELECT string_agg(oid::regclass::text, ', ') {}", kSegments)));
    return number(fmt::format("SELECT sum(reltuples::int - 1) {}", kSegments));
  }

  // Enough transactions for the intake to be retired.
  void write_many() {
    connect().run(fmt::format("DO $$ BEGIN FOR i IN 1..2000 LOOP {} COMMIT; END LOOP; END $$", kBoth));
  }
  void wait_for_move() {
    Session watcher = connect();
    wait_until(watcher,
               fmt::format("SELECT sum(pg_relation_size(oid) - 8192) < 32768 {}{}", kSegments, kOfIntake));
  }
  std::int64_t buffer_bytes(const std::string& table) {
    return number(fmt::format(
        "SELECT buffer_bytes FROM pgtrickle.change_buffer_sizes() WHERE stream_table = 'public.{}'", table));
  }
  void expect_both_right() {
    EXPECT_TRUE(refreshes("of_a"));
    EXPECT_TRUE(refreshes("of_b"));
  }
};

TEST_F(Intake, TakesATransactionAsOneRow) {
  run(fmt::format("BEGIN; {0} SAVEPOINT s; {0} UPDATE a SET n = 5; COMMIT", kBoth));
  EXPECT_EQ(buffer_rows(), 1);
  expect_both_right();
}

// Logical replication comes this way.
TEST_F(Intake, RowsThatQueueTheirTriggersAreBatchedToo) {
  run("SET pg_trickle.capture_shortcut = off; INSERT INTO a SELECT generate_series(1, 500)");
  EXPECT_EQ(buffer_rows(), 2);
  EXPECT_TRUE(refreshes("of_a"));
}

TEST_F(Intake, ASavepointTakesBackOnlyItsOwnChanges) {
  // More than memory holds, so that some are written before the rollback.
  const char* many = "DO $$ BEGIN FOR i IN 1..600 LOOP INSERT INTO a VALUES (i); END LOOP; END $$;";
  run(
      fmt::format("BEGIN; {0} SAVEPOINT s; {0} SAVEPOINT t; {1} RELEASE t; {0} ROLLBACK TO s; {0} "
                  "SAVEPOINT u; {1} RELEASE u; {1} COMMIT",
                  kBoth, many));
  run(fmt::format("BEGIN; {} ROLLBACK", kBoth));
  expect_both_right();
}

TEST_F(Intake, ARefreshSeesItsTransactionsChangesOnce) {
  run(fmt::format("BEGIN; {}", kBoth));
  expect_both_right();
  run(fmt::format("SAVEPOINT s; {}", kBoth));
  expect_both_right();
  run("ROLLBACK TO s");
  run(fmt::format("{} COMMIT", kBoth));
  write_many();
  wait_for_move();
  expect_both_right();
}

TEST_F(Intake, ReadingPendingChangesWritesNothing) {
  run(fmt::format("BEGIN; {}", kBoth));
  const std::string pending = "SELECT sum(pending_rows) FROM pgtrickle.change_buffer_sizes()";
  EXPECT_EQ(number(pending), 2);
  EXPECT_EQ(number(fmt::format("SELECT sum(pg_relation_size(oid) - 8192) {}", kSegments)), 0);
  run("COMMIT; BEGIN READ ONLY");
  EXPECT_EQ(number(pending), 2);
  EXPECT_EQ(value("SELECT pg_current_xact_id_if_assigned()"), "");
  run("COMMIT");
}

TEST_F(Intake, DeferredTriggersAreCaptured) {
  run("CREATE FUNCTION echo() RETURNS trigger LANGUAGE plpgsql AS "
      "$$ BEGIN INSERT INTO b VALUES (NEW.n); RETURN NULL; END $$;"
      "CREATE CONSTRAINT TRIGGER echo AFTER INSERT ON a INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION "
      "echo()");
  run("INSERT INTO a VALUES (7)");
  expect_both_right();
}

TEST_F(Intake, IsNotHeldByAPreparedTransaction) {
  run(fmt::format("BEGIN; {} PREPARE TRANSACTION 'beside the intake'", kBoth));
  write_many();
  wait_for_move();
  expect_both_right();
  run("COMMIT PREPARED 'beside the intake'");
  expect_both_right();
}

TEST_F(Intake, AnOlderSnapshotFindsWhatWasMovedAndNothingLater) {
  run(kBoth);
  run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT");
  write_many();
  wait_for_move();
  expect_both_right();
  run("COMMIT");
  expect_both_right();
}

// The same pages then hold as many entries as before, but in the other order and with other values.
TEST_F(Intake, PagesThatWereDecodedAreDecodedAgainOnceRecycled) {
  for (int round = 0; round < 3; ++round) {
    connect().run(
        fmt::format("DO $$ BEGIN FOR i IN 1..2000 LOOP INSERT INTO {} VALUES (i + {});"
                    "INSERT INTO {} VALUES (-i); COMMIT; END LOOP; END $$",
                    round < 2 ? "a" : "b", round, round < 2 ? "b" : "a"));
    expect_both_right();
    wait_for_move();
  }
}

TEST_F(Intake, ThatIsLostCostsOneRebuild) {
  run(kBoth);
  const std::string segment = value(fmt::format("SELECT oid::regclass {}{}", kSegments, kOfIntake));
  run(fmt::format("ALTER EXTENSION pg_trickle DROP MATERIALIZED VIEW {0}; DROP MATERIALIZED VIEW {0}",
                  segment));
  run(kBoth);
  EXPECT_TRUE(refreshes("of_a", "REINITIALIZE"));
  EXPECT_TRUE(eventually([&] {
    run(kBoth);
    return refreshes("of_a");
  }));
  EXPECT_TRUE(refreshes("of_b", "REINITIALIZE"));
}

TEST_F(Intake, IsReadExactlyOnceWhileItIsMoved) {
  // This reader lags, so everything is moved.
  create("laggard", "SELECT count(*) FROM a");
  Session writer = connect();
  writer.send(fmt::format(
      "DO $$ BEGIN FOR i IN 1..3000 LOOP {} COMMIT; PERFORM pg_sleep(0.001); END LOOP; END $$", kBoth));
  while (!HasFailure() && number("SELECT count(*) FROM a") < 3000) {
    run("BEGIN ISOLATION LEVEL REPEATABLE READ");
    refresh("of_a");
    EXPECT_TRUE(is_right("of_a"));
    EXPECT_NE(last_action(db(), "of_a"), "REINITIALIZE");
    run("COMMIT");
  }
  writer.finish();
  EXPECT_TRUE(refreshes("laggard"));
  EXPECT_TRUE(refreshes("of_b"));
}

TEST_F(Intake, GoesWithTheSourcesThatShareIt) {
  write_many();
  run("DROP TABLE of_b");
  wait_until(db(), fmt::format("SELECT count(*) = 0 {}{}", kSegments, kOfIntake));
  EXPECT_TRUE(refreshes("of_a"));
}

TEST_F(Intake, OneSourcesCeilingDoesNotTouchAnother) {
  set("pg_trickle.memory_budget_mb", "16");
  run("CREATE TABLE wide(body text)");
  create("of_wide", "SELECT sum(length(body)) FROM wide");
  run(fmt::format("{0} INSERT INTO wide SELECT repeat('x', 1900) FROM generate_series(1, 80000); {0}",
                  kBoth));
  expect_both_right();
  EXPECT_TRUE(refreshes("of_wide", "REINITIALIZE"));
}

TEST_F(Intake, AnUncommittedLoadIsNotReadAgainAndAgain) {
  Session loader = connect();
  loader.run("BEGIN; INSERT INTO a SELECT generate_series(1, 500000)");
  const std::int64_t load_pages = buffer_bytes("of_a") / 8192;
  const std::string pages_read =
      fmt::format("SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) {}", kSegments);
  EXPECT_TRUE(eventually([&] {
    run("INSERT INTO a VALUES (1)");
    run("BEGIN");
    const std::int64_t before = number(pages_read);
    refresh("of_a");
    const std::int64_t pages = number(pages_read) - before;
    run("COMMIT");
    return AssertionResult(pages < load_pages / 10) << pages << " pages read of " << load_pages;
  }));
  loader.run("COMMIT");
  EXPECT_TRUE(refreshes("of_a"));
}

}  // namespace
}  // namespace pg_trickle::test
