// The indexes by which deltas look rows up. A stage gets them; for a source they are advice.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// For the equalities in the stage's body, and for lookups by each list of `more`.
void index_inputs(Plan& plan, const Stage& stage, const std::set<ColumnList>& more = {});

// Of the rows in which `where_null` is NULL, if that is given.
void index_stage(const Query& query, Stage& stage, const ColumnList& columns,
                 std::optional<ColumnId> where_null = {});
void index_stage_by_hash(Stage& stage, const ColumnList& keys);
void index_stage_in_order(const Query& query, Stage& stage, const std::vector<SortKey>& order);

}  // namespace pg_trickle::delta
