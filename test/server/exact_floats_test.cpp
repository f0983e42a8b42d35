// Float aggregates are exact and rounded once, whichever way a table is refreshed or checked.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

class ExactFloats : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run("CREATE TABLE t(id serial, y float8, x float8, r real)");
  }
};

TEST_F(ExactFloats, ARemovedValueLeavesNoTrace) {
  run("INSERT INTO t(y, r) VALUES (1e300, 1e30), (0.1, 0.1), (5e-324, 0)");
  create("st", "SELECT sum(y), avg(y), var_pop(r), sum(r) AS single FROM t");
  run("DELETE FROM t WHERE id <> 2");
  EXPECT_TRUE(refreshes("st"));
  EXPECT_EQ(value("SELECT st::text FROM st"), "(0.1,0.1,0,0.1)");
}

TEST_F(ExactFloats, EveryKindOfRefreshAndTheCheckAgree) {
  const std::string query = "SELECT count(*) AS n FROM t HAVING sum(y) >= 1 AND sum(DISTINCT y) = 0.1";
  create("differential", query);
  create("whole", query, "FULL");
  create("windowed", "SELECT DISTINCT 10 AS n FROM (SELECT sum(y) OVER () FROM t) w WHERE sum >= 1");
  run("INSERT INTO t(y) SELECT 0.1 FROM generate_series(1, 10)");
  ASSERT_TRUE(run(query).empty());
  for (const std::string name : {"differential", "whole", "windowed"}) {
    EXPECT_EQ(number("SELECT missing_rows + extra_rows FROM pgtrickle.verify_stream_table('" + name + "')"),
              0);
    EXPECT_EQ(number("SELECT n FROM " + name), 10);
  }
}

TEST_F(ExactFloats, SpecialValuesAndTooFewRowsGivePostgreSQLsAnswer) {
  std::string calls = "sum(y) AS a, avg(y) AS b, sum(r) AS c";
  for (const char* name : {"var_pop", "var_samp", "variance", "stddev", "stddev_pop", "stddev_samp"})
    calls += fmt::format(", {0}(y) AS {0}", name);
  for (const char* name : {"corr", "covar_pop", "covar_samp", "regr_avgx", "regr_avgy", "regr_count",
                           "regr_intercept", "regr_r2", "regr_slope", "regr_sxx", "regr_sxy", "regr_syy"})
    calls += fmt::format(", {}(y, x)", name);
  create("st", "SELECT " + calls + " FROM t");
  for (const char* rows :
       {"(1, 2, '-0')", "(1, 2, 0), (5, 4, 0)", "(5, 2, 0), (1, 4, 0)", "(3, 1, 1), (3, 2, 2)",
        "(1, 2, 1), (3, 2, NULL)", "('NaN', 1, 'NaN'), (1, 2, 1)", "('inf', 1, 'inf'), ('-inf', 2, '-inf')",
        "(1, 'inf', 1), (3, 2, 'inf')", "('-inf', 1, 0), (1, 2, 0)", "(NULL, 1, NULL)"}) {
    run(fmt::format("DELETE FROM t; INSERT INTO t(y, x, r) VALUES {}", rows));
    EXPECT_TRUE(refreshes("st")) << rows;
  }
}

TEST_F(ExactFloats, OnlyTheResultCanOverflow) {
  create("st", "SELECT sum(y) FROM t");
  run("INSERT INTO t(y) VALUES (1e308), (1e308), (-1e308)");
  refresh("st");
  EXPECT_EQ(value("TABLE st"), "1e+308");
  run("DELETE FROM t WHERE y < 0");
  EXPECT_TRUE(fails(db(), refresh_call("st"), "22003", "overflow"));
}

TEST_F(ExactFloats, ForeignBytesAreRefused) {
  for (const char* bytes : {"", "00000000", "40000000", "00000000ffffffff"})
    EXPECT_TRUE(fails(db(), fmt::format("SELECT pgtrickle_store.statistic('avg', '\\x{}')", bytes), "22023"));
}

}  // namespace
}  // namespace pg_trickle::test
