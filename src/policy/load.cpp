#include "pg_trickle/policy/load.hpp"

#include <algorithm>
#include <cmath>

namespace pg_trickle::policy {
namespace {

constexpr double kPressureMemorySeconds = 2;
constexpr double kShareMemorySeconds = 10;
// One backend too many for a moment must not look like lasting load, but must outweigh a quiet sample.
constexpr double kMaxSample = 1.5;

// While a snapshot is held, the rows that the application updates most cannot be pruned, and its lookups of
// them slow down. Order entry loses a fifth of its throughput to snapshots of 3 s, and 3% to those of 0.2 s.
double share_lost_to_snapshot(Duration age) {
  constexpr double kHarmlessSeconds = 0.2;
  constexpr double kLossPerSecond = 0.2;
  constexpr double kMostLoss = 0.3;
  return std::clamp((in_seconds(age) - kHarmlessSeconds) * kLossPerSecond, 0.0, kMostLoss);
}

double smoothed(double average, double sample, double weight) {
  return sample + (average - sample) * std::exp(-weight);
}

}  // namespace

void LoadGovernor::observe(Duration elapsed, const LoadSample& sample, const LoadLimits& limits) {
  const double seconds = in_seconds(elapsed);
  if (seconds <= 0) return;
  const double capacity = seconds * sample.cores;
  const double own_share = in_seconds(sample.refresh_cpu) / capacity;
  const double demand = std::max(sample.busy_backends / sample.cores, sample.cpu_stall - own_share);
  pressure_ =
      std::min(1.0, smoothed(pressure_, std::min(demand, kMaxSample), seconds / kPressureMemorySeconds));
  cpu_share_ = smoothed(cpu_share_, own_share, seconds / kShareMemorySeconds);

  const double burst = limits.cpu_share * sample.cores;
  if (limits.threshold <= 0 || pressure_ <= limits.threshold) {
    // Debt drains rather than vanishes, or pressure that hovers at the threshold would forgive it all.
    cpu_credit_seconds_ = std::min(burst, cpu_credit_seconds_ + limits.cpu_share * capacity);
    throttle_ = {};
    return;
  }
  const double taken =
      std::min(own_share + share_lost_to_snapshot(sample.snapshot_age), std::max(own_share, 1.0));
  cpu_credit_seconds_ = std::min(burst, cpu_credit_seconds_ + (limits.cpu_share - taken) * capacity);
  const double excess = (pressure_ - limits.threshold) / (1 - limits.threshold);
  throttle_ = {std::lerp(kMinStretch, kMaxStretch, excess), cpu_credit_seconds_ < 0};
}

}  // namespace pg_trickle::policy
