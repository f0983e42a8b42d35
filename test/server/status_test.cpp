// Status tells the truth, and costs can be known beforehand.
#include "support/gate.hpp"
#include "support/scheduled.hpp"

namespace pg_trickle::test {
namespace {

using Status = ScheduledTest;

TEST_F(Status, NamesAPausedUpstreamTable) {
  schedule("base");
  schedule("middle", "100ms", "TABLE base");
  schedule("top", "100ms", "TABLE middle");
  run("SELECT pgtrickle.pause_stream_table('base')");
  run(kChange);
  wait_for_status("top", "stale_reason ~ 'public.base is paused; call pgtrickle.resume_stream_table'");
  wait_for_health("stale_tables", "severity = 'WARN' AND detail ~ 'public.top.*public.base is paused'");
  run("SELECT pgtrickle.resume_stream_table('base')");
  wait_for_health("stale_tables", "severity = 'OK'");
}

TEST_F(Status, NamesAFailingUpstreamTable) {
  schedule("base", "100ms", "SELECT id, 1 / v AS v FROM src");
  schedule("top", "100ms", "TABLE base");
  run("UPDATE src SET v = 0");
  wait_for_health("stale_tables", "detail ~ 'public.top.*the refreshes of public.base are failing'");
}

TEST_F(Status, NamesAManualUpstreamTableThatFails) {
  schedule("base", "manual", "SELECT id, 1 / v AS v FROM src");
  schedule("top", "100ms", "TABLE base");
  run("UPDATE src SET v = 0");
  wait_for_health("stale_tables", "detail ~ 'public.top.*public.base is manual, and fails'");
  EXPECT_TRUE(fails(db(), refresh_call("top"), "22012", "while refreshing stream table public.base"));
}

TEST_F(Status, AReaderSeesStatusButNoDataAndNoSources) {
  Session reader = connect_as_new_role("status_reader");
  run("CREATE TABLE words(word text)");
  schedule("hidden");
  schedule("st", "100ms", "SELECT word::int FROM words");
  run("GRANT SELECT ON st TO status_reader; INSERT INTO words VALUES ('swordfish')");
  const std::string health = "FROM pgtrickle.health_check() WHERE check_name = 'error_tables'";
  wait_until(reader, "SELECT detail ~ 'public.st .SQLSTATE 22P02' AND detail !~ 'swordfish' " + health);
  EXPECT_EQ(reader.value("SELECT name FROM pgtrickle.pg_stat_stream_tables"), "public.st");
  EXPECT_EQ(reader.value("SELECT pgt_name FROM pgtrickle.pgt_stream_tables"), "st");
  EXPECT_EQ(
      reader.run(
          "SELECT 1 FROM pgtrickle.change_buffer_sizes() UNION SELECT 1 FROM pgtrickle.dependency_tree()"),
      Rows{});
  EXPECT_TRUE(fails(reader, "SELECT pgtrickle.explain_st('st')", "42501"));
}

TEST_F(Status, NamesASourceThatWasSwappedByRenames) {
  schedule("st", "manual");
  run("ALTER TABLE src RENAME TO old");
  wait_for_health("error_tables", "severity = 'OK'");
  run("CREATE TABLE src AS TABLE old");
  wait_for_health("error_tables", "severity = 'WARN' AND detail ~ 'public.st .not the present public.src'");
  run("SELECT pgtrickle.alter_stream_table('st', 'SELECT id, v FROM old')");
  wait_for_health("error_tables", "severity = 'OK'");
}

TEST_F(Status, OneFailingTableHidesNoOtherTrouble) {
  schedule("st", "manual");
  run("CREATE TABLE divisors AS SELECT 1 AS n");
  create("failing", "SELECT 1 / n AS share FROM divisors", "AUTO", "100ms");
  run("UPDATE divisors SET n = 0; ALTER TABLE src RENAME TO old; CREATE TABLE src AS TABLE old");
  wait_for_health("error_tables",
                  "detail ~ 'public.failing .division by zero' AND detail ~ 'public.st .not the present'");
}

TEST_F(Status, NamesAMissingTriggerPrivilege) {
  Session owner = connect_as_new_role("uncapturing");
  run("GRANT SELECT, TRIGGER ON src TO uncapturing");
  owner.run(create_call("st", kCopy));
  run("REVOKE TRIGGER ON src FROM uncapturing");
  wait_for_health("recomputed_tables",
                  "severity = 'WARN' AND detail ~ 'GRANT TRIGGER ON public.src TO uncapturing'");
}

TEST_F(Status, RebuildingAgainAndAgainIsAWarning) {
  schedule("st", "manual");
  create("by_choice", kCopy, "FULL");
  for (int i = 0; i < 3; ++i) {
    wait_for_health("recomputed_tables", "severity = 'OK'");
    run("TRUNCATE src; INSERT INTO src VALUES (1, 1)");
    EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
    refresh("by_choice");
  }
  wait_for_health(
      "recomputed_tables",
      "severity = 'WARN' AND detail ~ 'public.st .public.src was truncated' AND detail !~ 'by_choice'");
  run(kChange);
  EXPECT_TRUE(refreshes("st"));
  wait_for_health("recomputed_tables", "severity = 'OK'");
}

TEST_F(Status, ANewOwnerIsTheReasonForItsRebuild) {
  connect_as_new_role("heir");
  schedule("st", "manual", "SELECT sum(v) FROM src");
  run("GRANT ALL ON src TO heir; ALTER TABLE st OWNER TO heir");
  EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
  EXPECT_THAT(value("SELECT refresh_reason FROM pgtrickle.get_refresh_history('st', 1)"),
              HasSubstr("new owner"));
}

TEST_F(Status, AScheduleIsAnyInterval) {
  schedule("st", "PT0.1S");
  run(kChange);
  EXPECT_TRUE(becomes_right("st"));
  for (const std::string text :
       {"00:00:30", "PT30S", " @ 30 secs ", "0:00:30.000000", "1 mon 2 days", "P1Y"}) {
    run(fmt::format("SELECT pgtrickle.alter_stream_table('st', schedule => '{}')", text));
    EXPECT_EQ(
        value(fmt::format(
            "SELECT target_lag_seconds * interval '1s' = '{}' FROM pgtrickle.pg_stat_stream_tables", text)),
        "t")
        << text;
  }
  for (const char* text : {"00:00:00", "-00:00:30", "30 seconds ago", "P11Y", "PT", "infinity"})
    EXPECT_TRUE(fails(db(), create_call("bad", kCopy, "AUTO", text), "22023", "invalid schedule")) << text;
}

TEST_F(Status, ListsDefinitionsAndSizes) {
  schedule("\"My Totals\"", "manual", "SELECT sum(v) AS total FROM src");
  EXPECT_EQ(
      value(
          "SELECT pgt_relid::regclass, pgt_schema, pgt_name, defining_query ~ '^SELECT sum.*FROM src$', "
          "schedule, "
          "refresh_mode, visibility, frozen_where, status, is_populated, data_timestamp >= last_refresh_at, "
          "consecutive_errors FROM pgtrickle.pgt_stream_tables"),
      "\"My Totals\"|public|My Totals|t|manual|DIFFERENTIAL|atomic||ACTIVE|t|t|0");
  EXPECT_EQ(
      value(R"(SELECT table_bytes = pg_total_relation_size(relid), stage_bytes > 0, stage_bytes::text = value
                     FROM pgtrickle.pg_stat_stream_tables, pgtrickle.explain_st(name) WHERE property = 'stage 1 size')"),
      "t|t|t");
  Session migrator = connect();
  migrator.run("BEGIN; LOCK \"My Totals\", src");
  EXPECT_EQ(value("SELECT table_bytes, stage_bytes > 0 FROM pgtrickle.pg_stat_stream_tables"), "|t");
}

TEST_F(Status, ExplainsAQueryThatIsNoTableYet) {
  run("CREATE TABLE lines AS SELECT g AS id, g % 5000 AS src_id FROM generate_series(1, 20000) g; ANALYZE");
  const std::string query = "SELECT l.id, sum(v) FROM lines l LEFT JOIN src s ON s.id = src_id GROUP BY 1";
  const std::string explained = "pgtrickle.explain_query(" + literal("-- mine\n" + query + ";") + ")";
  const std::string relations = "SELECT count(*) FROM pg_class";
  const std::int64_t before = number(relations);
  run("BEGIN READ ONLY");
  const std::string rows = "SELECT property, CASE WHEN property !~ 'table|size|SQL' THEN value END FROM ";
  const Rows predicted = run(rows + explained);
  const std::int64_t estimate = number("SELECT value FROM " + explained + " WHERE property = 'stage 1 size'");
  run("COMMIT");
  EXPECT_EQ(number(relations), before);
  create("st", query, "AUTO");
  EXPECT_EQ(predicted, run(rows + "pgtrickle.explain_st('st')"));
  const std::int64_t real =
      number("SELECT value FROM pgtrickle.explain_st('st') WHERE property = 'stage 1 size'");
  EXPECT_THAT(estimate, testing::AllOf(testing::Gt(real / 2), testing::Lt(real * 2)));
}

TEST_F(Status, EstimatesSizesThatThePlannerCannot) {
  run("CREATE TABLE notes AS SELECT g AS id, md5(g::text) AS body FROM generate_series(1, 12000) g; ANALYZE");
  const auto total = [&](const std::string& explained) {
    return number("SELECT sum(value::bigint) FROM pgtrickle." + explained + " WHERE property ~ 'size$'");
  };
  for (const char* query :
       {"SELECT id / 8 AS thread, jsonb_agg(notes ORDER BY id) FROM notes GROUP BY 1",
        "SELECT id, repeat(body, 200) FROM notes WHERE id <= 3000",
        "SELECT id / 1000 AS part, string_agg(body, '' ORDER BY id) FROM notes GROUP BY 1",
        "SELECT id FROM notes WHERE length(body) = 32 AND id % 3 = id % 6"}) {
    const std::int64_t estimate = total("explain_query(" + literal(query) + ")");
    create("st", query, "AUTO");
    const std::int64_t real = total("explain_st('st')");
    EXPECT_THAT(estimate, testing::AllOf(testing::Gt(real / 2), testing::Lt(real * 2))) << query;
    run("SELECT pgtrickle.drop_stream_table('st')");
  }
  run("CREATE SEQUENCE tickets");
  EXPECT_GT(total("explain_query('SELECT nextval(''tickets'') FROM notes')"), 0);
  EXPECT_EQ(value("SELECT is_called FROM tickets"), "f");
  EXPECT_GT(total("explain_query('SELECT 1 / (id - 7) FROM notes')"), 0);
  const std::string endless = "SELECT count(*) FROM notes a, notes b, notes c";
  EXPECT_GT(total("explain_query(" + literal(endless) + ")"), 0);
  Session impatient = connect();
  impatient.run("SET statement_timeout = 100");
  EXPECT_TRUE(fails(impatient, "SELECT pgtrickle.explain_query(" + literal(endless) + ")", "57014"));
}

TEST_F(Status, ExplainsAnyQueryThatTheCallerMayRun) {
  Session analyst = connect_as_new_role("explaining");
  EXPECT_TRUE(fails(analyst, "SELECT pgtrickle.explain_query('TABLE src')", "42501"));
  EXPECT_TRUE(fails(analyst, "SELECT pgtrickle.explain_query('DELETE FROM src')", "0A000"));
  run("GRANT SELECT, TRIGGER ON src TO explaining");
  for (const char* query :
       {"SELECT", "SELECT random() FROM src", "SELECT id FROM src WHERE now() > to_timestamp(v)",
        "SELECT id, rank() OVER (ORDER BY v) FROM src EXCEPT SELECT count(DISTINCT v), 1 FROM src",
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION SELECT v FROM r JOIN src ON id = n) TABLE r"}) {
    EXPECT_TRUE(analyst.is_true(
        fmt::format("SELECT min(value::bigint) > 0 FROM pgtrickle.explain_query({}) WHERE property ~ 'size$'",
                    literal(query))))
        << query;
  }
}

TEST_F(Status, ShowsWorkThatIsNotCommitted) {
  Gate gate(connect());
  Session worker = connect();
  Session stranger = connect_as_new_role("onlooker");
  run("INSERT INTO src VALUES (13, 13)");
  const std::string progress =
      "SELECT pid, name, phase, stage, stages, rows_done FROM pgtrickle.refresh_progress()";
  const auto expect_phase = [&](const std::string& sql, const char* phase) {
    gate.hold(worker, sql);
    EXPECT_EQ(value(progress), fmt::format("{}|public.st|{}|2|2|0", worker.pid(), phase));
    EXPECT_EQ(stranger.run(progress), Rows{});
    gate.open();
    worker.finish();
    EXPECT_EQ(run(progress), Rows{});
  };
  expect_phase(create_call("st", "SELECT id, gate(max(v)) FROM src GROUP BY id"), "create");
  expect_phase("SELECT pgtrickle.repair_stream_table('st')", "rebuild");
  run("INSERT INTO src VALUES (14, 13)");
  expect_phase(refresh_call("st"), "refresh");
}

TEST_F(Status, CountsTheRowsDoneAndForgetsATerminatedRefresh) {
  Gate gate(connect());
  Session worker = connect();
  schedule("st", "manual");
  run(R"(CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM public.gate(NEW.id); RETURN NEW; END';
         CREATE TRIGGER pause BEFORE INSERT ON st FOR EACH ROW EXECUTE FUNCTION pause();
         INSERT INTO src SELECT g, g FROM generate_series(11, 20) g)");
  worker.run("SET pg_trickle.pipeline_batch_size = 2");
  gate.hold(worker, refresh_call("st"));
  EXPECT_EQ(number("SELECT rows_done FROM pgtrickle.refresh_progress()"), 2);
  run(fmt::format("SELECT pg_terminate_backend({})", worker.pid()));
  wait_until(db(), "SELECT count(*) = 0 FROM pgtrickle.refresh_progress()");
}

TEST_F(Status, DropIfExists) {
  run("SELECT pgtrickle.drop_stream_table('nowhere.st', if_exists => true)");
  EXPECT_THAT(db().take_notices(), HasSubstr("skipping"));
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.drop_stream_table('src', if_exists => true)", "42809"));
  schedule("st", "manual");
  run("SELECT pgtrickle.drop_stream_table('st', if_exists => true)");
  EXPECT_TRUE(fails(db(), "SELECT pgtrickle.drop_stream_table('st')", "42P01"));
}

TEST_F(Status, MaintainAllowsARefresh) {
  if (number("SHOW server_version_num") < 170000) GTEST_SKIP() << "MAINTAIN came with PostgreSQL 17";
  Session maintainer = connect_as_new_role("maintainer");
  schedule("st", "manual");
  run(kChange);
  EXPECT_TRUE(fails(maintainer, refresh_call("st"), "42501"));
  run("GRANT MAINTAIN ON st TO maintainer");
  maintainer.run(refresh_call("st"));
  EXPECT_TRUE(is_right("st"));
  EXPECT_EQ(last_action(db(), "st"), "DIFFERENTIAL");
}

}  // namespace
}  // namespace pg_trickle::test
