// One scheduled refresh, as a worker runs it: paced, and with its failure classified and recorded.
#pragma once

#include "pg_trickle/scheduler/shared.hpp"

namespace pg_trickle::scheduler {

// Call outside any transaction.
Report run_scheduled_refresh(const policy::Turn& turn, Slot& slot);

// Adds the CPU time that this process has used since the last call to the cluster's total.
void account_for_cpu();
// Aborts after an error, and drops any cancel request that was meant for the aborted work.
void abort_job();
// Sets a parameter for the rest of the worker's life, whatever the database's or role's default.
void override_setting(const char* name, const std::string& value);

}  // namespace pg_trickle::scheduler
