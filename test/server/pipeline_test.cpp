// Batches, sub-transactions, and refreshes that do not finish.
#include "support/database.hpp"
#include "support/gate.hpp"

namespace pg_trickle::test {
namespace {

class Pipeline : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE t(id int PRIMARY KEY, n int)");
  }

  void insert_rows(int count) {
    run(fmt::format("INSERT INTO t SELECT i, i FROM generate_series(1, {}) i", count));
  }
  std::string last(const std::string& columns) {
    return value(fmt::format("SELECT {} FROM pgtrickle.get_refresh_history('s', 1)", columns));
  }
};

TEST_F(Pipeline, ASmallDeltaTakesOneMergeAndNoSubtransaction) {
  create("s", "TABLE t");
  insert_rows(4096);
  run("BEGIN");
  EXPECT_TRUE(refreshes("s"));
  EXPECT_EQ(last("batches, rows_inserted"), "1|4096");
  EXPECT_TRUE(db().is_true("SELECT bool_and(xmin = pg_current_xact_id()::xid) FROM s"));
}

TEST_F(Pipeline, ALargeDeltaTakesASubtransactionPerBatch) {
  create("s", "TABLE t");
  insert_rows(95);
  run("SET pg_trickle.pipeline_batch_size = 10");
  EXPECT_TRUE(refreshes("s"));
  EXPECT_EQ(last("batches, rows_inserted"), "10|95");
  EXPECT_EQ(number("SELECT count(DISTINCT xmin::text) FROM s"), 10);
}

TEST_F(Pipeline, AFullRefreshIsBatchedAndWritesOnlyWhatDiffers) {
  insert_rows(100);
  create("s", "TABLE t", "FULL");
  run("DELETE FROM t WHERE id <= 30; SET pg_trickle.pipeline_batch_size = 10");
  const std::string untouched = "SELECT ctid, xmin FROM s WHERE id = 50";
  const std::string before = value(untouched);
  EXPECT_TRUE(refreshes("s", "FULL"));
  EXPECT_EQ(last("batches, rows_inserted, rows_updated, rows_deleted"), "3|0|0|30");
  EXPECT_EQ(value(untouched), before);
}

TEST_F(Pipeline, NeverOverflowsTheSubtransactionCache) {
  constexpr int kCacheSize = 64;
  constexpr int kCallersOwn = 40;
  create("s", "TABLE t");
  insert_rows(500);
  run("CREATE TABLE marks(); SET pg_trickle.pipeline_batch_size = 1");
  run("BEGIN");
  for (int i = 0; i < kCallersOwn; ++i) run("SAVEPOINT s; INSERT INTO marks DEFAULT VALUES; RELEASE s");
  EXPECT_TRUE(refreshes("s"));
  EXPECT_EQ(last("batches"), "500");
  EXPECT_LE(number("SELECT count(DISTINCT xmin::text) FROM s WHERE NOT xmin = pg_current_xact_id()::xid"),
            kCacheSize - kCallersOwn);
}

TEST_F(Pipeline, DuplicatesSpanBatches) {
  insert_rows(60);
  create("s", "SELECT n % 2 AS parity FROM t");
  run("SET pg_trickle.pipeline_batch_size = 7; DELETE FROM t WHERE id > 15");
  EXPECT_TRUE(refreshes("s"));
  run("UPDATE t SET n = 0");
  EXPECT_TRUE(refreshes("s"));
}

TEST_F(Pipeline, AHotRowIsWrittenOnce) {
  insert_rows(1);
  create("s", "TABLE t");
  run("DO $$ BEGIN FOR i IN 1..500 LOOP UPDATE t SET n = n + 1; END LOOP; END $$");
  EXPECT_TRUE(refreshes("s"));
  EXPECT_EQ(last("rows_inserted, rows_updated, rows_deleted"), "0|1|0");
}

