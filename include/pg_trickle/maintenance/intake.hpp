// Keeps the intake short-lived, and there only while sources can share it.
#pragma once

#include "pg_trickle/maintenance/readers.hpp"

namespace pg_trickle::maintenance {

// What the intake needs in this round. Each step takes a transaction of its own.
struct IntakeWork {
  std::vector<std::function<void()>> steps;
  // Worth doing if a truncation can be afforded. Its segment is drained a round later, when readers that are
  // on time have left nothing to move.
  std::function<void()> rotation;
  int64 active_bytes = 0;
};

// `sharers` is the number of sources whose buffers are stored as the intake is.
IntakeWork plan_intake(size_t sharers);

}  // namespace pg_trickle::maintenance
