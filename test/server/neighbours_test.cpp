// Other extensions that hook the server work beside us, whichever is loaded first.
#include "support/scheduled.hpp"

namespace pg_trickle::test {
namespace {

class Neighbours : public ScheduledOwnClusterTest {
 protected:
  bool is_available(const std::string& extension) {
    return number("SELECT count(*) FROM pg_available_extensions WHERE name = " + literal(extension)) > 0;
  }

  void expect_to_work_beside(const std::string& libraries, const std::string& extension,
                             const Settings& settings) {
    cluster().configure(settings);
    for (const std::string& order : {libraries + ", pg_trickle", "pg_trickle, " + libraries}) {
      SCOPED_TRACE(order);
      cluster().configure({{"shared_preload_libraries", order}});
      cluster().restart();
      reconnect();
      run("CREATE EXTENSION IF NOT EXISTS " + extension);
      live_a_life();
    }
  }

 private:
  void live_a_life() {
    const std::string nested = "SELECT max(n) FROM (SELECT sum(v) AS n FROM src GROUP BY id % 3) sums";
    schedule("scheduled", "100ms", nested);
    create("by_hand", nested);
    run(kChange);
    db().copy_in("COPY src FROM STDIN", "100\t100\n101\t101\n");
    ASSERT_TRUE(becomes_right("scheduled"));
    EXPECT_TRUE(refreshes("by_hand"));

    // The worker has to run DDL of its own to repair this.
    run("ALTER TABLE src DISABLE TRIGGER ALL; DELETE FROM src WHERE id >= 100; ALTER TABLE src ENABLE "
        "TRIGGER ALL");
    ASSERT_TRUE(becomes_right("scheduled"));
    EXPECT_TRUE(refreshes("by_hand", "REINITIALIZE"));

    run(fmt::format("SELECT pgtrickle.alter_stream_table('scheduled', query => {}, schedule => '200ms')",
                    literal(kCopy)));
    remember("scheduled", kCopy);
    run(kChange);
    ASSERT_TRUE(becomes_right("scheduled"));
    EXPECT_EQ(history_count("scheduled", "status = 'FAILED'"), 0);
    run("SELECT pgtrickle.drop_stream_table('scheduled'); DROP TABLE by_hand");
  }
};

TEST_F(Neighbours, Pgaudit) {
  if (!is_available("pgaudit")) GTEST_SKIP() << "this server has no pgaudit";
  expect_to_work_beside("pgaudit", "pgaudit", {{"pgaudit.log", "all"}, {"pgaudit.log_relation", "on"}});
  EXPECT_NE(cluster().log().find("AUDIT: SESSION"), std::string::npos);
}

TEST_F(Neighbours, StatStatementsAndAutoExplain) {
  if (!is_available("pg_stat_statements")) GTEST_SKIP() << "this server has no contrib modules";
  expect_to_work_beside("pg_stat_statements, auto_explain", "pg_stat_statements",
                        {{"pg_stat_statements.track", "all"},
                         {"pg_stat_statements.track_planning", "on"},
                         {"auto_explain.log_min_duration", "0"},
                         {"auto_explain.log_analyze", "on"},
                         {"auto_explain.log_triggers", "on"},
                         {"auto_explain.log_verbose", "on"},
                         {"auto_explain.log_nested_statements", "on"}});
  EXPECT_GT(number("SELECT count(*) FROM pg_stat_statements WHERE query LIKE 'UPDATE src%'"), 0);
  EXPECT_NE(cluster().log().find("Update on public.src"), std::string::npos);
}

using ForeignStorage = DatabaseTest;

// The test servers have no package of either extension. citus_test.py and timescale_test.py run against
// the real ones.
TEST_F(ForeignStorage, ATableThatAnExtensionHasTakenOverIsRecomputed) {
  run("CREATE TABLE t(n int); CREATE TABLE u(n int)");
  create("of_t", "SELECT sum(n) FROM t", "AUTO");
  create("of_u", "SELECT sum(n) FROM u", "AUTO");
  create("now", "SELECT sum(n) FROM t", "IMMEDIATE");
  run(R"(SET allow_system_table_mods = on;
         CREATE TABLE pg_catalog.pg_dist_partition AS SELECT 't'::regclass AS logicalrelid;
         CREATE SCHEMA _timescaledb_catalog;
         CREATE TABLE _timescaledb_catalog.hypertable AS SELECT 'public'::name AS schema_name, 'u'::name AS table_name;
         ALTER TABLE t SET (fillfactor = 100); ALTER TABLE u SET (fillfactor = 100))");
  for (const char* name : {"of_t", "of_u"}) {
    EXPECT_TRUE(refreshes(name, "REINITIALIZE"));
    EXPECT_TRUE(refreshes(name, "FULL"));
  }
  run("INSERT INTO t VALUES (7)");
  EXPECT_EQ(number("TABLE now"), 7);
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.alter_stream_table('now', rewrite => true)", "0A000",
                    "other queries of public.t"));
  EXPECT_TRUE(fails(db(), create_call("other", "TABLE t"), "0A000", "the distributed table public.t"));
  EXPECT_TRUE(fails(db(), create_call("other", "TABLE u"), "0A000", "the hypertable public.u"));
  run("CREATE TABLE chunk() INHERITS (u)");
  EXPECT_TRUE(fails(db(), create_call("other", "TABLE chunk"), "0A000", "the hypertable public.u"));
  EXPECT_TRUE(fails(db(), create_call("other", "TABLE _timescaledb_catalog.hypertable"), "0A000",
                    "TimescaleDB's table"));
}

}  // namespace

}  // namespace pg_trickle::test
