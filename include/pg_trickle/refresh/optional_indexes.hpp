// Keeps a stage's optional indexes (delta/plan.hpp) only while they pay.
//
// An index on a sum makes every update of its stage write to all of the stage's indexes, and saves a scan or
// two in each refresh. It goes once the updates have cost more than those scans by as much as building it
// takes, and comes back as soon as a scan is out of proportion to a refresh's updates. So building never
// costs more than was saved, and a refresh stays proportional to its change but for the one that builds.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::refresh {

// After a refresh by deltas that updated so many of the stage's rows. It waits for no lock.
void review_optional_indexes(Compiled& compiled, size_t stage, int64 updated);

}  // namespace pg_trickle::refresh
