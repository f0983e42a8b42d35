// Start-time fair queueing of databases: the one that has had least of the workers' time goes first.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <vector>

#include "pg_trickle/policy/time.hpp"

namespace pg_trickle::policy {

class FairShare {
 public:
  void sort(std::vector<uint32_t>& databases) {
    std::ranges::stable_sort(databases, {}, [this](uint32_t database) { return served_[database]; });
  }
  // A database saves up nothing while it is idle.
  void start(uint32_t database) { present_ = served_[database] = std::max(served_[database], present_); }
  void charge(uint32_t database, Duration time) { served_[database] += time; }
  void forget(uint32_t database) { served_.erase(database); }

 private:
  std::map<uint32_t, Duration> served_;
  Duration present_{};
};

}  // namespace pg_trickle::policy
