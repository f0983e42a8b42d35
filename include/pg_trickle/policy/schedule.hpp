// What a stream table's `schedule` means.
#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "pg_trickle/policy/cron.hpp"

namespace pg_trickle::policy {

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
