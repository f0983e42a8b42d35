// VACUUM FULL passes over segments and ledgers, since even its wait for one would keep writers and readers
// out. It could gain nothing: segments are recycled, and the server rewrites no unpopulated materialized
// view.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::maintenance {

// The statement to run in its place; null if nothing is left of it.
VacuumStmt* without_segments(VacuumStmt* vacuum);

}  // namespace pg_trickle::maintenance
