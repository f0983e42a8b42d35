// Turns samples of the machine's load into how far refreshes must hold back.
#pragma once

#include "pg_trickle/policy/time.hpp"

namespace pg_trickle::policy {

inline constexpr double kMinStretch = 2;
inline constexpr double kMaxStretch = 8;

struct LoadSample {
  double cores = 1;
  // The application's backends that are working or waiting for a lock.
  int busy_backends = 0;
  // The share of the time since the last sample in which some task waited for a CPU.
  double cpu_stall = 0;
  // What refreshes used since the last sample.
  Duration refresh_cpu{};
  // How long the oldest running refresh has held its snapshot.
  Duration snapshot_age{};
};

struct LoadLimits {
  double threshold = 0;  // 0 never holds back
  double cpu_share = 1;
};

struct Throttle {
  // Intervals are this many times as long as scheduled.
  double stretch = 1;
  // Refreshes have used their share of the CPU for now.
  bool out_of_cpu = false;
};

class LoadGovernor {
 public:
  void observe(Duration elapsed, const LoadSample& sample, const LoadLimits& limits);

  // From 0, idle, to 1, saturated.
  [[nodiscard]] double pressure() const { return pressure_; }
  [[nodiscard]] double cpu_share() const { return cpu_share_; }
  [[nodiscard]] Throttle throttle() const { return throttle_; }

 private:
  double pressure_ = 0;
  double cpu_share_ = 0;
  double cpu_credit_seconds_ = 0;
  Throttle throttle_;
};

}  // namespace pg_trickle::policy
