// SQL functions, casts from text, enums and recursion: followed by deltas where that is right, and only
// there.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class SeenThrough : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run(R"(CREATE TABLE item(id int, kind int, seen text); INSERT INTO item VALUES (1, 1, '2020-01-01'), (2, NULL, NULL);
           CREATE TABLE kind(id int, name text); INSERT INTO kind VALUES (1, 'one'), (NULL, 'none');
           CREATE FUNCTION name_of(k int, suffix text DEFAULT '!') RETURNS text LANGUAGE sql STABLE STRICT
             AS 'SELECT name || suffix FROM kind WHERE id IS NOT DISTINCT FROM k ORDER BY name';
           CREATE TABLE edge(a int, b int))");
  }
};

TEST_F(SeenThrough, TheTablesOfAFunctionAreSources) {
  run("CREATE FUNCTION kinds(k int) RETURNS SETOF kind LANGUAGE sql STABLE AS 'SELECT * FROM kind WHERE id = "
      "k'");
  create("st", "SELECT item.id, name_of(k => kind), name FROM item LEFT JOIN kinds(kind) ON true");
  run("INSERT INTO kind VALUES (1, 'first')");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(SeenThrough, ABodyInTextIsResolvedAgain) {
  create("st", "SELECT id, name_of(kind) FROM item");
  run("ALTER TABLE kind RENAME TO old; CREATE TABLE kind AS SELECT 1 AS id, 'new' AS name");
  EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
  run("DROP TABLE kind");
  EXPECT_TRUE(fails(db(), refresh_call("st"), "42P01"));
  run("ALTER TABLE old RENAME TO kind; ALTER TABLE kind DROP name, ADD name text DEFAULT 'again'");
  EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
  run("UPDATE kind SET name = 'last'");
  EXPECT_TRUE(refreshes("st", ""));
}

TEST_F(SeenThrough, NamesInABodyMayChangePlaces) {
  run(R"(CREATE TABLE one(a int, b int, unused int); INSERT INTO one VALUES (1, 20); CREATE TABLE two AS SELECT 300 a, 4000 b;
         CREATE FUNCTION gap() RETURNS bigint STABLE LANGUAGE sql AS 'SELECT sum(one.a - two.a) FROM one CROSS JOIN two')");
  create("captures_all", "SELECT a, b FROM one UNION ALL SELECT a, b FROM two");
  create("st", "SELECT gap()");
  run("ALTER TABLE one RENAME unused TO idle; ALTER TABLE one ADD more int; INSERT INTO one VALUES (2, 30)");
  EXPECT_TRUE(refreshes("st"));
  run("ALTER TABLE one RENAME a TO c; ALTER TABLE one RENAME b TO a");
  EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
  run("ALTER TABLE one RENAME TO three; ALTER TABLE two RENAME TO one; ALTER TABLE three RENAME TO two");
  EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
}

TEST_F(SeenThrough, ParametersAndColumnsHaveTheCollationsThatAFunctionGivesThem) {
  if (!has_icu()) GTEST_SKIP() << "needs ICU";
  run(R"(CREATE TABLE word(a text COLLATE "und-x-icu", b text COLLATE "POSIX", c varchar[] COLLATE "und-x-icu");
         CREATE FUNCTION low(x text, y text, z varchar[]) RETURNS bool[] STABLE LANGUAGE sql
           AS $$SELECT ARRAY[x < 'a', y < 'a', z[1] < 'a', x || y < 'a', EXISTS (SELECT FROM word WHERE y < a)]$$;
         CREATE FUNCTION lows(x text, y text) RETURNS SETOF bool STABLE LANGUAGE sql AS $$SELECT x < 'a' UNION ALL SELECT y < 'a'$$;
         CREATE FUNCTION words() RETURNS TABLE(w text) STABLE LANGUAGE sql AS 'SELECT a FROM word')");
  create("scalar", "SELECT low(a, b, c) FROM word");
  create("set", "SELECT l FROM word, lows(a, b) l");
  create("columns", "SELECT w < 'a' FROM words()", "AUTO");
  run("INSERT INTO word VALUES ('B', 'B', '{B}'), ('a', 'Z', NULL)");
  EXPECT_TRUE(refreshes("scalar"));
  EXPECT_TRUE(refreshes("set"));
  EXPECT_TRUE(refreshes("columns", "FULL"));
}

TEST_F(SeenThrough, AnAggregateOfParametersStaysInItsFunction) {
  int tables = 0;
  for (const char* call :
       {"string_agg(k::text, '')", "sum(k)", "count(*) FILTER (WHERE k > 0)", "array_agg(DISTINCT k)",
        "json_agg(1) FILTER (WHERE k > 0)", "mode() WITHIN GROUP (ORDER BY k)"}) {
    const std::string name = fmt::format("st{}", ++tables);
    run(fmt::format(
        "CREATE FUNCTION {}(k int) RETURNS text STABLE LANGUAGE sql AS $$SELECT ({})::text FROM kind$$", name,
        call));
    create(name, fmt::format("SELECT id, {}(kind) AS v FROM item", name));
    run("INSERT INTO item VALUES (3, 2); INSERT INTO kind VALUES (2)");
    EXPECT_TRUE(refreshes(name)) << call;
  }
}

TEST_F(SeenThrough, ADefinersFunctionStaysClosed) {
  run("ALTER FUNCTION name_of SECURITY DEFINER");
  EXPECT_TRUE(
      fails(db(), create_call("st", "SELECT name_of(kind) FROM item"), "0A000", "cannot be looked into"));
}

TEST_F(SeenThrough, TextThatNamesNoFixedTimeIsRecomputed) {
  create("st", "SELECT id, seen::date FROM item");
  run("INSERT INTO item VALUES (3, 1, ' ToDay')");
  EXPECT_TRUE(refreshes("st", "FULL"));
  EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
  run("DELETE FROM item WHERE id = 3");
  refresh("st");
  run("INSERT INTO item VALUES (4, 1, 'Jan 5 2021')");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(SeenThrough, ANewEnumLabelMattersOnlyToWhatListsThem) {
  run("CREATE TYPE mood AS ENUM ('low'); ALTER TABLE item ADD mood mood DEFAULT 'low'");
  create("st", "SELECT mood, count(*) FROM item GROUP BY 1");
  create("labels", "SELECT id, enum_range(mood) FROM item");
  run("ALTER TYPE mood ADD VALUE 'lower' BEFORE 'low'");
  run("UPDATE item SET mood = 'lower' WHERE id = 1");
  EXPECT_TRUE(refreshes("st"));
  EXPECT_TRUE(refreshes("labels", "REINITIALIZE"));
}

TEST_F(SeenThrough, ACycleDoesNotSupportItself) {
  create("st", "WITH RECURSIVE r(n) AS (SELECT 1 UNION SELECT b FROM edge JOIN r ON a = n) TABLE r");
  for (const char* change : {"INSERT INTO edge VALUES (1, 2), (2, 3), (3, 2), (3, 4), (1, 4)",
                             "DELETE FROM edge WHERE (a, b) = (1, 2)", "INSERT INTO edge VALUES (4, 3)",
                             "UPDATE edge SET a = 2 WHERE a = 1"}) {
    run(change);
    EXPECT_TRUE(refreshes("st")) << change;
  }
}

TEST_F(SeenThrough, ARecursionThatDoesNotEndCanBeCancelled) {
  create("st", "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT b FROM edge JOIN r ON a = n) TABLE r");
  run("INSERT INTO edge VALUES (1, 2), (2, 1)");
  run("SET statement_timeout = '300ms'");
  EXPECT_TRUE(fails(db(), refresh_call("st"), "57014"));
  run("RESET statement_timeout; DELETE FROM edge WHERE a = 2");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(SeenThrough, AChainOfExpressionsIsNotWrittenOut) {
  std::string query = "WITH c0 AS (SELECT id AS v FROM item)";
  for (int i = 1; i <= 30; ++i)
    query += fmt::format(
        ", c{} AS MATERIALIZED (SELECT CASE WHEN v > 9 THEN v - 1 ELSE v + 2 END AS v FROM c{})", i, i - 1);
  create("st", query + " TABLE c30");
  run("INSERT INTO item VALUES (3)");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(SeenThrough, RowsMovedOntoACycleLeaveAUnionAll) {
  run("INSERT INTO edge VALUES (1, 2), (2, 3), (3, 4)");
  create("st", "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT b FROM edge JOIN r ON a = n) TABLE r");
  for (const char* change :
       {"a = 4 WHERE b = 2", "a = 1 WHERE b = 2", "a = 3 WHERE b = 3", "a = 1 WHERE b = 3"}) {
    run(fmt::format("UPDATE edge SET {}", change));
    EXPECT_TRUE(refreshes("st", std::string_view(change).starts_with("a = 1") ? "DIFFERENTIAL" : "FULL"))
        << change;
  }
}

}  // namespace
}  // namespace pg_trickle::test
