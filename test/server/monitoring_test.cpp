#include "support/scheduled.hpp"

namespace pg_trickle::test {
namespace {

using Monitoring = ScheduledTest;
using HealthOfOwnCluster = ScheduledOwnClusterTest;
using testing::ElementsAre;

TEST_F(Monitoring, EveryPublicFunctionViewAndColumnHasADescription) {
  EXPECT_EQ(value(R"(
      SELECT coalesce(string_agg(name, ', '), '') FROM (
        SELECT proname, pronamespace, obj_description(oid, 'pg_proc') FROM pg_proc
        UNION ALL SELECT relname, relnamespace, obj_description(oid, 'pg_class') FROM pg_class
        UNION ALL SELECT attname, relnamespace, col_description(attrelid, attnum)
        FROM pg_attribute JOIN pg_class c ON c.oid = attrelid) objects(name, schema, description)
      WHERE schema = 'pgtrickle'::regnamespace AND description IS NULL)"),
            "");
}

TEST_F(Monitoring, HealthCheckAlwaysHasItsRows) {
  EXPECT_THAT(
      run("SELECT check_name FROM pgtrickle.health_check()"),
      ElementsAre("scheduler_running", "error_tables", "stale_tables", "buffer_growth", "scheduler_load",
                  "memory_budget", "recomputed_tables", "frozen_rows", "immediate_reads", "dead_rows"));
  wait_for_health("scheduler_running", "severity = 'OK'");
  wait_for_health("memory_budget", "detail ~ '^[a-z_]+ is at [0-9]+% of its ceiling'");
  EXPECT_EQ(
      number("SELECT sum(limit_bytes) FROM pgtrickle.memory_usage() WHERE component <> 'change_buffer'"),
      256 << 20);
}

TEST_F(Monitoring, ShowsWhatIsPendingAndWhatWasDone) {
  schedule("st", "manual");
  run("INSERT INTO src VALUES (11, 11), (12, 12)");
  EXPECT_EQ(value("SELECT stream_table, source_table, pending_rows, buffer_bytes > 0, captured_columns "
                  "FROM pgtrickle.change_buffer_sizes()"),
            "public.st|public.src|2|t|{id,v}");
  refresh("st");
  EXPECT_EQ(value("SELECT status, refresh_mode, is_populated, schedule, staleness < '1s', stale_reason "
                  "FROM pgtrickle.pgt_status()"),
            "ACTIVE|DIFFERENTIAL|t|manual|t|");
  EXPECT_EQ(value("SELECT pending_rows, differential_refreshes FROM pgtrickle.pg_stat_stream_tables"), "0|1");
}

TEST_F(Monitoring, BillsEachTableForItsOwnRefreshes) {
  run("CREATE TABLE kinds AS SELECT g AS kind, md5(g::text) AS label FROM generate_series(1, 20000) g; "
      "ANALYZE");
  schedule("labelled", "manual", "SELECT id, label FROM src JOIN kinds ON kind = v");
  schedule("above", "manual", "SELECT count(label) FROM labelled");
  const auto bill = [&](const char* column, const char* table) {
    return number(fmt::format(
        "SELECT ({})::bigint FROM pgtrickle.pg_stat_stream_tables WHERE name = 'public.{}'", column, table));
  };
  const auto cost_of_a_change = [&](const char* column) {
    const std::array before{bill(column, "labelled"), bill(column, "above")};
    run("INSERT INTO src SELECT max(id) + 1, 15000 FROM src");
    refresh("above");
    return std::array{bill(column, "labelled") - before[0], bill(column, "above") - before[1]};
  };
  using testing::AllOf, testing::Each, testing::ElementsAre, testing::Ge, testing::Gt, testing::Lt;
  EXPECT_THAT(cost_of_a_change("rows_read"), ElementsAre(AllOf(Ge(15000), Lt(20100)), AllOf(Gt(0), Lt(20))));
  run("CREATE INDEX ON kinds (kind)");
  EXPECT_THAT(cost_of_a_change("rows_read"), Each(AllOf(Gt(0), Lt(20))));
  EXPECT_THAT(cost_of_a_change("cpu_seconds * 1e6"), Each(Gt(0)));
  const std::string position = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint";
  const std::int64_t before = number(position);
  const auto wal = cost_of_a_change("wal_bytes");
  EXPECT_THAT(wal, Each(Gt(0)));
  EXPECT_LT(wal[0] + wal[1], number(position) - before);
  const std::string all = "SELECT cpu_seconds, wal_bytes, rows_read FROM pgtrickle.pg_stat_stream_tables";
  const Rows settled = run(all);
  refresh("above");
  EXPECT_EQ(run(all), settled);
}

TEST_F(HealthOfOwnCluster, FailingHousekeepingIsReported) {
  schedule("st");
  run("CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'frozen'; END $$;"
      "CREATE EVENT TRIGGER frozen ON ddl_command_start EXECUTE FUNCTION refuse();"
      "ALTER EVENT TRIGGER frozen ENABLE ALWAYS");
  run("INSERT INTO src SELECT generate_series(11, 50000)");
  wait_for_health("scheduler_running", "severity = 'WARN' AND detail ~ 'housekeeping'");
  EXPECT_TRUE(becomes_right("st"));
  run("DROP EVENT TRIGGER frozen");
  wait_until(db(), "SELECT buffer_bytes <= 8192 FROM pgtrickle.change_buffer_sizes()");
}

TEST_F(Monitoring, DrawsTheDependencyTree) {
  schedule("base", "manual");
  schedule("top", "manual", "SELECT id, base.v + src.v AS v FROM base JOIN src USING (id)");
  EXPECT_THAT(run("SELECT tree_line, node_type, depth, status FROM pgtrickle.dependency_tree()"),
              ElementsAre("public.top|stream_table|0|ACTIVE", "|- public.src|source_table|1|",
                          "`- public.base|stream_table|1|ACTIVE", "   `- public.src|source_table|2|"));
}

TEST_F(Monitoring, OwnersSeeTheirTablesAndMonitorsSeeAllButNoData) {
  Session owner = connect_as_new_role("watched_owner");
  Session monitor = connect_as_new_role("watching_monitor");
  run("GRANT pg_monitor TO watching_monitor");
  schedule("not_theirs");
  owner.run("CREATE TABLE secrets(word text)");
  owner.run(create_call("theirs", "SELECT word::int AS n FROM secrets", "AUTO", "100ms"));
  owner.run("INSERT INTO secrets VALUES ('swordfish')");
  wait_until(owner, "SELECT last_error LIKE '%swordfish%' FROM pgtrickle.pgt_status()");
  EXPECT_EQ(owner.value("SELECT name FROM pgtrickle.pg_stat_stream_tables"), "public.theirs");
  EXPECT_EQ(monitor.number("SELECT count(*) FROM pgtrickle.pg_stat_stream_tables"), 2);
  EXPECT_THAT(monitor.value("SELECT detail FROM pgtrickle.health_check() WHERE check_name = 'error_tables'"),
              testing::AllOf(HasSubstr("22P02"), Not(HasSubstr("swordfish"))));
}

}  // namespace
}  // namespace pg_trickle::test
