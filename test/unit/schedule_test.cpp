#include "pg_trickle/policy/schedule.hpp"

#include <gmock/gmock.h>

#include <random>

namespace pg_trickle::policy {
namespace {

using namespace std::chrono_literals;
using std::chrono::sys_days;

Instant fires_after(const char* schedule, Instant after) {
  return next_firing(parse_schedule(schedule).cron, after);
}

TEST(Schedule, ReadsDurationsAsPeopleTypeThem) {
  const std::map<std::string, Duration> cases{{"200ms", 200ms}, {"30s", 30s},
                                              {"1h30m", 90min}, {" 5 Minutes\n", 5min},
                                              {"45", 45s},      {"0.5", 500ms},
                                              {"1.5H", 90min},  {"1 day 2 hours", 26h},
                                              {"2w", 24h * 14}, {"1 h 2 m 3 s", 1h + 2min + 3s}};
  for (const auto& [text, interval] : cases) {
    EXPECT_EQ(parse_schedule(text), (Schedule{Schedule::Kind::Interval, interval, {}})) << text;
  }
  EXPECT_EQ(parse_schedule(" Manual ").kind, Schedule::Kind::Manual);
  EXPECT_EQ(parse_schedule("CALCULATED").kind, Schedule::Kind::Calculated);
}

TEST(Schedule, RefusesNonsense) {
  for (const char* text :
       {"",           " ",           "soon",       "0",           "0s",          "-5s",
        "5 parsecs",  "1h30",        "1..2s",      "1e9",         "nan",         "99999999999999999999d",
        "* * * *",    "* * * * * *", "60 * * * *", "*/0 * * * *", "5-1 * * * *", "1,,2 * * * *",
        "0 0 30 2 *", "@sometimes",  "* * * foo *"}) {
    EXPECT_THROW(parse_schedule(text), std::invalid_argument) << text;
  }
}

TEST(Schedule, RandomTextIsRefusedOrUsable) {
  const std::vector<std::string> pieces{"*", "* ", "* * ", "/",  "-", ",", " ",
                                        "0", "1",  "7",    "31", ".", "s", "sun"};
  std::mt19937 random(1);
  int accepted = 0;
  for (int i = 0; i < 20000; ++i) {
    std::string text;
    for (size_t length = random() % 9; length > 0; --length) text += pieces[random() % pieces.size()];
    try {
      EXPECT_GE(parse_schedule(text).interval, 1ms) << text;
      ++accepted;
    } catch (const std::invalid_argument&) {
      continue;
    }
  }
  EXPECT_GT(accepted, 100);
}

TEST(Schedule, CronFiresAtTheNextMatch) {
  const Instant friday = sys_days(2025y / 1 / 31);
  EXPECT_EQ(fires_after("*/15 * * * *", friday + 15min), friday + 30min);
  EXPECT_EQ(fires_after("@hourly", friday + 1s), friday + 1h);
  EXPECT_EQ(fires_after("30 9 * * MON-fri", friday + 10h), sys_days(2025y / 2 / 3) + 9h + 30min);
  EXPECT_EQ(fires_after("0 0 * * 7", friday), sys_days(2025y / 2 / 2));
  EXPECT_EQ(fires_after("0 0 31 * *", friday), sys_days(2025y / 3 / 31));
  EXPECT_EQ(fires_after("0 0 29 feb *", friday), sys_days(2028y / 2 / 29));
  EXPECT_EQ(fires_after("0 0 15 * tue", friday), sys_days(2025y / 2 / 4));
  EXPECT_EQ(parse_schedule("0,10 * * * *").interval, 10min);
}

TEST(Schedule, CalculatedFollowsTheTightestReader) {
  std::map<uint32_t, ScheduleNode> tables{
      {1, {parse_schedule("calculated"), {}}}, {2, {parse_schedule("calculated"), {1}}},
      {3, {parse_schedule("1h"), {1, 2}}},     {4, {parse_schedule("30s"), {2}}},
      {5, {parse_schedule("calculated"), {}}}, {6, {parse_schedule("manual"), {5}}}};
  resolve_calculated(tables, 1s);
  EXPECT_EQ(tables[1].schedule.interval, 30s);
  EXPECT_EQ(tables[2].schedule.interval, 30s);
  EXPECT_EQ(tables[3].schedule.interval, 1h);
  EXPECT_EQ(tables[5].schedule.interval, 1s);
}

}  // namespace
}  // namespace pg_trickle::policy
