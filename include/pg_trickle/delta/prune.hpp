// Removes what no needed column depends on, so that it is neither captured, computed nor stored.
#pragma once

#include "pg_trickle/delta/ir.hpp"

namespace pg_trickle::delta {

Rel prune(const Rel& rel, const ColumnSet& needed);

}  // namespace pg_trickle::delta
