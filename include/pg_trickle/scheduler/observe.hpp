// What the scheduler observes of the machine and of the lock manager. Nothing here waits or needs a
// transaction.
#pragma once

#include "pg_trickle/scheduler/shared.hpp"

namespace pg_trickle::scheduler {

class LoadSampler {
 public:
  LoadSampler();
  // `elapsed` is the time since the last sample.
  policy::LoadSample sample(policy::Duration elapsed);

 private:
  policy::Duration stalled_;
  policy::Duration refresh_cpu_;
};

// True only once the transaction's catalog changes have reached every backend.
bool transaction_ended(TransactionId xid);
// Whether someone is dropping, renaming, moving or copying the database, and needs it to be empty.
bool database_wanted(Oid database);

struct LockWait {
  int waiter = 0;
  std::vector<int> blockers;
};

// The processes that have been waiting for a lock for more than a moment.
std::vector<LockWait> lock_waits();

}  // namespace pg_trickle::scheduler
