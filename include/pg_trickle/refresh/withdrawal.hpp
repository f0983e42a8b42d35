// Takes a dropped, detached or truncated partition out of the stages, though its rows are gone.
//
// A stage can do that if it has a key that rises with the column by which the source is divided into ranges:
// the partition then gave only rows in a range of that key, which are derived again from what is left. A
// stage that keeps its state for each partition has the partition itself as such a key.
#pragma once

#include "pg_trickle/refresh/stages.hpp"

namespace pg_trickle::refresh {

// Fills in `work.withdrawn`. Returns a source for which that cannot be done, or InvalidOid.
Oid plan_withdrawals(const Compiled& compiled, Work& work);
// Whether that can be done for each of the source's partitions but a default one.
bool can_withdraw_partitions(const Compiled& compiled, int source);

}  // namespace pg_trickle::refresh
