// Turns a view or a materialized view into a table, in place.
//
// The relation keeps its OID, and with it its name, row type, grants, comments and indexes. Whatever depends
// on it, be it a view, a policy, a function or a column, goes on doing so and needs no change.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// The caller holds ACCESS EXCLUSIVE. A materialized view keeps its rows. Other roles keep no privilege to
// write.
void turn_into_table(Oid view);

}  // namespace pg_trickle::api
