// A change reaches a row if it committed before the row froze, whenever the refresh comes.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

// The rows of `moment` freeze between two refreshes, as in an outage.
class Freezing : public DatabaseTest {
 protected:
  using Queries = std::map<std::string, std::string>;

  static std::string freezing_call(const std::string& name, const std::string& query,
                                   const std::string& condition) {
    const char* mode = name.starts_with("full") ? "FULL" : name.starts_with("current") ? "IMMEDIATE" : "AUTO";
    return fmt::format("SELECT pgtrickle.create_stream_table('{}', {}, 'manual', '{}', frozen_where => {});",
                       name, literal(query), mode, literal(condition));
  }

  // Runs the statements before that moment, and starts again with a later one if the machine was too slow.
  void before_freezing(const Queries& queries, const std::vector<std::string>& statements) {
    std::string calls;
    for (const auto& [name, query] : queries) calls += freezing_call(name, query, "at < now()");
    for (int milliseconds = 250 + 100 * static_cast<int>(queries.size());; milliseconds *= 2) {
      run(fmt::format(R"(DROP SCHEMA public CASCADE; CREATE SCHEMA public;
           CREATE TABLE moment AS SELECT clock_timestamp() + interval '{} ms' AS at;
           CREATE TABLE device(device int PRIMARY KEY, factor int); INSERT INTO device VALUES (1, 1), (2, 1);
           CREATE TABLE tick(at timestamptz, device int, n int, note text) PARTITION BY RANGE (at);
           ALTER TABLE tick ALTER note SET STORAGE EXTERNAL;
           CREATE TABLE near PARTITION OF tick FOR VALUES FROM (MINVALUE) TO ('2900-01-01');
           CREATE TABLE far PARTITION OF tick FOR VALUES FROM ('2900-01-01') TO (MAXVALUE);
           INSERT INTO tick SELECT at, 1, n, repeat('x', 9000) FROM moment, generate_series(1, 3) n;
           INSERT INTO tick VALUES ('2999-01-01', 9, 1), ('2999-01-01', 9, 2);
           CREATE TABLE plain AS TABLE tick; {})",
                      milliseconds, calls));
      for (const std::string& statement : statements) run(statement);
      if (value("SELECT at > now() FROM moment") == "t") break;
    }
    wait_until(db(), "SELECT at < now() FROM moment");
  }

  Rows totals(const std::string& table) {
    return run(fmt::format("SELECT device, total FROM {} ORDER BY 1, 2", table));
  }
  Rows after_refresh(const std::string& table, const std::string& action = "DIFFERENTIAL") {
    refresh(table);
    EXPECT_EQ(last_action(db(), table), action) << table;
    EXPECT_EQ(value(fmt::format("SELECT * FROM pgtrickle.verify_stream_table('{}')", table)), "0|0") << table;
    return totals(table);
  }
  std::string health() {
    return value("SELECT severity, detail FROM pgtrickle.health_check() WHERE check_name = 'frozen_rows'");
  }

  static constexpr const char* kSums = "SELECT at, device, sum(n) AS total FROM tick GROUP BY 1, 2";
  static constexpr const char* kLists =
      "SELECT at, device, array_agg(n ORDER BY n) AS total FROM tick GROUP BY 1, 2";
  static constexpr const char* kWrite =
      "INSERT INTO tick SELECT at, device, 10 FROM moment, generate_series(1, 2) device;"
      "UPDATE near SET n = 4 WHERE n = 3";
};

TEST_F(Freezing, ChangesInTimeArriveAndLateOnesDoNot) {
  before_freezing({{"sums", kSums},
                   {"full_sums", kSums},
                   {"current_sums", kSums},
                   {"lists", kLists},
                   {"least", "SELECT at, device, min(n) AS total FROM tick GROUP BY 1, 2"},
                   {"copy", "SELECT at, device, n AS total FROM tick"}},
                  {kWrite, "DELETE FROM near WHERE n = 1"});
  run("UPDATE near SET n = 0 WHERE n = 4; INSERT INTO tick SELECT at, 3, 3 FROM moment");
  run("DELETE FROM tick WHERE n IN (1, 10) OR (n = 2 AND device = 1)");
  const Rows sums{"1|16", "2|10", "9|2"};
  EXPECT_EQ(totals("current_sums"), sums);
  EXPECT_THAT(run("EXPLAIN (ANALYZE) TABLE current_sums"), testing::Contains(HasSubstr("Changes Folded")));
  run("BEGIN ISOLATION LEVEL SERIALIZABLE");
  EXPECT_EQ(totals("current_sums"), sums);
  run("COMMIT");
  EXPECT_EQ(after_refresh("current_sums"), sums);
  EXPECT_EQ(after_refresh("sums"), sums);
  EXPECT_EQ(after_refresh("full_sums", "FULL"), sums);
  EXPECT_EQ(after_refresh("lists"), (Rows{"1|{2,4,10}", "2|{10}", "9|{2}"}));
  EXPECT_EQ(after_refresh("least"), (Rows{"1|2", "2|10", "9|2"}));
  EXPECT_EQ(after_refresh("copy"), (Rows{"1|2", "1|4", "1|10", "2|10", "9|2"}));
  run(kWrite);
  EXPECT_EQ(after_refresh("sums"), sums);
  EXPECT_THAT(health(), testing::AllOf(HasSubstr("public.copy (2 changes"), testing::Not(HasSubstr("gap"))));
}

TEST_F(Freezing, SoDoChangesToATableThatIsJoinedIn) {
  const std::string query =
      "SELECT at, device, sum(n * factor) AS total FROM tick {} JOIN device USING (device) GROUP BY 1, 2";
  before_freezing({{"joined", fmt::format(fmt::runtime(query), "")},
                   {"padded", fmt::format(fmt::runtime(query), "LEFT")}},
                  {kWrite, "UPDATE device SET factor = 2"});
  run("UPDATE device SET factor = 1; DELETE FROM device WHERE device = 2; INSERT INTO device VALUES (9, 5)");
  run("DELETE FROM near WHERE n = 1");
  for (const char* table : {"joined", "padded"})
    EXPECT_EQ(after_refresh(table), (Rows{"1|34", "2|20", "9|15"}));
}

