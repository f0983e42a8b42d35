// The indexes by which deltas look rows up. A stage gets them; for a source they are advice.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

inline constexpr size_t kMaxIndexColumns = 3;

// For the equalities and bounds in the stage's body, and for lookups by each list of `more`.
void index_inputs(Plan& plan, const Stage& stage, const std::set<ColumnList>& more = {});
// For lookups by `equal`, and then by a range of `range` if that is given.
void index_stage(const Query& query, Stage& stage, const ColumnList& equal,
                 std::optional<ColumnId> range = {}, std::optional<ColumnId> where_null = {});
// For a lookup by `column` that is made once in a refresh. False, and does nothing, unless updates of the
// stage change that column.
bool index_if_it_pays(const Query& query, Stage& stage, ColumnId column);
// For each group of `keys`, in as much of `order` as an index can hold.
void index_stage_by_group(const Query& query, Stage& stage, const ColumnList& keys,
                          const SortKeys& order = {});
SortKeys indexable_prefix(const Query& query, const SortKeys& order);

// Whether an index of the source gives the rows with the lookup's equal columns, in the order of its first
// sort key.
bool serves(const Query& query, const SourceLookup& lookup);
bool serves(const Query& query, const SourceIndex& index, const SourceLookup& lookup);
// Those of `columns` that the index begins with.
ColumnList leading_columns(const Query& query, const SourceIndex& index, const ColumnList& columns);

// What follows CREATE INDEX ON table, before and after any TABLESPACE, given the names of the stage's
// columns.
std::pair<std::string, std::string> index_definition(const Stage& stage, const Index& index,
                                                     const Strings& names);

}  // namespace pg_trickle::delta
