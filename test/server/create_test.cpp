// What create_stream_table accepts, and how it refuses the rest.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Create : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE t(id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)");
  }

  void expect_refusal(const std::string& call, const std::string& sqlstate, const std::string& fragment) {
    const std::string objects = "SELECT (SELECT count(*) FROM pg_class), (SELECT count(*) FROM pg_trigger)";
    const std::string before = value(objects);
    EXPECT_TRUE(fails(db(), call, sqlstate, fragment)) << call;
    EXPECT_EQ(value(objects), before) << call;
    EXPECT_EQ(number("SELECT count(*) FROM pgtrickle.pgt_status()"), 0);
  }
};

TEST_F(Create, MakesAnOrdinaryTableWithExactlyTheQuerysColumns) {
  run("ALTER TABLE t ADD code varchar(3) COLLATE \"POSIX\"");
  create("s", "SELECT code, avg(n)::numeric(6, 2) AS mean FROM t GROUP BY code");
  EXPECT_TRUE(is_right("s"));
  EXPECT_EQ(value("SELECT relkind FROM pg_class WHERE oid = 's'::regclass"), "r");
  EXPECT_EQ(run(R"(SELECT attname, format_type(atttypid, atttypmod), attcollation::regcollation
                   FROM pg_attribute WHERE attrelid = 's'::regclass AND attnum > 0 ORDER BY attnum)"),
            (Rows{"code|character varying(3)|\"POSIX\"", "mean|numeric(6,2)|-"}));
}

TEST_F(Create, HasDefaults) {
  run("SELECT pgtrickle.create_stream_table('s', 'TABLE t')");
  EXPECT_EQ(value("SELECT name, status, refresh_mode, schedule, is_populated FROM pgtrickle.pgt_status()"),
            "public.s|ACTIVE|AUTO|calculated|t");
}

TEST_F(Create, TakesQueriesAsPeoplePasteThem) {
  int made = 0;
  for (const char* query : {"SELECT id FROM t;", "\n  -- ids; all of them\n select id from T -- done",
                            "(SELECT id FROM t) ; /* ; */ "}) {
    const std::string name = fmt::format("s{}", ++made);
    run(create_call(name, query));
    EXPECT_EQ(value("TABLE " + name), "1");
  }
}

TEST_F(Create, ReadsNamesAsSqlDoes) {
  run("CREATE SCHEMA reports; SET search_path = reports, public");
  run(create_call(" Folded ", "TABLE t", " differential ", " Manual "));
  run(create_call("PUBLIC . \"Kept\"", "TABLE t"));
  EXPECT_EQ(run("SELECT name FROM pgtrickle.pgt_status() ORDER BY 1"),
            (Rows{"public.\"Kept\"", "reports.folded"}));
}

TEST_F(Create, CanLeaveTheFillToTheFirstRefresh) {
  run("SELECT pgtrickle.create_stream_table('s', 'TABLE t', 'manual', initialize => false)");
  remember("s", "TABLE t");
  EXPECT_EQ(number("SELECT count(*) FROM s"), 0);
  EXPECT_EQ(value("SELECT status, is_populated FROM pgtrickle.pgt_status()"), "INITIALIZING|f");
  EXPECT_TRUE(refreshes("s", ""));
  EXPECT_EQ(value("SELECT status, is_populated FROM pgtrickle.pgt_status()"), "ACTIVE|t");
}

TEST_F(Create, RolledBackLeavesNothing) {
  run("BEGIN; SAVEPOINT s; " + create_call("a", "TABLE t") + "; ROLLBACK TO s; COMMIT");
  run("BEGIN; " + create_call("b", "TABLE t") + "; ROLLBACK");
  run("INSERT INTO t VALUES (2, 2)");
  EXPECT_EQ(number("SELECT count(*) FROM pgtrickle.pgt_status()"), 0);
  EXPECT_EQ(number("SELECT count(*) FROM pg_trigger WHERE tgrelid = 't'::regclass"), 0);
}

