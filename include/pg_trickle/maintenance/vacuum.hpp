// VACUUM FULL passes over the segments of buffers. Recycling frees all that it could, and even its wait for
// one would keep refreshes and writers out.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::maintenance {

// The statement to run in its place; null if nothing is left of it.
VacuumStmt* without_segments(VacuumStmt* vacuum);

}  // namespace pg_trickle::maintenance