TEST_F(Freezing, AMoveToAnotherPartitionIsCountedOnce) {
  before_freezing({{"sums", kSums}}, {"UPDATE tick SET at = '2999-01-01' WHERE n = 3"});
  EXPECT_EQ(after_refresh("sums"), (Rows{"1|3", "1|3", "9|3"}));
}

TEST_F(Freezing, APartitionThatGoesLateLeavesItsChanges) {
  before_freezing({{"sums", kSums}},
                  {"INSERT INTO tick SELECT at, 2, 10 FROM moment", "UPDATE near SET n = 4 WHERE n = 3"});
  run("INSERT INTO tick SELECT at, 1, 100 FROM moment");
  run("DROP TABLE near");
  run("CREATE TABLE passing AS SELECT at, 1 AS device, 100 AS n, '' AS note FROM moment;"
      "ALTER TABLE tick ATTACH PARTITION passing DEFAULT; UPDATE passing SET n = 0");
  EXPECT_EQ(after_refresh("sums"), (Rows{"1|7", "2|10", "9|3"}));
  EXPECT_THAT(health(), testing::AllOf(HasSubstr("public.sums (1 change"), testing::Not(HasSubstr("gap"))));
}

TEST_F(Freezing, OneThatGoesInTimeTakesItsRows) {
  for (const char* removal :
       {"DROP TABLE near", "ALTER TABLE tick DETACH PARTITION near CONCURRENTLY", "TRUNCATE near"}) {
    before_freezing({{"sums", kSums}}, {kWrite, removal});
    run("CREATE TABLE rest PARTITION OF tick DEFAULT; INSERT INTO tick SELECT at, 1, 100 FROM moment");
    EXPECT_EQ(after_refresh("sums"), Rows{"9|3"}) << removal;
  }
}

TEST_F(Freezing, NotWritesToAPartitionThatLeftEarlier) {
  run(R"(CREATE TABLE tick(at timestamptz, device int, n int) PARTITION BY RANGE (at);
         CREATE TABLE near PARTITION OF tick FOR VALUES FROM (MINVALUE) TO (MAXVALUE))");
  run(freezing_call("sums", kSums, "at < now()"));
  run("ALTER TABLE tick DETACH PARTITION near CONCURRENTLY");
  refresh("sums");
  run("INSERT INTO near VALUES (now() + interval '1 ms', 1, 1)");
  wait_until(db(), "SELECT at < now() FROM near");
  refresh("sums");
  EXPECT_EQ(run("TABLE sums"), Rows{});
}

TEST_F(Freezing, AnIntendedRebuildLosesNoPendingChange) {
  for (const char* rebuild :
       {"SELECT pgtrickle.repair_stream_table('sums')", "ALTER TABLE tick ALTER device TYPE bigint",
        "SELECT pgtrickle.alter_stream_table('sums', 'SELECT at, device, sum(n + 0) AS total FROM tick GROUP "
        "BY 1, 2')",
        "SELECT pgtrickle.alter_stream_table('sums', refresh_mode => 'FULL')",
        "ALTER TABLE sums DISABLE TRIGGER pgtrickle_guard"}) {
    before_freezing({{"sums", kSums}}, {kWrite, "DELETE FROM near WHERE n < 3"});
    run("DELETE FROM near WHERE n = 10");
    run(rebuild);
    refresh("sums");
    EXPECT_EQ(totals("sums"), (Rows{"1|14", "2|10", "9|3"})) << rebuild;
    EXPECT_THAT(health(), HasSubstr("OK")) << rebuild;
  }
}

TEST_F(Freezing, AfterAGapTheRowWithMoreSourceRowsStaysAndIsNamed) {
  before_freezing(
      {{"gained", kSums}, {"lost", "SELECT at, device, sum(n) AS total FROM plain GROUP BY 1, 2"}},
      {"ALTER TABLE near DISABLE TRIGGER ALL; ALTER TABLE plain DISABLE TRIGGER ALL", kWrite,
       "DELETE FROM plain WHERE n = 1"});
  EXPECT_EQ(after_refresh("gained", "REINITIALIZE"), (Rows{"1|17", "2|10", "9|3"}));
  EXPECT_EQ(after_refresh("lost", "REINITIALIZE"), (Rows{"1|6", "9|2"}));
  EXPECT_THAT(health(), testing::AllOf(HasSubstr("WARN"), HasSubstr("public.gained where (at <")));
  run("SELECT pgtrickle.accept_frozen('gained'), pgtrickle.recompute_frozen('lost', 'device = 2')");
  const std::string named = health();
  EXPECT_THAT(named, Not(HasSubstr("public.gained")));
  const std::string condition = named.substr(named.rfind(" where ") + 7);
  EXPECT_EQ(number(fmt::format("SELECT pgtrickle.recompute_frozen('lost', {})", literal(condition))), 1);
  EXPECT_EQ(totals("lost"), (Rows{"1|5", "9|2"}));
  EXPECT_THAT(health(), HasSubstr("OK"));
}

TEST_F(Freezing, ALostPartitionIsAGapWhereGroupsAreReadAgain) {
  before_freezing({{"lists", kLists}}, {kWrite});
  run("DROP TABLE near");
  EXPECT_EQ(after_refresh("lists"), (Rows{"1|{1,2,3}", "9|{1,2}"}));
  EXPECT_THAT(health(), HasSubstr("public.lists"));
}

TEST_F(Freezing, ATruncateInTimeReachesThem) {
  before_freezing({{"sums", "SELECT at, device, sum(n) AS total FROM plain GROUP BY 1, 2"}},
                  {"TRUNCATE plain", "INSERT INTO plain SELECT at, 1, 1 FROM moment"});
  run("DELETE FROM plain");
  EXPECT_EQ(after_refresh("sums", "REINITIALIZE"), Rows{"1|1"});
  EXPECT_THAT(health(), HasSubstr("OK"));
}

