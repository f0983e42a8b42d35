// Partitioned and inherited sources.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Partitions : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run(R"(CREATE TABLE root(k int, n int) PARTITION BY RANGE (k);
           CREATE TABLE low PARTITION OF root FOR VALUES FROM (0) TO (10);
           CREATE TABLE middle PARTITION OF root FOR VALUES FROM (10) TO (20) PARTITION BY LIST (k);
           CREATE TABLE eleven PARTITION OF middle FOR VALUES IN (11);
           CREATE TABLE twelve(dropped text, n int, k int);
           ALTER TABLE twelve DROP dropped;
           ALTER TABLE middle ATTACH PARTITION twelve FOR VALUES IN (12);
           INSERT INTO root VALUES (1, 100), (11, 200), (12, 300))");
  }

  void expect_delta(const std::string& change) {
    run(change);
    EXPECT_TRUE(refreshes("s")) << "after " << change;
  }

  // The table is right at once, and deltas come back.
  void expect_recovery(const std::string& ddl, const std::string& write) {
    run(ddl);
    run(write);
    EXPECT_TRUE(refreshes("s", "")) << "after " << ddl;
    EXPECT_TRUE(eventually([&] {
      run(write);
      return refreshes("s");
    })) << "after "
        << ddl;
  }
};

TEST_F(Partitions, WritesThroughAnyLevelAndRowMovement) {
  create("s", "SELECT k, n FROM root");
  for (const char* level : {"root", "middle", "twelve"}) {
    expect_delta(fmt::format("INSERT INTO {}(k, n) VALUES (12, 1), (12, 2)", level));
    expect_delta(fmt::format("UPDATE {} SET n = n + 10", level));
    expect_delta(fmt::format("DELETE FROM {} WHERE n = 11", level));
  }
  expect_delta("UPDATE middle SET k = 23 - k");
  expect_delta("UPDATE root SET k = CASE k WHEN 1 THEN 12 ELSE 2 END");
  expect_delta("MERGE INTO root USING (VALUES (2)) v(k) ON root.k = v.k WHEN MATCHED THEN UPDATE SET k = 11");
  expect_delta("SET LOCAL session_replication_role = replica; UPDATE root SET k = 12");
}

TEST_F(Partitions, ComeAndGo) {
  create("s", "SELECT k, sum(n) FROM root GROUP BY k");
  expect_recovery("CREATE TABLE thirteen PARTITION OF middle FOR VALUES IN (13)",
                  "INSERT INTO thirteen VALUES (13, 1)");
  expect_recovery(
      "CREATE TABLE high AS SELECT 5 AS n, 25 AS k; ALTER TABLE root ATTACH PARTITION high FOR VALUES FROM "
      "(20) TO (30)",
      "INSERT INTO high VALUES (1, 26)");
  expect_recovery("ALTER TABLE root DETACH PARTITION low",
                  "UPDATE low SET n = n + 1; UPDATE root SET n = n + 1");
  expect_recovery("ALTER TABLE root DETACH PARTITION high CONCURRENTLY",
                  "UPDATE high SET n = 0; UPDATE root SET n = n + 1");
  expect_recovery("DROP TABLE eleven", "UPDATE root SET n = n + 1");
  expect_recovery("TRUNCATE twelve", "INSERT INTO twelve VALUES (1, 12)");
  wait_until(db(),
             "SELECT count(*) = 0 FROM pg_trigger WHERE tgrelid IN ('low'::regclass, 'high'::regclass)");
}

// The set of partitions ends as it began, but one changed while it was away.
TEST_F(Partitions, DetachedChangedAndAttachedAgain) {
  create("s", "SELECT k, n FROM root");
  expect_recovery(R"(ALTER TABLE root DETACH PARTITION low; UPDATE low SET n = -1;
                     ALTER TABLE root ATTACH PARTITION low FOR VALUES FROM (0) TO (10))",
                  "INSERT INTO low VALUES (2, 2)");
}

TEST_F(Partitions, OnePartitionAsASourceSeesWritesThroughTheRoot) {
  create("s", "SELECT k, n FROM twelve");
  expect_delta("INSERT INTO root VALUES (12, 1), (1, 1)");
  expect_delta("UPDATE root SET k = 12 WHERE k = 11");
  expect_delta("UPDATE root SET k = 1 WHERE n = 300");
}

TEST_F(Partitions, TheRootAndOneBranchAreBothSources) {
  create("s", "SELECT k, n FROM root");
  create("branch", "SELECT k, n FROM middle");
  run("UPDATE root SET k = 11; INSERT INTO twelve VALUES (1, 12)");
  EXPECT_TRUE(refreshes("s"));
  EXPECT_TRUE(refreshes("branch"));
}

TEST_F(Partitions, Inheritance) {
  run("CREATE TABLE parent(n int); CREATE TABLE child(extra text) INHERITS (parent)");
  create("s", "SELECT n FROM parent");
  create("only_parent", "SELECT n FROM ONLY parent");
  expect_delta("INSERT INTO parent VALUES (1); INSERT INTO child VALUES (2, 'x')");
  expect_delta("UPDATE parent SET n = n * 10");
  EXPECT_TRUE(refreshes("only_parent"));
  expect_recovery("CREATE TABLE adopted AS SELECT 'y' AS extra, 3 AS n; ALTER TABLE adopted INHERIT parent",
                  "INSERT INTO adopted VALUES ('z', 4)");
  expect_recovery("ALTER TABLE child NO INHERIT parent",
                  "UPDATE child SET n = 0; UPDATE parent SET n = n + 1");
  EXPECT_TRUE(refreshes("only_parent", ""));
}

TEST_F(Partitions, APlainSourceGainsAChildOrAParent) {
  run("CREATE TABLE plain(k int, n int); INSERT INTO plain VALUES (30, 1)");
  create("s", "TABLE plain");
  expect_recovery("CREATE TABLE heir() INHERITS (plain)", "INSERT INTO heir VALUES (30, 2)");
  expect_recovery("DROP TABLE heir; ALTER TABLE root ATTACH PARTITION plain FOR VALUES FROM (30) TO (40)",
                  "INSERT INTO root VALUES (31, 3)");
}

}  // namespace
}  // namespace pg_trickle::test
