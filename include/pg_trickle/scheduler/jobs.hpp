// The jobs that a worker runs.
#pragma once

#include "pg_trickle/scheduler/shared.hpp"

namespace pg_trickle::scheduler {

// Brings the database's shared records up to date. Returns whether it has any stream table. Needs a
// transaction.
bool discover_tables();
// Paced, and with its failure classified and recorded. Call outside any transaction.
Report run_scheduled_refresh(const policy::Task& task, Slot& slot);

// Adds the CPU time that this process has used since the last call to the cluster's total.
void account_for_cpu();
// Aborts after an error, and drops any cancel request that was meant for the aborted work.
void abort_job();

}  // namespace pg_trickle::scheduler
