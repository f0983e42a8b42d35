// Builds calls of aggregates.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::lifting {

// A built-in aggregate of one value, or with null of none.
Aggref* aggregate_of(Oid function, Node* value, Node* filter);
// A call that reads no column, and gives what `call` gives for no rows.
Aggref* over_no_rows(const Aggref* call);

}  // namespace pg_trickle::lifting
