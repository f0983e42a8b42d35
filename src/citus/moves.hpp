// Keeps refreshes out of the way of the logical replication by which Citus moves or splits shards under
// writes.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::citus {

// The statement to run in its place, which differs only for a publication of such shards.
Node* without_stream_tables(CreatePublicationStmt* original);
// Refuses to drop a table that a split may still be decoding changes for.
void check_drop(const DropStmt& statement);

}  // namespace pg_trickle::citus
