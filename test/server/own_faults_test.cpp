// An error in our own SQL must not pass for an error in the data.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

using OwnFaults = DatabaseTest;

constexpr const char* kErrorCheck =
    "SELECT severity FROM pgtrickle.health_check() WHERE check_name = 'error_tables'";

TEST_F(OwnFaults, AreReportedUntilADeltaSucceeds) {
  expect_faulty_sql();
  run("CREATE TABLE t(n numeric)");
  create("total", "SELECT sum(n) FROM t");
  run("ALTER FUNCTION pgtrickle_store.add_counts RENAME TO lost; INSERT INTO t VALUES (1)");
  EXPECT_TRUE(refreshes("total", "FULL"));
  EXPECT_THAT(db().take_notices(), HasSubstr("WARNING:  pg_trickle generated faulty SQL for public.total"));
  EXPECT_EQ(value(kErrorCheck), "WARN");
  run("ALTER FUNCTION pgtrickle_store.lost RENAME TO add_counts; INSERT INTO t VALUES (2)");
  EXPECT_TRUE(refreshes("total"));
  EXPECT_EQ(value(kErrorCheck), "OK");
}

TEST_F(OwnFaults, DoNotIncludeWhatAUsersFunctionRaises) {
  run(R"(CREATE TABLE t(n int); CREATE TABLE u(n int); INSERT INTO t VALUES (1);
         CREATE FUNCTION fussy(a int, b int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS
           $$ BEGIN IF a = 1 THEN RAISE internal_error; END IF; RETURN true; END $$)");
  create("pairs", "SELECT t.n FROM t, u WHERE fussy(t.n, u.n)");
  run("DELETE FROM t; INSERT INTO u VALUES (1)");
  EXPECT_TRUE(refreshes("pairs", "FULL"));
  EXPECT_EQ(value(kErrorCheck), "OK");
}

}  // namespace
}  // namespace pg_trickle::test
