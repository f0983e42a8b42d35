// Each component of the memory budget is driven to its ceiling.
#include "support/scheduled.hpp"

namespace pg_trickle::test {
namespace {

class Budget : public ScheduledTest {
 protected:
  // The gauges are cluster-wide and never reset.
  Budget()
      : ScheduledTest(Settings{{"pg_trickle.memory_budget_mb", "16"}, {"max_locks_per_transaction", "512"}}) {
  }

  void expect_held_at_ceiling(const std::string& component, double slack = 1) {
    const std::string row = fmt::format("FROM pgtrickle.memory_usage() WHERE component = '{}'", component);
    wait_until(db(), "SELECT limit_hits > 0 AND peak_bytes > 0 " + row);
    wait_for_health("memory_budget",
                    fmt::format("severity = 'ERROR' AND detail LIKE '%{} is at 1%'", component));
    EXPECT_LE(number("SELECT peak_bytes " + row), number("SELECT limit_bytes " + row) * slack);
  }

  // Tables st1, st2 and so on.
  static std::string create_many(int count, const std::string& when) {
    return fmt::format(
        "SELECT pgtrickle.create_stream_table('st' || g, '{}', '{}') FROM generate_series(1, {}) g", kCopy,
        when, count);
  }

  void expect_many_become_right(int count) {
    for (int i = 1; i <= count; ++i) {
      ASSERT_TRUE(eventually([&] { return equals_query(db(), fmt::format("st{}", i), kCopy); })) << i;
    }
  }
};

TEST_F(Budget, PipelineCutsBatchesOfWideRows) {
  run("CREATE TABLE wide(id int PRIMARY KEY, body text)");
  schedule("st", "manual", "SELECT id, body FROM wide");
  run("INSERT INTO wide SELECT g, repeat(md5(g::text), 3200) FROM generate_series(1, 300) g");
  EXPECT_TRUE(refreshes("st"));
  EXPECT_EQ(history_count("st", "rows_inserted = 300 AND batches > 2"), 1);
  expect_held_at_ceiling("delta_pipeline");
}

TEST_F(Budget, FullBufferStopsCaptureAndRebuilds) {
  run("CREATE TABLE wide(id int, body text)");
  schedule("st", "manual", "SELECT count(*) AS n, sum(length(body)) AS total FROM wide");
  run("INSERT INTO wide SELECT g, (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 50) i) "
      "FROM generate_series(1, 100000) g");
  // The ceiling is noticed a chunk after it is passed.
  expect_held_at_ceiling("change_buffer", 1.02);
  EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
}

TEST_F(Budget, RingOverflowReloadsEverything) {
  run(create_many(260, "2s"));
  expect_held_at_ceiling("invalidation_ring");
  run(kChange);
  expect_many_become_right(260);
}

TEST_F(Budget, PlanCacheEvicts) {
  run(create_many(200, "manual"));
  run(kChange);
  run("SELECT pgtrickle.refresh_stream_table('st' || g) FROM generate_series(1, 200) g");
  EXPECT_EQ(
      value("SELECT limit_hits > 0 AND peak_bytes BETWEEN 1 AND limit_bytes FROM pgtrickle.memory_usage() "
            "WHERE component = 'template_plan_cache'"),
      "t");
  EXPECT_EQ(value("SELECT severity FROM pgtrickle.health_check() WHERE check_name = 'memory_budget'"), "OK");
  expect_many_become_right(200);
}

using SavedPlans = DatabaseTest;

TEST_F(SavedPlans, ThoseOfAWideJoinDoNotPileUp) {
  constexpr int kTables = 6;
  std::string query = "SELECT id FROM t0";
  for (int i = 0; i < kTables; ++i) {
    run(fmt::format("CREATE TABLE t{}(id int PRIMARY KEY)", i));
    if (i > 0) query += fmt::format(" JOIN t{} USING (id)", i);
  }
  create("st", query);
  for (int changed = 1; changed < 1 << kTables; ++changed) {
    for (int i = 0; i < kTables; ++i) {
      if ((changed >> i & 1) != 0) run(fmt::format("INSERT INTO t{} VALUES ({})", i, changed));
    }
    ASSERT_TRUE(refreshes("st"));
  }
  EXPECT_LT(number("SELECT sum(total_bytes) FROM pg_backend_memory_contexts WHERE name LIKE 'CachedPlan%'"),
            8'000'000);
}

TEST_F(Budget, FullQueueDropsNoTable) {
  set("pg_trickle.max_concurrent_refreshes", "1");
  schedule_gated("slow");
  run(create_many(140, "500ms"));
  run("UPDATE gate SET closed = true");
  run(kChange);
  expect_held_at_ceiling("dag_queue");
  run("UPDATE gate SET closed = false");
  expect_many_become_right(140);
}

}  // namespace
}  // namespace pg_trickle::test
