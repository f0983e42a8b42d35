// Five-field cron expressions, in UTC.
#pragma once

#include <cstdint>
#include <string>

#include "pg_trickle/policy/time.hpp"

namespace pg_trickle::policy {

// Bit n of a field is set when the value n matches.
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

}  // namespace pg_trickle::policy
