// The plans that a process keeps for one stream table.
//
// A stage has a statement for each set of changed inputs, so a join of seven tables has 127, and the plan of
// one can take megabytes. Few of those sets come up twice. So a large plan is kept only while it recurs.
#pragma once

#include "pg_trickle/pg/error.hpp"

namespace pg_trickle::refresh {

class SavedPlans {
 public:
  // The plan for `key`, made by `prepare` if there is none. It lasts at least until the next sweep.
  SPIPlanPtr get(const std::string& key, const std::function<SPIPlanPtr()>& prepare);
  // Between refreshes or reads, while none of the plans is running.
  void sweep();
  [[nodiscard]] int64 bytes() const;

 private:
  struct Saved {
    std::unique_ptr<_SPI_plan, int (*)(SPIPlanPtr)> plan{nullptr, SPI_freeplan};
    int64 used_in = -1;   // a round
    bool recurs = false;  // it was used in an earlier round too
  };

  std::map<std::string, Saved> saved_;
  int64 round_ = 0;  // how many sweeps have followed a use
  bool used_ = false;
};

}  // namespace pg_trickle::refresh
