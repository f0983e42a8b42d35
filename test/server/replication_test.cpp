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
  run("CREATE PUBLICATION feed FOR ALL TABLES");
  subscribe();
  create("counts", kCounts);
  const std::string notices = db().take_notices();

  // The subscriber gets exactly the tables that creation named.
  subscriber().run("CREATE SCHEMA pgtrickle_store");
  for (const std::string& table :
       run("SELECT format('%I.%I', schemaname, tablename) FROM pg_publication_tables "
           "WHERE tablename NOT IN ('t_low', 't_high', 'plain')")) {
    EXPECT_THAT(notices, HasSubstr(table.substr(table.find('.') + 1)));
    subscriber().run(value(
        fmt::format("SELECT format('CREATE TABLE %s(%s)', {0}, string_agg(format('%I %s', attname, "
                    "format_type(atttypid, atttypmod)), ', ')) "
                    "FROM pg_attribute WHERE attrelid = {0}::regclass AND attnum > 0 AND NOT attisdropped",
                    literal(table))));
  }
  change_sources();
  EXPECT_TRUE(refreshes("counts"));
  run("INSERT INTO plain VALUES (9, 9)");
  expect_to_arrive("TABLE plain ORDER BY id");
}

}  // namespace
}  // namespace pg_trickle::test
