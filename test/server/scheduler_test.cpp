// Schedules are kept: in every database, across restarts, and after failures.
#include "support/scheduled.hpp"

namespace pg_trickle::test {
namespace {

using Scheduler = ScheduledTest;
using SchedulerCluster = ScheduledOwnClusterTest;

TEST_F(Scheduler, KeepsEachKindOfSchedule) {
  schedule("timed");
  schedule("calculated", "calculated");
  schedule("by_hand", "manual");
  schedule("yearly", "@yearly");
  run(kChange);
  for (const char* name : {"timed", "calculated"}) {
    EXPECT_TRUE(becomes_right(name));
    EXPECT_EQ(last_action(db(), name), "DIFFERENTIAL");
  }
  wait_for_status("yearly", "date_trunc('minute', next_refresh_at) = date_trunc('year', now() + '1 year')");
  wait_for_status("by_hand", "next_refresh_at IS NULL AND stale_reason LIKE '%manual%'");
  EXPECT_FALSE(is_right("by_hand"));
  EXPECT_FALSE(is_right("yearly"));
}

TEST_F(Scheduler, CalculatedTakesTheTightestReadersInterval) {
  schedule("base", "calculated");
  schedule("hourly", "1h", "SELECT count(*) FROM base");
  schedule("tight", "5 minutes", "SELECT sum(v) FROM base");
  EXPECT_EQ(
      number("SELECT target_lag_seconds FROM pgtrickle.pg_stat_stream_tables WHERE name = 'public.base'"),
      300);
}

TEST_F(Scheduler, FillsAnUninitializedTableAtOnce) {
  run("SELECT pgtrickle.create_stream_table('st', 'SELECT id, v FROM src', '1h', initialize => false)");
  remember("st", kCopy);
  EXPECT_TRUE(becomes_right("st"));
}

TEST_F(Scheduler, FollowsAlteredSchedules) {
  schedule("st", "1h");
  wait_for_status("st", "next_refresh_at > now() + '59 minutes'");
  run(kChange);
  run("SELECT pgtrickle.alter_stream_table('st', schedule => '100ms')");
  EXPECT_TRUE(becomes_right("st"));
}

TEST_F(Scheduler, StopsWhileDisabled) {
  set("pg_trickle.enabled", "off");
  schedule("st");
  run(kChange);
  wait_for_status("st", "staleness > '0.5s' AND stale_reason LIKE '%pg_trickle.enabled%'");
  EXPECT_FALSE(is_right("st"));
  set("pg_trickle.enabled", "on");
  EXPECT_TRUE(becomes_right("st"));
}

TEST_F(Scheduler, FailingTableReachesErrorAndRecoversByItself) {
  create("st", "SELECT id, 100 / v AS ratio FROM src", "AUTO", "100ms");
  run("UPDATE src SET v = 0 WHERE id = 1");
  wait_for_status("st",
                  "status = 'ERROR' AND last_error = 'division by zero. It fails on public.src (id)=(1).'");
  wait_for_health("error_tables", "severity = 'ERROR' AND detail LIKE '%public.st%'");
  EXPECT_GE(
      history_count(
          "st", "status = 'FAILED' AND error_message = 'division by zero. It fails on public.src (id)=(1).'"),
      2);
  run(kChange);
  EXPECT_TRUE(becomes_right("st"));
  wait_for_status("st", "status = 'ACTIVE' AND consecutive_errors = 0 AND last_error IS NULL");
}

TEST_F(Scheduler, AManualRefreshEndsARunOfFailures) {
  create("st", "SELECT id, 100 / v AS ratio FROM src", "AUTO", "100ms");
  run("UPDATE src SET v = 0 WHERE id = 1");
  wait_for_status("st", "status = 'ERROR'");
  set("pg_trickle.enabled", "off");
  wait_for_health("scheduler_running", "severity <> 'OK'");
  wait_until(db(), "SELECT running_refreshes = 0 FROM pgtrickle.scheduler_status()");
  run(kChange);
  run("BEGIN; " + refresh_call("st") + "; ROLLBACK");
  EXPECT_EQ(value("SELECT status FROM pgtrickle.pgt_status()"), "ERROR");
  refresh("st");
  EXPECT_EQ(value("SELECT status, consecutive_errors FROM pgtrickle.pgt_status()"), "ACTIVE|0");
}

TEST_F(Scheduler, IgnoresTheDatabasesTransactionDefaults) {
  run(
      fmt::format("ALTER DATABASE {0} SET default_transaction_isolation = serializable;"
                  "ALTER DATABASE {0} SET default_transaction_read_only = on",
                  database()));
  // A worker that has surveyed the new database still has the old defaults.
  run("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
      "WHERE backend_type = 'pg_trickle worker' AND datname = current_database()");
  schedule("st");
  run(kChange);
  EXPECT_TRUE(becomes_right("st"));
}

TEST_F(Scheduler, HearsOfAPreparedCreation) {
  run("BEGIN; " + create_call("st", kCopy, "DIFFERENTIAL", "100ms") + "; PREPARE TRANSACTION 'creation'");
  run("COMMIT PREPARED 'creation'");
  run(kChange);
  EXPECT_TRUE(eventually([&] { return equals_query(db(), "st", kCopy); }, std::chrono::seconds(10)));
}

TEST_F(SchedulerCluster, ResumesAfterARestartWithNoClientInTheDatabase) {
  schedule("st");
  set("pg_trickle.enabled", "off");
  run(kChange);
  cluster().connect().run("ALTER SYSTEM RESET pg_trickle.enabled");
  const std::string in_database = fmt::format("FROM pg_stat_activity WHERE datname = '{}'", database());
  cluster().restart();
  Session elsewhere = cluster().connect();
  wait_until(elsewhere,
             "SELECT count(*) > 0 " + in_database + " AND query LIKE 'pg_trickle: refreshing public.st%'");
  reconnect();
  EXPECT_TRUE(becomes_right("st"));
  EXPECT_EQ(last_action(db(), "st"), "DIFFERENTIAL");
}

TEST_F(SchedulerCluster, SurvivesTheEndOfItsProcesses) {
  schedule("st");
  for (const char* type : {"pg_trickle worker", "pg_trickle scheduler"}) {
    wait_until(db(), fmt::format("SELECT bool_or(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity "
                                 "WHERE backend_type = '{}'",
                                 type));
    run(kChange);
    EXPECT_TRUE(becomes_right("st")) << type;
  }
}

TEST_F(SchedulerCluster, ServesMoreDatabasesThanWorkers) {
  set("pg_trickle.max_refresh_workers", "1");
  std::vector<Session> sessions;
  for (const std::string name : {"one", "two", "three"}) {
    run("CREATE DATABASE " + name);
    Session& session = sessions.emplace_back(cluster().connect(name));
    session.run(fmt::format("CREATE EXTENSION pg_trickle; {}", kCreateSource));
    session.run(create_call("st", kCopy, "DIFFERENTIAL", "10ms"));
  }
  for (Session& session : sessions) session.run(kChange);
  for (Session& session : sessions)
    EXPECT_TRUE(eventually([&] { return equals_query(session, "st", kCopy); }));
  wait_for_health("scheduler_load", "severity = 'WARN' AND detail LIKE '%max_refresh_workers%'");
}

TEST_F(SchedulerCluster, ReportsThatNoWorkerSlotIsFree) {
  schedule("st");
  // The logical replication launcher takes one and the scheduler the other.
  cluster().configure({{"max_worker_processes", "2"}});
  cluster().restart();
  reconnect();
  wait_for_health("scheduler_load", "severity = 'WARN' AND detail LIKE '%max_worker_processes%'");
}

TEST_F(SchedulerCluster, StepsAsideToCloneRenameAndDropADatabase) {
  schedule("st");
  run(kChange);
  ASSERT_TRUE(becomes_right("st"));
  db() = cluster().connect();
  run("CREATE DATABASE clone TEMPLATE " + database());
  {
    Session clone = cluster().connect("clone");
    clone.run(kChange);
    EXPECT_TRUE(eventually([&] { return equals_query(clone, "st", kCopy); }));
  }
  run("ALTER DATABASE clone RENAME TO renamed");
  wait_until(db(), "SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = 'renamed'");
  run("DROP DATABASE renamed");
}

TEST_F(SchedulerCluster, IdleTablesUseNoTransactionIds) {
  schedule("st", "10ms");
  run(kChange);
  ASSERT_TRUE(becomes_right("st"));
  // Maintenance may still be tidying, so this looks for one quiet stretch that spans an maintenance.
  EXPECT_TRUE(eventually([&] {
    const std::string position =
        "SELECT pg_snapshot_xmax(pg_current_snapshot()), pg_current_wal_insert_lsn()";
    const std::string before = value(position);
    wait_for_status("st", fmt::format("next_refresh_at > '{}'", value("SELECT now() + '1.5s'")));
    return AssertionResult(value(position) == before);
  }));
}

}  // namespace
}  // namespace pg_trickle::test
