// When a refresh uses deltas and when it recomputes, and what the user is told about it.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class Planning : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE t(k int, n int); INSERT INTO t VALUES (1, 1), (1, 2), (2, 3)");
  }

  Rows explained(const std::string& name, const std::string& property, const std::string& pattern = "") {
    return run(
        fmt::format("SELECT value FROM pgtrickle.explain_st('{}') WHERE property ~ '^{}$' AND value ~ '{}'",
                    name, property, pattern));
  }

  std::string newest(const std::string& name, const std::string& columns) {
    return value(fmt::format("SELECT {} FROM pgtrickle.get_refresh_history('{}', 1)", columns, name));
  }

  void expect_recomputed(const std::string& query, const std::string& why) {
    EXPECT_TRUE(fails(db(), create_call("st", query), "0A000", why));
    create("st", query, "AUTO");
    EXPECT_THAT(db().take_notices(), HasSubstr(why));
    run("INSERT INTO t VALUES (2, 4)");
    EXPECT_TRUE(refreshes("st", "FULL"));
    EXPECT_THAT(newest("st", "refresh_reason"), HasSubstr(why));
  }

  void expect_one_stage_recomputed(const std::string& why) {
    EXPECT_THAT(explained("st", "stage \\d+", "^recompute"), testing::ElementsAre(HasSubstr(why)));
    EXPECT_THAT(explained("st", "stage \\d+", "^accumulate"), Not(testing::IsEmpty()));
  }
};

TEST_F(Planning, RowsEnterAndLeaveASlidingWindowWithoutWrites) {
  run("CREATE TABLE event(id int, at timestamptz)");
  create("recent", "SELECT id FROM event WHERE at > now() - interval '1 hour' AND at <= now()");
  create("today", "SELECT count(*) FROM event WHERE at >= current_date - 1");
  // The clock stands still inside a transaction, and has moved on by the next.
  run("BEGIN; INSERT INTO event VALUES (1, now() - interval '59:59.999999'), (2, now() - interval '1 "
      "minute'), "
      "(3, now() + interval '1 microsecond'), (4, now() + interval '1 day'), (5, now() - interval '9 days')");
  EXPECT_TRUE(refreshes("recent"));
  EXPECT_EQ(run("TABLE recent ORDER BY id"), (Rows{"1", "2"}));
  run("COMMIT");

  EXPECT_TRUE(refreshes("recent"));
  EXPECT_EQ(run("TABLE recent ORDER BY id"), (Rows{"2", "3"}));
  EXPECT_EQ(newest("recent", "rows_inserted, rows_deleted"), "1|1");
  EXPECT_TRUE(refreshes("today"));
}

TEST_F(Planning, OnlyABareOrderByDrawsANotice) {
  create("limited", "SELECT n FROM t ORDER BY n LIMIT 2");
  EXPECT_THAT(db().take_notices(), Not(HasSubstr("no order")));
  create("sorted", "SELECT n FROM t ORDER BY n");
  EXPECT_THAT(db().take_notices(), HasSubstr("a table has no order"));
}

TEST_F(Planning, AVolatileFunctionRecomputesOnlyItsStage) {
  expect_recomputed("SELECT k, total FROM (SELECT k, sum(n) AS total FROM t GROUP BY k) s WHERE random() < 2",
                    "random");
  expect_one_stage_recomputed("random");
}

TEST_F(Planning, RecursionWithASubqueryRecomputesOnlyItsStage) {
  expect_recomputed(
      "WITH RECURSIVE up(k) AS (SELECT min(k) FROM t UNION SELECT k + 1 FROM up WHERE k < 5 AND "
      "EXISTS (SELECT FROM t WHERE n >= up.k)) "
      "SELECT k, total FROM up JOIN (SELECT k, sum(n) AS total FROM t GROUP BY k) s USING (k)",
      "recurs");
  expect_one_stage_recomputed("recurs");
}

TEST_F(Planning, IndexesAreAdvisedButNotMade) {
  run("CREATE TABLE label(k int PRIMARY KEY, name text)");
  create("st", "SELECT name, n FROM t JOIN label USING (k)");
  const std::string advice = "CREATE INDEX ON public.t (k);";
  EXPECT_THAT(db().take_notices(), HasSubstr(advice));
  EXPECT_EQ(explained("st", "index advice"), Rows{advice});
  EXPECT_EQ(number("SELECT count(*) FROM pg_index WHERE indrelid = 't'::regclass"), 0);
  run(advice);
  EXPECT_EQ(explained("st", "index advice"), Rows{});
}

