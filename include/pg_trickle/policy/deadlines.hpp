// How long a refresh may take, and when it is tried again.
#pragma once

#include <algorithm>
#include <cmath>

#include "pg_trickle/policy/time.hpp"

namespace pg_trickle::policy {

inline constexpr Duration kShortestLockDeadline = std::chrono::milliseconds(200);

struct Deadlines {
  Duration lock{};
  Duration statement{};
};

// `base`, doubled `times` times, and at most `cap`.
inline Duration doubled(Duration base, int times, Duration cap) {
  return scaled(std::chrono::seconds(1), std::min(std::ldexp(in_seconds(base), times), in_seconds(cap)));
}

// A waiting refresh holds one of few places, so this stops growing soon.
inline Duration lock_deadline(Duration interval, int misses, Duration cap) {
  return doubled(std::max(interval / 4, kShortestLockDeadline), std::min(misses, 3), cap);
}

// A miss throws work away, so each one quadruples the next deadline.
inline Duration statement_deadline(Duration interval, Duration last_cost, int misses, Duration cap) {
  using namespace std::chrono_literals;
  return doubled(std::max<Duration>({interval * 2, last_cost * 4, 10s}), misses * 2, cap);
}

// A recompute can take far longer than the deltas by which the deadline was set.
inline Duration deadline_with_recompute(Duration deadline, double last_seconds, Duration cap) {
  return std::min(deadline + scaled(std::chrono::seconds(4), last_seconds), cap);
}

inline Duration delay_after_yield(int yields) {
  using namespace std::chrono_literals;
  return doubled(50ms, yields - 1, 2s);
}

// A failure throws all of its work away, so retries get no more than a tenth of the time.
inline Duration rest_after_failure(Duration cost) { return cost * 9; }

inline Duration delay_after_failure(Duration interval, Duration cost, int failures) {
  using namespace std::chrono_literals;
  return std::max(doubled(std::clamp<Duration>(interval, 100ms, 10s), failures - 1, 60s),
                  rest_after_failure(cost));
}

}  // namespace pg_trickle::policy