TEST_F(Freezing, VacuumFullLosesNoChangeThatLeftALongValueAlone) {
  const std::string query = "SELECT at, device, sum(n + length(note)) AS total FROM {} GROUP BY 1, 2";
  before_freezing({{"of_tick", fmt::format(fmt::runtime(query), "tick")}}, {"UPDATE near SET n = n + 10"});
  run("ALTER TABLE plain ALTER note SET STORAGE EXTERNAL; UPDATE plain SET note = note || 'y'");
  create("unfrozen", fmt::format(fmt::runtime(query), "plain"));
  run("UPDATE plain SET n = 0");
  run("VACUUM FULL tick, plain");
  run("DELETE FROM tick WHERE n = 11; DELETE FROM plain WHERE ctid = '(0,1)'");
  EXPECT_EQ(after_refresh("of_tick"), (Rows{"1|27036", "9|"}));
  EXPECT_TRUE(refreshes("unfrozen"));
}

TEST_F(Freezing, WaitsForAPausedTableUpstream) {
  before_freezing(
      {{"a_sums", kSums}, {"b_totals", "SELECT at, 0 AS device, sum(total) AS total FROM a_sums GROUP BY 1"}},
      {"SELECT pgtrickle.refresh_stream_table('b_totals')", kWrite});
  run("SELECT pgtrickle.pause_stream_table('a_sums')");
  refresh("b_totals");
  run("SELECT pgtrickle.resume_stream_table('a_sums')");
  refresh("b_totals");
  EXPECT_EQ(value("SELECT total FROM b_totals JOIN moment USING (at)"), "27");
}

TEST_F(Freezing, ARestoreKeepsErasuresAndCountsPendingInserts) {
  before_freezing({{"erased", kSums}, {"pending", kSums}}, {kWrite});
  refresh("erased");
  run("DELETE FROM erased WHERE device < 9");
  const auto target = Cluster::create();
  shell(fmt::format("pg_dump '{}' | psql --no-psqlrc --set=ON_ERROR_STOP=1 '{}'", conninfo(),
                    target->conninfo()));
  Session restored = target->connect();
  EXPECT_EQ(restored.run(refresh_call("erased") + "; SELECT device FROM erased"), Rows{"9"});
  EXPECT_EQ(restored.run(refresh_call("pending") + "; SELECT total FROM pending ORDER BY device"),
            (Rows{"17", "10", "3"}));
}

TEST_F(Freezing, AChangeThatClosesARowIsAppliedAndIsItsLast) {
  run("CREATE TABLE ticket(id int PRIMARY KEY, status text, n int);"
      "INSERT INTO ticket SELECT id, 'open', 0 FROM generate_series(1, 4) id");
  const std::vector<std::string> tables{"often", "seldom", "full_copy", "current_copy"};
  for (const std::string& table : tables) run(freezing_call(table, "TABLE ticket", "status = 'closed'"));
  for (const char* change :
       {"UPDATE ticket SET status = 'closed', n = 1 WHERE id < 4", "DELETE FROM ticket WHERE id = 1",
        "UPDATE ticket SET status = 'open', n = 2", "UPDATE ticket SET status = 'closed', n = 3 WHERE id = 2",
        "INSERT INTO ticket VALUES (5, 'closed', 4)", "UPDATE ticket SET n = 5"}) {
    run(change);
    refresh("often");
    EXPECT_EQ(last_action(db(), "often"), "DIFFERENTIAL") << change;
    EXPECT_EQ(run("TABLE current_copy ORDER BY 1"), run("TABLE often ORDER BY 1")) << change;
  }
  const Rows expected{"1|closed|1", "2|closed|1", "3|closed|1", "4|open|5", "5|closed|4"};
  run("BEGIN ISOLATION LEVEL SERIALIZABLE");
  EXPECT_EQ(run("TABLE current_copy ORDER BY 1"), expected);
  run("COMMIT");
  for (const std::string& table : tables) {
    EXPECT_EQ(value(fmt::format("SELECT * FROM pgtrickle.verify_stream_table('{}')", table)), "0|0") << table;
    EXPECT_EQ(run(fmt::format("TABLE {} ORDER BY 1", table)), expected) << table;
  }
  run("ALTER TABLE ticket DISABLE TRIGGER ALL; UPDATE ticket SET status = 'closed', n = 6 WHERE id = 4");
  refresh("often");
  EXPECT_EQ(run("SELECT n FROM often ORDER BY id"), (Rows{"1", "1", "1", "6", "4"}));
}

TEST_F(Freezing, AClosedGroupHasWhatItHadThen) {
  run(R"(CREATE TABLE ticket(id int PRIMARY KEY, status text); INSERT INTO ticket VALUES (1, 'open'), (2, 'open');
         CREATE TABLE work(id int, n int); INSERT INTO work VALUES (1, 1), (1, 1), (2, 1))");
  run(freezing_call("billed", "SELECT id, status, sum(n) FROM ticket JOIN work USING (id) GROUP BY 1, 2",
                    "status = 'closed'"));
  for (const char* change :
       {"UPDATE ticket SET status = 'closed' WHERE id = 1", "INSERT INTO work VALUES (1, 1), (2, 1)",
        "UPDATE ticket SET status = 'closed'", "DELETE FROM work WHERE id = 2"})
    run(change);
  refresh("billed");
  EXPECT_EQ(run("TABLE billed ORDER BY 1"), (Rows{"1|closed|2", "2|closed|2"}));
}

TEST_F(Freezing, ARowThatIsMovedIntoThePastFreezesThere) {
  run("CREATE TABLE task(id int PRIMARY KEY, due date); INSERT INTO task VALUES (1, '2999-01-01')");
  run(freezing_call("copy", "TABLE task", "due < current_date"));
  run("UPDATE task SET due = '2000-01-01'; DELETE FROM task");
  refresh("copy");
  EXPECT_EQ(run("TABLE copy"), Rows{"1|2000-01-01"});
}

TEST_F(Freezing, AReadAfterRetentionGivesWhatTheRefreshWill) {
  before_freezing({{"current_sums", kSums}}, {kWrite, "DELETE FROM near WHERE n = 1"});
  run("DELETE FROM tick WHERE n = 2");
  run("DROP TABLE near");
  const Rows sums{"1|16", "2|10", "9|1"};
  EXPECT_EQ(totals("current_sums"), sums);
  EXPECT_EQ(after_refresh("current_sums"), sums);
}

