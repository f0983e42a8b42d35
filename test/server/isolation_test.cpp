// Races between writers, refreshes and creation. Each test opens with the race it is about.
#include "support/database.hpp"
#include "support/gate.hpp"

namespace pg_trickle::test {
namespace {

class Isolation : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    gate_.emplace(connect());
    run("CREATE TABLE t(n int); INSERT INTO t VALUES (1)");
    create("total", kQuery);
  }

  static constexpr const char* kQuery = "SELECT sum(gate(n)) FROM t";
  Gate& gate() { return *gate_; }

 private:
  std::optional<Gate> gate_;
};

// A transaction writes first and commits last, with refreshes in between.
TEST_F(Isolation, ALateCommitIsNotLostAndHoldsNothingBack) {
  Session slow = connect();
  slow.run("BEGIN; INSERT INTO t VALUES (100)");
  for (int round = 0; round < 2; ++round) {
    run("INSERT INTO t VALUES (2)");
    EXPECT_TRUE(refreshes("total"));
  }
  slow.run("COMMIT");
  EXPECT_TRUE(refreshes("total"));
  EXPECT_EQ(value("TABLE total"), "105");
}

// The snapshot of the refreshes never saw the insert that the TRUNCATE undid.
TEST_F(Isolation, RefreshesUnderOneSnapshotAfterItsOwnTruncate) {
  for (const int count : {1, 2}) {
    run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT");
    connect().run("INSERT INTO t VALUES (100)");
    run("TRUNCATE t");
    for (int i = 0; i < count; ++i) run(refresh_call("total"));
    run("COMMIT");
    EXPECT_TRUE(refreshes("total", "REINITIALIZE")) << count;
  }
}

// A writer commits late, as above, but has no session any more.
TEST_F(Isolation, PreparedTransactions) {
  run("BEGIN; INSERT INTO t VALUES (100); PREPARE TRANSACTION 'kept'");
  run("BEGIN; INSERT INTO t VALUES (5000); PREPARE TRANSACTION 'undone'");
  run("INSERT INTO t VALUES (2)");
  EXPECT_TRUE(refreshes("total"));
  run("COMMIT PREPARED 'kept'");
  run("ROLLBACK PREPARED 'undone'");
  EXPECT_TRUE(refreshes("total"));
  EXPECT_EQ(value("TABLE total"), "103");
}

// A writer has more sub-transactions than a snapshot can list.
TEST_F(Isolation, ALateCommitWithManySubtransactions) {
  Session slow = connect();
  slow.run("BEGIN");
  for (int i = 0; i < 100; ++i) slow.run("SAVEPOINT s; INSERT INTO t VALUES (1)");
  run("INSERT INTO t VALUES (2)");
  EXPECT_TRUE(refreshes("total"));
  slow.run("COMMIT");
  EXPECT_TRUE(refreshes("total"));
}

// A write commits while a refresh is running.
TEST_F(Isolation, WritersAndReadersDoNotWaitForARefresh) {
  run("INSERT INTO t VALUES (13)");
  Session refresher = connect();
  gate().hold(refresher, refresh_call("total"));
  run("SET lock_timeout = '5s'; UPDATE t SET n = n + 1; INSERT INTO t VALUES (7)");
  EXPECT_EQ(value("TABLE total"), "1");
  gate().open();
  refresher.finish();
  EXPECT_EQ(value("TABLE total"), "14");
  EXPECT_TRUE(refreshes("total"));
}

// Two refreshes find the same pending change.
TEST_F(Isolation, TwoRefreshesAtOnceApplyAChangeOnce) {
  run("INSERT INTO t VALUES (2)");
  Session first = connect();
  Session second = connect();
  first.run("BEGIN; " + refresh_call("total"));
  second.send(refresh_call("total"));
  wait_until_blocked(db(), second);
  run("INSERT INTO t VALUES (4)");
  first.run("COMMIT");
  second.finish();
  EXPECT_EQ(value("TABLE total"), "7");
}

// A writer that began before capture existed commits after the fill.
TEST_F(Isolation, CreationBesideAnOpenWriter) {
  run("CREATE TABLE u(n int)");
  Session writer = connect();
  writer.run("BEGIN; INSERT INTO u VALUES (1)");
  create("copied", "TABLE u");
  EXPECT_TRUE(refreshes("copied", ""));
  writer.run("INSERT INTO u VALUES (2); COMMIT");
  EXPECT_TRUE(refreshes("copied", ""));
  EXPECT_TRUE(eventually([&] {
    run("INSERT INTO u VALUES (3)");
    return refreshes("copied");
  }));
}

// An open writer has captured fewer columns than a new consumer needs.
TEST_F(Isolation, WideningBesideAnOpenWriter) {
  run("ALTER TABLE t ADD label text");
  Session writer = connect();
  writer.run("BEGIN; INSERT INTO t VALUES (2, 'early')");
  create("labels", "SELECT label FROM t");
  writer.run("INSERT INTO t VALUES (3, 'late'); COMMIT");
  EXPECT_TRUE(refreshes("labels", ""));
  EXPECT_TRUE(refreshes("total", ""));
}

