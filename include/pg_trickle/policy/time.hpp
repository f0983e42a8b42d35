// Policy never reads a clock: every decision takes the present as an argument.
#pragma once

#include <chrono>

namespace pg_trickle::policy {

using Duration = std::chrono::microseconds;
using Instant = std::chrono::sys_time<Duration>;

inline double in_seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

inline Duration scaled(Duration duration, double factor) {
  return std::chrono::round<Duration>(duration * factor);
}

}  // namespace pg_trickle::policy