TEST_F(Freezing, SoDoesOneThatJoinsAnImmediateTable) {
  before_freezing({{"current_device", "SELECT device, factor, timestamptz 'infinity' AS at FROM device"},
                   {"current_sums",
                    "SELECT t.at, device, sum(n * factor) AS total FROM tick t JOIN current_device USING "
                    "(device) GROUP BY 1, 2"}},
                  {kWrite, "DELETE FROM near WHERE n = 1"});
  run("DROP TABLE near");
  const Rows sums{"1|16", "2|10"};
  EXPECT_EQ(totals("current_sums"), sums);
  EXPECT_EQ(after_refresh("current_sums"), sums);
}

TEST_F(Freezing, RetentionAboveAnImmediateTableTakesNoRowFromARead) {
  before_freezing({},
                  {"SELECT pgtrickle.create_stream_table('up', 'SELECT at, device, n FROM tick', 'manual', "
                   "'IMMEDIATE')",
                   freezing_call("current_sums", "SELECT at, device, sum(n) AS total FROM up GROUP BY 1, 2",
                                 "at < now()")});
  run("DROP TABLE near");
  const Rows sums{"1|6", "9|3"};
  EXPECT_EQ(totals("current_sums"), sums);
  refresh("current_sums");
  EXPECT_EQ(totals("current_sums"), sums);
}

// What the joined change did to the partition's rows cannot be known without them.
TEST_F(Freezing, ALostPartitionIsAGapWhereAJoinedTableHasChanged) {
  before_freezing(
      {{"joined",
        "SELECT at, device, sum(n * factor) AS total FROM tick JOIN device USING (device) GROUP BY 1, 2"}},
      {"UPDATE device SET factor = 2"});
  run("DROP TABLE near");
  refresh("joined");
  EXPECT_EQ(totals("joined"), Rows{"1|6"});
  EXPECT_THAT(health(), HasSubstr("public.joined where (at <"));
  run("SELECT pgtrickle.accept_frozen('joined')");
  EXPECT_THAT(health(), HasSubstr("OK"));
}

TEST_F(Freezing, AParallelReadDoesNotFailOnARowThatTheQueryLeavesOut) {
  run("CREATE TABLE note(id int PRIMARY KEY, body text); INSERT INTO note VALUES (1, '1'), (2, '200');"
      "CREATE TABLE many AS SELECT generate_series(1, 1000) AS id; ANALYZE many");
  run(freezing_call("current_cast", "SELECT id, body::int AS n FROM note WHERE body ~ '^[0-9]+$'",
                    "n < 100"));
  run(freezing_call("current_text", "SELECT id, body FROM note WHERE body ~ '^[0-9]+$'", "body::int < 100"));
  run("INSERT INTO note VALUES (3, 'abc'), (4, '400'); UPDATE note SET body = '2' WHERE id = 2");
  run("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0");
  run("BEGIN ISOLATION LEVEL SERIALIZABLE");
  for (const char* table : {"current_cast", "current_text"}) {
    const std::string read = fmt::format("SELECT * FROM {} JOIN many USING (id) ORDER BY 1", table);
    EXPECT_THAT(run("EXPLAIN " + read), testing::Contains(HasSubstr("Gather")));
    EXPECT_EQ(run(read), (Rows{"1|1", "2|2", "4|400"}));
  }
  run("COMMIT");
}

TEST_F(Freezing, AnUnrelatedPartitionThatArrivesHidesNothing) {
  before_freezing({{"sums", kSums}},
                  {kWrite, "ALTER TABLE tick DETACH PARTITION far",
                   "ALTER TABLE tick ATTACH PARTITION far FOR VALUES FROM ('2900-01-01') TO (MAXVALUE)"});
  run("DROP TABLE near");
  EXPECT_EQ(after_refresh("sums"), (Rows{"1|17", "2|10", "9|3"}));
  EXPECT_THAT(health(), HasSubstr("OK"));
}

TEST_F(Freezing, APartitionThatLeavesLateAndReturnsKeepsItsChangesOrIsNamed) {
  before_freezing({{"sums", kSums}, {"lists", kLists}},
                  {"DROP TABLE near", refresh_call("sums"), refresh_call("lists"),
                   "SELECT pgtrickle.accept_frozen('lists')", "CREATE TABLE rest PARTITION OF tick DEFAULT",
                   "INSERT INTO tick SELECT at, 1, 5 FROM moment"});
  run("ALTER TABLE tick DETACH PARTITION rest");
  run("ALTER TABLE tick ATTACH PARTITION rest DEFAULT");
  refresh("sums");
  EXPECT_EQ(totals("sums"), (Rows{"1|5", "9|3"}));
  refresh("lists");
  EXPECT_THAT(health(), HasSubstr("public.lists"));
}

// It may still have had its triggers.
TEST_F(Freezing, WhatATableGainedWhileDetachedComesOnlyWithItsReturn) {
  for (const std::string detach :
       {"ALTER TABLE tick DETACH PARTITION near", "ALTER TABLE tick DETACH PARTITION near CONCURRENTLY"}) {
    for (const std::string late : {"", "DELETE FROM near;", "TRUNCATE near;"}) {
      before_freezing({{"sums", kSums}},
                      {detach, refresh_call("sums"), "INSERT INTO near SELECT at, 2, 5 FROM moment"});
      run(late + "ALTER TABLE tick ATTACH PARTITION near FOR VALUES FROM (MINVALUE) TO ('2900-01-01')");
      refresh("sums");
      EXPECT_EQ(totals("sums"), Rows{"9|3"}) << detach << "; " << late;
    }
  }
}

TEST_F(Freezing, APartitionThatCameInTimeAndWentUnreadIsNamed) {
  before_freezing({{"sums", kSums}},
                  {"DROP TABLE near", refresh_call("sums"),
                   "CREATE TABLE rest AS SELECT at, 1 AS device, 5 AS n, '' AS note FROM moment",
                   "ALTER TABLE tick ATTACH PARTITION rest DEFAULT"});
  run("DROP TABLE rest");
  refresh("sums");
  EXPECT_THAT(health(), HasSubstr("public.sums"));
}

