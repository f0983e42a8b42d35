// While no transaction in the cluster ends, a job that found nothing to do would find nothing again. A query
// that reads the clock never reports that it had nothing to do.
#pragma once

#include "pg_trickle/pg/compat.hpp"
#include "pg_trickle/scheduler/shared.hpp"

namespace pg_trickle::scheduler {

class Quiescence {
 public:
  // Ends the quiescence if a transaction has ended since the last call.
  void check() {
    const uint64 completions = pg::compat::completed_transactions();
    if (std::exchange(completions_, completions) != completions) idle_runs_.clear();
  }

  void note(policy::TableKey key, bool idle) { idle_runs_[key] = idle ? idle_runs_[key] + 1 : 0; }

  // The first idle run proves nothing: it may have begun before the quiescence did.
  [[nodiscard]] bool needless(policy::TableKey key) const {
    const auto found = idle_runs_.find(key);
    return found != idle_runs_.end() && found->second >= 2;
  }

 private:
  uint64 completions_ = 0;
  std::map<policy::TableKey, int> idle_runs_;
};

}  // namespace pg_trickle::scheduler
