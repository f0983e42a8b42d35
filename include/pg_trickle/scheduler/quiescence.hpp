// While no transaction in the cluster ends, a job that found nothing to do would find nothing again. A query
// that reads the clock never reports that it had nothing to do.
#pragma once

#include "pg_trickle/pg/compat.hpp"
#include "pg_trickle/scheduler/shared.hpp"

namespace pg_trickle::scheduler {

class Quiescence {
 public:
  // Ends the quiescence if a transaction has ended since the last call.
  void check(policy::Instant now) {
    const uint64 completions = pg::compat::completed_transactions();
    if (std::exchange(completions_, completions) == completions) return;
    idle_runs_.clear();
    since_ = now;
  }

  // One idle run proves nothing unless it began well into the quiescence: a transaction counts as ended
  // before it has sent its invalidations.
  void note(policy::TableKey key, bool idle, policy::Instant began) {
    int& runs = idle_runs_[key];
    runs = !idle ? 0 : began - since_ >= kSettling ? kRunsThatProve : runs + 1;
  }

  [[nodiscard]] bool needless(policy::TableKey key) const {
    const auto found = idle_runs_.find(key);
    return found != idle_runs_.end() && found->second >= kRunsThatProve;
  }

 private:
  static constexpr int kRunsThatProve = 2;
  static constexpr std::chrono::seconds kSettling{1};

  policy::Instant since_;
  uint64 completions_ = 0;
  std::map<policy::TableKey, int> idle_runs_;
};

}  // namespace pg_trickle::scheduler