TEST_F(Freezing, APartitionThatWentUnreadIsNamedForTheTimeThatItBeganEmptyToo) {
  const std::string attach = "ALTER TABLE tick ATTACH PARTITION rest DEFAULT;";
  const std::string insert = "INSERT INTO tick SELECT at, 1, 5 FROM moment";
  for (const auto& [in_time, late] : std::vector<std::pair<std::string, std::string>>{
           {"CREATE TABLE rest AS TABLE plain; DELETE FROM rest WHERE device = 9;" + attach + "TRUNCATE rest",
            ""},
           {"CREATE TABLE rest PARTITION OF tick DEFAULT",
            "ALTER TABLE tick DETACH PARTITION rest;" + attach}}) {
    before_freezing({{"sums", kSums}, {"full_sums", kSums}},
                    {"DROP TABLE near", refresh_call("sums"), refresh_call("full_sums"), in_time, insert});
    run(late + "DROP TABLE rest");
    for (const std::string table : {"sums", "full_sums"}) {
      refresh(table);
      EXPECT_EQ(
          value(fmt::format("SELECT extract(epoch FROM at - '2000-01-01 00:00Z') * 1e6 "
                            "BETWEEN doubted_from AND doubted_to FROM moment, pgtrickle_store.{}_query_of",
                            table)),
          "t")
          << table << ": " << in_time;
    }
  }
}

TEST_F(Freezing, AJoinedPartitionThatArrivesLateAndIsEmptiedAddsNothing) {
  before_freezing({{"sums",
                    "SELECT p.at, device, sum(t.n) AS total FROM plain p JOIN tick t USING (device) WHERE "
                    "p.n = 1 GROUP BY 1, 2"}},
                  {});
  run("CREATE TABLE rest AS SELECT NULL::timestamptz AS at, 1 AS device, 100 AS n, '' AS note;"
      "ALTER TABLE tick ATTACH PARTITION rest DEFAULT");
  run("DELETE FROM rest");
  refresh("sums");
  EXPECT_EQ(totals("sums"), (Rows{"1|6", "9|3"}));
}

TEST_F(Freezing, ADeleteThatAnUpstreamTableStoredInTimeArrives) {
  before_freezing(
      {}, {create_call("up", "SELECT at, device, n FROM plain"),
           freezing_call("sums", "SELECT at, device, sum(n) AS total FROM up GROUP BY 1, 2", "at < now()"),
           "DELETE FROM plain WHERE n = 3", refresh_call("up")});
  EXPECT_EQ(after_refresh("sums"), (Rows{"1|3", "9|3"}));
}

TEST_F(Freezing, AParallelReadSeesTheClock) {
  before_freezing({{"current_sums", kSums}}, {kWrite});
  run("DELETE FROM near; SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0;"
      "SET min_parallel_table_scan_size = 0");
  const std::string read =
      "SELECT total FROM current_sums WHERE device IN (SELECT device FROM device) ORDER BY 1";
  run("BEGIN ISOLATION LEVEL SERIALIZABLE; SET enable_nestloop = off");
  EXPECT_THAT(run("EXPLAIN " + read), testing::Contains(HasSubstr("Gather")));
  EXPECT_EQ(run(read), (Rows{"10", "17"}));
  run("COMMIT");
}

// Ticket 0 was closed from the start.
class Closing : public Freezing {
 protected:
  void SetUp() override {
    Freezing::SetUp();
    run("CREATE TABLE ticket(id int PRIMARY KEY, status text); CREATE TABLE work(id int, n int);"
        "INSERT INTO ticket VALUES (0, 'closed'), (1, 'open'), (2, 'open')");
  }
  void keep(const std::string& name, const std::string& query = "TABLE ticket") {
    run(freezing_call(name, query, "status = 'closed'"));
  }
  Rows rows(const std::string& table) { return run(fmt::format("TABLE {} ORDER BY 1, 2", table)); }
  void after_each_write(const std::string& statement) {
    run("CREATE FUNCTION react() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN " + statement +
        "; RETURN NULL; END $$;"
        "CREATE TRIGGER a AFTER INSERT OR UPDATE ON ticket EXECUTE FUNCTION react()");
  }

  static constexpr const char* kClose = "UPDATE ticket SET status = 'closed' WHERE id = 1";
  static constexpr const char* kBilled =
      "SELECT id, status, sum(n) FROM ticket JOIN work USING (id) GROUP BY 1, 2";
  const Rows closed_{"1|closed", "2|open"};
};

TEST_F(Closing, IsSeenFromATrigger) {
  keep("copy");
  keep("current_copy");
  run("DELETE FROM copy WHERE id = 0; DELETE FROM current_copy WHERE id = 0; CREATE TABLE seen(LIKE ticket)");
  after_each_write("REFRESH MATERIALIZED VIEW copy; DELETE FROM seen; INSERT INTO seen TABLE current_copy");
  run(kClose);
  for (const char* table : {"copy", "seen"}) EXPECT_EQ(rows(table), closed_) << table;
  run("INSERT INTO ticket VALUES (3, 'closed')");
  for (const char* table : {"copy", "seen"})
    EXPECT_EQ(rows(table), (Rows{"1|closed", "2|open", "3|closed"})) << table;
}

TEST_F(Closing, IsSeenThroughAnImmediateTable) {
  run("SELECT pgtrickle.create_stream_table('up', 'TABLE ticket', 'manual', 'IMMEDIATE')");
  keep("current_copy", "TABLE up");
  run("DELETE FROM current_copy WHERE id = 0");
  run(kClose);
  run("BEGIN ISOLATION LEVEL SERIALIZABLE");
  EXPECT_EQ(rows("current_copy"), closed_);
  run("COMMIT");
}