TEST_F(Planning, AnIndexIsAdvisedForAnUngroupedExtreme) {
  create("st", "SELECT count(*), min(n), max(n) FROM t");
  EXPECT_EQ(explained("st", "index advice"), Rows{"CREATE INDEX ON public.t (n);"});
}

TEST_F(Planning, AnOperatorThatSqlCannotQualifyKeepsItsMeaning) {
  run("CREATE SCHEMA aside; CREATE EXTENSION citext SCHEMA aside; SET search_path = public, aside;"
      "ALTER TABLE t ADD a citext DEFAULT 'x', ADD b citext DEFAULT 'X'");
  for (const char* value :
       {"a IS DISTINCT FROM b", "nullif(a, b)", "CASE a WHEN b THEN 1 END", "(b, b) >= (a, a)"}) {
    SCOPED_TRACE(value);
    run(
        fmt::format("SET search_path = public, aside; CREATE VIEW v AS SELECT {0} AS x FROM t;"
                    "CREATE MATERIALIZED VIEW m AS SELECT {0} AS x FROM t",
                    value));
    create("on_path", fmt::format("SELECT {} AS x FROM t", value));
    run("RESET search_path");
    remember("on_path", "TABLE v");
    run("DROP TABLE on_path; " + this->value("SELECT pgtrickle.get_stream_table_def('on_path')"));
    expect_recomputed("TABLE v", "not on the search path");
    EXPECT_TRUE(refreshes("on_path"));
    EXPECT_TRUE(fails(db(), "SELECT pgtrickle.convert_materialized_view('m')", "55000", "search_path"));
    run("DROP TABLE on_path, st; DROP VIEW v; DROP MATERIALIZED VIEW m");
  }
}

TEST_F(Planning, AnOuterJoinThatIsAddedUpStoresOnlyItsUnmatchedRows) {
  run("CREATE TABLE label(k int PRIMARY KEY, name text); INSERT INTO label VALUES (1, 'one'), (3, 'three')");
  create("st",
         "SELECT name, count(*), sum(n) FROM t LEFT JOIN label l ON l.k BETWEEN t.k AND t.k GROUP BY name");
  const std::string stored = "SELECT count(*) FROM " + explained("st", "stage 1 table").at(0);
  EXPECT_EQ(number(stored), 1);
  run("UPDATE label SET k = 2 WHERE k = 1; INSERT INTO t VALUES (3, 5), (NULL, 6)");
  EXPECT_TRUE(refreshes("st"));
  EXPECT_EQ(number(stored), 3);
}

