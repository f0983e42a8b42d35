// Capture stores only what somebody needs, and only for as long as they need it.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Buffers : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE t(alpha int, beta int, padding text); INSERT INTO t VALUES (1, 1, '')");
    create("alphas", "SELECT sum(alpha) FROM t");
  }

  static std::string size_query(const std::string& column, const std::string& table = "alphas") {
    return fmt::format("SELECT {} FROM pgtrickle.change_buffer_sizes() WHERE stream_table = 'public.{}'",
                       column, table);
  }
  void insert_burst() { run("INSERT INTO t SELECT i, i FROM generate_series(1, 100000) i"); }
};

TEST_F(Buffers, AnUpdateOfUnreadColumnsWritesNothing) {
  run("UPDATE t SET beta = 2, padding = 'x', alpha = alpha");
  EXPECT_EQ(value(size_query("pending_rows, buffer_bytes")), "0|0");
  EXPECT_TRUE(refreshes("alphas", "NO_DATA"));
}

TEST_F(Buffers, UnreadColumnsTakeNoSpace) {
  run("INSERT INTO t SELECT i, i, repeat(md5(i::text), 30) FROM generate_series(1, 10000) i");
  EXPECT_EQ(number(size_query("pending_rows")), 10000);
  // Less than a heap tuple's header per row: many changes share one buffer row.
  EXPECT_LT(number(size_query("buffer_bytes")), 10000 * 24);
}

TEST_F(Buffers, TheCapturedSetWidensAndNarrowsWithoutRebuildingOthers) {
  run("INSERT INTO t VALUES (2, 2)");
  create("betas", "SELECT sum(beta) FROM t");
  EXPECT_THAT(value(size_query("captured_columns")),
              testing::AllOf(HasSubstr("beta"), Not(HasSubstr("padding"))));
  run("INSERT INTO t VALUES (3, 3)");
  EXPECT_TRUE(refreshes("betas"));
  run("SELECT pgtrickle.drop_stream_table('betas')");
  wait_until(db(), size_query("captured_columns::text NOT LIKE '%beta%'"));
  run("INSERT INTO t VALUES (4, 4)");
  EXPECT_TRUE(refreshes("alphas"));
}

TEST_F(Buffers, AreKeptForTheSlowestReaderAndThenEmptied) {
  create("slow", "SELECT max(alpha) FROM t");
  insert_burst();
  EXPECT_TRUE(refreshes("alphas"));
  EXPECT_EQ(number(size_query("pending_rows")), 0);
  EXPECT_EQ(number(size_query("pending_rows", "slow")), 100000);
  EXPECT_TRUE(refreshes("slow"));
  wait_until(db(), size_query("buffer_bytes <= 16384"));
  run("DELETE FROM t WHERE alpha = 5");
  EXPECT_TRUE(refreshes("alphas"));
}

TEST_F(Buffers, AmongHundredsTheQuietOnesAreSeldomLookedAtButStillRecycled) {
  run("DO $$ BEGIN FOR i IN 1..400 LOOP EXECUTE format('CREATE TABLE q%s(n int)', i); END LOOP; END $$");
  create("many", value("SELECT string_agg('TABLE q' || i, ' UNION ALL ') FROM generate_series(1, 400) i"));
  insert_burst();
  // A round of maintenance looks up the capture of each source that it looks at.
  const std::string lookups =
      "SELECT seq_scan + idx_scan FROM pg_stat_all_tables WHERE relid = 'pgtrickle_store.captures'::regclass";
  run("SELECT pg_stat_force_next_flush()");
  EXPECT_TRUE(eventually([&] {
    const int64_t before = number(lookups);
    // In a cluster without commits, rounds are rare anyway.
    wait_until(db(), fmt::format("SELECT ({}) > {} FROM pg_current_xact_id()", lookups, before));
    return testing::AssertionResult(number(lookups) < before + 400);
  }));
  run("INSERT INTO q1 SELECT generate_series(1, 30000)");
  EXPECT_TRUE(refreshes("many"));
  wait_until(db(), size_query("sum(buffer_bytes) = 0", "many"));
}

TEST_F(Buffers, AnOpenWritersChangesSurviveTheEmptying) {
  insert_burst();
  run("CREATE TABLE u(n int)");
  create("witness", "SELECT sum(n) FROM u");
  Session writer = connect();
  writer.run("BEGIN; INSERT INTO t VALUES (7, 7)");
  EXPECT_TRUE(refreshes("alphas"));
  // The emptying of another buffer shows that maintenance has come by.
  run("INSERT INTO u SELECT generate_series(1, 100000)");
  refresh("witness");
  wait_until(db(), size_query("buffer_bytes <= 16384", "witness"));
  writer.run("COMMIT");
  EXPECT_TRUE(refreshes("alphas"));
}

