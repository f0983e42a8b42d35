// Carries stream tables through the changes that Citus makes to how it stores their sources.
//
// Citus may put another table in a source's place. It does so when asked to, and also for a foreign key
// between a local table and a reference table. It drops the views that read the table, and makes them again
// from their text. To a stream table on the coordinator that is a dump and a restore of its definition. A
// distributed one would lose its shards' sources, so it refuses the change.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::citus {

// Runs DDL during which Citus may replace a table, or that is a step of such a replacement.
void allowing_replacement(Node* statement, const std::function<void()>& run);
// For a function that a statement is going to call.
void before_call(Oid function);
void before_commit();

}  // namespace pg_trickle::citus
