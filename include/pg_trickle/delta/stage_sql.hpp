// The SQL that says how a stage's table must change.
//
// Its rows are the stage's columns, a weight, the ctid of a stored row where that is known, and the stage's
// identity. They are sorted by identity, and within one the additions come first. They are not netted.
#pragma once

#include "pg_trickle/delta/weights.hpp"

namespace pg_trickle::delta {

// Begins the name of each WITH query that holds the changed rows of a subquery or of an outer join's side.
inline constexpr std::string_view kChangedRowsPrefix = "pg_trickle_changed_";

// From the deltas of the `changed` inputs, of which the stage must have at least one.
std::string delta_sql(const Plan& plan, const Stage& stage, const Changed& changed);
// Whether the stage only filters and projects one input. Then additions to the input are additions to the
// stage, and need no sort: append_sql() gives them as they come.
bool passes_rows_through(const Stage& stage);
std::string append_sql(const Plan& plan, const Stage& stage);
// From the current contents of all of its inputs.
std::string recompute_sql(const Plan& plan, const Stage& stage);
// From `query`, which has the stage's columns.
std::string replace_sql(const Stage& stage, const std::string& query);

}  // namespace pg_trickle::delta
