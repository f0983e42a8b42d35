// A read of an IMMEDIATE table locks and opens what a view's reader would.
#include "support/immediate.hpp"

namespace pg_trickle::test {
namespace {

using ImmediateLocks = ImmediateTest;

TEST_F(ImmediateLocks, AReadThatComesDuringARetypingWaitsForIt) {
  create("above", "SELECT total FROM sums WHERE g = 1", "IMMEDIATE");
  Session keeper = connect();
  keeper.run(
      "SELECT pg_advisory_lock(1); CREATE FUNCTION held(n int) RETURNS int LANGUAGE sql AS "
      "'SELECT pg_advisory_xact_lock_shared(1); SELECT n'");
  db().send("ALTER TABLE src ALTER v TYPE numeric USING held(v)");
  wait_until_blocked(keeper, db());
  Session near = connect();
  Session far = connect();
  near.send("SELECT total FROM sums WHERE g = 1");
  far.send("TABLE above");
  for (const Session* reader : {&near, &far}) wait_until_blocked(keeper, *reader);
  keeper.run("SELECT pg_advisory_unlock(1)");
  EXPECT_NO_THROW(db().finish());
  for (Session* reader : {&near, &far}) EXPECT_EQ(reader->finish(), Rows{"970"});
}

TEST_F(ImmediateLocks, ARetypingGivesWayToAWriterThatGoesOnToRead) {
  Session writer = connect();
  writer.run("BEGIN; SET deadlock_timeout = '1 min'; UPDATE src SET v = 2 WHERE id = 1");
  db().send("ALTER TABLE src ALTER v TYPE numeric");
  wait_until_blocked(writer, db());
  EXPECT_EQ(writer.value("SELECT total FROM sums WHERE g = 1"), "971");
  writer.run("COMMIT");
  db().finish();
  EXPECT_EQ(value("SELECT total, pg_typeof(total) FROM sums WHERE g = 1"), "971|numeric");
}

}  // namespace
}  // namespace pg_trickle::test
