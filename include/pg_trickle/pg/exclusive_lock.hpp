// ACCESS EXCLUSIVE locks on relations that the application goes on reading.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

// Takes all or none. New readers wait behind it for a few hundredths of a second at most.
bool try_lock_exclusively(const std::vector<Oid>& relations);
// Tries until it succeeds, and is in no reader's way between tries. It obeys lock_timeout.
void lock_between_reads(const std::vector<Oid>& relations);

}  // namespace pg_trickle::pg