TEST_F(Create, RecomputesWhatCannotBeIncrementalAndSaysSo) {
  const std::string query =
      "WITH RECURSIVE r(i) AS (SELECT n FROM t UNION SELECT i + 1 FROM r WHERE i < 5) CYCLE i SET seen USING "
      "path SELECT i FROM r";
  expect_refusal(create_call("s", query, "DIFFERENTIAL"), "0A000", "ecursi");
  create("s", query, "AUTO");
  EXPECT_THAT(db().take_notices(), HasSubstr("ecursi"));
  run("UPDATE t SET n = -2");
  EXPECT_TRUE(refreshes("s", "FULL"));
}

TEST_F(Create, RefusesQueriesThatDoNotParse) {
  expect_refusal(create_call("s", "SELECT FROM WHERE"), "42601", "syntax error");
  expect_refusal(create_call("s", "SELECT * FROM nowhere"), "42P01", "nowhere");
  expect_refusal(create_call("s", "SELECT nothing_here FROM t"), "42703", "nothing_here");
  expect_refusal(create_call("s", "SELECT id FROM t WHERE n = $1"), "42P02", "$1");
}

TEST_F(Create, RefusesAnythingButOneReadingSelect) {
  for (const char* query :
       {"", "-- nothing", "TABLE t; TABLE t", "TABLE t; DROP TABLE t", "DELETE FROM t RETURNING id",
        "DROP TABLE t", "SELECT id INTO copied FROM t",
        "WITH gone AS (DELETE FROM t RETURNING id) TABLE gone", "SELECT id FROM t FOR UPDATE"}) {
    expect_refusal(create_call("s", query, "AUTO"), "", "");
  }
  EXPECT_EQ(value("TABLE t"), "1|1");
}

TEST_F(Create, RefusesTemporaryTables) {
  run("CREATE TEMP TABLE scratch(n int)");
  expect_refusal(create_call("s", "TABLE scratch", "AUTO"), "", "temporary");
  expect_refusal(create_call("pg_temp.s", "TABLE t"), "", "temporary");
}

TEST_F(Create, RefusesBadNames) {
  expect_refusal(create_call("s", "SELECT id, n AS id FROM t"), "42701", "\"id\"");
  expect_refusal(create_call("t", "SELECT 1"), "42P07", "\"t\"");
  expect_refusal(create_call("nowhere.s", "TABLE t"), "3F000", "nowhere");
  for (const char* name : {"", "a b", "a.b.c.d", "\"open"})
    expect_refusal(create_call(name, "TABLE t"), "", "name");
}

TEST_F(Create, RefusesBadOptions) {
  expect_refusal(create_call("s", "TABLE t", "SOMETIMES"), "22023", "SOMETIMES");
  for (const char* schedule : {"soon", "-5s", "61 * * * *", "5 parsecs"}) {
    expect_refusal(create_call("s", "TABLE t", "AUTO", schedule), "22", schedule);
  }
  expect_refusal("SELECT pgtrickle.create_stream_table('s', 'TABLE t', visibility => 'foggy')", "22023",
                 "foggy");
  expect_refusal("SELECT pgtrickle.create_stream_table(NULL, 'TABLE t')", "22", "name");
  expect_refusal("SELECT pgtrickle.create_stream_table('s', NULL)", "22", "query");
}

TEST_F(Create, FailsWithTheQuerysOwnError) {
  expect_refusal(create_call("s", "SELECT 1 / (n - 1) FROM t"), "22012", "");
}

TEST_F(Create, OtherFunctionsRefuseWhatIsNotAStreamTable) {
  for (const char* function :
       {"refresh_stream_table", "drop_stream_table", "pause_stream_table", "repair_stream_table",
        "verify_stream_table", "get_stream_table_def", "explain_st", "get_refresh_history"}) {
    expect_refusal(fmt::format("SELECT pgtrickle.{}('t')", function), "42809", "not a stream table");
    expect_refusal(fmt::format("SELECT pgtrickle.{}('nowhere')", function), "42P01", "nowhere");
  }
}

}  // namespace
}  // namespace pg_trickle::test