TEST_F(Closing, ALateChangeIsNotTakenForOne) {
  run("ALTER TABLE ticket ADD note text; INSERT INTO work VALUES (0, 1);"
      "SELECT pgtrickle.create_stream_table('up', 'TABLE ticket', 'manual', 'IMMEDIATE')");
  keep("current_copy", "TABLE up");
  keep("counted", "SELECT note, status, count(*) FROM ticket GROUP BY 1, 2");
  after_each_write("REFRESH MATERIALIZED VIEW counted");
  run("UPDATE ticket SET note = 'late' WHERE id = 0");
  run("BEGIN ISOLATION LEVEL SERIALIZABLE");
  EXPECT_EQ(run("TABLE current_copy ORDER BY 1"), (Rows{"0|closed|", "1|open|", "2|open|"}));
  run("COMMIT");
  refresh("counted");
  EXPECT_EQ(rows("counted"), (Rows{"|closed|1", "|open|2"}));
}

TEST_F(Closing, OnTheOptionalSideOfAJoinCanBeErased) {
  run("INSERT INTO work VALUES (0, 1), (1, 2); ALTER TABLE work ADD PRIMARY KEY (n)");
  keep("lines", "SELECT n, status FROM work LEFT JOIN ticket USING (id)");
  run("DELETE FROM lines WHERE n = 1; INSERT INTO work VALUES (1, 3)");
  refresh("lines");
  EXPECT_EQ(rows("lines"), (Rows{"2|open", "3|open"}));
}

TEST_F(Closing, AnErasedRowStaysErasedThroughAGapAndARestore) {
  run("INSERT INTO work VALUES (0, 1), (1, 2); ALTER TABLE work ADD PRIMARY KEY (n)");
  const Queries queries{{"copy", "TABLE ticket"},
                        {"current_copy", "TABLE ticket"},
                        {"full_copy", "TABLE ticket"},
                        {"billed", kBilled},
                        {"keyless", "SELECT id + 0 AS id, status FROM ticket"},
                        {"padded", "SELECT n, work.id, status FROM work LEFT JOIN ticket USING (id)"}};
  for (const auto& [name, query] : queries) {
    keep(name, query);
    run(fmt::format("DELETE FROM {} WHERE id = 0", name));
  }
  run("ALTER TABLE ticket DISABLE TRIGGER ALL; INSERT INTO ticket VALUES (3, 'closed');"
      "INSERT INTO work VALUES (3, 3);" +
      std::string(kClose));
  const auto target = Cluster::create();
  shell(fmt::format("pg_dump '{}' | psql --no-psqlrc --set=ON_ERROR_STOP=1 '{}'", conninfo(),
                    target->conninfo()));
  Session restored = target->connect();
  for (Session* session : {&db(), &restored}) {
    const auto closed = [&](const std::string& table) {
      return session->run(fmt::format("SELECT id FROM {} WHERE status = 'closed' ORDER BY 1", table));
    };
    EXPECT_EQ(closed("current_copy"), (Rows{"1", "3"}));
    for (const auto& query : queries) {
      session->run(refresh_call(query.first));
      EXPECT_EQ(closed(query.first), (Rows{"1", "3"})) << query.first;
    }
  }
}

TEST_F(Closing, WithoutALogOfErasuresWhateverIsMissingStaysSo) {
  keep("copy");
  run("DELETE FROM copy WHERE id = 0; DROP TABLE pgtrickle_store.copy_query_erased");
  reconnect();
  for (const std::string& change : {std::string(kClose), std::string("UPDATE ticket SET id = id")}) {
    run("ALTER TABLE ticket DISABLE TRIGGER ALL;" + change);
    refresh("copy");
    EXPECT_EQ(rows("copy"), closed_) << change;
  }
}

TEST_F(Closing, WorksUnderAPublicationOfAllTables) {
  run("CREATE PUBLICATION everything FOR ALL TABLES");
  keep("copy");
  run("DELETE FROM copy WHERE id = 0; ALTER TABLE ticket DISABLE TRIGGER ALL;" + std::string(kClose));
  refresh("copy");
  EXPECT_EQ(rows("copy"), (Rows{"1|closed", "2|open"}));
  EXPECT_EQ(run("SELECT tablename FROM pg_publication_tables WHERE schemaname <> 'public'"), Rows{});
}

TEST_F(Closing, AnErasedRowStaysErasedWhenItsKeyIsPrintedAnotherWay) {
  run("CREATE TYPE kind AS ENUM ('bug'); CREATE TABLE task(kind kind, id int, status text, PRIMARY KEY "
      "(kind, id));"
      "INSERT INTO task VALUES ('bug', 1, 'open'), ('bug', 2, 'closed')");
  keep("copy", "TABLE task");
  run("DELETE FROM copy WHERE id = 2");
  for (const char* change :
       {"ALTER TABLE task ALTER id TYPE numeric(10, 2)", "ALTER TYPE kind RENAME VALUE 'bug' TO 'defect'"}) {
    run(change);
    run("ALTER TABLE task DISABLE TRIGGER ALL");
    refresh("copy");
    EXPECT_EQ(run("SELECT id FROM copy"), Rows{"1.00"}) << change;
  }
}

TEST_F(Closing, InAGapOutlastsANewKeyAndAQueryThatCannotBePlanned) {
  run("ALTER TABLE ticket DROP CONSTRAINT ticket_pkey");
  keep("copy");
  run("ALTER TABLE ticket DISABLE TRIGGER ALL, ADD PRIMARY KEY (id); INSERT INTO ticket VALUES (3, "
      "'closed')");
  refresh("copy");
  const std::string closed = "SELECT id FROM copy WHERE status = 'closed' ORDER BY 1";
  EXPECT_EQ(run(closed), (Rows{"0", "3"}));
  connect_as_new_role("clerk");
  run("ALTER TABLE copy OWNER TO clerk; DELETE FROM copy WHERE id = 0; GRANT ALL ON ticket TO clerk");
  run("ALTER TABLE ticket DISABLE TRIGGER ALL; INSERT INTO ticket VALUES (4, 'closed')");
  refresh("copy");
  EXPECT_EQ(run(closed), (Rows{"3", "4"}));
}

