// Rewrites before rules: each turns a query into one with the same rows whose stages have cheaper deltas.
#pragma once

#include "pg_trickle/delta/ir.hpp"

namespace pg_trickle::delta {

void rewrite(Query& query);

// The rewrites, in the order in which they are applied. Each has its file in src/delta/rewrites.
Rel push_filters_down(const Rel& root);
Rel expose_join_keys(Query& query, const Rel& root);
Rel decorrelate_aggregates(Query& query, const Rel& root);
Rel bound_ranks(Query& query, const Rel& root);
Rel separate_aggregates(Query& query, const Rel& root);
Rel divide_by_partition(Query& query, const Rel& root);

// Like transform(), but `change` also gets the left inputs whose rows the node can refer to, innermost last,
// and may give those more columns.
using Binders = std::vector<Rel*>;
Rel transform_with_binders(const Rel& root, const std::function<Rel(const Rel&, const Binders&)>& change);

}  // namespace pg_trickle::delta
