// Locks a table whose columns are about to change, without deadlocking with the reads of IMMEDIATE tables.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// Locks `table` exclusively, with the IMMEDIATE tables that the change can reach, and keeps the columns'
// other readers from being refreshed.
void lock_with_readers(Oid table, const std::set<std::string>& columns);

}  // namespace pg_trickle::api
