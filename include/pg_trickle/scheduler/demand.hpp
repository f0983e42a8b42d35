// Tells the scheduler which IMMEDIATE tables are being read with changes pending.
#pragma once

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/policy/timetable.hpp"

namespace pg_trickle::scheduler {

// Only a hint: one that finds no room is dropped, and a later read gives it again.
void note_read(const catalog::Definition& definition);
// For the scheduler: those since the last call.
std::vector<policy::TableKey> take_reads();

}  // namespace pg_trickle::scheduler
