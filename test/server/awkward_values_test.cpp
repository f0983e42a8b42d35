// Values that a naive delta gets wrong.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class AwkwardValues : public DatabaseTest {
 protected:
  // Refreshes after each change in turn.
  void follow(const std::string& query, const std::vector<std::string>& changes) {
    create("result", query);
    for (const std::string& change : changes) {
      run(change);
      EXPECT_TRUE(refreshes("result")) << "after " << change;
    }
  }
};

TEST_F(AwkwardValues, NullGroupsAndSumsOfNothing) {
  run("CREATE TABLE t(a text, b int, n int); INSERT INTO t VALUES (NULL, NULL, 1), ('x', NULL, 2)");
  follow("SELECT a, b, sum(n), avg(n), count(n), min(n) FROM t GROUP BY a, b",
         {"INSERT INTO t VALUES (NULL, NULL, 3), (NULL, 1, NULL), ('y', 1, NULL)",
          "UPDATE t SET n = NULL WHERE a = 'x'", "UPDATE t SET n = 0 WHERE b = 1",
          "UPDATE t SET a = NULL, b = NULL", "DELETE FROM t"});
}

TEST_F(AwkwardValues, DuplicatesOfTypesWithoutEquality) {
  run("CREATE TABLE t(doc json, at point); INSERT INTO t SELECT '{\"a\":1}', '(1,1)' FROM generate_series(1, "
      "4)");
  follow("SELECT doc, at FROM t", {"DELETE FROM t WHERE ctid = (SELECT min(ctid) FROM t)",
                                   "UPDATE t SET doc = '{\"a\": 1}' WHERE ctid = (SELECT min(ctid) FROM t)",
                                   "INSERT INTO t TABLE t", "UPDATE t SET at = NULL"});
}

TEST_F(AwkwardValues, EqualValuesWithDifferentImages) {
  run("CREATE TABLE t(id int PRIMARY KEY, n numeric, f float8, span interval); INSERT INTO t VALUES (1, 1.0, "
      "0, '1 day')");
  follow("TABLE t", {"UPDATE t SET n = 1.00", "UPDATE t SET f = '-0'", "UPDATE t SET span = '24 hours'"});
}

TEST_F(AwkwardValues, AGroupKeyShowsAValueThatStillExists) {
  run("CREATE TABLE t(n numeric); INSERT INTO t VALUES (2.0)");
  follow("SELECT n, count(*) FROM t GROUP BY n",
         {"INSERT INTO t VALUES (2.000); DELETE FROM t WHERE scale(n) = 1"});
}

TEST_F(AwkwardValues, NumericSumsKeepTheirScaleAndForgetSpecialValues) {
  run("CREATE TABLE t(id int, n numeric); INSERT INTO t VALUES (1, 3)");
  follow("SELECT sum(n), avg(n) FROM t UNION ALL SELECT sum(n), avg(n) FROM t GROUP BY id > 0",
         {"INSERT INTO t VALUES (2, 0.500)", "DELETE FROM t WHERE id = 2",
          "INSERT INTO t VALUES (3, 'Infinity')", "INSERT INTO t VALUES (4, '-Infinity')",
          "DELETE FROM t WHERE id = 3", "UPDATE t SET n = 'NaN' WHERE id = 4", "DELETE FROM t WHERE id = 4"});
  EXPECT_EQ(value("SELECT DISTINCT sum::text FROM result"), "3");
}

TEST_F(AwkwardValues, FloatSumsLoseNoPrecision) {
  run("CREATE TABLE t(f float8); INSERT INTO t VALUES (0.5)");
  follow("SELECT sum(f), avg(f) FROM t", {"INSERT INTO t VALUES (1e30)", "DELETE FROM t WHERE f > 1"});
  EXPECT_EQ(value("TABLE result"), "0.5|0.5");
}

TEST_F(AwkwardValues, IntegerSumsDoNotOverflowOnTheWay) {
  run("CREATE TABLE t(small int, big bigint); INSERT INTO t VALUES (-2147483648, -9223372036854775808)");
  follow("SELECT sum(small) AS small, sum(big) AS big FROM t",
         {"INSERT INTO t TABLE t", "UPDATE t SET small = 2147483647, big = 9223372036854775807",
          "DELETE FROM t"});
}

TEST_F(AwkwardValues, RemovedExtremes) {
  run("CREATE TABLE t(g int, n int); INSERT INTO t VALUES (1, 1), (1, 5), (1, 9), (1, 9)");
  follow("SELECT g, min(n), max(n) FROM t GROUP BY g HAVING count(*) > 1",
         {"DELETE FROM t WHERE n = 1", "UPDATE t SET n = 7 WHERE n = 9",
          "INSERT INTO t VALUES (1, 99); DELETE FROM t WHERE n > 5"});
}

TEST_F(AwkwardValues, ABadRowThatCameAndWent) {
  run("CREATE TABLE t(id int PRIMARY KEY, digits text); INSERT INTO t VALUES (1, '10')");
  follow("SELECT id, digits::int FROM t",
         {"INSERT INTO t VALUES (2, 'ten'); UPDATE t SET digits = '20' WHERE id = 2"});
}

// The delta joins the new numerator to the old, zero, denominator, which the query never sees together.
TEST_F(AwkwardValues, RowsThatNeverCoexisted) {
  run("CREATE TABLE a(k int, n int); CREATE TABLE b(k int, d int); INSERT INTO b VALUES (1, 0)");
  create("ratio", "SELECT n / d AS ratio FROM a JOIN b USING (k)");
  run("UPDATE b SET d = 2; INSERT INTO a VALUES (1, 8)");
  EXPECT_TRUE(refreshes("ratio", ""));
}

TEST_F(AwkwardValues, KeysTooLongForAnIndex) {
  run("CREATE TABLE t(g text)");
  follow("SELECT g, count(*) FROM t GROUP BY g",
         {"INSERT INTO t SELECT string_agg(md5(i::text), '') FROM generate_series(1, 1000) i",
          "INSERT INTO t TABLE t", "DELETE FROM t"});
}

TEST_F(AwkwardValues, NamesThatNeedQuoting) {
  run(R"(CREATE SCHEMA "My ""own"" one"; CREATE TABLE "My ""own"" one"."a.b; --"("select" int, "it's {0} %s" text))");
  const std::string name = R"("My ""own"" one"."Out $1 '")";
  create(name, R"(SELECT "it's {0} %s", sum("select") AS "from" FROM "My ""own"" one"."a.b; --" GROUP BY 1)");
  run(R"(INSERT INTO "My ""own"" one"."a.b; --" VALUES (1, 'x'), (2, 'x'))");
  EXPECT_TRUE(refreshes(name));
}

}  // namespace
}  // namespace pg_trickle::test
