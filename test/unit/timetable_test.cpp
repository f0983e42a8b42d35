#include "pg_trickle/policy/timetable.hpp"

#include <gmock/gmock.h>

#include "pg_trickle/policy/budget.hpp"

namespace pg_trickle::policy {
namespace {

using namespace std::chrono_literals;

// Runs a timetable of one database on a simulated clock.
class Simulation : public testing::Test {
 protected:
  Simulation() { timetable.set_limits({2048, 2, {30s, 15min}}); }

  void add(uint32_t table, const char* schedule, Duration cost = 1ms, Duration calculated = {}) {
    specs_[table] = {parse_schedule(schedule), now};
    if (calculated > 0s) specs_[table].schedule.interval = calculated;
    costs_[table] = cost;
    timetable.set_tables(1, specs_, now);
  }

  void run_for(Duration time) {
    for (const Instant end = now + time; now < end; now += 1ms) {
      std::erase_if(ends_, [this](const auto& run) {
        if (run.second <= now) timetable.finish({1, run.first}, result, now, large_delta);
        return run.second <= now;
      });
      timetable.advance(now, throttle);
      longest_queue = std::max(longest_queue, timetable.queued());
      while (const std::optional<Task> task = timetable.next(1)) {
        timetable.start(task->key, now);
        starts[task->key.table].push_back(now);
        deadlines.push_back(task->deadlines);
        ends_[task->key.table] = now + costs_[task->key.table];
      }
      ASSERT_LE(ends_.size(), 2U);
    }
  }

  Timetable timetable;
  Instant now = std::chrono::sys_days(2025y / 1 / 1);
  Throttle throttle;
  Result result = Result::Done;
  bool large_delta = false;
  std::map<uint32_t, std::vector<Instant>> starts;
  std::vector<Deadlines> deadlines;
  size_t longest_queue = 0;

