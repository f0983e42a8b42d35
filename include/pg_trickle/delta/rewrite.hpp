// Rewrites before rules: each turns a query into one with the same rows whose stages have cheaper deltas.
#pragma once

#include "pg_trickle/delta/ir.hpp"

namespace pg_trickle::delta {

// Removes what no needed column depends on, so that it is neither captured, computed nor stored.
Rel prune(const Rel& rel, const ColumnSet& needed);

// In the order in which plan() applies them. They are in src/delta/rewrites.
Rel push_filters_down(const Rel& root);
Rel expose_join_keys(Query& query, const Rel& root);
Rel decorrelate_aggregates(Query& query, const Rel& root);
Rel bound_ranks(const Rel& root);
Rel separate_aggregates(Query& query, const Rel& root);
Rel restrict_extremes(Query& query, const Rel& root);
Rel divide_by_partition(Query& query, const Rel& root);

}  // namespace pg_trickle::delta