// Writes commit while a migration is filling its second table.
TEST_F(Isolation, FillingDoesNotBlockWriters) {
  run("CREATE TABLE u(n int); INSERT INTO u VALUES (13)");
  remember("first", "TABLE u");
  remember("second", "SELECT gate(n) FROM u");
  Session migration = connect();
  migration.run("BEGIN; " + create_call("first", "TABLE u"));
  gate().hold(migration, create_call("second", "SELECT gate(n) FROM u"));
  run("SET lock_timeout = '5s'; INSERT INTO u VALUES (1)");
  gate().open();
  migration.finish();
  run("INSERT INTO u VALUES (2)");
  migration.run("COMMIT");
  EXPECT_TRUE(refreshes("first", ""));
  EXPECT_TRUE(refreshes("second", ""));
}

// The same while a table gets a query that reads more columns.
TEST_F(Isolation, AlteringDoesNotBlockWriters) {
  run("ALTER TABLE t ADD m int; INSERT INTO t VALUES (2, 13)");
  remember("total", "SELECT sum(gate(m)) FROM t");
  Session migration = connect();
  gate().hold(migration,
              "SELECT pgtrickle.alter_stream_table('total', query => 'SELECT sum(gate(m)) FROM t')");
  run("SET lock_timeout = '5s'; INSERT INTO t VALUES (3, 4)");
  gate().open();
  migration.finish();
  EXPECT_TRUE(refreshes("total", ""));
}

// The creating transaction's snapshot is older than a write that capture never saw.
TEST_F(Isolation, CreationOnAnOldSnapshot) {
  run("CREATE TABLE u(n int)");
  run("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE u");
  connect().run("INSERT INTO u VALUES (1)");
  create("copied", "TABLE u");
  run("COMMIT");
  EXPECT_TRUE(refreshes("copied", ""));
}

// A refresh runs inside a statement whose rows are written but not yet captured.
TEST_F(Isolation, ARefreshInsideAWriteToItsSourceIsRefused) {
  run(R"(CREATE FUNCTION hurry() RETURNS trigger LANGUAGE plpgsql AS
           $$ BEGIN PERFORM pgtrickle.refresh_stream_table('total'); RETURN NEW; END $$;
         CREATE TRIGGER hurry BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION hurry())");
  EXPECT_TRUE(fails(db(), "INSERT INTO t VALUES (2), (3)", "55", ""));
  EXPECT_TRUE(refreshes("total", ""));
}

class IsolationLevel : public Isolation, public testing::WithParamInterface<std::string> {
 protected:
  void begin_with_snapshot() { run("BEGIN ISOLATION LEVEL " + GetParam() + "; TABLE t"); }
};

// A write commits after the refreshing transaction began.
TEST_P(IsolationLevel, ARefreshAgreesWithItsTransactionsView) {
  run("INSERT INTO t VALUES (2)");
  begin_with_snapshot();
  connect().run("INSERT INTO t VALUES (100)");
  run("INSERT INTO t VALUES (4)");
  EXPECT_TRUE(refreshes("total"));
  run("COMMIT");
  EXPECT_TRUE(refreshes("total", GetParam() == "READ COMMITTED" ? "NO_DATA" : "DIFFERENTIAL"));
  EXPECT_EQ(value("TABLE total"), "107");
}

// Another refresh commits after the refreshing transaction began.
TEST_P(IsolationLevel, AnOvertakenRefreshNeverMovesTheTableBack) {
  run("INSERT INTO t VALUES (2)");
  begin_with_snapshot();
  connect().run("INSERT INTO t VALUES (4); " + refresh_call("total"));
  if (GetParam() == "READ COMMITTED") {
    EXPECT_TRUE(refreshes("total", "NO_DATA"));
  } else {
    EXPECT_TRUE(fails(db(), refresh_call("total"), "40001"));
  }
  run("COMMIT");
  EXPECT_TRUE(refreshes("total", "NO_DATA"));
}

// The source is rewritten after the refreshing transaction began, and so may look empty to it.
TEST_P(IsolationLevel, ARewriteBehindTheSnapshotLosesNothing) {
  run("BEGIN ISOLATION LEVEL " + GetParam() + "; SELECT 1");
  connect().run("ALTER TABLE t ADD COLUMN noise float8 DEFAULT random()");
  run(refresh_call("total") + "; COMMIT");
  run(refresh_call("total"));
  EXPECT_EQ(value("TABLE total"), "1");
}

INSTANTIATE_TEST_SUITE_P(Every, IsolationLevel,
                         testing::Values("READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"));

}  // namespace
}  // namespace pg_trickle::test
