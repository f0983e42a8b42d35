// Lets a distributed stream table's shards see what this transaction has written to reference tables.
//
// Citus may use several connections to a node in one transaction. It reads a shard on the connection that has
// written the shards beside it, but knows nothing of the reference tables behind a stream table. A query that
// joins the two makes it choose the connection that has written those. It keeps to that choice, except for a
// shard that the transaction has already read on another. So each node also checks that it is asked on the
// right connection, and fails the read sooner than give rows without those writes.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::citus {

// Those that the table reads, at any distance.
std::vector<Oid> reference_tables_behind(Oid table);
void join_own_writes(Oid table, const std::vector<Oid>& reference_tables);
// For a statement that is about to start, on any node.
void require_own_writes(const PlannedStmt& statement);

}  // namespace pg_trickle::citus
