// Scheduled refreshes yield to the application, and still get their work done.
#include "support/scheduled.hpp"

namespace pg_trickle::test {
namespace {

using Tenancy = ScheduledTest;
using TenancyCluster = ScheduledOwnClusterTest;

TEST_F(Tenancy, GivesWayToAlterTableAndTruncate) {
  schedule_gated("st");
  for (const std::string statement : {"ALTER TABLE src ADD COLUMN extra int", "TRUNCATE src"}) {
    const std::int64_t yields = number("SELECT lock_yields FROM pgtrickle.scheduler_status()");
    run("UPDATE gate SET closed = true");
    wait_for_sleeping_refresh("st");
    // Only giving way can end the refresh within this time.
    run("SET lock_timeout = '5s'; " + statement);
    run("UPDATE gate SET closed = false");
    wait_until(db(), fmt::format("SELECT lock_yields > {} FROM pgtrickle.scheduler_status()", yields));
    EXPECT_TRUE(becomes_right("st"));
  }
  EXPECT_GE(history_count("st", "status = 'SKIPPED' AND refresh_reason LIKE 'gave way%'"), 1);
  EXPECT_EQ(history_count("st", "status = 'FAILED'"), 0);
}

TEST_F(Tenancy, YieldsToALockedTableAndNamesTheHolder) {
  schedule("st");
  schedule("other");
  Session holder = connect();
  holder.run("BEGIN; LOCK TABLE st");
  run(kChange);
  wait_for_status("st", fmt::format("blocked_by_pid = {0} AND stale_reason LIKE '%{0}%'", holder.pid()));
  EXPECT_TRUE(becomes_right("other"));
  wait_for_health("stale_tables", "severity = 'WARN' AND detail LIKE '%public.st%'");
  holder.run("COMMIT");
  EXPECT_TRUE(becomes_right("st"));
  wait_for_status("st", "blocked_by_pid IS NULL");
  EXPECT_GE(history_count("st", "status = 'SKIPPED'"), 1);
  EXPECT_EQ(history_count("st", "status = 'FAILED'"), 0);
}

TEST_F(Tenancy, FastTablesStayOnScheduleBesideASlowOne) {
  schedule_gated("slow");
  schedule("fast");
  run("UPDATE gate SET closed = true");
  const std::string worker = wait_for_sleeping_refresh("slow");
  for (int round = 0; round < 5; ++round) {
    run(kChange);
    ASSERT_TRUE(becomes_right("fast"));
  }
  EXPECT_EQ(wait_for_sleeping_refresh("slow"), worker);
  run("UPDATE gate SET closed = false");
  EXPECT_TRUE(becomes_right("slow"));
}

TEST_F(Tenancy, ConcurrencyIsCappedBelowTheWorkerCount) {
  set("pg_trickle.max_concurrent_refreshes", "1");
  schedule_gated("slow");
  schedule("fast");
  run("UPDATE gate SET closed = true");
  wait_for_sleeping_refresh("slow");
  run(kChange);
  wait_for_status("fast",
                  "now() - next_refresh_at > '0.5s' AND stale_reason LIKE '%max_concurrent_refreshes%'");
  // The queue is the cluster's, so it can also hold tables of other tests' databases.
  EXPECT_EQ(value("SELECT running_refreshes, queued_refreshes > 0 FROM pgtrickle.scheduler_status()"), "1|t");
  run("UPDATE gate SET closed = false");
  EXPECT_TRUE(becomes_right("fast"));
}

TEST_F(Tenancy, RefreshPastTheStatementCapFails) {
  schedule_gated("st");
  set("pg_trickle.scheduled_statement_timeout_ms", "300");
  run("UPDATE gate SET closed = true");
  wait_for_status("st", "last_error LIKE '%scheduled_statement_timeout_ms%'");
  run("UPDATE gate SET closed = false");
  wait_for_status("st", "consecutive_errors = 0");
}

TEST_F(TenancyCluster, DefersUnderLoadKeepsRefreshingAndRecovers) {
  set("pg_trickle.load_shed_threshold", "0.8");
  shell(fmt::format("pgbench --initialize --quiet '{}'", conninfo()));
  schedule("st", "200ms", "SELECT bid, sum(delta) AS total FROM pgbench_history GROUP BY bid");
  // With one branch, most clients are waiting for its row, however many cores there are.
  Process load(fmt::format("pgbench --no-vacuum --client=64 --time=60 '{}'", conninfo()));
  EXPECT_NO_THROW({
    wait_until(db(), "SELECT deferring AND deferred_refreshes > 0 FROM pgtrickle.scheduler_status()");
    wait_for_health("scheduler_load", "severity = 'WARN'");
    wait_until(db(),
               fmt::format("SELECT count(*) >= 2 FROM pgtrickle.get_refresh_history('st') "
                           "WHERE action = 'DIFFERENTIAL' AND status = 'COMPLETED' AND start_time > '{}'",
                           value("SELECT now()")));
    EXPECT_TRUE(
        db().is_true("SELECT deferring AND refresh_cpu_seconds > 0 FROM pgtrickle.scheduler_status()"));
  });
  run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'pgbench'");
  load.wait();
  EXPECT_TRUE(becomes_right("st"));
  // Other programs may keep the machine busy, but they cannot push its pressure this high.
  set("pg_trickle.load_shed_threshold", "0.99");
  wait_until(db(), "SELECT NOT deferring FROM pgtrickle.scheduler_status()");
}

TEST_F(TenancyCluster, ProgressiveRefreshIsAppliedExactlyOnceAcrossACrash) {
  set("pg_trickle.pipeline_batch_size", "5");
  run("CREATE TABLE events(n int)");
  run("SELECT pgtrickle.create_stream_table('st', 'SELECT n FROM events', '100ms', 'DIFFERENTIAL', "
      "visibility => 'progressive')");
  remember("st", "SELECT n FROM events");
  run("CREATE TABLE gate AS SELECT true AS closed;"
      "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
      "WHILE (SELECT closed FROM public.gate) AND (SELECT count(*) FROM public.st) > 20 "
      "LOOP PERFORM pg_sleep(0.02); END LOOP; RETURN NULL; END $$;"
      "CREATE TRIGGER stall AFTER INSERT ON st FOR EACH STATEMENT EXECUTE FUNCTION stall()");
  run("INSERT INTO events SELECT g % 50 FROM generate_series(1, 100) g");
  wait_for_sleeping_refresh("st");
  EXPECT_THAT(number("SELECT count(*) FROM st"), testing::AllOf(testing::Gt(0), testing::Le(20)));
  cluster().crash();
  cluster().start();
  reconnect();
  run("UPDATE gate SET closed = false");
  EXPECT_TRUE(becomes_right("st"));
  EXPECT_EQ(last_action(db(), "st"), "DIFFERENTIAL");
}

}  // namespace
}  // namespace pg_trickle::test
