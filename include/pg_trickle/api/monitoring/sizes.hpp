// The disk that stages take, with their indexes.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::api {

// Nothing for a table that is gone, or that DDL has locked: monitoring must not queue behind a migration.
std::optional<int64> bytes_on_disk(Oid table);
// For each stage, from a sample of its rows or the planner's estimates. The stages need not exist.
std::vector<int64> estimated_bytes(const refresh::Compiled& compiled);

}  // namespace pg_trickle::api
