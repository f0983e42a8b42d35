// Reads this database's stream tables and works out their schedules. Needs a transaction.
#pragma once

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/policy/schedule.hpp"

namespace pg_trickle::scheduler {

// A paused table comes out as manual.
std::map<Oid, policy::ScheduleNode> resolve_schedules(const std::vector<catalog::Definition>& definitions);
// Brings the database's shared records up to date. Returns whether it has any stream table.
bool discover_tables();

}  // namespace pg_trickle::scheduler
