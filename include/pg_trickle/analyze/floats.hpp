// Float aggregates are exact in every statement of ours, so that a delta, a recompute and a check all agree.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::analyze {

// Whether it is a built-in sum, average or statistic of floats.
bool is_float_statistic(Oid function);
// With each of them computed from exact moments, or `query` itself if it has none. A window that has an ORDER
// BY keeps adding in that order.
Query* with_exact_floats(Query* query);

}  // namespace pg_trickle::analyze