TEST_F(Closing, InAGapWithoutAKeyIsCountedAndNeverDoubled) {
  run("ALTER TABLE ticket ADD n int DEFAULT 5; INSERT INTO ticket VALUES (3, 'closed', 6), (4, 'open', 7)");
  keep("copy", "SELECT status, n FROM ticket");
  const auto closed_after_gap = [&](const std::string& change) {
    run("ALTER TABLE ticket DISABLE TRIGGER ALL;" + change);
    refresh("copy");
    return run("SELECT n FROM copy WHERE status = 'closed' ORDER BY 1");
  };
  run("DELETE FROM copy WHERE n = 6");
  EXPECT_EQ(closed_after_gap("UPDATE ticket SET status = 'closed' WHERE id = 1"), (Rows{"5", "5"}));
  run("UPDATE ticket SET n = n + 10 WHERE status = 'closed'");
  refresh("copy");
  EXPECT_EQ(closed_after_gap("UPDATE ticket SET status = 'closed' WHERE id = 4"), (Rows{"5", "5", "7"}));
}

TEST_F(Closing, LeavesTheLiveRowsToBeVerified) {
  // Nothing shows that this function is not immutable.
  run("CREATE FUNCTION backend() RETURNS int IMMUTABLE LANGUAGE internal AS 'pg_backend_pid'");
  keep("copy", "SELECT id, status, backend() FROM ticket");
  const std::string verify = "SELECT * FROM pgtrickle.verify_stream_table('copy')";
  run("UPDATE ticket SET status = 'open' WHERE id = 0");
  EXPECT_EQ(value(verify), "0|0");
  reconnect();
  EXPECT_EQ(value(verify), "2|2");
}

TEST_F(Closing, AReopenedTicketKeepsItsOneRow) {
  run("INSERT INTO work VALUES (0, 1), (1, 2)");
  create("up", "TABLE ticket");
  create("whole", "TABLE up", "FULL");
  const Queries queries{
      {"billed", kBilled},
      {"current_billed", kBilled},
      {"full_billed", kBilled},
      {"counted", "SELECT id, status, count(*) FROM ticket JOIN work USING (id) GROUP BY 1, 2"},
      {"parted", "SELECT id, status, count(DISTINCT n), sum(n) FROM up JOIN work USING (id) GROUP BY 1, 2"},
      {"copy", "SELECT * FROM up WHERE id < 2"},
      {"second_copy", "SELECT * FROM whole WHERE id < 2"}};
  for (const auto& [name, query] : queries) keep(name, query);
  for (const char* change : {"UPDATE ticket SET status = 'open'", "UPDATE work SET n = n + 1",
                             "UPDATE ticket SET status = 'closed' WHERE id = 0"}) {
    run(change);
    for (const auto& query : queries) {
      const std::string read = fmt::format("SELECT id, status FROM {} ORDER BY 1", query.first);
      if (!query.first.starts_with("current")) refresh(query.first);
      EXPECT_EQ(run(read), (Rows{"0|closed", "1|open"})) << query.first << ": " << change;
    }
  }
  EXPECT_EQ(rows("billed"), (Rows{"0|closed|1", "1|open|3"}));
  EXPECT_EQ(last_action(db(), "billed"), "DIFFERENTIAL");
}

TEST_F(Closing, OverAStreamTableNeedsAKey) {
  create("up", "SELECT id + 0 AS id, status FROM ticket");
  EXPECT_TRUE(fails(db(), freezing_call("copy", "TABLE up", "status = 'closed'"), "22023", "has no key"));
}

TEST_F(Closing, BesideALateChangeShowsEachTicketOnce) {
  run("ALTER TABLE ticket ADD n int; SELECT pgtrickle.create_stream_table('up', 'TABLE ticket', 'manual', "
      "'IMMEDIATE')");
  keep("current_copy", "TABLE up");
  run("UPDATE ticket SET n = 9;" + std::string(kClose));
  for (const char* level : {"READ COMMITTED", "SERIALIZABLE"}) {
    run(fmt::format("BEGIN ISOLATION LEVEL {}", level));
    EXPECT_EQ(rows("current_copy"), (Rows{"0|closed|", "1|closed|9", "2|open|9"})) << level;
    run("COMMIT");
  }
}

TEST_F(Closing, ByADateThroughAnOuterJoinNeedsNoKey) {
  run("CREATE TABLE paid(id int, day date); INSERT INTO paid VALUES (0, '2000-01-01'), (2, '2999-01-01');"
      "INSERT INTO work VALUES (0, 10), (1, 11), (1, 11), (2, 12)");
  const std::vector<std::string> tables{"joined", "current_joined", "full_joined"};
  for (const std::string& table : tables)
    run(freezing_call(table, "SELECT n, day FROM work LEFT JOIN paid USING (id)", "day < current_date - 7"));
  run("INSERT INTO paid VALUES (1, '2001-01-01'), (0, '2000-02-02'); UPDATE paid SET day = '2002-01-01' "
      "WHERE id = 2");
  const Rows expected{"10|2000-01-01", "11|2001-01-01", "11|2001-01-01", "12|2002-01-01"};
  EXPECT_EQ(rows("current_joined"), expected);
  for (const std::string& table : tables) {
    refresh(table);
    EXPECT_EQ(rows(table), expected) << table;
  }
}

TEST_F(Closing, IsSeenInAParallelQuery) {
  keep("current_copy");
  run("DELETE FROM current_copy WHERE id = 0; INSERT INTO work SELECT generate_series(0, 999); ANALYZE work;"
      "CREATE FUNCTION copies(int) RETURNS bigint STABLE PARALLEL SAFE LANGUAGE plpgsql AS"
      "  'BEGIN RETURN (SELECT count(*) FROM current_copy WHERE id = $1); END';"
      "SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0;"
      "SET parallel_leader_participation = off");
  const std::string read = "SELECT id, status FROM current_copy JOIN work USING (id) ORDER BY 1";
  run("BEGIN ISOLATION LEVEL SERIALIZABLE");
  run(kClose);
  EXPECT_THAT(run("EXPLAIN " + read), testing::Contains(HasSubstr("Gather")));
  EXPECT_EQ(run(read), closed_);
  EXPECT_EQ(run("SELECT copies(id) FROM work WHERE id < 3 ORDER BY id"), (Rows{"0", "1", "1"}));
  run("COMMIT");
}

