// A function that is marked IMMUTABLE and seen not to be makes its tables recompute.
#include "support/immediate.hpp"

namespace pg_trickle::test {
namespace {

class FalseImmutable : public ImmediateTest {
 protected:
  void SetUp() override {
    ImmediateTest::SetUp();
    run("CREATE TABLE dial AS SELECT 2 AS factor");
  }

  void define(const std::string& name, const std::string& clauses, const std::string& body) {
    run(fmt::format("CREATE OR REPLACE FUNCTION {} {} AS $$ {} $$", name, clauses, body));
  }
  void define_scaled(const std::string& value) {
    define("scaled(n int) RETURNS int", "IMMUTABLE LANGUAGE plpgsql", "BEGIN RETURN " + value + "; END");
  }

  std::string last_reason(const std::string& table) {
    return value(fmt::format("SELECT refresh_reason FROM pgtrickle.get_refresh_history('{}', 1)", table));
  }

  static constexpr const char* kTotal = "SELECT sum(scaled(v)) FROM src";
};

TEST_F(FalseImmutable, ATableThatItReadsIsFollowedFromAnySession) {
  define_scaled("n * (SELECT factor FROM dial)");
  create("total", kTotal);
  run("UPDATE dial SET factor = 3; DELETE FROM src WHERE id < 50");
  reconnect();
  EXPECT_TRUE(refreshes("total", "REINITIALIZE"));
  EXPECT_EQ(last_reason("total"), "scaled() is marked IMMUTABLE, but reads public.dial");
  run("UPDATE dial SET factor = 4");
  EXPECT_TRUE(refreshes("total", "REINITIALIZE"));
}

TEST_F(FalseImmutable, DeltasReturnOnceItIsMended) {
  define_scaled("n * (SELECT factor FROM dial)");
  create("total", kTotal);
  define_scaled("n * 2");
  refresh("total");
  run("DELETE FROM src WHERE id < 50");
  EXPECT_TRUE(refreshes("total"));
}

TEST_F(FalseImmutable, EveryWayToTheClockIsSeen) {
  define("today() RETURNS date", "STABLE LANGUAGE sql", "SELECT current_date");
  define("moment() RETURNS timestamptz", "STABLE LANGUAGE plpgsql", "BEGIN RETURN now(); END");
  define("since(at timestamptz = now()) RETURNS timestamptz", "STABLE LANGUAGE sql", "SELECT at");
  for (const std::string language : {"sql", "plpgsql"}) {
    for (const std::string time :
         {"now()", "clock_timestamp()", "current_date", "localtimestamp", "today()", "moment()", "since()",
          "(date '2000-01-01' + age(timestamp '2000-01-01'))"}) {
      const std::string result = fmt::format("n + ({} > '2000-01-01')::int", time);
      define("scaled(n int) RETURNS int", "IMMUTABLE LANGUAGE " + language,
             language == "sql" ? "SELECT " + result : "BEGIN RETURN " + result + "; END");
      create("total", kTotal);
      EXPECT_TRUE(refreshes("total", "REINITIALIZE")) << language << " " << time;
      run("DROP TABLE total");
    }
  }
}

TEST_F(FalseImmutable, AWordThatIsCastToATimeIsSeen) {
  for (const std::string body :
       {"DECLARE t text := 'now'; BEGIN RETURN t::timestamptz; END", "BEGIN RETURN 'today'::date; END",
        "BEGIN RETURN word; END", "DECLARE t date := word; BEGIN RETURN t; END",
        "DECLARE t date; BEGIN t := word; RETURN t; END",
        "DECLARE t date; BEGIN SELECT word INTO t; RETURN t; END",
        "BEGIN RETURN (ARRAY[word]::date[])[1]; END"}) {
    define("moment(word text) RETURNS timestamptz", "IMMUTABLE LANGUAGE plpgsql", body);
    create("times", "SELECT moment(CASE WHEN id > 0 THEN 'today' END) IS NULL AS x FROM src");
    EXPECT_TRUE(refreshes("times", "REINITIALIZE")) << body;
    EXPECT_THAT(last_reason("times"), HasSubstr("reads the clock")) << body;
    run("DROP TABLE times");
  }
}

TEST_F(FalseImmutable, NoParallelWorkerRunsItUnwatched) {
  define(
      "scaled(n int) RETURNS int", "IMMUTABLE PARALLEL SAFE LANGUAGE plpgsql",
      "BEGIN ASSERT pg_backend_pid() = " + std::to_string(db().pid()) + "; RETURN n * factor FROM dial; END");
  run("CREATE TABLE big AS SELECT generate_series(1, 50000) AS v; ANALYZE big;"
      "SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0;"
      "SET parallel_leader_participation = off");
  create("total", "SELECT sum(scaled(v)) FROM big");
  run("RESET ALL; SET max_parallel_workers_per_gather = 0; UPDATE dial SET factor = 3");
  EXPECT_TRUE(refreshes("total", "REINITIALIZE"));
}

TEST_F(FalseImmutable, WhatCannotChangeTheResultIsNoLie) {
  define("moment() RETURNS timestamptz", "STABLE LANGUAGE plpgsql", "BEGIN RETURN now(); END");
  for (const std::string steps :
       {"RETURN n + length(current_setting('TimeZone'));", "RETURN pg_column_size(n);",
        "RAISE DEBUG '% %', clock_timestamp(), moment(); RETURN n;",
        "RETURN length(CASE WHEN date '2026-01-01' + n > '2026-02-01' THEN 'today' ELSE 'now' END);"}) {
    define("scaled(n int) RETURNS int", "IMMUTABLE LANGUAGE plpgsql", "BEGIN " + steps + " END");
    create("total", kTotal);
    run("UPDATE src SET v = v + 1 WHERE id = 1");
    EXPECT_TRUE(refreshes("total")) << steps;
    run("DROP TABLE total");
  }
}

TEST_F(FalseImmutable, OneThatThePlannerFoldsIntoAConstantIsAskedAgain) {
  define("least_wanted() RETURNS int", "IMMUTABLE LANGUAGE plpgsql", "BEGIN RETURN factor FROM dial; END");
  create("wanted", "SELECT id FROM src WHERE v > least_wanted()");
  for (const int factor : {10, 20, 30}) {
    run(fmt::format("UPDATE dial SET factor = {}", factor));
    EXPECT_TRUE(refreshes("wanted", "REINITIALIZE"));
  }
}

TEST_F(FalseImmutable, PlansThatTheTransactionHasAlreadyDoNotHideIt) {
  define("scaled(n int) RETURNS int", "IMMUTABLE LANGUAGE plpgsql SET search_path = public, pg_temp",
         "BEGIN RETURN n + (now() > '2000-01-01')::int; END");
  run("BEGIN; SELECT scaled(1)");
  create("first", kTotal);
  create("second", kTotal);
  run("COMMIT");
  reconnect();
  EXPECT_TRUE(refreshes("first", "REINITIALIZE"));
  EXPECT_TRUE(refreshes("second", "REINITIALIZE"));
}

TEST_F(FalseImmutable, ABranchThatOnlyANewRowTakesIsSeenThen) {
  define("scaled(n int) RETURNS int", "IMMUTABLE LANGUAGE plpgsql",
         "BEGIN IF n < 0 THEN RETURN factor FROM dial; END IF; RETURN n; END");
  create("total", kTotal, "IMMEDIATE");
  run("INSERT INTO src VALUES (200, 0, 1)");
  EXPECT_TRUE(reads(db(), "total", kTotal, folded(1)));
  run("INSERT INTO src VALUES (201, 0, -1)");
  for (const int factor : {3, 4}) {
    EXPECT_TRUE(reads(db(), "total", kTotal, "marked IMMUTABLE"));
    run(fmt::format("UPDATE dial SET factor = {}", factor));
  }
  Session other = connect();
  other.run(refresh_call("total"));
  EXPECT_EQ(last_action(other, "total"), "REINITIALIZE");
  run("UPDATE dial SET factor = 5");
  reconnect();
  EXPECT_TRUE(reads(db(), "total", kTotal, "marked IMMUTABLE"));
}

TEST_F(FalseImmutable, ASettingCountsOnceTheOwnerHasIt) {
  define_scaled("n * coalesce(current_setting('app.factor', true), '1')::int");
  create("total", kTotal);
  run("DELETE FROM src WHERE id < 10");
  EXPECT_TRUE(refreshes("total"));
  run(fmt::format("ALTER DATABASE {} SET app.factor = 5; SET app.factor = 5; DELETE FROM src WHERE id < 20",
                  database()));
  EXPECT_TRUE(refreshes("total", "REINITIALIZE"));
}

TEST_F(FalseImmutable, TheUsualWrappersStayIncremental) {
  define("joined(parts text[]) RETURNS text", "IMMUTABLE LANGUAGE sql", "SELECT array_to_string(parts, ' ')");
  define("month_of(day text) RETURNS text", "IMMUTABLE LANGUAGE plpgsql",
         "BEGIN RETURN to_char(day::timestamptz, 'YYYY-MM'); END");
  create("wrapped", "SELECT joined(ARRAY[v::text]), month_of(2000 + v || '-01-01') FROM src");
  // Nor does a function count that the query does not call.
  define_scaled("n * (SELECT factor FROM public.dial)");
  run("CREATE INDEX ON wrapped (scaled(length(joined)))");
  for (const int id : {10, 20}) {
    run(fmt::format("DELETE FROM src WHERE id < {}", id));
    EXPECT_TRUE(refreshes("wrapped"));
  }
}

}  // namespace
}  // namespace pg_trickle::test
