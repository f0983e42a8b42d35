// Restarts, crashes, standbys and a server without the library.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Durability : public OwnClusterTest {
 protected:
  // Leaves one change pending.
  void create_total(const std::string& persistence = "") {
    run(fmt::format("CREATE {} TABLE t(n int); INSERT INTO t VALUES (1)", persistence));
    create("total", "SELECT sum(n) FROM t");
    run("INSERT INTO t VALUES (2)");
  }

  void crash_and_recover() {
    cluster().crash();
    cluster().start();
    reconnect();
  }

  void restart_with_libraries(const std::string& libraries) {
    cluster().configure({{"shared_preload_libraries", libraries}});
    cluster().restart();
    reconnect();
  }

  void expect_one_rebuild() {
    EXPECT_TRUE(refreshes("total", "REINITIALIZE"));
    run("INSERT INTO t VALUES (4)");
    EXPECT_TRUE(refreshes("total"));
  }

  void wait_for_replay(Session& standby) {
    wait_until(standby, fmt::format("SELECT pg_last_wal_replay_lsn() >= '{}'",
                                    value("SELECT pg_current_wal_flush_lsn()")));
  }
};

TEST_F(Durability, LoggedBuffersSurviveACrash) {
  create_total();
  run("BEGIN; INSERT INTO t VALUES (100); PREPARE TRANSACTION 'pending'");
  crash_and_recover();
  EXPECT_TRUE(refreshes("total"));
  run("COMMIT PREPARED 'pending'");
  EXPECT_TRUE(refreshes("total"));
}

TEST_F(Durability, TheIntakeSurvivesACrashAndIsReadOnAStandby) {
  create_total();
  run("CREATE TABLE u(n int)");
  create("other", "SELECT sum(n) FROM u");
  wait_until(db(), R"(SELECT count(*) > 0 FROM pg_class WHERE relname LIKE 'buffer\_0\_%')");
  const auto standby = cluster().create_standby();
  run("INSERT INTO t VALUES (3); INSERT INTO u VALUES (4)");
  Session reader = standby->connect(database());
  wait_for_replay(reader);
  EXPECT_EQ(reader.number("SELECT sum(pending_rows) FROM pgtrickle.change_buffer_sizes()"), 3);
  crash_and_recover();
  EXPECT_TRUE(refreshes("total"));
  EXPECT_TRUE(refreshes("other"));
}

TEST_F(Durability, UnloggedBuffersSurviveARestartAndAreMissedAfterACrash) {
  set("pg_trickle.change_buffer_durability", "unlogged");
  reconnect();
  create_total();
  cluster().restart();
  reconnect();
  EXPECT_TRUE(refreshes("total"));
  run("INSERT INTO t VALUES (3)");
  crash_and_recover();
  // A write after the crash must not make the emptied buffer look whole.
  run("INSERT INTO t VALUES (5)");
  expect_one_rebuild();
}

// The crash takes the buffer rows of a transaction that commits only after the rebuild.
TEST_F(Durability, APreparedWriterOutlivesItsUnloggedBuffer) {
  set("pg_trickle.change_buffer_durability", "unlogged");
  reconnect();
  create_total();
  run("BEGIN; INSERT INTO t VALUES (100); PREPARE TRANSACTION 'pending'");
  crash_and_recover();
  EXPECT_TRUE(refreshes("total", "REINITIALIZE"));
  run("COMMIT PREPARED 'pending'");
  EXPECT_TRUE(refreshes("total", ""));
}

TEST_F(Durability, AnUnloggedSourceIsEmptiedByACrash) {
  create_total("UNLOGGED");
  EXPECT_TRUE(refreshes("total"));
  crash_and_recover();
  expect_one_rebuild();
  EXPECT_EQ(value("TABLE total"), "4");
}

TEST_F(Durability, SchedulingResumesWithNoClientConnecting) {
  create_total();
  set("pg_trickle.enabled", "off");
  run("SELECT pgtrickle.alter_stream_table('total', schedule => '100ms')");
  run("INSERT INTO t VALUES (3)");
  run("ALTER SYSTEM RESET pg_trickle.enabled");
  run("CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE LOG 'total changed'; "
      "RETURN NULL; END $$");
  run("CREATE TRIGGER announce AFTER INSERT OR UPDATE ON total FOR EACH ROW EXECUTE FUNCTION announce()");
  cluster().restart();
  EXPECT_TRUE(eventually(
      [&] { return AssertionResult(cluster().log().find("total changed") != std::string::npos); }));
  reconnect();
  EXPECT_TRUE(becomes_right("total"));
}

TEST_F(Durability, AStandbyServesTablesAndStatusAndTakesOver) {
  create_total();
  run("SELECT pgtrickle.alter_stream_table('total', schedule => '100ms')");
  const auto standby = cluster().create_standby();
  Session reader = standby->connect(database());
  run("INSERT INTO t VALUES (3)");
  wait_until(reader, "SELECT sum = 6 FROM total");

  EXPECT_EQ(reader.value("SELECT name, status FROM pgtrickle.pgt_status()"), "public.total|ACTIVE");
  for (const char* report : {"health_check()", "memory_usage()", "scheduler_status()",
                             "get_refresh_history('total')", "refresh_timeline()", "change_buffer_sizes()",
                             "dependency_tree()", "explain_st('total')", "pg_stat_stream_tables"}) {
    EXPECT_GT(reader.number(fmt::format("SELECT count(*) FROM pgtrickle.{}", report)), 0) << report;
  }
  EXPECT_TRUE(fails(reader, refresh_call("total"), "25006"));

  cluster().crash();
  standby->promote();
  reader.run("INSERT INTO t VALUES (4)");
  wait_until(reader, "SELECT sum = 10 FROM total");
  EXPECT_EQ(last_action(reader, "total"), "DIFFERENTIAL");
}

TEST_F(Durability, APromotedStandbyMissesUnloggedBuffers) {
  set("pg_trickle.change_buffer_durability", "unlogged");
  reconnect();
  const auto standby = cluster().create_standby();
  create_total();
  Session successor = standby->connect(database());
  wait_for_replay(successor);
  EXPECT_EQ(successor.number("SELECT count(*) FROM pgtrickle.pgt_status(), pgtrickle.change_buffer_sizes()"),
            1);
  standby->promote();
  successor.run(refresh_call("total"));
  EXPECT_EQ(successor.value("TABLE total"), "3");
  EXPECT_EQ(last_action(successor, "total"), "REINITIALIZE");
}

TEST_F(Durability, WritesSucceedWithoutThePreloadedLibrary) {
  create_total();
  restart_with_libraries("");
  // The first write loads the library from its trigger, and so takes no shortcut.
  run("UPDATE t SET n = n + 1; INSERT INTO t VALUES (3); DELETE FROM t WHERE n = 2");
  EXPECT_TRUE(fails(db(), create_call("other", "TABLE t"), "55000", "shared_preload_libraries"));
  EXPECT_EQ(value("SELECT to_regclass('other')"), "");
  restart_with_libraries("pg_trickle");
  EXPECT_TRUE(refreshes("total"));
}

}  // namespace
}  // namespace pg_trickle::test
