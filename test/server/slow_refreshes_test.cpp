// A slow refresh neither holds others back nor is cut short.
#include "support/gate.hpp"
#include "support/scheduled.hpp"

namespace pg_trickle::test {
namespace {

using SlowRefreshes = ScheduledTest;

TEST_F(SlowRefreshes, OfAReaderDoNotHoldItsUpstreamTableBack) {
  schedule("quick");
  Gate gate(connect());
  schedule("slow", "100ms", "SELECT id, gate(v) FROM quick");
  Session keeper = connect();
  keeper.run("SELECT pg_advisory_lock(13)");
  run("UPDATE src SET v = 13 WHERE id = 1");
  const std::string held =
      "SELECT pid FROM pg_stat_activity WHERE wait_event = 'advisory' AND datname = current_database()";
  // The reader gives way after a while, so a round counts only if one refresh of it waited throughout.
  EXPECT_TRUE(eventually([&] {
    const std::string waiting =
        "SELECT (SELECT xact_start FROM pg_stat_activity WHERE pid IN (" + held + "))";
    const std::string before = value(waiting);
    run("UPDATE src SET v = v + 100 WHERE id = 2");
    return AssertionResult(!before.empty() && becomes_right("quick") && value(waiting) == before);
  }));
  keeper.run("SELECT pg_advisory_unlock(13)");
  EXPECT_TRUE(becomes_right("slow"));
}

TEST_F(SlowRefreshes, ThatRebuildGetTheTimeThatTheFirstFillTook) {
  run("CREATE FUNCTION slowly(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS "
      "$$ BEGIN PERFORM pg_sleep(1.05); RETURN n; END $$");
  schedule("costly", "100ms", "SELECT slowly(v) FROM src");
  run("TRUNCATE src; INSERT INTO src SELECT g, g FROM generate_series(1, 10) g");
  wait_until(
      db(), "SELECT count(*) > 0 FROM pgtrickle.get_refresh_history('costly') WHERE action = 'REINITIALIZE'");
  EXPECT_EQ(history_count("costly", "status <> 'COMPLETED'"), 0);
}

}  // namespace
}  // namespace pg_trickle::test
