// The cluster's one scheduler process, which hands jobs to workers connected to each database.
#pragma once

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/policy/schedule.hpp"

namespace pg_trickle::scheduler {

// Call from _PG_init while preloading.
void install();
// Call as a parallel worker ends. If it has helped a scheduled job, its CPU time counts as the job's.
void account_for_parallel_worker();
// For tables that are to become stream tables with no user's call. Maintenance offers each to `adopt`, in a
// transaction of its own.
struct Adoption {
  std::vector<Oid> (*awaiting)() = [] { return std::vector<Oid>{}; };
  void (*adopt)(Oid table) = nullptr;
};
Adoption& adoption();
// A paused table comes out as manual.
std::map<Oid, policy::ScheduleNode> resolve_schedules(const std::vector<catalog::Definition>& definitions);
// A hint that an IMMEDIATE table is being read with changes pending. One that finds no room is dropped.
void note_read(const catalog::Definition& definition);

}  // namespace pg_trickle::scheduler
