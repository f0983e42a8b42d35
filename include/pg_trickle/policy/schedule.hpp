// What a stream table's `schedule` means.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "pg_trickle/policy/time.hpp"

namespace pg_trickle::policy {

// A five-field cron expression, in UTC. Bit n of a field is set when the value n matches.
struct Cron {
  uint64_t minutes = 0;
  uint64_t hours = 0;
  uint64_t days = 0;
  uint64_t months = 0;
  uint64_t weekdays = 0;
  // When both day fields are restricted, a day that matches either one fires.
  bool either_day = false;

  bool operator==(const Cron&) const = default;
};

// Takes lower-case text. Throws std::invalid_argument, also for a date that never comes.
Cron parse_cron(const std::string& text);
// The first firing later than `after`.
Instant next_firing(const Cron& cron, Instant after);

struct Schedule {
  enum class Kind { Interval, Cron, Calculated, Manual };

  Kind kind = Kind::Manual;
  // The lag to aim for. For cron, the shortest usual gap between firings; for calculated, zero until
  // resolved.
  Duration interval{};
  Cron cron;

  bool operator==(const Schedule&) const = default;
};

// These throw std::invalid_argument, whose text is a sentence for the user.
Schedule every(double seconds);
Schedule parse_schedule(std::string_view text);

struct ScheduleNode {
  Schedule schedule;
  std::vector<uint32_t> upstream;
};

// Gives each calculated table the interval of its tightest downstream table, or else `fallback`.
void resolve_calculated(std::map<uint32_t, ScheduleNode>& tables, Duration fallback);

}  // namespace pg_trickle::policy