TEST_F(Planning, AutoRecomputesALargeChangeAndReturnsToDeltas) {
  run("INSERT INTO t SELECT i % 100, i FROM generate_series(4, 20000) i; ANALYZE t");
  create("st", "SELECT k, sum(n) FROM t GROUP BY k", "AUTO");
  run("UPDATE t SET n = -n WHERE n % 2 = 0");
  EXPECT_TRUE(refreshes("st", "FULL"));
  EXPECT_THAT(newest("st", "refresh_reason"), HasSubstr("recomputing is cheaper"));
  run("DELETE FROM t WHERE n = 7");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(Planning, ChangesThatOnlyAnotherTableReadsCauseNoRecompute) {
  run("INSERT INTO t SELECT i % 100, i FROM generate_series(4, 20000) i; ANALYZE t");
  create("sums", "SELECT k, sum(n) FROM t GROUP BY k", "AUTO");
  create("counts", "SELECT k, count(*) FROM t GROUP BY k", "AUTO");
  run("UPDATE t SET n = -n WHERE n % 2 = 0; DELETE FROM t WHERE n = 7");
  EXPECT_TRUE(refreshes("counts"));
  EXPECT_TRUE(refreshes("sums", "FULL"));
  run("UPDATE t SET k = -k - 1 WHERE n % 2 = 0");
  EXPECT_TRUE(refreshes("counts", "FULL"));
}

TEST_F(Planning, AnArgumentThatDefaultsToTheClockIsRecomputed) {
  run("CREATE FUNCTION overdue(due timestamptz, at timestamptz = now()) RETURNS bool IMMUTABLE RETURN due < "
      "at");
  expect_recomputed("SELECT overdue(to_timestamp(n)) FROM t", "now()");
}

TEST_F(Planning, TheRowOfAUsingAliasKeepsItsNames) {
  expect_recomputed("SELECT to_jsonb(shared) FROM t JOIN t other USING (k) AS shared", "USING alias");
}

TEST_F(Planning, ANameOfAnyLetterCaseIsRecomputed) {
  if (!has_icu()) GTEST_SKIP() << "this server has no ICU";
  run("CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false)");
  expect_recomputed(
      "SELECT count(*) OVER (PARTITION BY (CASE n WHEN 4 THEN 'A' ELSE 'a' END)::name COLLATE any_case) FROM "
      "t",
      "nondeterministic");
}

TEST_F(Planning, AWholeRowKeepsItsDomain) {
  run("CREATE TYPE pair AS (n int); CREATE DOMAIN checked AS pair;"
      "CREATE FUNCTION check_it(int) RETURNS checked IMMUTABLE RETURN ROW($1)::pair");
  expect_recomputed("SELECT pg_typeof(c) FROM t, check_it(n) c", "domain");
}

TEST_F(Planning, ManyColumnsAreMaintainedAndTooManyAggregatesRecomputed) {
  const auto numbered = [](const char* item, int count) {
    std::vector<std::string> items(count);
    for (int i = 0; i < count; ++i) items[i] = fmt::format(fmt::runtime(item), i);
    return fmt::to_string(fmt::join(items, ", "));
  };
  create("wide", fmt::format("SELECT {} FROM t", numbered("n + {0} AS c{0}", 1500)));
  expect_recomputed(fmt::format("SELECT {} FROM t GROUP BY k", numbered("avg(n / 7.0 + {0}) AS c{0}", 200)),
                    "stored values");
  run("DELETE FROM t WHERE n = 1");
  EXPECT_TRUE(refreshes("wide"));
}

TEST_F(Planning, ATooDeepQueryIsRecomputed) {
  std::string query = "SELECT n FROM t";
  for (int level = 0; level < 70; ++level) query = fmt::format("SELECT n + 1 AS n FROM ({}) s", query);
  expect_recomputed(query, "more than 64 deep");
}

TEST_F(Planning, ATooWideQueryIsRecomputed) {
  const auto union_of = [](const std::string& branch) {
    return fmt::format("({})", fmt::join(std::vector<std::string>(33, branch), " UNION ALL "));
  };
  expect_recomputed("SELECT sum(n) FROM " + union_of(union_of("SELECT n + 1 AS n FROM t WHERE k > 0")) + " s",
                    "more than 2000 operators");
}

TEST_F(Planning, TooManyGroupingSetsAreRecomputed) {
  expect_recomputed("SELECT k, count(*) FROM t GROUP BY CUBE (k, n, n + 1, n + 2, n + 3, n + 4, n + 5)",
                    "more than 64 grouping sets");
}

TEST_F(Planning, AQueryThatFailsOnTheDataWorksOnceItIsFixed) {
  create("st", "SELECT k, sum(60 / n) FROM t GROUP BY k");
  run("INSERT INTO t VALUES (2, 0), (3, 6)");
  EXPECT_TRUE(fails(db(), refresh_call("st"), "22012", "division by zero"));
  EXPECT_EQ(run("TABLE st ORDER BY k"), (Rows{"1|90", "2|20"}));
  run("UPDATE t SET n = 5 WHERE n = 0");
  EXPECT_TRUE(refreshes("st", ""));
  run("INSERT INTO t VALUES (3, 10)");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(Planning, EightJoinedInputsChangeAtOnce) {
  std::string query = "SELECT k, t1.n + t8.n AS n FROM t1";
  std::string changes;
  for (int i = 1; i <= 8; ++i) {
    run(fmt::format("CREATE TABLE t{} AS SELECT k, k AS n FROM generate_series(1, 10) k", i));
    if (i > 1) query += fmt::format(" JOIN t{} USING (k)", i);
    changes += fmt::format(
        "INSERT INTO t{0} VALUES (11, {0}), (9, 0); UPDATE t{0} SET n = -n WHERE k = 10;"
        "DELETE FROM t{0} WHERE k = {0};",
        i);
  }
  create("st", query);
  run(changes);
  EXPECT_TRUE(refreshes("st"));
}

}  // namespace
}  // namespace pg_trickle::test
