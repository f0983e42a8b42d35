// Logical replication, with stream tables on either end.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

// The fixture's database publishes, and a second cluster subscribes.
class Replication : public DatabaseTest {
 protected:
  static constexpr const char* kSource = R"(
      CREATE TABLE t(id int PRIMARY KEY, g int) PARTITION BY RANGE (id);
      CREATE TABLE t_low PARTITION OF t FOR VALUES FROM (0) TO (100);
      CREATE TABLE t_high PARTITION OF t DEFAULT;
      CREATE TABLE plain(id int PRIMARY KEY, g int))";
  static constexpr const char* kCounts =
      "SELECT g, count(*) FROM (TABLE t UNION ALL TABLE plain) u GROUP BY g";

  Replication() : DatabaseTest(Settings{{"wal_level", "logical"}}) {}

  void SetUp() override {
    DatabaseTest::SetUp();
    run(kSource);
    run("INSERT INTO t VALUES (1, 1), (2, 1), (200, 2); INSERT INTO plain VALUES (1, 3)");
    subscriber().run(kSource);
  }

  Session& subscriber() { return subscriber_; }

  void subscribe() {
    subscriber().run(fmt::format("CREATE SUBSCRIPTION feed CONNECTION '{}' PUBLICATION feed", conninfo()));
    wait_until(subscriber(), "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel");
  }

  void expect_to_arrive(const std::string& query) {
    const Rows published = run(query);
    EXPECT_TRUE(eventually([&] { return AssertionResult(subscriber().run(query) == published); })) << query;
  }

  void change_sources() {
    run("INSERT INTO t VALUES (3, 2); UPDATE t SET id = 300, g = 4 WHERE id = 1; DELETE FROM t WHERE id = "
        "200");
    run("INSERT INTO plain VALUES (2, 3), (3, 3); UPDATE plain SET g = 5 WHERE id = 2; DELETE FROM plain "
        "WHERE id = 1");
  }

 private:
  std::unique_ptr<Cluster> subscriber_cluster_ = Cluster::create({{"wal_retrieve_retry_interval", "100ms"}});
  Session subscriber_ = subscriber_cluster_->connect();
};

TEST_F(Replication, ASubscribersStreamTablesFollowTheSyncAndAppliedChanges) {
  const auto expect_refresh = [&](const std::string& action) {
    expect_to_arrive("TABLE t UNION ALL TABLE plain ORDER BY 1, 2");
    subscriber().run(refresh_call("counts"));
    EXPECT_TRUE(equals_query(subscriber(), "counts", kCounts));
    EXPECT_EQ(last_action(subscriber(), "counts"), action);
  };
  subscriber().run("CREATE EXTENSION pg_trickle");
  subscriber().run(create_call("counts", kCounts));
  run("CREATE PUBLICATION feed FOR TABLE t, plain");
  subscribe();
  expect_refresh("DIFFERENTIAL");
  change_sources();
  expect_refresh("DIFFERENTIAL");
  run("TRUNCATE plain");
  expect_refresh("REINITIALIZE");
}

TEST_F(Replication, AStreamTableCanBePublished) {
  create("counts", kCounts);
  create("groups", "SELECT g FROM t");
  run("CREATE PUBLICATION feed FOR TABLE counts, groups");
  subscriber().run("CREATE TABLE counts(g int, count bigint); CREATE TABLE groups(g int)");
  subscribe();
  change_sources();
  EXPECT_TRUE(refreshes("counts"));
  EXPECT_TRUE(refreshes("groups"));
  expect_to_arrive("TABLE counts ORDER BY g");
  expect_to_arrive("TABLE groups ORDER BY g");
}

TEST_F(Replication, PublishingAllTablesHaltsNobody) {
  const std::string largest = fmt::format("SELECT max(count) FROM ({}) counts", kCounts);
  create("earlier", largest);
  run("CREATE PUBLICATION feed FOR ALL TABLES");
  const std::string published =
      "SELECT tablename FROM pg_publication_tables WHERE schemaname = 'pgtrickle_store'";
  EXPECT_EQ(run(published), Rows{});
  create("later", largest);
  ASSERT_EQ(run(published), Rows{});

  // The subscriber needs the stream tables, and nothing else of ours.
  subscriber().run("CREATE TABLE earlier(max bigint); CREATE TABLE later(max bigint)");
  subscribe();
  change_sources();
  EXPECT_TRUE(refreshes("earlier", ""));
  EXPECT_TRUE(refreshes("later"));
  run("INSERT INTO plain SELECT i, 9 FROM generate_series(10, 20) i");
  for (const std::string table : {"earlier", "later"}) {
    EXPECT_TRUE(refreshes(table));
    expect_to_arrive("TABLE " + table);
  }

  // The price is that stages are unlogged.
  cluster().crash();
  cluster().start();
  reconnect();
  run("INSERT INTO plain VALUES (9, 9)");
  for (const std::string table : {"earlier", "later"}) {
    EXPECT_TRUE(refreshes(table, "REINITIALIZE"));
    expect_to_arrive("TABLE " + table);
  }
  EXPECT_EQ(run(published), Rows{});
}

}  // namespace
}  // namespace pg_trickle::test
