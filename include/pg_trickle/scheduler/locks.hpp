// What the scheduler learns from the lock manager. None of these waits or needs a transaction.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::scheduler {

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
