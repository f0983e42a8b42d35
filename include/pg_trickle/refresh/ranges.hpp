// Restrictions to a range of a key that rises with one column of a source. A range of the key is then a range
// of the column, which partitions and indexes can find, and the other way round.
#pragma once

#include "pg_trickle/refresh/stages.hpp"

namespace pg_trickle::refresh {

// The first value of a source's column whose rows do not lie below a threshold.
struct Edge {
  delta::ColumnId column;
  Oid type;
  int64 value;
  bool operator==(const Edge&) const = default;
};
// By source, for those that have such a column.
using Edges = std::map<int, Edge>;
Edges edges_of(const analyze::Analysis& analysis, const analyze::Condition& threshold);
// "column <comparison> value" for each.
delta::Exprs bounds_at(const Edges& edges, const char* comparison);
// The same for each mention of a source, though its others may have no such column.
delta::Exprs bounds_at(const analyze::Analysis& analysis, const analyze::Condition& threshold,
                       const char* comparison);

// Takes dropped, detached and truncated partitions out of the stages, though their rows are gone. A partition
// gave only rows in a range of such a key, and these are derived again from what is left. A stage that keeps
// its state for each partition has the partition itself as the key.
// Fills in `work.withdrawn`. Returns a source for which that cannot be done, or InvalidOid.
Oid plan_withdrawals(const Compiled& compiled, Work& work);
// Tells the creator of a table what will become of it when partitions go.
void notice_partitions(const Compiled& compiled);

}  // namespace pg_trickle::refresh