 private:
  std::map<uint32_t, TableSpec> specs_;
  std::map<uint32_t, Duration> costs_;
  std::map<uint32_t, Instant> ends_;
};

TEST_F(Simulation, TablesDueTogetherAreSpreadOverThePeriod) {
  for (uint32_t table = 0; table < 1000; ++table) add(table, "5s");
  run_for(10s + 10ms);
  std::map<int64_t, int> windows;
  for (const auto& [table, times] : starts) ++windows[times.at(1).time_since_epoch() / 250ms];
  EXPECT_EQ(starts.size(), 1000U);
  for (const auto& [window, count] : windows) EXPECT_LE(count, 60);
}

TEST_F(Simulation, LongSchedulesAndCronKeepTheirTime) {
  const Instant begin = now;
  add(1, "25s");
  add(2, "*/2 * * * *");
  run_for(125s);
  EXPECT_NEAR(in_seconds(starts[1].at(2) - starts[1].at(1)), 25, 0.01);
  ASSERT_EQ(starts[2].size(), 1U);
  EXPECT_NEAR(in_seconds(starts[2][0] - begin), 121, 1);
}

TEST_F(Simulation, SlowTablesLeaveAPlaceForQuickOnes) {
  for (uint32_t table = 1; table <= 3; ++table) add(table, "1s", 5s);
  add(4, "200ms");
  run_for(15s);
  starts.clear();
  run_for(30s);
  EXPECT_GE(starts[4].size(), 149U);
  for (uint32_t table = 1; table <= 3; ++table) EXPECT_GE(starts[table].size(), 1U);
}

TEST_F(Simulation, CostlyCalculatedTableRunsATenthOfTheTime) {
  add(1, "1s", 2s);
  timetable.set_tables(1, {{1, {{Schedule::Kind::Calculated, 1s, {}}, now}}}, now);
  run_for(100s);
  EXPECT_EQ(starts[1].size(), 5U);
}

TEST_F(Simulation, ReadsHastenOnlyCalculatedTablesAndKeepTheirRest) {
  add(1, "calculated", 1ms, 10s);
  add(2, "calculated", 100ms, 10s);
  add(3, "10s");
  const auto counts = [&] { return std::vector{starts[1].size(), starts[2].size(), starts[3].size()}; };
  for (int read = 0; read < 400; ++read) {
    for (const uint32_t table : {1, 2, 3}) timetable.expedite({1, table}, now);
    run_for(25ms);
  }
  EXPECT_THAT(counts(),
              testing::ElementsAre(testing::Gt(150U), testing::AllOf(testing::Ge(8U), testing::Le(11U)),
                                   testing::Le(2U)));
  run_for(2s);
  starts.clear();
  run_for(20s);
  EXPECT_THAT(counts(), testing::Each(testing::Le(3U)));
}

TEST_F(Simulation, DeferralIsBoundedAndEndsWithTheLoad) {
  add(1, "1s");
  throttle.stretch = kMaxStretch;
  run_for(33s);
  EXPECT_EQ(starts[1].size(), 4U);
  EXPECT_GE(timetable.deferrals(), 4);
  throttle = {};
  run_for(5s);
  EXPECT_GE(starts[1].size(), 8U);
}

TEST_F(Simulation, LargeDeltasAreDeferredLeast) {
  add(1, "1s");
  large_delta = true;
  run_for(2s);
  throttle.stretch = kMaxStretch;
  run_for(20s);
  EXPECT_EQ(starts[1].back() - starts[1].rbegin()[1], 2s);
}

TEST_F(Simulation, UrgencyBeatsScheduleDeferralAndCpuShare) {
  add(1, "1h");
  add(2, "100ms");
  throttle = {kMaxStretch, true};
  timetable.make_urgent({1, 1}, now);
  run_for(2s);
  EXPECT_EQ(starts[1].size(), 1U);
  EXPECT_EQ(starts[2].size(), 0U);
}

TEST_F(Simulation, FullQueueDropsNoTable) {
  timetable.set_limits({4, 2, {30s, 15min}});
  for (uint32_t table = 0; table < 50; ++table) add(table, "10ms", 20ms);
  run_for(2s);
  EXPECT_EQ(longest_queue, 4U);
  EXPECT_EQ(starts.size(), 50U);
}

TEST_F(Simulation, FailuresBackOffToACapUntilForgiven) {
  add(1, "1s");
  result = Result::Failed;
  run_for(200s);
  EXPECT_NEAR(in_seconds(starts[1].at(3) - starts[1].at(2)), 4, 0.01);
  EXPECT_NEAR(in_seconds(starts[1].at(8) - starts[1].at(7)), 60, 0.01);
  timetable.reset_backoff({1, 1}, now);
  run_for(1ms);
  EXPECT_EQ(starts[1].back(), now - 1ms);
}

TEST_F(Simulation, ACostlyFailureIsRetriedForATenthOfTheTime) {
  add(1, "100ms", 8s);
  result = Result::Failed;
  for (int second = 0; second < 250; ++second) {
    timetable.make_urgent({1, 1}, now);
    timetable.expedite({1, 1}, now);
    run_for(1s);
  }
  ASSERT_EQ(starts[1].size(), 4U);
  for (size_t i = 1; i < 4; ++i) EXPECT_NEAR(in_seconds(starts[1][i] - starts[1][i - 1]), 80, 0.01);
}

TEST_F(Simulation, DeadlinesGrowAfterAMissUpToTheCap) {
  add(1, "1s");
  result = Result::MissedDeadline;
  run_for(1100ms);
  EXPECT_EQ(deadlines.at(0).statement, 10s);
  EXPECT_EQ(deadlines.at(1).statement, 40s);
  EXPECT_EQ(deadlines.back().statement, 15min);
}

TEST(LoadGovernor, DefersUnderLoadAndRecoversWithinTenSeconds) {
  LoadGovernor governor;
  for (int i = 0; i < 40; ++i) governor.observe(250ms, {2, 50, 1, 0ms}, {0.8, 0.1});
  EXPECT_EQ(governor.throttle().stretch, kMaxStretch);
  for (int i = 0; i < 8; ++i) governor.observe(250ms, {2, 0, 0, 0ms}, {0.8, 0.1});
  EXPECT_EQ(governor.throttle().stretch, 1);
}

// The CPU time that refreshes get in ten minutes of overload, if each takes `length` on half of a core.
double refresh_seconds_under_load(Duration length, double share = 0.1) {
  constexpr Duration kStep = 50ms;
  LoadGovernor governor;
  for (int i = 0; i < 200; ++i) governor.observe(kStep, {2, 4}, {0.8, share});
  Duration used{};
  Duration age{};
  for (Duration time{}; time < 600s; time += kStep) {
    const bool runs = age > 0s || !governor.throttle().out_of_cpu;
    const Duration cpu = runs ? kStep / 2 : 0s;
    used += cpu;
    age = runs ? (age + kStep) % length : 0s;
    governor.observe(kStep, {2, 4, 0, cpu, age}, {0.8, share});
  }
  return in_seconds(used);
}

TEST(LoadGovernor, ChargesForLongSnapshotsButStarvesNoRefresh) {
  EXPECT_NEAR(refresh_seconds_under_load(200ms), 120, 1);
  EXPECT_NEAR(refresh_seconds_under_load(3s), 65, 5);
  EXPECT_NEAR(refresh_seconds_under_load(20s), 60, 10);
  EXPECT_NEAR(refresh_seconds_under_load(20s, 1), 300, 1);
}

TEST(LoadGovernor, IgnoresOwnWorkAndAThresholdOfZero) {
  LoadGovernor own_work;
  LoadGovernor switched_off;
  for (int i = 0; i < 40; ++i) {
    own_work.observe(250ms, {1, 0, 1, 250ms}, {0.8, 0.1});
    switched_off.observe(250ms, {1, 50, 1, 250ms}, {0, 0.1});
  }
  EXPECT_EQ(own_work.pressure(), 0);
  EXPECT_EQ(switched_off.throttle().stretch, 1);
  EXPECT_FALSE(switched_off.throttle().out_of_cpu);
}

TEST(LoadGovernor, HoldsAGreedyRefreshToItsShare) {
  LoadGovernor governor;
  Duration used{};
  for (int i = 0; i < 2000; ++i) {
    const Duration cpu = governor.throttle().out_of_cpu ? 0ms : 250ms;
    governor.observe(250ms, {2, 8, 0, cpu}, {0.8, 0.1});
    used += cpu;
  }
  EXPECT_NEAR(in_seconds(used) / (500 * 2), 0.1, 0.005);
}

TEST(FairShare, DatabasesGetEqualTimeWhateverTheirJobsCost) {
  FairShare shares;
  std::map<uint32_t, int> turns;
  for (int i = 0; i < 1010; ++i) {
    std::vector<uint32_t> databases{1, 2};
    shares.sort(databases);
    shares.start(databases[0]);
    shares.charge(databases[0], databases[0] == 1 ? 100ms : 1ms);
    ++turns[databases[0]];
  }
  EXPECT_EQ(turns[1], 10);
}

TEST(BudgetSplit, MemoryAddsUpToTheBudget) {
  for (const int64_t megabytes : {16, 256, 1 << 20}) {
    const BudgetSplit split = split_budget(megabytes);
    EXPECT_EQ(split.delta_pipeline + split.template_plan_cache + split.invalidation_ring + split.dag_queue,
              megabytes << 20);
    EXPECT_EQ(split.change_buffer, megabytes << 23);
    EXPECT_LE(split.invalidation_ring, kMaxRingEntries * kRingEntryBytes);
  }
}

}  // namespace
}  // namespace pg_trickle::policy