TEST_F(Buffers, AFastReaderDoesNotRescanWhatASlowOneHolds) {
  // Only the active segment is read again, and it is retired at a share of the ceiling: 512 kB here.
  set("pg_trickle.memory_budget_mb", "16");
  create("slow", "SELECT max(alpha) FROM t");
  for (int burst = 0; burst < 20; ++burst) insert_burst();
  EXPECT_TRUE(refreshes("alphas"));
  const std::int64_t backlog_pages = number(size_query("buffer_bytes", "slow")) / 8192;
  const std::string pages_read =
      "SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class "
      "WHERE relnamespace = 'pgtrickle_store'::regnamespace";
  EXPECT_TRUE(eventually([&] {
    run("INSERT INTO t VALUES (1, 1)");
    run("BEGIN");
    const std::int64_t before = number(pages_read);
    refresh("alphas");
    const std::int64_t pages = number(pages_read) - before;
    run("COMMIT");
    return AssertionResult(pages < backlog_pages / 4) << pages << " pages read of " << backlog_pages;
  }));
}

TEST_F(Buffers, ARefreshFindsItsStateAtOnceBehindALongSnapshot) {
  Session holder = connect();
  holder.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT");
  run("DO $$ BEGIN FOR i IN 1..2000 LOOP INSERT INTO t VALUES (1); "
      "PERFORM pgtrickle.refresh_stream_table('alphas'); COMMIT; END LOOP; END $$");
  const std::string pages_read = "SELECT pg_stat_get_xact_blocks_fetched('pgtrickle_store.states'::regclass)";
  run("BEGIN");
  const std::int64_t before = number(pages_read);
  refresh("alphas");
  EXPECT_LT(number(pages_read) - before,
            number("SELECT pg_relation_size('pgtrickle_store.states') / 8192") / 4);
  run("COMMIT");
}

TEST_F(Buffers, NothingIsCapturedWhileEveryReaderIsPaused) {
  run("SELECT pgtrickle.pause_stream_table('alphas')");
  insert_burst();
  EXPECT_LE(number(size_query("buffer_bytes")), 16384);
  run("SELECT pgtrickle.resume_stream_table('alphas')");
  EXPECT_TRUE(refreshes("alphas", "REINITIALIZE"));
}

TEST_F(Buffers, OnePausedReaderDoesNotStopTheOthers) {
  create("active", "SELECT max(alpha) FROM t");
  run("SELECT pgtrickle.pause_stream_table('alphas')");
  run("INSERT INTO t VALUES (9, 9)");
  EXPECT_TRUE(refreshes("active"));
  run("SELECT pgtrickle.resume_stream_table('alphas')");
  EXPECT_TRUE(refreshes("alphas", ""));
}

// The writer skips capture, and commits only after the rebuild that follows the resume.
TEST_F(Buffers, ResumingLosesNothingFromWritersInFlight) {
  run("SELECT pgtrickle.pause_stream_table('alphas')");
  Session writer = connect();
  writer.run("BEGIN; INSERT INTO t VALUES (10, 0)");
  run("BEGIN; INSERT INTO t VALUES (100, 0); PREPARE TRANSACTION 'in flight'");
  run("SELECT pgtrickle.resume_stream_table('alphas')");
  EXPECT_TRUE(refreshes("alphas", ""));
  writer.run("INSERT INTO t VALUES (1000, 0); COMMIT");
  EXPECT_TRUE(refreshes("alphas", ""));
  run("COMMIT PREPARED 'in flight'");
  EXPECT_TRUE(refreshes("alphas", ""));
  EXPECT_TRUE(eventually([&] {
    run("INSERT INTO t VALUES (1, 0)");
    return refreshes("alphas");
  }));
}

TEST_F(Buffers, GoWithTheirLastReader) {
  run("DROP TABLE alphas");
  run("INSERT INTO t VALUES (2, 2)");
  wait_until(db(), "SELECT count(*) = 0 FROM pg_trigger WHERE tgrelid = 't'::regclass");
  EXPECT_EQ(number("SELECT count(*) FROM pgtrickle.change_buffer_sizes()"), 0);
}

}  // namespace
}  // namespace pg_trickle::test
