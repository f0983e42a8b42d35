// Keeps each source captured, and its buffer small.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::maintenance {

// Brings this database's capture in line with its stream tables, and rotates and truncates buffers. Call
// about once a second, outside any transaction: it runs its own, and waits for no lock for long. Returns
// the stream tables whose refresh is urgent because a buffer that they hold is near its ceiling.
std::vector<Oid> run_round();

}  // namespace pg_trickle::maintenance