TEST_F(Closing, TakesInWhatItsTransactionGoesOnToWrite) {
  keep("billed", kBilled);
  run("INSERT INTO work VALUES (1, 1), (2, 1)");
  run("INSERT INTO ticket VALUES (3, 'closed'); INSERT INTO work VALUES (3, 5); INSERT INTO work VALUES (3, "
      "1)");
  run(std::string(kClose) + "; UPDATE work SET n = 2 WHERE id = 1");
  run("UPDATE ticket SET status = 'closed' WHERE id = 2; DELETE FROM work; DELETE FROM ticket WHERE id = 2");
  run("INSERT INTO work VALUES (1, 100), (3, 100)");
  refresh("billed");
  EXPECT_EQ(rows("billed"), (Rows{"1|closed|2", "2|closed|1", "3|closed|6"}));
}

TEST_F(Closing, TakesInWhatItsTransactionWroteBefore) {
  run("INSERT INTO work VALUES (1, 1), (1, 2)");
  keep("billed", kBilled);
  run("UPDATE ticket SET status = 'paying' WHERE id = 1; DELETE FROM work WHERE n = 2;" +
      std::string(kClose));
  run("INSERT INTO ticket VALUES (3, 'open'); INSERT INTO work VALUES (3, 5);"
      "UPDATE ticket SET status = 'closed' WHERE id = 3");
  run("INSERT INTO work VALUES (2, 7); UPDATE ticket SET status = 'closed' WHERE id = 2;"
      "DELETE FROM work WHERE id = 2; DELETE FROM ticket WHERE id = 2");
  refresh("billed");
  EXPECT_EQ(rows("billed"), (Rows{"1|closed|1", "2|closed|7", "3|closed|5"}));
}

TEST_F(Closing, ByADateIsAppliedThroughAnOuterJoinAndIsNotUndone) {
  run("CREATE TABLE paid(id int PRIMARY KEY, day date); INSERT INTO paid VALUES (0, '2000-01-01'), (2, "
      "'2999-01-01')");
  const std::vector<std::string> tables{"joined", "current_joined", "full_joined"};
  for (const std::string& table : tables)
    run(freezing_call(table, "SELECT id, day FROM ticket LEFT JOIN paid USING (id)",
                      "day < current_date - 7"));
  run(freezing_call("copy", "TABLE paid", "day < current_date - 7") + "CREATE UNIQUE INDEX ON copy(id)");
  run("INSERT INTO paid VALUES (1, '2001-01-01'); UPDATE paid SET day = '2002-01-01' WHERE id = 2;"
      "UPDATE paid SET day = NULL WHERE id = 0");
  const Rows expected{"0|2000-01-01", "1|2001-01-01", "2|2002-01-01"};
  EXPECT_EQ(rows("current_joined"), expected);
  for (const std::string& table : tables) {
    refresh(table);
    EXPECT_EQ(rows(table), expected) << table;
  }
  refresh("copy");
  EXPECT_EQ(rows("copy"), (Rows{"0|2000-01-01", "2|2002-01-01"}));
}

TEST_F(Closing, OutlastsATruncateOrIsReported) {
  run("INSERT INTO work VALUES (1, 1)");
  keep("copy");
  keep("billed", kBilled);
  run(kClose);
  run("TRUNCATE ticket, work");
  db().take_notices();
  refresh("copy");
  EXPECT_EQ(rows("copy"), (Rows{"0|closed", "1|closed"}));
  EXPECT_EQ(db().take_notices(), "");
  refresh("billed");
  EXPECT_THAT(db().take_notices(), HasSubstr("may lack frozen rows"));
}

TEST_F(Closing, AnEditOfAFrozenRowShowsOrHidesTheLiveOne) {
  const std::vector<std::string> tables{"copy", "current_copy"};
  for (const std::string& table : tables) keep(table);
  run("UPDATE ticket SET status = 'open'");
  for (const std::string& table : tables) {
    refresh(table);
    run(fmt::format("DELETE FROM {0} WHERE id = 0; INSERT INTO {0} VALUES (1, 'closed')", table));
  }
  const Rows expected{"0|open", "1|closed", "2|open"};
  EXPECT_EQ(rows("current_copy"), expected);
  for (const std::string& table : tables) {
    refresh(table);
    EXPECT_EQ(rows(table), expected) << table;
  }
}

TEST_F(Closing, AKeyOnTheTableUpstreamKeepsAReopenedRowSingle) {
  create("up", "TABLE ticket");
  run("ALTER TABLE up ADD PRIMARY KEY (id)");
  keep("copy", "TABLE up");
  run("UPDATE ticket SET status = 'open'");
  refresh("copy");
  EXPECT_EQ(rows("copy"), (Rows{"0|closed", "1|open", "2|open"}));
}

// A gap would discard the rest of a queue, and no rebuild derives a frozen row.
TEST_F(Closing, IsNeverLeftInAProgressiveQueue) {
  set("pg_trickle.load_shed_threshold", "0");
  set("pg_trickle.pipeline_batch_size", "5");
  run("SELECT pgtrickle.create_stream_table('copy', 'TABLE ticket', '100ms', 'DIFFERENTIAL', visibility => "
      "'progressive', frozen_where => $$status = 'closed'$$)");
  run(R"(CREATE TABLE writers(id xid8);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           INSERT INTO public.writers VALUES (pg_current_xact_id()); RETURN NULL;
         END $$;
         CREATE TRIGGER note AFTER INSERT ON copy FOR EACH ROW EXECUTE FUNCTION note())");
  run("INSERT INTO ticket SELECT generate_series(3, 99), 'closed'");
  wait_until(db(), "SELECT count(*) = 100 FROM copy");
  EXPECT_EQ(number("SELECT count(DISTINCT id) FROM writers"), 1);
  set("pg_trickle.load_shed_threshold", "0.99");
  wait_until(db(), "SELECT NOT deferring FROM pgtrickle.scheduler_status()");
}

}  // namespace
}  // namespace pg_trickle::test