TEST_F(Pipeline, AnUpdateLeavesALargeValueWhereItIs) {
  insert_rows(3);
  create("s",
         "SELECT id, n, (SELECT string_agg(md5(id || '/' || i), '' ORDER BY i) FROM generate_series(1, 500) "
         "i) FROM t");
  const std::string chunks = "SELECT string_agg(DISTINCT chunk_id::text, ' ') FROM " +
                             value("SELECT reltoastrelid::regclass FROM pg_class WHERE relname = 's'");
  const std::string before = value(chunks);
  ASSERT_NE(before, "");
  run("UPDATE t SET n = n + 1");
  EXPECT_TRUE(refreshes("s"));
  EXPECT_EQ(last("rows_updated"), "3");
  EXPECT_EQ(value(chunks), before);
}

TEST_F(Pipeline, ValuesMoveUnderAUsersUniqueIndex) {
  insert_rows(20);
  create("s", "TABLE t");
  run("CREATE UNIQUE INDEX ON s (n); UPDATE t SET n = 21 - n; SET pg_trickle.pipeline_batch_size = 3");
  EXPECT_TRUE(refreshes("s"));
}

TEST_F(Pipeline, AFailureInALateBatchChangesNothingAndLosesNothing) {
  create("s", "TABLE t");
  run("ALTER TABLE s ADD CONSTRAINT unlucky CHECK (n <> 77); SET pg_trickle.pipeline_batch_size = 5");
  insert_rows(100);
  EXPECT_TRUE(fails(db(), refresh_call("s"), "23514", "unlucky"));
  EXPECT_EQ(number("SELECT count(*) FROM s"), 0);
  run("UPDATE t SET n = 0 WHERE n = 77");
  EXPECT_TRUE(refreshes("s"));
}

TEST_F(Pipeline, TheQuerysOwnErrorLastsUntilTheDataIsFixed) {
  create("s", "SELECT id, 100 / n AS share FROM t");
  run("INSERT INTO t VALUES (1, 5), (2, 0)");
  EXPECT_TRUE(fails(db(), refresh_call("s"), "22012"));
  EXPECT_TRUE(fails(db(), refresh_call("s"), "22012"));
  run("UPDATE t SET n = 4 WHERE id = 2");
  EXPECT_TRUE(refreshes("s"));
}

TEST_F(Pipeline, ACancelledRefreshChangesNothingAndLosesNothing) {
  Gate gate(connect());
  create("s", "SELECT id, gate(n) FROM t");
  insert_rows(30);
  gate.hold(db(), refresh_call("s"));
  connect().run(fmt::format("SELECT pg_cancel_backend({})", db().pid()));
  EXPECT_TRUE(finish_fails(db(), "57014"));
  gate.open();
  EXPECT_EQ(number("SELECT count(*) FROM s"), 0);
  EXPECT_TRUE(refreshes("s"));
}

TEST_F(Pipeline, ARolledBackRefreshLosesNothing) {
  create("s", "SELECT sum(n) FROM t");
  insert_rows(3);
  run("BEGIN; " + refresh_call("s") + "; ROLLBACK");
  run("BEGIN; SAVEPOINT s; " + refresh_call("s") + "; ROLLBACK TO s; COMMIT");
  EXPECT_EQ(value("TABLE s"), "");
  EXPECT_TRUE(refreshes("s"));
}

TEST_F(Pipeline, HistoryIsBounded) {
  constexpr int kRefreshes = 1200;
  create("s", "TABLE t");
  run(fmt::format(R"(DO $$ BEGIN FOR i IN 1..{} LOOP
                       INSERT INTO t VALUES (i, i); PERFORM pgtrickle.refresh_stream_table('s'); COMMIT;
                     END LOOP; END $$)",
                  kRefreshes));
  EXPECT_TRUE(is_right("s"));
  EXPECT_EQ(number("SELECT count(*) FROM pgtrickle.get_refresh_history('s')"), 20);
  wait_until(db(),
             fmt::format("SELECT count(*) < {0} FROM pgtrickle.get_refresh_history('s', {0})", kRefreshes));
}

}  // namespace
}  // namespace pg_trickle::test
